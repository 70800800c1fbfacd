"""The fields of `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Discriminator, Field, Tag, TypeAdapter, model_validator

from deployments.tokenizer.chat.layout import Schema
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.fields import Count
from deployments.tokenizer.http.format_fields import check_schema_size
from deployments.tokenizer.http.message_fields import MOST_MESSAGES, MOST_TOOLS, ToolMode
from deployments.tokenizer.http.openai_fields import Effort, OpenAiFields, Switches, Verbosity
from deployments.tokenizer.http.openai_responses.tools import AnyTool, OfflineSearch
from deployments.tokenizer.http.strict import AS_LIST, AS_OBJECT, TEXT_OR_LIST, TEXT_OR_OBJECT, Fields, Text


class ContentPart(Fields):
    harmless = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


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
    namespace: str | None = None
    arguments: str


class CustomCallItem(Item):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class ResultItem(Item):
    harmless = Item.harmless | {"name", "namespace"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ReferenceItem(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: str


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: Parts = Field(default_factory=list)
    content: Parts = Field(default_factory=list)


def _kind_of_item(given: object) -> str | None:
    if not isinstance(given, dict):
        return None
    kind = given.get("type") or ("item_reference" if given.keys() - {"type"} == {"id"} else "message")
    return "(result)" if kind in ("function_call_output", "custom_tool_call_output") else f"({kind})"


AnyItem = Annotated[
    Annotated[MessageItem, Tag("(message)")]
    | Annotated[CallItem, Tag("(function_call)")]
    | Annotated[CustomCallItem, Tag("(custom_tool_call)")]
    | Annotated[ResultItem, Tag("(result)")]
    | Annotated[ReasoningItem, Tag("(reasoning)")]
    | Annotated[ReferenceItem, Tag("(item_reference)")],
    Discriminator(
        _kind_of_item,
        custom_error_type="item_type",
        custom_error_message="An item is a message, reasoning, a function's or custom tool's call or output, or an id",
    ),
]
ITEM: TypeAdapter[AnyItem] = TypeAdapter(AnyItem)
Items = Annotated[list[AnyItem], Field(fail_fast=True, min_length=1, max_length=MOST_MESSAGES)]


class NamedFunction(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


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
    strict: bool | None = Field(None, description="If false, a schema that cannot be enforced in full is taken.")


class TextOptions(Fields):
    verbosity: Verbosity = "medium"
    format: TextFormat = TextFormat.model_validate({"type": "text"})


class ReasoningOptions(Fields):
    harmless = frozenset({"generate_summary"})

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None, description="The thinking is given in full."
    )
    context: Literal["auto", "all_turns", "current_turn"] = Field(
        default="auto", description="Whose thinking the model is shown."
    )


class ResponsesFields(OpenAiFields):
    # max_tool_calls counts only built-in tools.
    harmless = OpenAiFields.harmless - {"parallel_tool_calls", "metadata", "store"} | {"max_tool_calls"}
    unbuilt: ClassVar = OpenAiFields.unbuilt | {"background": (False,), "prompt": (), "top_logprobs": (0,)}
    length_names = (*OpenAiFields.length_names, "max_output_tokens")

    input: Annotated[Text | Annotated[Items, AS_LIST], TEXT_OR_LIST]
    instructions: str | None = None
    max_output_tokens: Count | None = Field(None, description="Another name for max_tokens.")
    n: Literal[1] = 1
    tools: list[AnyTool] = Field([], fail_fast=True, max_length=MOST_TOOLS)
    tool_choice: Annotated[ToolMode | Annotated[Chosen, AS_OBJECT], TEXT_OR_OBJECT] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_effort: Effort | None = Field(None, description="Another name for reasoning.effort.")
    chat_template_kwargs: Switches = Field({})
    truncation: Literal["auto", "disabled"] = Field("disabled", description="auto drops the oldest turns to fit.")
    store: bool = Field(True, description="Keeps the reply's items for a while, so that input may refer to them.")
    metadata: dict[str, Any] = Field({}, max_length=64, description="The reply repeats it.")
    include: list[str] = Field([], fail_fast=True, max_length=64, description="Bridle has none of these extras.")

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

    @model_validator(mode="after")
    def _needs_nothing_unbuilt(self) -> Self:
        if "message.output_text.logprobs" in self.include:
            raise bad_field("include", "this route has no log-probabilities; use /v1/chat/completions")
        for index, tool in enumerate(self.tools):
            if isinstance(tool, OfflineSearch) and tool.external_web_access:
                remedy = 'leave this tool out, as web_search = "disabled" does in Codex'
                raise bad_field(f"tools[{index}]", f"Bridle cannot search the web; {remedy}")
        check_schema_size("metadata", [self.metadata])
        return self
