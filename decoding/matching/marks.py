"""A special token shows the reader nothing, so a mark stands for it in the model's text.

A mark is two lone surrogates, which neither a model nor a request can write.
"""

import re
from collections.abc import Callable, Sequence

from decoding.matching.spans import Span, Status

MARK = re.compile("[\ud900-\udbff][\udc00-\udfff]")
_HALF = re.compile("[\ud900-\udfff]")

Find = Callable[[str, int], list[Span]]
"""Gives a text's matches that end after a place in it, and its openings."""


def mark_of(number: int) -> str:
    return chr(0xD900 + number // 1024) + chr(0xDC00 + number % 1024)


def number_of(mark: str) -> int:
    return (ord(mark[0]) - 0xD900) * 1024 + ord(mark[1]) - 0xDC00


def has_marks(text: str) -> bool:
    return not text.isascii() and _HALF.search(text) is not None


def unmarked(text: str) -> str:
    return text if text.isascii() else _HALF.sub("", text)


def shown_places(text: str) -> Sequence[int]:
    """Where each character that is not part of a mark stands."""
    places, done = list[int](), 0
    for half in _HALF.finditer(text):
        places += range(done, half.start())
        done = half.end()
    return [*places, *range(done, len(text))]


def find_across_marks(find: Find, text: str, since: int) -> list[Span]:
    """A mark is a word edge, as in `final|Paris`. The reader sees no gap, so `sun|flower` is also one word."""
    if not has_marks(text):
        return find(text, since)
    places = shown_places(text)
    joined = [
        span._replace(
            start=span.start if span.start < 0 else places[span.start],
            end=len(text) if span.status is Status.OPENING else places[span.end - 1] + 1,
        )
        for span in find(unmarked(text), len(unmarked(text[:since])))
    ]
    apart = [span for span in find(_HALF.sub(" ", text), since) if not _splits_a_mark(text, span)]
    return list(dict.fromkeys(joined + apart))


def _splits_a_mark(text: str, span: Span) -> bool:
    """A pattern can match the spaces that stand in for a mark, and the reader never sees those."""
    first = text[span.start : span.start + 1] if span.start >= 0 else ""
    return span.is_match and has_marks(first + text[span.end - 1 : span.end])
