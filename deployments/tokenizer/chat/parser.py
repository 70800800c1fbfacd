"""Splits a reply into thinking, content and tool calls as it arrives. A whole reply goes through the same steps.

Each part is one unbroken run of the text that passed the guard. Joining two runs, or writing arguments out afresh,
could form a blocked phrase.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import regex

from decoding.state import FinishReason, Token, text_of
from deployments.tokenizer.chat.layout import Layout
from model.chat import END_THINK, THINK

Kind = Literal["reasoning", "content", "call"]

_SPACE = " \t\r\n"
_FIRST_STAND_IN = 0xD800  # A special token adds no text, so a lone surrogate stands in for it.
_STAND_INS = regex.compile("[\ud800-\udfff]")
_JSON_MARKS = regex.compile(r'\\.?|["{}]', regex.DOTALL)


@dataclass
class Part:
    kind: Kind
    start: int  # in the choice's text
    text: str = ""  # of a call, its arguments
    name: str = ""
    call: int = 0  # its place among the calls
    is_whole: bool = False  # a call whose arguments have ended


class Piece(NamedTuple):
    part: Part
    text: str
    is_first: bool


class Parser:
    def __init__(self, layout: Layout) -> None:
        self.parts: list[Part] = []
        self._layout = layout
        names = [THINK, END_THINK] * (layout.thinking != "none") + [layout.format.opener] * bool(layout.tools)
        special = [name for name in names if name in layout.special_ids]
        self._markers = {name: name for name in names} | {
            name: chr(_FIRST_STAND_IN + index) for index, name in enumerate(special)
        }
        self._stand_ins = {layout.special_ids[name]: self._markers[name] for name in special}
        self._head = regex.compile(rf'\{{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"{layout.format.arguments_key}"\s*:\s*(?=\{{)')
        self._unread, self._position = "", 0
        self._reason: FinishReason | None = None
        self._pieces: list[Piece] = []
        self._depth, self._is_in_string = 0, False
        # Each step reads what it can, and says whether it has handed over to another.
        self._step: Callable[[], bool] = {"none": self._body, "optional": self._start, "begun": self._thought}[
            layout.thinking
        ]

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    def text_of(self, kind: Kind) -> str | None:
        return next((part.text for part in self.parts if part.kind == kind), None)

    def feed(self, tokens: Sequence[Token], text: str, reason: FinishReason | None) -> list[Piece]:
        if self._stand_ins:
            marked = "".join(token.text + self._stand_ins.get(token.id, "") for token in tokens)
            text = marked + text[len(text_of(tokens)) :]
        self._unread, self._reason, self._pieces = self._unread + text, reason, []
        while self._step():
            pass
        return self._pieces

    def locate(self, at: int) -> tuple[Part | None, int]:
        """The part that has this place in the choice's text, or else the nearest, and the place in that."""
        part = next((part for part in self.parts if at <= part.start + len(part.text)), None)
        part = part or (self.parts[-1] if self.parts else None)
        return part, min(max(at - part.start, 0), len(part.text)) if part else 0

    def _start(self) -> bool:
        if self._skip(self._markers[THINK]):
            return self._go(self._thought)
        return not self._may_become(self._markers[THINK]) and self._go(self._body)

    def _thought(self) -> bool:
        if not self.parts and self._layout.thinking == "optional":  # The line break after the tag is not thinking.
            self._take(len(self._unread) - len(self._unread.lstrip("\n")))
        return self._text_until("reasoning", self._markers[END_THINK]) and self._go(self._gap)

    def _gap(self) -> bool:
        if self._may_become("\n\n"):
            return False
        self._skip("\n\n") or self._skip("\n")
        return self._go(self._body)

    def _body(self) -> bool:
        layout = self._layout
        if not layout.tools:
            return self._go(self._content)
        if layout.format.may_be_bare and (head := self._head.match(self._unread, partial=True)):
            return not head.partial and self._go(self._call)
        opener = self._markers[layout.format.opener]
        if self._skip(opener):
            return self._go(self._call)
        # An answer in JSON may hold the opener in a string.
        return not self._may_become(opener) and self._go(self._content if layout.answer else self._lead)

    def _content(self) -> bool:
        self._emit("content", self._take(len(self._unread)))
        return False

    def _lead(self) -> bool:
        return self._text_until("content", self._markers[self._layout.format.opener]) and self._go(self._call)

    def _call(self) -> bool:
        head = self._head.search(self._unread)
        if not head:
            return False
        self._take(head.end())
        self.parts.append(Part("call", self._position, name=head[1], call=len(self.calls)))
        self._pieces.append(Piece(self.parts[-1], "", True))
        return self._go(self._arguments)

    def _arguments(self) -> bool:
        end, call = len(self._unread), self.parts[-1]
        for mark in _JSON_MARKS.finditer(self._unread):
            if mark[0] == "\\" and not self._reason:  # What it escapes has not come yet.
                end = mark.start()
            elif mark[0] == '"':
                self._is_in_string = not self._is_in_string
            elif mark[0] in "{}" and not self._is_in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    end, call.is_whole = mark.end(), True
                    break
        self._emit("call", self._take(end))
        return call.is_whole and self._go(self._call)

    def _text_until(self, kind: Kind, marker: str) -> bool:
        """Whether the marker came. The space before it is dropped, and so is a marker that a limit cut short."""
        text, found, _ = self._unread.partition(marker)
        if not found and self._reason != "stop":
            begun = max(size for size in range(len(marker)) if text.endswith(marker[:size]))
            text = text[: len(text) - begun]
        is_all = self._reason and text == self._unread
        kept = text if is_all else text.rstrip(_SPACE)
        self._emit(kind, self._take(len(kept)))
        if found:
            self._take(len(text) - len(kept) + len(marker))
        return bool(found)

    def _may_become(self, marker: str) -> bool:
        return self._reason != "stop" and len(self._unread) < len(marker) and marker.startswith(self._unread)

    def _skip(self, marker: str) -> bool:
        return self._unread.startswith(marker) and bool(self._take(len(marker)))

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        self._position += len(self._visible(taken))
        return taken

    def _visible(self, text: str) -> str:
        return _STAND_INS.sub("", text) if self._stand_ins else text

    def _emit(self, kind: Kind, taken: str) -> None:
        if text := self._visible(taken):
            if is_first := not self.parts or self.parts[-1].kind != kind:
                self.parts.append(Part(kind, self._position - len(text)))
            self.parts[-1].text += text
            self._pieces.append(Piece(self.parts[-1], text, is_first))

    def _go(self, step: Callable[[], bool]) -> bool:
        self._step = step
        return True
