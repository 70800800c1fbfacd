"""Guards text that no sampler wrote, such as a user's message or a file. It takes the same guard as a reply does."""

from collections.abc import Iterable, Iterator, Sequence
from threading import Lock

from cachetools import LRUCache

from decoding.guard.guard import Guard, Release
from decoding.guard.scanner import Scanner
from decoding.matching.search import ListSearch
from decoding.matching.spans import PartName
from decoding.rules.blocklist import Blocklist
from decoding.rules.rule import Hit, Rule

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
        lead: str = "",
    ) -> Guard:
        """For one text, which is that part of a chat."""
        own = [(rule, self[rule.blocklist]) for rule in rules if rule.applies_to(part, tool)]
        every = Scanner(own, lead, in_json=in_json or part == "arguments", part=part)
        operator, request = every.only(lambda rule: rule.is_operators), every.only(lambda rule: not rule.is_operators)
        return Guard(operator, request, only_finds=only_finds)


def fed(guard: Guard, text: str) -> Release:
    """As `guard.feed`, for a text of any length."""
    if len(text) <= PIECE:
        return guard.feed(text)
    return joined(map(guard.feed, _pieces(text)))


def _pieces(text: str) -> Iterator[str]:
    """A piece is searched again if its end is held back, which is rare after a comma or a line."""
    start = 0
    while start < len(text):
        end = max(text.rfind(each, start + PIECE // 2, start + PIECE) for each in ",\n") + 1 or start + PIECE
        yield text[start:end]
        start = end


def guarded(guard: Guard, text: str) -> Release:
    release = fed(guard, text)
    return release if release.is_stopped else joined([release, guard.finish()])


def joined(releases: Iterable[Release]) -> Release:
    """Reads no further than the release at which a rule stops the text."""
    texts, hits, is_stopped = [], list[Hit](), False
    for text, found, is_stopped in releases:
        texts.append(text)
        hits += found
        if is_stopped:
            break
    return Release("".join(texts), tuple(hits), is_stopped)
