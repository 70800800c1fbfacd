"""The shapes of the replies, which the type checker holds the routes to and `/openapi.json` publishes."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from decoding.rules.rule import REQUEST, Action, Hit
from decoding.state import FinishReason
from deployments.tokenizer.transcript import Transcript


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class HitDetail(TypedDict):
    choice: int
    at: int
    rule: str
    action: Action
    entry: NotRequired[str]
    label: NotRequired[str]  # of a private value
    part: NotRequired[Literal["input", "reasoning", "arguments"]]  # where `at` counts, if not in the text or content
    message: NotRequired[int]  # which of the chat's, for a hit in the input
    call: NotRequired[int]  # whose arguments


class BlocklistUse(TypedDict):
    version: str
    interventions: int
    hits: list[HitDetail]


def usage_of(transcript: Transcript) -> Usage:
    prompt, completion = transcript.prompt_tokens, transcript.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def hit_detail(hit: Hit, choice: int, echo: str = "") -> HitDetail:
    detail = HitDetail(choice=choice, at=len(echo) + hit.at, rule=hit.rule, action=hit.action)
    if hit.rule == REQUEST and hit.entry is not None:  # An operator's entries may be secret.
        detail["entry"] = hit.entry
    if hit.label is not None:
        detail["label"] = hit.label
    return detail


def blocklist_use_of(transcript: Transcript) -> BlocklistUse:
    hits = []
    for task, message, hit, _ in transcript.screened.hits:
        hits.append(detail := hit_detail(hit, task * transcript.options.n))
        detail["part"] = "input"
        if message is not None:
            detail["message"] = message
    for index, choice in transcript.choices.items():
        echo = transcript.job.echoes[choice.task] if transcript.job.echoes else ""
        hits += [hit_detail(hit, index, echo) for hit in choice.hits]
    return {"version": transcript.list_version, "interventions": transcript.interventions, "hits": hits}


class Alternative(TypedDict):
    id: int
    text: str
    logprob: float


class TokenDetail(TypedDict):
    id: int | None  # None for a replacement
    text: str
    logprob: float
    intervened: bool
    alternatives: list[Alternative]


class GenerateChoice(TypedDict):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprob: float
    refusal: NotRequired[str]  # a rule's message, where the text is constrained
    score: NotRequired[float]
    tokens: NotRequired[list[TokenDetail]]


class GenerateReply(TypedDict):
    text: str
    choices: list[GenerateChoice]
    seed: int
    usage: Usage
    blocklist: BlocklistUse


class PromptDetails(TypedDict):
    cached_tokens: int


class CompletionDetails(TypedDict):
    reasoning_tokens: int


class OpenAiUsage(Usage):
    prompt_tokens_details: PromptDetails
    completion_tokens_details: NotRequired[CompletionDetails]  # of a chat


class OpenAiHead(TypedDict):
    id: str
    created: int
    model: str


class OpenAiFoot(TypedDict):
    usage: OpenAiUsage
    seed: int
    blocklist: BlocklistUse


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    seed: int  # of its prompt
    refusal: NotRequired[str]


class Completion(OpenAiHead, OpenAiFoot):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class ChatAlternative(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatToken(ChatAlternative):
    top_logprobs: list[ChatAlternative]


class ChatLogprobs(TypedDict):
    content: list[ChatToken]


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: NotRequired[str]
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]  # the same, under vLLM's name
    tool_calls: NotRequired[list[ToolCall]]


ChatFinishReason = FinishReason | Literal["tool_calls"]


class ChatChoice(TypedDict):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None


class ChatCompletion(OpenAiHead, OpenAiFoot):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class TextHit(TypedDict):
    at: int
    rule: str
    action: Action
    entry: NotRequired[str]
    label: NotRequired[str]
    part: NotRequired[Literal["input", "reasoning", "arguments"]]


class TextHits(TypedDict):
    version: str
    hits: list[TextHit]


class Checked(TypedDict):
    text: str
    stopped: bool
    message: NotRequired[str]  # of a `stop` rule, where it cannot stand in the text
    blocklist: TextHits


class Tokenized(TypedDict):
    tokens: list[int]
    pieces: list[str]
    count: int
    max_model_len: int


class Detokenized(TypedDict):
    prompt: str
    content: str


class Health(TypedDict):
    status: Literal["ok"]


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail
