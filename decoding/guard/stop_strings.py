"""Finds a request's stop strings, and their beginnings, in growing text."""

from collections.abc import Sequence


def find_stop(text: str, since: int, stops: Sequence[str]) -> int | None:
    """Where the first stop string that ends after `since` begins."""
    starts = (text.find(stop, max(since - len(stop) + 1, 0)) for stop in stops)
    return min((start for start in starts if start >= 0), default=None)


def before_any_stop(text: str, since: int, stops: Sequence[str]) -> int:
    """The length of the text that no stop string ending after `since` can cut off, whatever comes next."""
    found = find_stop(text, since, stops)
    return min([len(text) if found is None else found, *(_unfinished(stop, text) for stop in stops)])


def _unfinished(stop: str, text: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
