"""Finds a request's stop strings, and their beginnings, in growing text."""

from collections.abc import Sequence


def find_stops(text: str, since: int, stops: Sequence[str]) -> list[int]:
    """Where each stop string that ends after `since` begins, in order."""
    starts = []
    for stop in stops:
        start = max(since - len(stop) + 1, 0)
        while (start := text.find(stop, start)) >= 0:
            starts.append(start)
            start += 1
    return sorted(starts)


def before_any_stop(text: str, since: int, stops: Sequence[str]) -> int:
    """The length of the text that no stop string ending after `since` can cut off, whatever comes next."""
    return min([len(text), *find_stops(text, since, stops), *(_unfinished(stop, text) for stop in stops)])


def _unfinished(stop: str, text: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
