"""Searches growing text for kinds. Each candidate is judged on a bounded stretch of text, so the cost is linear."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module

from decoding.matching.kinds.allowed import AllowedValues
from decoding.matching.kinds.recogniser import Recogniser
from decoding.matching.readings import Finder, Reading
from decoding.matching.spans import Span, Status
from decoding.rules.blocklist import Kind

REACH = 200
FAR_REACH = 3000
"""Characters before a candidate that count as its context. A number looks far, for its column's header."""

_LONG_NUMBER = re.compile(r"\d(?:\D*\d){6}")
_INVISIBLE = re.compile(
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u20e3\u3164"
    "\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
)


class KindSearch:
    def __init__(self, kinds: Iterable[Kind], allowed: Iterable[str] = ()) -> None:
        # A kind is imported at its first use, since some bring a library and all compile their patterns.
        self._recognisers: dict[Kind, Recogniser] = {
            kind: import_module(f"{__package__}.{kind}").RECOGNISER for kind in kinds
        }
        self._allowed = AllowedValues(self._recognisers, allowed)
        self._near, self._far = (Finder(self._find, len, reach) for reach in (REACH, FAR_REACH))

    def scan(self, text: str, since: int, lead: str) -> Iterator[Span]:
        has_number = _LONG_NUMBER.search(text, since) or (not since and lead)
        return (self._far if has_number else self._near).scan(text, since, lead)

    def _find(self, reading: Reading) -> Iterator[Span]:
        # The guard sends no text that could begin a match, so only the prompt can have begun one before `since`.
        since = 0 if reading.origin < 0 and reading.place(reading.since) <= 0 else reading.since
        text, places = reading.text, reading.offsets or range(len(reading.text) + 1)
        yield from self._spans(text, since, places)
        # An invisible character can stand inside a match, or be all that parts one from its neighbour.
        if not text.isascii() and _INVISIBLE.search(text):
            kept = [at for at, character in enumerate(text) if not _INVISIBLE.match(character)]
            for span in self._spans(_INVISIBLE.sub("", text), bisect_left(kept, since), [places[at] for at in kept]):
                yield span._replace(start=kept[span.start], end=kept[span.end - 1] + 1)

    def _spans(self, text: str, since: int, places: Sequence[int]) -> Iterator[Span]:
        """`places` says where each character was before any rewriting. Reach is counted there, as the guard does."""
        for kind, (starts, extent, judge) in self._recognisers.items():
            done, status, reach = 0, Status.CERTAIN, REACH if kind in ("email", "secret") else FAR_REACH
            for start in starts(text, since):
                if start < done:
                    continue
                if (last := extent(text, start)) >= len(text) and status is Status.CERTAIN:
                    status = Status.MAY_GO_ON
                    yield Span(start, len(text), Status.OPENING, None, "pattern")
                before = text[bisect_left(places, places[start] - reach) : start]
                if verdict := judge(before, text[start : last + 1]):
                    end = start + verdict.length
                    if not self._allowed.has(kind, before, text[start:end]):
                        done = end
                        yield Span(start, end, status, kind, "pattern", verdict.is_by_context)
