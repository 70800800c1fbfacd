"""The shape of a reply from `/v1/responses`."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from deployments.tokenizer.http.shapes import BlocklistUse

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Any]


class Refusal(TypedDict):
    type: Literal["refusal"]
    refusal: str


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputItem(TypedDict):
    id: str
    status: Status


class OutputMessage(OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText | Refusal]


class OutputReasoning(OutputItem):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]


class OutputCall(OutputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    arguments: str


class OutputCustomCall(OutputItem):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: NotRequired[str]
    input: str


Output = OutputMessage | OutputReasoning | OutputCall | OutputCustomCall


class InputDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens", "content_filter"]


class ResponseError(TypedDict):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status | Literal["failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[Output]
    usage: ResponseUsage | None
    instructions: str | None
    max_output_tokens: int | None
    parallel_tool_calls: bool
    temperature: float
    top_p: float
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    reasoning: dict[str, Any]
    truncation: Literal["auto", "disabled"]
    metadata: dict[str, Any]
    store: Literal[False]  # No response can be fetched or continued.
    seed: int
    blocklist: BlocklistUse | None
