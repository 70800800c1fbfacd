"""Finds a request's stop strings, and their beginnings, in growing text."""

from collections.abc import Sequence
from typing import NamedTuple

from decoding.matching.marks import has_marks, shown_places, unmarked
from decoding.parts.splitter import START, SplitState, split
from decoding.parts.syntax import Syntax


class _Content(NamedTuple):
    text: str
    places: Sequence[int]  # of each character, in the model's text
    may_grow: bool
    unread: int  # how many characters at the end of the model's text may yet turn out to be content


class StopStrings(NamedTuple):
    """They end only the answer, so thinking, calls and markers may hold them. A text here goes on from `state`."""

    stops: Sequence[str]
    syntax: Syntax | None = None
    state: SplitState = START

    def find(self, text: str, since: int, has_ended: bool = False) -> list[int]:
        """Where each stop string begins that the text after `since` completes, in order."""
        content, old = self._content(text, has_ended), len(self._content(text[:since]).text)
        starts = []
        for stop in self.stops:
            start = max(old - len(stop) + 1, 0)
            while (start := content.text.find(stop, start)) >= 0:
                starts.append(content.places[start])
                start += 1
        return sorted(starts)

    def before_any(self, text: str, since: int) -> int:
        """The length of the text that no stop string completed after `since` can cut off, whatever comes next."""
        if not self.stops:
            return len(text)
        content = self._content(text)
        unsettled = [len(text) - content.unread, *self.find(text, since)]
        begun = (_unfinished(stop, content.text) for stop in self.stops if content.may_grow)
        return max(min(unsettled + [content.places[at] for at in begun if at < len(content.text)]), 0)

    def _content(self, text: str, has_ended: bool = False) -> _Content:
        if not self.syntax:
            return _Content(unmarked(text), shown_places(text) if has_marks(text) else range(len(text)), True, 0)
        stretches, state = split(self.syntax, text, self.state, has_ended)
        own = [each for each in stretches if each.part.kind == "content"]
        places = [max(each.start + at, 0) for each in own for at in shown_places(each.text)]
        may_grow = state.part is not None and state.part.kind == "content"
        return _Content(unmarked("".join(each.text for each in own)), places, may_grow, len(state.unread))


def _unfinished(stop: str, text: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
