"""The ways in which a text is read: as it is, after its prompt, as a JSON parser would, and without disguises."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from decoding.matching.budget import check_budget
from decoding.matching.lookalikes import without_lookalikes
from decoding.matching.spans import Span, Status

_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_START_OF_ESCAPE = r"\\(?:u[0-9a-fA-F]{0,3})?"
_UNFINISHED = rf"(?:{_HIGH_SURROGATE}(?:{_START_OF_ESCAPE})?|{_START_OF_ESCAPE})\Z"
_ESCAPE = rf'{_HIGH_SURROGATE}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|\\u[0-9a-fA-F]{{4}}|\\["\\/bfnrt]'
_TAG = "</?(?:b|i|u|s|em|strong|span|mark|code|sub|sup|wbr)>"
_ESCAPES = re.compile(f"(?P<unfinished>{_UNFINISHED})|{_ESCAPE}")
_ESCAPES_AND_TAGS = re.compile(rf"(?P<unfinished>{_UNFINISHED}|</?[a-z]{{0,6}}\Z)|{_ESCAPE}|{_TAG}")
_LAST_TAGS = re.compile(rf"(?<=.)(?:{_TAG})+\Z")
_MARGIN = 12  # A window may begin inside an escape or a tag, which garbles this many characters at most.


class Reading(NamedTuple):
    """The end of a text, rewritten in one way."""

    text: str
    since: int
    origin: int  # where it begins in the output; negative in the prompt
    offsets: list[int] | None = None  # of each character before the rewriting, and of the end
    is_cut_short: bool = False  # an unfinished escape or tag was left off the end

    def place(self, at: int) -> int:
        return self.origin + (at if self.offsets is None else self.offsets[at])


class Finder(NamedTuple):
    """One way of matching. It sees a reading's text, and `scan` takes its spans back to the output."""

    find: Callable[[Reading], Iterable[Span]]
    measure: Callable[[str], int]  # a text's length in the units of `reach`
    reach: int  # the longest match
    undisguises: bool = False  # it also reads the text without HTML tags and look-alike letters

    def scan(self, text: str, since: int, lead: str) -> Iterator[Span]:
        for reading in self.readings(text, since, lead):
            if reading.is_cut_short:
                yield Span(reading.place(len(reading.text)), len(text), Status.OPENING)
            for span in self.find(reading):
                check_budget()
                start, end = reading.place(span.start), reading.place(span.end)
                if (
                    reading.offsets and self.undisguises and end > 0
                ):  # A match does not take in the tags that follow it.
                    end -= len(text[max(start, 0) : end]) - len(_LAST_TAGS.sub("", text[max(start, 0) : end]))
                if span.status is Status.OPENING or (reading.is_cut_short and span.status is not Status.CERTAIN):
                    yield Span(start, len(text), Status.OPENING, None, span.source)
                elif end > since:
                    yield span._replace(start=start, end=end)

    def readings(self, text: str, since: int, lead: str) -> Iterator[Reading]:
        for before in ("", lead) if lead else ("",):
            whole, old = before + text, len(before) + since
            start = self._window_start(whole, old)
            reading = Reading(whole[start:], old - start, start - len(before))
            yield reading
            if "\\" in reading.text:
                yield from _rewritten(reading, _ESCAPES)
            if self.undisguises and (plain_text := without_lookalikes(reading.text)) != reading.text:
                yield reading._replace(text=plain_text)
            if self.undisguises and ("<" in reading.text or "\\" in reading.text):
                for plain in _rewritten(reading, _ESCAPES_AND_TAGS):
                    yield plain._replace(text=without_lookalikes(plain.text))
            if start:  # The prompt is out of reach.
                return

    def _window_start(self, text: str, since: int) -> int:
        """Far enough back to hold any match that ends after `since`, however much padding it has."""
        wanted = self.reach + _MARGIN
        size = wanted + wanted // 2
        while size < since and self.measure(_without_markup(text[since - size : since])) < wanted:
            size *= 2
        start = max(since - size, 0)
        while start and text[start - 1] == "\\":
            start -= 1
        return start


def _without_markup(text: str) -> str:
    return _ESCAPES_AND_TAGS.sub("", text) if "\\" in text or "<" in text else text


def _rewritten(reading: Reading, markup: re.Pattern[str]) -> Iterator[Reading]:
    """With escapes decoded and tags removed. If the last one is unfinished, also without it."""
    pieces: list[str] = []
    offsets: list[int] = []
    done, unfinished = 0, 0
    for found in markup.finditer(reading.text):
        if found["unfinished"]:
            unfinished = len(found[0])
            break
        meaning = "" if found[0].startswith("<") else json.loads(f'"{found[0]}"')
        pieces += reading.text[done : found.start()], meaning
        offsets += range(done, found.start() + len(meaning))
        done = found.end()
    text = "".join(pieces) + reading.text[done:]
    offsets += range(done, len(reading.text) + 1)
    # A character is new if any part of its escape is.
    since = max(bisect_left(offsets, reading.since + 1) - 1, 0)
    yield Reading(text, since, reading.origin, offsets)
    if unfinished:
        yield Reading(text[:-unfinished], min(since, len(text) - unfinished), reading.origin, offsets, True)
