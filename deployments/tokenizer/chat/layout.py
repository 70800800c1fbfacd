"""What a request asks of its reply's structure."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from decoding.parts.syntax import Syntax

Schema = dict[str, Any]


class Answer(NamedTuple):
    place: str  # in the request
    kind: Literal["json", "regex", "choice"]
    value: Any
    is_strict: bool = True  # A strict schema is enforced in full or refused, and any other as far as it can be.


class Tool(NamedTuple):
    place: str
    name: str
    parameters: Schema
    is_strict: bool = False


@dataclass(frozen=True)
class Layout:
    answer: Answer | None = None
    tools: tuple[Tool, ...] = ()  # those that may be called
    must_call: bool = False
    may_call_several: bool = True
    syntax: Syntax = Syntax()  # noqa: RUF009  # With a call format and no tools, the reply may not begin a call.
