"""Each part of a reply as a text of its own, for the rules to search. No match reaches into another part."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from decoding.matching.json_strings import end_of
from decoding.matching.marks import Find
from decoding.matching.spans import Span, Status
from decoding.parts.splitter import START, Part, SplitState, Stretch, split
from decoding.parts.syntax import Syntax


class Before(NamedTuple):
    """All that must be remembered of the text which came earlier."""

    text: str = ""  # the end of the open part, as the reader got it
    state: SplitState = START


NOTHING = Before()


class View:
    """One part's text. `source` places are counted from the start of the text that was split."""

    def __init__(self, part: Part, earlier: str, stretches: Sequence[Stretch], is_open: bool) -> None:
        self.part, self.is_open, self._stretches = part, is_open, stretches
        self.text = "".join([earlier, *(each.text for each in stretches)])
        self._starts = list(accumulate((len(each.text) for each in stretches), initial=len(earlier)))

    @property
    def source_end(self) -> int:
        return self._stretches[-1].start + len(self._stretches[-1].source) if self._stretches else 0

    def place_of(self, source_at: int, with_added: bool = False) -> int:
        """How much of the text comes from the source before this place. An opening quote may have been added there."""
        count = bisect_right(self._stretches, source_at - (not with_added), key=lambda each: each.start)
        if not count:
            return self._starts[0]
        last = self._stretches[count - 1]
        return self._starts[count - 1] + last.text_before(source_at - last.start)

    def source_of(self, at: int) -> tuple[int, int]:
        """The start and the end of the source for the text's character `at`."""
        if at < self._starts[0]:
            return at - self._starts[0], at - self._starts[0] + 1
        index = bisect_right(self._starts, at) - 1
        return self._stretches[index].source_of(at - self._starts[index])

    def is_raw_at(self, at: int) -> bool:
        return at >= self._starts[0] and self._stretches[bisect_right(self._starts, at) - 1].is_raw

    def find(self, find: Find, since: int, source_length: int) -> list[tuple[Span, int]]:
        """The spans in the source, each with its start in this part's text."""
        spans = []
        for span in find(self.text, self.place_of(since)):
            if not self.is_open and not span.is_match:
                continue
            start = self.source_of(span.start)[0]
            end = source_length if span.status is Status.OPENING else self.source_of(span.end - 1)[1]
            status = span.status if self.is_open else Status.CERTAIN
            spans.append((span._replace(start=start, end=end, status=status), span.start))
        return spans


class Views:
    """The parts of a text that follows `before`."""

    def __init__(self, syntax: Syntax, text: str, before: Before) -> None:
        self._before, self.length = before, len(text)
        self._stretches, self.state = split(syntax, text, before.state)
        self.decided = self._views(self._stretches, self.state)
        self.unread_from = len(text) - len(self.state.unread)
        self.if_ended: View | None = None
        """The last part as it would be if the text ended here, where that adds to it what began like a marker."""
        rest, ended = split(syntax, "", self.state, has_ended=True) if self.state.unread else ([], self.state)
        if rest and rest[-1].part.kind in ("content", "reasoning"):
            rest = [each._replace(start=each.start + len(text)) for each in rest]
            self.if_ended = self._views(self._stretches + rest, ended)[-1]

    def as_before(self, length: int) -> Before:
        """For the text that follows. It keeps about `length` characters."""
        is_open = self.decided and self.decided[-1].is_open
        return Before(end_of(self.decided[-1].text, length) if is_open else "", self.state)

    def _views(self, stretches: list[Stretch], state: SplitState) -> list[View]:
        earlier = self._before.state.part
        groups = {earlier: list[Stretch]()} if earlier else {}
        groups |= {part: list(group) for part, group in groupby(stretches, lambda each: each.part)}
        return [
            View(part, self._before.text if part == earlier else "", group, part == state.part)
            for part, group in groups.items()
        ]
