"""The fields of `/v1/responses`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from deployments.tokenizer.chat.layout import Schema
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.fields import Count
from deployments.tokenizer.http.message_fields import MOST_MESSAGES, MOST_TOOLS, Function, ToolMode
from deployments.tokenizer.http.openai_fields import Effort, OpenAiFields
from deployments.tokenizer.http.strict import AS_LIST, AS_OBJECT, TEXT_OR_LIST, TEXT_OR_OBJECT, Fields, Text


class ContentPart(Fields):
    harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


Parts = Annotated[list[ContentPart], Field(fail_fast=True)]
Content = Annotated[Text | Annotated[Parts, AS_LIST], TEXT_OR_LIST]


class Item(Fields):
    harmless = frozenset({"id", "status", "phase", "parsed_arguments", "encrypted_content"})
    unbuilt: ClassVar = {"caller": ({"type": "direct"},)}


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Item):
    harmless = Item.harmless | {"name"}

    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: Parts = Field(default_factory=list)
    content: Parts = Field(default_factory=list)


AnyItem = Annotated[
    Annotated[MessageItem, Tag("(message)")]
    | Annotated[CallItem, Tag("(function_call)")]
    | Annotated[ResultItem, Tag("(function_call_output)")]
    | Annotated[ReasoningItem, Tag("(reasoning)")],
    Discriminator(
        lambda given: f"({given.get('type') or 'message'})" if isinstance(given, dict) else None,
        custom_error_type="item_type",
        custom_error_message="An item is a message, function_call, function_call_output or reasoning, sent in full",
    ),
]
Items = Annotated[list[AnyItem], Field(fail_fast=True, min_length=1, max_length=MOST_MESSAGES)]


class FunctionTool(Function):
    unbuilt: ClassVar = {"defer_loading": (False,), "allowed_callers": (["direct"],)}

    type: Literal["function"]

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("type") not in (None, "function"):
            raise bad_field("tools", f"Bridle has only function tools, and not {given['type']!r:.100}")
        return given


class NamedFunction(Fields):
    type: Literal["function"]
    name: str


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(fail_fast=True, max_length=MOST_TOOLS)


Chosen = Annotated[
    Annotated[NamedFunction, Tag("(one)")] | Annotated[AllowedFunctions, Tag("(some)")],
    Discriminator(lambda given: "(some)" if isinstance(given, dict) and "tools" in given else "(one)"),
]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Schema | None = Field(None, alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool | None = Field(None, description="A schema is always enforced.")


class TextOptions(Fields):
    unbuilt: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat.model_validate({"type": "text"})


class ReasoningOptions(Fields):
    harmless = frozenset({"summary", "generate_summary"})  # The thinking is given in full.

    effort: Effort | None = None
    context: Literal["auto", "all_turns", "current_turn"] = Field(
        default="auto", description="Whose thinking the model is shown."
    )


class ResponsesFields(OpenAiFields):
    harmless = OpenAiFields.harmless - {"parallel_tool_calls"} | {"max_tool_calls"}  # which counts built-in tools
    unbuilt: ClassVar = OpenAiFields.unbuilt | {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "prompt": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    length_names = (*OpenAiFields.length_names, "max_output_tokens")

    input: Annotated[Text | Annotated[Items, AS_LIST], TEXT_OR_LIST]
    instructions: str | None = None
    max_output_tokens: Count | None = Field(None, description="Another name for max_tokens.")
    n: Literal[1] = 1
    tools: list[FunctionTool] = Field([], fail_fast=True, max_length=MOST_TOOLS)
    tool_choice: Annotated[ToolMode | Annotated[Chosen, AS_OBJECT], TEXT_OR_OBJECT] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_effort: Effort | None = Field(None, description="Another name for reasoning.effort.")
    chat_template_kwargs: dict[str, bool] = Field({}, fail_fast=True, max_length=64)

    @property
    def needs_a_grammar(self) -> bool:
        return super().needs_a_grammar or bool(self.tools) or self.text.format.type != "text"

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, given: object) -> object:
        for name in ("previous_response_id", "conversation"):
            if isinstance(given, dict) and given.get(name) is not None:
                raise bad_field(name, "Bridle stores no responses; send the whole history in input")
        return given
