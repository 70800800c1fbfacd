"""Gathers a reply's thinking, content and tool calls as its tokens arrive. A whole reply takes the same steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from decoding.guard.scanner import message_after
from decoding.matching.marks import mark_of, shown_places, unmarked
from decoding.parts.splitter import START, Stretch, split
from decoding.parts.syntax import Syntax
from decoding.parts.views import NOTHING, Views
from decoding.state import HIDDEN, Delta, FinishReason, Token, text_of
from deployments.tokenizer.transcript import Transcript


@dataclass
class Part:
    kind: Literal["reasoning", "content", "refusal", "call"]
    text: str = ""  # of a call, its arguments
    name: str = ""
    call: int = 0  # its place among the calls
    is_whole: bool = False  # Its closing marker has come.
    is_held: bool = False  # A call waits until it is whole. If a rule ends the reply first, the reader never gets it.


class Piece(NamedTuple):
    part: Part
    text: str
    is_first: bool


class Parser:
    def __init__(self, transcript: Transcript) -> None:
        self._syntax, self._state = transcript.options.syntax or Syntax(), START
        self._holds_calls, self._is_constrained = transcript.screened.stops_calls, transcript.is_constrained
        self._parts: dict[int, Part] = {}  # by the splitter's numbers
        self._fed: list[str] = []  # each token's text, or its mark
        self._lists_tokens = transcript.options.top_logprobs is not None
        self.tokens_to_list: list[Token] = []  # those that the last delta settled, if `logprobs` were asked for
        self._unlisted: list[tuple[Token, int, int]] = []  # each with its start and end in the text that was fed
        self._length, self._places_read = 0, set[int]()

    @property
    def calls(self) -> list[Part]:
        return [part for part in self._parts.values() if part.kind == "call" and not part.is_held]

    def text_of(self, kind: str) -> str | None:
        texts = [part.text for part in self._parts.values() if part.kind == kind]
        return "".join(texts) if texts else None

    def feed(self, delta: Delta) -> list[Piece]:
        pieces = self._read(delta.tokens, delta.text, delta.finish_reason)
        if self._holds_calls:
            pieces = [piece for piece in pieces if piece.part.kind != "call"]
            for part in self._parts.values():
                if part.is_held and (part.is_whole or delta.finish_reason in ("stop", "length")):
                    part.is_held = False
                    pieces += [Piece(part, "", True), Piece(part, part.text, False)]
        return [*pieces, self._message(delta.message)] if delta.message else pieces

    def _message(self, message: str) -> Piece:
        """A `stop` rule's message goes in the content, or in a refusal if the content is constrained."""
        shown = [part for part in self._parts.values() if not part.is_held]
        text = message if self._is_constrained else message_after(self.text_of("content") or "", message)
        if shown and shown[-1].kind == "content" and not self._is_constrained:
            shown[-1].text += text
            return Piece(shown[-1], text, False)
        self._parts[-1] = Part("refusal" if self._is_constrained else "content", text, is_whole=True)
        return Piece(self._parts[-1], text, True)

    def _read(self, tokens: Sequence[Token], text: str, reason: FinishReason | None) -> list[Piece]:
        fed = [token.text or ("" if token.id == HIDDEN or token.is_partial else mark_of(token.id)) for token in tokens]
        fed += filter(None, [text[len(text_of(tokens)) :]])
        self._fed += fed
        stretches, self._state = split(self._syntax, "".join(fed), self._state)
        # What only began like a marker is text after all. But where a limit has cut the reply, it may have been one.
        unread, length = self._state.unread, sum(map(len, fed))
        is_cut_answer = reason == "length" and self._syntax.has_fixed_answer and unread.lstrip().startswith("{")
        if reason == "stop" or (reason and unread.isspace()) or is_cut_answer:
            rest = split(self._syntax, "", self._state, has_ended=True)[0]
            rest = [each._replace(start=each.start + length) for each in rest]
            stretches += [each for each in rest if each.part.kind in ("content", "reasoning")]
        if self._lists_tokens:
            self._list(tokens, fed, stretches, is_last=bool(reason))
        pieces: list[Piece] = []
        for stretch in stretches:
            kind, number, tool = stretch.part
            if kind == "name" or not (shown := unmarked(stretch.text)):
                continue
            if is_first := number not in self._parts:
                calls = sum(part.kind == "call" for part in self._parts.values())
                call = Part("call", "", tool, calls, is_held=self._holds_calls)
                self._parts[number] = call if kind == "arguments" else Part(kind)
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

    def _list(self, tokens: Sequence[Token], fed: Sequence[str], stretches: Sequence[Stretch], is_last: bool) -> None:
        """Leaves out letters that the rules did not read: a call's id, or a value cut before its type was known.

        A token that may begin a marker waits until that is settled, so that a stream lists what a whole reply does.
        """
        origin, read = self._length, self._places_read
        edges = list(accumulate(map(len, fed), initial=origin))
        self._length, unread_from = edges[-1], edges[-1] - len(self._state.unread)
        doubted_from = 0 if self._syntax.calls and self._syntax.calls.has_written_ids else unread_from
        for each in stretches:
            read.update(range(max(origin + each.start, doubted_from), origin + each.start + len(each.source)))
        waiting = [*self._unlisted, *zip(tokens, edges, edges[1:], strict=False)]
        count = sum(is_last or end <= unread_from for _, _, end in waiting)
        self.tokens_to_list = [
            token
            for token, start, _ in waiting[:count]
            if all(at < doubted_from or at in read or not each.isalnum() for at, each in enumerate(token.text, start))
        ]
        self._unlisted, self._places_read = waiting[count:], read if count < len(waiting) else set()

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
