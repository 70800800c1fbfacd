"""Splits a model's growing text into stretches, and gives each as the reader gets it. Arguments become JSON.

The rules and the reply both read the text through this, so the rules see just what the reader will.
"""

import json
from bisect import bisect_right
from typing import NamedTuple

from decoding.parts.modes import BACK, BY_TYPE, Exit, Kind, Mode, modes_of
from decoding.parts.syntax import Syntax

LONGEST_NAME = 300
LONGEST_RAW_STRETCH = 512  # This keeps it quick to find a place in one.


class Part(NamedTuple):
    kind: Kind
    number: int  # among the reply's parts
    tool: str = ""  # whose arguments these are


class Stretch(NamedTuple):
    part: Part
    start: int  # in the text that was split; negative in what an earlier call left unread
    source: str
    text: str  # as the reader gets it
    is_raw: bool = False  # The source is a string with no escapes, and the text is that string in JSON.

    def text_before(self, length: int) -> int:
        """How much of the text comes from the first `length` characters of the source."""
        if self.is_raw:
            return len(_escaped(self.source[:length]))
        return (
            min(length, len(self.text)) if self.source == self.text else len(self.text) * (length >= len(self.source))
        )

    def source_of(self, at: int) -> tuple[int, int]:
        """The start and the end of the source for the text's character `at`."""
        if self.is_raw:
            at = bisect_right(range(len(self.source)), at, key=self.text_before) - 1
        elif self.source != self.text:
            return self.start, self.start + len(self.source)
        return self.start + at, self.start + at + 1


class SplitState(NamedTuple):
    mode: str = ""  # empty at the start
    stack: tuple[str, ...] = ()
    part: Part | None = None  # the one that is open
    parts: int = 0  # how many have begun
    tool: str = ""
    key: str = ""
    unread: str = ""  # It may be the beginning of a marker.


START = SplitState()


def split(
    syntax: Syntax, text: str, state: SplitState = START, has_ended: bool = False
) -> tuple[list[Stretch], SplitState]:
    """However the text is cut into calls, each part's text comes out the same. Markers are in no stretch."""
    return _Splitter(syntax, state.unread + text, state).run(has_ended)


class _Splitter:
    def __init__(self, syntax: Syntax, source: str, state: SplitState) -> None:
        self._syntax, self._modes = syntax, modes_of(syntax.thinking, syntax.calls, syntax.has_fixed_answer)
        self._source, self._at, self._origin = source, 0, len(state.unread)
        self._name, self._stack, self._part, self._parts, self._tool, self._key, _ = state
        self._stretches: list[Stretch] = []
        if not self._name:
            self._enter(syntax.start)

    def run(self, has_ended: bool) -> tuple[list[Stretch], SplitState]:
        while self._at < len(self._source) and self._step(self._modes[self._name], has_ended):
            pass
        unread = self._source[self._at :]
        state = SplitState(self._name, self._stack, self._part, self._parts, self._tool, self._key, unread)
        return self._stretches, state

    def _step(self, mode: Mode, has_ended: bool) -> bool:
        """Reads up to the next exit, and takes it. Returns False if only more text can tell which that is."""
        look = mode.pattern.search if mode.text else mode.pattern.match
        found = look(self._source, self._at, partial=not has_ended)
        is_exit = found is not None and not found.partial
        if mode.text:
            text = self._source[self._at : found.start() if found else None]
            self._read(text.rstrip(" \t\r\n") if mode.text == "trimmed" and (found or not has_ended) else text, mode)
        if found and is_exit:
            assert found.lastindex
            self._at = found.start()
            self._take(mode.exits[found.lastindex - 1], found[found.lastindex])
        elif found or mode.text:
            return False
        else:
            self._take(mode.otherwise, "")
        return True

    def _read(self, text: str, mode: Mode) -> None:
        if self._name == "name":
            self._tool = (self._tool + text)[:LONGEST_NAME]
        elif self._name == "key":
            self._key = (self._key + text)[:LONGEST_NAME]
        if mode.text != "raw":
            self._emit(text, text)
            return
        for start in range(0, len(text), LONGEST_RAW_STRETCH):
            piece = text[start : start + LONGEST_RAW_STRETCH]
            self._emit(piece, _escaped(piece), is_raw=True)

    def _take(self, exit_: Exit, source: str) -> None:
        """What an exit shows is always part of a call's arguments, whether it leads into them or out of them."""
        target, is_leaving = exit_.target, self._part is not None and self._part.kind == "arguments"
        if target == BACK:
            target, self._stack = self._stack[-1], self._stack[:-1]
        elif target == BY_TYPE:
            target = self._modes.for_value(self._syntax.types_of(self._tool, self._key))
        if exit_.then:
            self._stack += (exit_.then,)
        if not is_leaving:
            self._enter(target)
        self._emit(source, source if exit_.shown is None else exit_.shown)
        if is_leaving:
            self._enter(target)

    def _enter(self, name: str) -> None:
        self._name, kind = name, self._modes[name].kind
        if name == "name":
            self._tool = ""
        elif name == "key":
            self._key = ""
        if kind is None:
            self._part = None
        elif self._part is None or self._part.kind != kind:
            self._part = Part(kind, self._parts, self._tool if kind == "arguments" else "")
            self._parts += 1

    def _emit(self, source: str, text: str, is_raw: bool = False) -> None:
        if text and self._part:
            self._stretches.append(Stretch(self._part, self._at - self._origin, source, text, is_raw))
        self._at += len(source)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
