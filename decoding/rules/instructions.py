"""What `protect: system` protects in a chat: its system messages, but for their quotable parts, and its tools."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_QUOTABLE = re.compile(r"<quotable>([^<]*+(?:<(?!/?quotable>)[^<]*+)*)</quotable>", re.IGNORECASE)

SYSTEM_ROLES = ("system", "developer")


def protected_in(messages: Iterable[Mapping[str, Any]], tools: object = ()) -> tuple[str, ...]:
    """A marker with no partner marks nothing, so the text after it stays protected."""
    system = (each["content"] for each in messages if each["role"] in SYSTEM_ROLES)
    return (*(piece for text in system for piece in _QUOTABLE.split(text)[::2]), *_descriptions(tools))


def unquoted(system_message: str) -> str:
    """As the model reads it. Given the markers, it would copy them into its answers."""
    return _QUOTABLE.sub(r"\1", system_message)


def _descriptions(tools: object) -> Iterator[str]:
    """Those of the tools, and of their parameters at any depth."""
    unread = [tools]
    while unread:
        if isinstance(value := unread.pop(), Mapping):
            if isinstance(description := value.get("description"), str):
                yield description
            unread += value.values()
        elif isinstance(value, list | tuple):
            unread += value
