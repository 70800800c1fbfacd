"""Finds a list's phrases, and their beginnings, in folded text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from os.path import commonprefix
from typing import NamedTuple

from decoding.matching.budget import check_budget
from decoding.matching.folding import is_word_edge
from decoding.rules.blocklist import Phrase

_HEAD = 5  # A set of each phrase's first characters rules out most places in a text with one look-up.
_LONG = 8  # Few searches get this far into a phrase, so only those need to look at the clock.
_ANY_START = re.compile("[^ ]")
_POSSIBLE_WORD_START = re.compile("[^a-z ]|(?<![a-z])[a-z]")


class Opening(NamedTuple):
    """An end of the text that more text could make into a phrase."""

    text: str
    at_edge: bool  # it begins at a word edge


def prefix_range(ordered: Sequence[str], prefix: str) -> range:
    """Where the strings that begin with `prefix` lie in a sorted list."""
    first = bisect_left(ordered, prefix)
    if first == len(ordered) or not ordered[first].startswith(prefix):
        return range(0)
    return range(first, bisect_right(ordered, prefix, first, key=lambda text: text[: len(prefix)]))


def _without_extensions(ordered: Sequence[str]) -> list[str]:
    """The strings of a sorted list that do not begin with another of them."""
    kept: list[str] = []
    for text in ordered:
        if not (kept and text.startswith(kept[-1])):
            kept.append(text)
    return kept


class PhraseSet:
    """Sorted lists and no automaton, so a list compiles in about the time that folding it takes."""

    def __init__(self, entries: Iterable[Phrase]) -> None:
        # By whether a match begins at a word edge: the phrases that count there, and whether their end is open.
        self.open_ends: dict[bool, dict[str, bool]] = {True: {}, False: {}}
        for phrase, open_start, open_end in entries:
            for at_edge in (True, False) if open_start else (True,):
                self.open_ends[at_edge][phrase] = open_end or self.open_ends[at_edge].get(phrase, False)
        self._ordered = {at_edge: sorted(phrases) for at_edge, phrases in self.open_ends.items()}
        self._heads = {phrase[:_HEAD] for phrase in self._ordered[True]}
        self._least = min(map(len, self._heads), default=_HEAD)
        self._short_heads = {head[: self._least] for head in self._heads if len(head) < _HEAD}
        self._shortest = _without_extensions(self._ordered[True])
        self._starts = _ANY_START if self._ordered[False] else _POSSIBLE_WORD_START
        self.longest = max(map(len, self._ordered[True]), default=0)

    def __len__(self) -> int:
        return len(self._ordered[True])

    def openings(self, text: str) -> list[Opening]:
        """Longest first."""
        starts = map(re.Match.start, self._starts.finditer(text, max(0, len(text) - self.longest + 1)))
        found = (Opening(text[start:], is_word_edge(text, start)) for start in self.may_open(text, starts))
        return [each for each in found if self.has_longer(*each)]

    def may_open(self, text: str, starts: Iterable[int]) -> list[int]:
        """Rules out most of the places from which the rest of the text is not the beginning of a phrase."""
        heads, last = self._heads, len(text) - _HEAD
        return [start for start in starts if start > last or text[start : start + _HEAD] in heads]

    def spelled(self, text: str, starts: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Those of the places at which a phrase begins, word edges aside, each with the end of the shortest."""
        heads, short, least, shortest = self._heads, self._short_heads, self._least, self._shortest
        for at in [at for at in starts if text[at : at + _HEAD] in heads or (short and text[at : at + least] in short)]:
            after = bisect_right(shortest, text[at : at + self.longest])
            if after and text.startswith(shortest[after - 1], at):
                yield at, at + len(shortest[after - 1])

    def endings(self, opening: Opening, tokens: Sequence[str], lead: str = "") -> Iterator[tuple[str, bool]]:
        """What would finish a phrase that begins so, and whether a word may go on after it.

        It yields only the endings with which, after `lead`, one of the sorted `tokens` begins, and skips the rest.
        """
        ordered, open_ends = self._ordered[opening.at_edge], self.open_ends[opening.at_edge]
        index, end = bisect_right(ordered, opening.text), prefix_range(ordered, opening.text).stop
        while index < end:
            ending = lead + ordered[index][len(opening.text) :]
            at = bisect_left(tokens, ending)
            if at == len(tokens) or not tokens[at].startswith(lead):
                return
            shared = len(commonprefix((ending, tokens[at])))  # noqa: RUF071  # These are no paths.
            if shared == len(ending):
                yield ending, open_ends[ordered[index]]
                index += 1
            else:
                index = bisect_left(ordered, opening.text + tokens[at][len(lead) : shared + 1], index + 1, end)

    def ends(self, text: str, start: int, old: int, at_edge: bool) -> Iterator[int]:
        """Each place after `old` at which the text from `start` on spells a phrase, whatever follows it."""
        for end in range(max(start, old) + 1, len(text) + 1):
            if (end - start) % _LONG == 0:
                check_budget()
            if text[start:end] in self.open_ends[at_edge]:
                yield end
            if not self.has_longer(text[start:end], at_edge):
                return

    def matches(self, text: str, old: int, openings: Iterable[Opening]) -> Iterator[tuple[int, int]]:
        """The start and the end of each phrase that ends after `old`. `openings` are those of `text[:old]`."""
        begun = [old - len(opening.text) for opening in openings]
        for start, first_end in self.spelled(text, (*begun, *map(re.Match.start, self._starts.finditer(text, old)))):
            at_edge = is_word_edge(text, start)
            for end in self.ends(text, start, max(old, first_end - 1), at_edge):
                if self.open_ends[at_edge][text[start:end]] or is_word_edge(text, end):
                    yield start, end

    def has_longer(self, prefix: str, at_edge: bool) -> bool:
        ordered = self._ordered[at_edge]
        after = bisect_right(ordered, prefix)
        return after < len(ordered) and ordered[after].startswith(prefix)
