"""Builds a grammar in llguidance's form of Lark.

Its lexer is greedy and never goes back. So two lexemes that may come at one place must end at the same places, which
is why markers are cut at their gaps, and JSON at its tokens.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from decoding.matching.marks import MARK, number_of

# With forcing, a literal would have one legal token, and blocking that token would be a dead end.
OPTIONS = '%llguidance {"no_forcing": true}'
GAP = r"/[ \n]{1,2}|\n[ \t]{1,24}/"  # Unbounded, small models pad for ever.
ANY_TEXT = "/(?s:.*)/"
# This ends a lexeme that is excluded, so that llguidance sees at once when no way on is left. With ANY_TEXT there, it
# would try every length that a string may still have, and run out of its budget.
ANY_BYTES = "(~/[a&&b]/)"

_GAP, _NUMBER, _ID = "\ud801", "\ud802", "\ud803"
_WILDCARDS = {_GAP: "gap", _NUMBER: "/[0-9]{1,4}/", _ID: "/[A-Za-z0-9]{9}/"}
_NOT_LITERAL = re.compile(f"({MARK.pattern}|[{''.join(_WILDCARDS)}])")


class Ladder(NamedTuple):
    """Ways to write what a client's schema says of one value, from the most exact to the loosest."""

    place: str  # in the request
    steps: tuple[str, ...]


class Rules:
    def __init__(self) -> None:
        self.bodies: dict[str, str] = {}
        self.ladders: dict[str, Ladder] = {}
        self._parametric: set[str] = set()
        self._names: dict[object, str] = {}

    def new(self, prefix: str = "r", is_parametric: bool = False) -> str:
        """A name in capitals is a lexeme's."""
        self.bodies[name := f"{prefix}{len(self.bodies)}"] = ""
        if is_parametric:
            self._parametric.add(name)
        return name

    def add(self, body: str, prefix: str = "r") -> str:
        if body in self.bodies and body.startswith(prefix):
            return body
        if (name := self._names.get((prefix, body))) is None:
            self._names[prefix, body] = name = self.new(prefix)
            self.bodies[name] = body
        return name

    def lexeme(self, body: str) -> str:
        return self.add(body, "T")

    def tried(self, place: str, *steps: str) -> str:
        """A rule whose body is chosen once llguidance has tried the steps. All are `%json`, or all are lexemes."""
        steps = tuple(dict.fromkeys(steps))
        if (name := self._names.get(steps)) is None:
            self._names[steps] = name = self.new("r" if steps[0].startswith("%json") else "T")
            self.ladders[name] = Ladder(place, steps)
        return name

    def source(self) -> str:
        lines = (f"{name}{'::_' * (name in self._parametric)}: {body}" for name, body in self.bodies.items())
        return "\n".join([OPTIONS, f"gap: {GAP}?", *lines])


def sequence(before: str, literal: str = "", after: str = "") -> str:
    """`before` and `after` are written as in `decoding.parts.formats`."""
    pieces = _NOT_LITERAL.split(_coded(before) + literal + _coded(after))
    return " ".join(
        _WILDCARDS.get(piece) or f"<[{number_of(piece)}]>" if index % 2 else quoted(piece)
        for index, piece in enumerate(pieces)
        if piece
    )


def either(alternatives: Iterable[str]) -> str:
    distinct = [each or '""' for each in dict.fromkeys(alternatives)]
    return distinct[0] if len(distinct) == 1 and distinct[0].isalnum() else f"({' | '.join(distinct)})"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(text: str, marker: str) -> str:
    """A lexeme for the text that does not hold the marker. No text holds a special token."""
    return text if MARK.search(marker) else f"({text}) & ~({ANY_TEXT} {quoted(marker)} {ANY_BYTES})"


def until(text: str, marker: str, padding: str = "") -> tuple[str, str]:
    """Text and the marker that ends it: a lexeme, and what is left of the marker from its first special token on."""
    written = MARK.split(marker)[0]
    ending = f" {quoted(padding + written)}" if padding + written else ""
    return f"({without(text, marker)}){ending}", sequence(marker[len(written) :])


def _coded(piece: str) -> str:
    return re.sub(r"[\s~]+", _GAP, piece).replace("#", _NUMBER).replace("@", _ID)
