"""A text as its folded letters and digits, with the gaps and the word edges between them."""

import re
from bisect import bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from decoding.matching.folding import fold, is_letter_or_digit, traits_after, traits_before

HYPHEN, MARKUP = "-", "*"
_GAP_MARKS = dict.fromkeys("-\u2010\u2011\u2013_", HYPHEN) | dict.fromkeys("*~`", MARKUP)
# A change of case, or between letters and digits, is a word edge.
_LOWER, _UPPER, _CASELESS, _DIGIT = range(4)
_WORD_AFTER_SPACES, _LONGEST_CACHED = re.compile(r" *[^ ]+| +"), 24
_ASCII_STRETCH, _MOST_CACHED_WORDS = re.compile(r"[A-Z]*[a-z]+|[A-Z]+|\d+"), 2**15
_LAST_WORDS = 4
_ASCII_GAPS = bytes(code for code in range(128) if not chr(code).isalnum())


class Letters(NamedTuple):
    text: str
    places: list[int]  # of each letter in the original
    gaps: list[str]  # before each letter, and after the last
    edges: list[bool]  # whether a word ends or begins before each letter, and after the last


def letters_of(text: str, match_accents: bool, at: int = 0) -> Letters:
    """Places count from `at`. A stream's last words are searched at every step, so each is read once and looked up."""
    letters, places, gaps, edges = "", list[int](), [""], list[bool]()
    for word in _WORD_AFTER_SPACES.findall(text):
        read = (_cached if len(word) <= _LONGEST_CACHED else _read)(word, match_accents)
        letters += read.text
        places += map(at.__add__, read.places)
        gaps[-1:] = gaps[-1] + read.gaps[0], *read.gaps[1:]
        edges += read.edges[:-1]
        at += len(word)
    return Letters(letters, places, gaps, [*edges, True])


def _read(text: str, match_accents: bool) -> Letters:
    letters, places, gaps, edges = [], [], [], []
    gap, last_kind, last_traits = "", _CASELESS, 0
    for at, character in enumerate(text):
        for folded, kind, joins_before, joins_after in _pieces(character, match_accents):
            if kind is None:
                gap += folded
                continue
            changes = (last_kind == _LOWER and kind == _UPPER) or (last_kind == _DIGIT) != (kind == _DIGIT)
            edges.append(bool(gap) or changes or not last_traits & joins_before)
            letters.append(folded)
            places.append(at)
            gaps.append(gap)
            gap, last_kind, last_traits = "", kind, joins_after
    return Letters("".join(letters), places, [*gaps, gap], [*edges, True])


_cached = lru_cache(2**12)(_read)


class _Stretches(dict[str, tuple[str, ...]]):
    """From a word to its letters, cut at each edge. It fills as words are met."""

    def __init__(self, match_accents: bool) -> None:
        self._match_accents = match_accents

    def __missing__(self, word: str) -> tuple[str, ...]:
        if word.isascii() and word.isprintable():
            stretches = tuple(map(str.lower, _ASCII_STRETCH.findall(word)))
        else:
            text, _, _, edges = _read(word, self._match_accents)
            stretches = tuple(text[start:end] for start, end in pairwise(at for at, edge in enumerate(edges) if edge))
        if len(self) >= _MOST_CACHED_WORDS:
            self.clear()
        if len(word) <= _LONGEST_CACHED:
            self[word] = stretches
        return stretches


_STRETCHES = {match_accents: _Stretches(match_accents) for match_accents in (False, True)}


class Outline:
    """Only a text's letters and edges, which take a tenth of the time of `letters_of`, and rule out most of a text."""

    def __init__(self, text: str, match_accents: bool) -> None:
        self._source, self._match_accents = text, match_accents
        self._words = text.replace("\n", " ").split(" ")
        self._read = list(map(_STRETCHES[match_accents].__getitem__, self._words))
        stretches = list(chain.from_iterable(self._read))
        self.text, self.edges = "".join(stretches), list(accumulate(map(len, stretches), initial=0))

    def is_edge(self, at: int) -> bool:
        return self.edges[bisect_right(self.edges, at) - 1] == at

    def place_near_the_end(self, at: int) -> int | None:
        """Of this letter in the source. It is None where only `around` could tell that quickly."""
        left, end = len(self.text) - at, len(self._source)
        for word in self._words[: -_LAST_WORDS - 1 : -1]:
            if len(word) > _LONGEST_CACHED:
                break
            places = _cached(word, self._match_accents).places
            if left <= len(places):
                return end - len(word) + places[-left]
            left, end = left - len(places), end - len(word) - 1
        return None

    def around(self, start: int, end: int) -> tuple[Letters, int]:
        """The words that hold these letters, with the gaps before and after, and the number of their first letter."""
        counts, places = self._totals
        first = bisect_right(counts, bisect_right(self.edges, start - 1) - 1) - 1 if start else 0
        last = min(bisect_right(counts, bisect_right(self.edges, end) - 1), len(self._words))
        last = len(self._words) if counts[last] == counts[-1] else last
        origin = places[first] + first
        letters = letters_of(self._source[origin : places[last] + last], self._match_accents, origin)
        return letters, self.edges[counts[first]]

    @cached_property
    def _totals(self) -> tuple[list[int], list[int]]:
        """Of the stretches and of the characters before each word."""
        return list(accumulate(map(len, self._read), initial=0)), list(accumulate(map(len, self._words), initial=0))


def bare(text: str, match_accents: bool) -> str:
    """`letters_of(text).text`, but faster."""
    if text.isascii():
        return text.encode().translate(None, _ASCII_GAPS).decode().lower()
    folded = fold(text, match_accents).replace(" ", "")
    return folded if folded.isalpha() else "".join(filter(_is_letter, folded))


_is_letter = lru_cache(2**16)(is_letter_or_digit)


@lru_cache(2**16)
def _pieces(character: str, match_accents: bool) -> tuple[tuple[str, int | None, int, int], ...]:
    """Each character of its fold, with its kind (None in a gap) and its traits towards either neighbour."""
    if character in _GAP_MARKS:
        return ((_GAP_MARKS[character], None, 0, 0),)
    kind = _UPPER if character.isupper() else _LOWER if character.islower() else _CASELESS
    return tuple(
        (folded, _DIGIT if folded.isdecimal() else kind, traits_after(folded), traits_before(folded))
        if _is_letter(folded)
        else (folded, None, 0, 0)
        for folded in fold(character, match_accents)
    )
