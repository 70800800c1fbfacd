"""What a reply may consist of: thinking, then text or a constrained answer, then tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from deployments.tokenizer.chat.formats import HERMES, ToolFormat

Thinking = Literal["none", "optional", "begun"]
Schema = dict[str, Any]


class Answer(NamedTuple):
    place: str  # in the request
    kind: Literal["json", "regex", "choice"]
    value: Any


class Tool(NamedTuple):
    place: str
    name: str
    parameters: Schema


@dataclass(frozen=True)
class Layout:
    answer: Answer | None = None
    thinking: Thinking = "none"
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    may_call_several: bool = True
    format: ToolFormat = HERMES
    special_ids: Mapping[str, int] = field(default_factory=dict)  # A marker that is not among these is text.
