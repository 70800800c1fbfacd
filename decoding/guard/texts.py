"""Guards text that no sampler wrote, such as a user's message or a file. It takes the same guard as a reply does."""

from collections.abc import Iterable, Iterator, Sequence
from threading import Lock

from cachetools import LRUCache

from decoding.guard.guard import Guard, Release
from decoding.guard.scanner import Scanner
from decoding.matching.search import ListSearch
from decoding.matching.spans import PartName
from decoding.rules.blocklist import Blocklist
from decoding.rules.rule import Rule

PIECE = 8192
"""Characters that are judged at once. The matches of one piece are compared in pairs, so a piece is kept short."""

MOST_PHRASES_KEPT = 2_000_000


class Searches:
    """Compiles each list once. It is safe to share between threads."""

    def __init__(self, match_accents: bool = False) -> None:
        self._match_accents, self._lock = match_accents, Lock()
        self._kept: LRUCache[str, tuple[ListSearch, int]] = LRUCache(MOST_PHRASES_KEPT, lambda kept: kept[1])

    def __getitem__(self, blocklist: Blocklist) -> ListSearch:
        with self._lock:
            kept = self._kept.get(blocklist.digest)
        if kept is None:
            size = 1000 + len(blocklist.phrases) + sum(map(len, blocklist.protected)) // 5
            kept = ListSearch(blocklist, self._match_accents), min(size, MOST_PHRASES_KEPT)
            with self._lock:
                self._kept[blocklist.digest] = kept
        return kept[0]

    def guard(
        self,
        rules: Sequence[Rule],
        part: PartName = "content",
        tool: str = "",
        in_json: bool = False,
        only_finds: bool = False,
    ) -> Guard:
        """For one text, which is that part of a chat."""
        own = [(rule, self[rule.blocklist]) for rule in rules if rule.applies_to(part, tool)]
        every = Scanner(own, in_json=in_json or part == "arguments", part=part)
        operator, request = every.only(lambda rule: rule.is_operators), every.only(lambda rule: not rule.is_operators)
        return Guard(operator, request, only_finds=only_finds)


def releases(guard: Guard, chunks: Iterable[str]) -> Iterator[Release]:
    """Ends with the release at which a rule stops the text, if one does."""
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE):
            yield (release := guard.feed(chunk[start : start + PIECE]))
            if release.is_stopped:
                return
    yield guard.finish()


def guarded(guard: Guard, text: str) -> Release:
    each = list(releases(guard, [text]))
    return Release("".join(it.text for it in each), tuple(hit for it in each for hit in it.hits), each[-1].is_stopped)
