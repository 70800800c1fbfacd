"""A text as its folded letters and digits, with the gaps and the word edges between them."""

import re
from functools import lru_cache
from typing import NamedTuple

from decoding.matching.folding import fold, is_letter_or_digit, traits_after, traits_before

HYPHEN, MARKUP = "-", "*"
_GAP_MARKS = dict.fromkeys("-\u2010\u2011\u2013_", HYPHEN) | dict.fromkeys("*~`", MARKUP)
# A change of case, or between letters and digits, is a word edge.
_LOWER, _UPPER, _CASELESS, _DIGIT = range(4)
_WORD_AFTER_SPACES, _LONGEST_CACHED = re.compile(r" *[^ ]+| +"), 24


class Letters(NamedTuple):
    text: str
    places: list[int]  # of each letter in the original
    gaps: list[str]  # before each letter, and after the last
    edges: list[bool]  # whether a word ends or begins before each letter, and after the last


def letters_of(text: str, match_accents: bool) -> Letters:
    """A stream's last words are searched again at every step, so each word is read once and then looked up."""
    letters, places, gaps, edges, at = "", list[int](), [""], list[bool](), 0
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


def bare(text: str, match_accents: bool) -> str:
    """`letters_of(text).text`, but faster."""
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
