"""Gathers a reply's thinking, content and tool calls as its tokens arrive. A whole reply takes the same steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from decoding.matching.marks import mark_of, shown_places, unmarked
from decoding.parts.splitter import START, split
from decoding.parts.syntax import Syntax
from decoding.parts.views import NOTHING, Views
from decoding.state import HIDDEN, FinishReason, Token, text_of


@dataclass
class Part:
    kind: Literal["reasoning", "content", "call"]
    text: str = ""  # of a call, its arguments
    name: str = ""
    call: int = 0  # its place among the calls
    is_whole: bool = False  # Its closing marker has come.


class Piece(NamedTuple):
    part: Part
    text: str
    is_first: bool


class Parser:
    def __init__(self, syntax: Syntax | None) -> None:
        self._syntax, self._state = syntax or Syntax(), START
        self._parts: dict[int, Part] = {}  # by the splitter's numbers
        self._fed: list[str] = []  # each token's text, or its mark

    @property
    def calls(self) -> list[Part]:
        return [part for part in self._parts.values() if part.kind == "call"]

    def text_of(self, kind: str) -> str | None:
        return next((part.text for part in self._parts.values() if part.kind == kind), None)

    def feed(self, tokens: Sequence[Token], text: str, reason: FinishReason | None) -> list[Piece]:
        fed = [token.text or ("" if token.id == HIDDEN or token.is_partial else mark_of(token.id)) for token in tokens]
        fed += filter(None, [text[len(text_of(tokens)) :]])
        self._fed += fed
        stretches, self._state = split(self._syntax, "".join(fed), self._state)
        # What only began like a marker is text after all. But where a limit has cut the reply, it may have been one.
        if reason == "stop" or (reason and self._state.unread.isspace()):
            rest = split(self._syntax, "", self._state, has_ended=True)[0]
            stretches += [each for each in rest if each.part.kind in ("content", "reasoning")]
        pieces: list[Piece] = []
        for stretch in stretches:
            kind, number, tool = stretch.part
            if kind == "name" or not (shown := unmarked(stretch.text)):
                continue
            if is_first := number not in self._parts:
                self._parts[number] = Part("call", "", tool, len(self.calls)) if kind == "arguments" else Part(kind)
            part = self._parts[number]
            part.text += shown
            if is_first and part.kind == "call":
                pieces.append(Piece(part, "", True))
            if pieces and pieces[-1].part is part and pieces[-1].text:
                pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + shown)
            else:
                pieces.append(Piece(part, shown, is_first and part.kind != "call"))
        for number, part in self._parts.items():
            part.is_whole = self._state.part is None or self._state.part.number != number
        return pieces

    def locate(self, places: Iterable[int]) -> Iterator[tuple[Part | None, int]]:
        """For each place in the choice's text, the part that has it, or else the next, and the place in that."""
        text = "".join(self._fed)
        views = [each for each in Views(self._syntax, text, NOTHING).decided if each.part.number in self._parts]
        marked = [*shown_places(text), len(text)]
        for at in (marked[min(at, len(marked) - 1)] for at in places):
            if view := next((each for each in views if at <= each.source_end), views[-1] if views else None):
                yield self._parts[view.part.number], len(unmarked(view.text[: view.place_of(at, with_added=True)]))
            else:
                yield None, 0

    def count_reasoning_tokens(self) -> int:
        """Those up to the end of the thinking's text."""
        views = Views(self._syntax, "".join(self._fed), NOTHING).decided if self._syntax.thinking else []
        end = next((each.source_end for each in views if each.part.kind == "reasoning"), 0)
        starts = accumulate(map(len, self._fed), initial=0)
        return sum(start < end for start, _ in zip(starts, self._fed, strict=False))
