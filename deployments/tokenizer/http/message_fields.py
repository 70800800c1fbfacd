"""A chat's messages and tools."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, Tag, model_validator

from decoding.parts.formats import NAME_CHARACTERS
from decoding.rules.instructions import SYSTEM_ROLES
from deployments.tokenizer.chat.layout import Schema
from deployments.tokenizer.errors import bad_field
from deployments.tokenizer.http.strict import AS_LIST, AS_OBJECT, TEXT_OR_LIST, TEXT_OR_OBJECT, Fields, Text
from deployments.tokenizer.json_size import check_json_size

MOST_MESSAGES = 4096
MOST_TOOLS = 256

ToolName = Annotated[str, Field(pattern=f"^[{NAME_CHARACTERS}]+$", max_length=128)]
ToolMode = Annotated[Literal["none", "auto", "required"], Tag("(text)")]


class TextPart(Fields):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Called(Fields):
    harmless = frozenset({"parsed_arguments"})

    name: str
    arguments: str = Field("", description="As JSON text.")

    def for_template(self) -> dict[str, Any]:
        """Templates expect parsed arguments. Those that a limit cut short stay text."""
        try:
            return {"name": self.name, "arguments": json.loads(self.arguments or "{}")}
        except (ValueError, RecursionError):
            return {"name": self.name, "arguments": self.arguments}


class Call(Fields):
    harmless = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Fields):
    harmless = frozenset({"annotations", "parsed", "id", "provider_specific_fields", "cache_control"})
    unbuilt: ClassVar = {
        "function_call": (),
        "audio": (),
        "reasoning_details": ([],),
        "thinking_blocks": ([],),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text | Annotated[list[TextPart], Field(fail_fast=True), AS_LIST], TEXT_OR_LIST] = ""
    name: str | None = None
    refusal: str = Field("", description="What the assistant said in place of an answer.")
    reasoning_content: str | None = Field(None, description="What the assistant thought before this message.")
    reasoning: str | None = Field(None, description="Another name for reasoning_content.")
    tool_calls: list[Call] = Field(default_factory=list, fail_fast=True, max_length=MOST_TOOLS)
    tool_call_id: str | None = Field(None, description="The call whose result this is.")

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise bad_field("messages", f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise bad_field("messages", f"a {self.role} message cannot have tool_calls")
        return self

    @property
    def is_system(self) -> bool:
        return self.role in SYSTEM_ROLES

    @property
    def text(self) -> str:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return "\n".join(filter(None, [text, self.refusal]))

    def for_template(self) -> dict[str, Any]:
        extras = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [
                {"id": call.id, "type": call.type, "function": call.function.for_template()} for call in self.tool_calls
            ],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.is_system else self.role
        return {"role": role, "content": self.text} | {key: value for key, value in extras.items() if value}


Messages = Annotated[list[Message], Field(fail_fast=True, min_length=1, max_length=MOST_MESSAGES)]


def turns_of(messages: list[Message]) -> list[dict[str, Any]]:
    arguments = (call.function.arguments for message in messages for call in message.tool_calls)
    check_json_size(*arguments, name="the JSON of the earlier calls")
    return [message.for_template() for message in messages]


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Schema = Field(default_factory=dict, description="A JSON schema.")
    strict: bool = Field(False, description="If true, parameters that cannot be enforced in full are refused.")

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class ToolFields(Fields):
    harmless = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class Named(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: Named


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(fail_fast=True, max_length=MOST_TOOLS)


class ChosenTools(Fields):
    type: Literal["function", "allowed_tools"]
    function: Named | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise bad_field("tool_choice", f"with the type {self.type}, send the field {self.type} and no other")
        return self


ToolChoice = Annotated[ToolMode | Annotated[ChosenTools, AS_OBJECT], TEXT_OR_OBJECT]
