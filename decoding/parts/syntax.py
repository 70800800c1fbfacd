"""What the splitter must know of one reply."""

from typing import Literal, NamedTuple

from decoding.parts.formats import CallFormat, Thinking

Start = Literal["may think", "before thought", "thought", "body", "content"]
"""Where the prompt has left off. `thought` and `content` go on with text that the prompt began."""


class ValueTypes(NamedTuple):
    """Where strings have no quotes, only the schema can tell the string `2` from the number."""

    tool: str
    key: str | None  # None for all the keys that have no entry. With no such entry either, they are strings.
    types: tuple[str, ...]  # as JSON Schema names them


class Syntax(NamedTuple):
    """In its markers, each special token is written as its mark."""

    start: Start = "content"
    thinking: Thinking | None = None
    calls: CallFormat | None = None
    has_fixed_answer: bool = False  # The content follows a schema, so it may hold a marker, and no call follows it.
    value_types: tuple[ValueTypes, ...] = ()

    def types_of(self, tool: str, key: str) -> tuple[str, ...]:
        own = {each.key: each.types for each in self.value_types if each.tool == tool}
        return own.get(key, own.get(None, ("string",)))
