"""The tools of `/v1/responses`. The model is shown each as a function."""

import json
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from deployments.tokenizer.chat.layout import Schema
from deployments.tokenizer.http.message_fields import MOST_TOOLS, Function, ToolName
from deployments.tokenizer.http.strict import Fields

INPUT = "input"
"""The one argument of the function that stands for a custom tool."""

_UNBUILT: dict[str, tuple[object, ...]] = {"defer_loading": (False,), "allowed_callers": (["direct"],)}


class FunctionTool(Function):
    unbuilt: ClassVar = _UNBUILT

    type: Literal["function"]
    output_schema: Schema | None = Field(None, description="What the function returns. The model is shown it.")

    def as_function(self) -> dict[str, Any]:
        returns = (
            self.output_schema
            and f"It returns JSON of this schema: {json.dumps(self.output_schema, ensure_ascii=False)}"
        )
        return {"description": _joined(self.description, returns), "parameters": self.parameters, "strict": self.strict}


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class CustomTool(Fields):
    unbuilt: ClassVar = _UNBUILT

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat.model_validate({"type": "text"})

    def as_function(self) -> dict[str, Any]:
        syntax, definition = self.format.syntax, self.format.definition
        grammar = definition and f"Its {INPUT} must follow this {syntax} grammar:\n{definition}"
        text = {"type": "string"} | ({"pattern": f"^(?:{definition})$"} if syntax == "regex" else {})
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return {"description": _joined(self.description, grammar), "parameters": parameters}


def _by_type(*types: str) -> Discriminator:
    return Discriminator(
        lambda given: f"({given.get('type') if isinstance(given, dict) else getattr(given, 'type', '')})",
        custom_error_type="tool_type",
        custom_error_message=f"A tool is a {' or a '.join(types)} tool here, since Bridle runs none of its own",
    )


_Function = Annotated[FunctionTool, Tag("(function)")]
_Custom = Annotated[CustomTool, Tag("(custom)")]


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[_Function | _Custom, _by_type("function", "custom")]] = Field(
        fail_fast=True, max_length=MOST_TOOLS
    )


class OfflineSearch(Fields):
    """Codex lists this by default. With no access to the web it searches OpenAI's own copy, and Bridle has none."""

    harmless = frozenset({"filters", "search_content_types", "search_context_size", "user_location"})

    type: Literal["web_search"]
    external_web_access: bool = True


AnyTool = Annotated[
    _Function | _Custom | Annotated[Namespace, Tag("(namespace)")] | Annotated[OfflineSearch, Tag("(web_search)")],
    _by_type("function", "custom", "namespace"),
]


class Offered(NamedTuple):
    place: str  # in the request
    tool: FunctionTool | CustomTool
    namespace: Namespace | None

    @property
    def name(self) -> str:
        return name_for_the_model(self.tool.name, self.namespace.name if self.namespace else None)

    def as_chat_tool(self) -> dict[str, Any]:
        function = self.tool.as_function() | {"name": self.name}
        if self.namespace and self.tool is self.namespace.tools[0]:
            about = self.namespace.description and f"All of {self.namespace.name}: {self.namespace.description}"
            function["description"] = _joined(function["description"], about)
        return {"type": "function", "function": function}


def offered(tools: list[AnyTool]) -> list[Offered]:
    found = []
    for index, tool in enumerate(tools):
        if isinstance(tool, Namespace):
            found += [Offered(f"tools[{index}].tools[{at}]", each, tool) for at, each in enumerate(tool.tools)]
        elif not isinstance(tool, OfflineSearch):
            found.append(Offered(f"tools[{index}]", tool, None))
    return found


def name_for_the_model(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _joined(*texts: object) -> str:
    return "\n".join(str(text) for text in texts if text)
