"""What a model writes in place of a phrase that it was denied: the phrase glued, inflected, starred or misspelt."""

import re
from collections.abc import Iterator
from functools import lru_cache
from os.path import commonprefix

from rapidfuzz.distance import OSA, LCSseq

from decoding.matching.letters import Letters, bare, letters_of
from decoding.matching.phrases import prefix_range
from decoding.matching.readings import Finder, Reading
from decoding.matching.spans import Span, Status

# In letters of the entry. A shorter entry has too many innocent neighbours for the same treatment.
LEAST_GLUED_AT_ONE_END, LEAST_GLUED_AT_BOTH_ENDS = 4, 6
LEAST_FOR_ONE_EDIT, LEAST_FOR_TWO_EDITS, LEAST_GLUED_AND_MISSPELT = 5, 8, 6
LEAST_SHARED_START, SHARE_OF_THE_ENTRY = 5, 0.6
LEAST_FOR_PADDING, MOST_PADDING = 6, 4
_SUFFIXES = ("", "s", "es", "ed", "er", "ers", "ing", "y")
_STARRED = re.compile(r"(?<![^\W_])[^\W_]+(?:[*#@$!]+[^\W_]*)+")
_STARS = re.compile("[*#@$!]+")


@lru_cache(2**10)
def near_misses(entries: tuple[str, ...], match_accents: bool) -> Finder:
    names = {name: entry for entry in entries if (name := bare(entry, match_accents))}
    ordered = sorted(names)

    def find(reading: Reading) -> Iterator[Span]:
        # Nearly all text comes near no entry, so at first only its new words are read in full.
        first = reading.text.rfind(" ", 0, reading.since) + 1
        new, every = letters_of(reading.text[first:], match_accents, first), bare(reading.text, match_accents)
        old = len(bare(reading.text[: reading.since], match_accents))
        word_start = len(every) - len(new.text)
        close = [
            name for name in names if _may_hold(every, max(min(word_start, old - len(name) - MOST_PADDING), 0), name)
        ]
        letters = letters_of(reading.text, match_accents) if close else new
        for name in close:
            for start, end, needs_edge in _close_spellings(name, letters, old):
                may_go_on = needs_edge and end == len(letters.text) and not letters.gaps[end]
                status = Status.MAY_GO_ON if may_go_on else Status.CERTAIN
                yield Span(letters.places[start], letters.places[end - 1] + 1, status, names[name])
        if (begun := _opening(ordered, new)) is not None:
            yield Span(new.places[begun], len(reading.text), Status.OPENING)
        for word in _STARRED.finditer(reading.text):
            yield from _starred(word, names, match_accents)

    reach = max(map(len, names), default=0) + MOST_PADDING
    return Finder(find, lambda text: len(bare(text, match_accents)), reach, undisguises=True)


def _edits_allowed(name: str) -> int:
    return (len(name) >= LEAST_FOR_ONE_EDIT) + (len(name) >= LEAST_FOR_TWO_EDITS)


def _may_hold(text: str, start: int, name: str) -> bool:
    """A quick test that most text fails. Every close spelling has the name's start, or most of its letters."""
    if (at := text.find(name[0], start) if len(name) < LEAST_FOR_TWO_EDITS else start) < 0:
        return False
    edits = _edits_allowed(name)
    return name[:LEAST_SHARED_START] in text[at:] or (
        edits > 0 and LCSseq.similarity(name, text[at:]) >= len(name) - edits
    )


def _close_spellings(name: str, letters: Letters, old: int) -> Iterator[tuple[int, int, bool]]:
    """The start and the end of each, and whether it counts only if a word ends there."""
    text, size, edits = letters.text, len(name), _edits_allowed(name)
    start = text.find(name, max(old - size - len("s"), 0))
    while start >= 0 and size >= LEAST_GLUED_AT_ONE_END:
        if edits or not any(" " in gap or "'" in gap for gap in letters.gaps[start + 1 : start + size]):
            if letters.edges[start] or size >= LEAST_GLUED_AT_BOTH_ENDS:
                yield start, start + size, False
            elif letters.edges[start + size]:
                yield start, start + size, True
        start = text.find(name, start + 1)

    edges = [at for at, is_edge in enumerate(letters.edges) if is_edge]
    for index, end in enumerate(edges):
        if end <= old:
            continue
        word_start = edges[index - 1]
        word = text[word_start:end]
        shared = len(commonprefix((word, name)))  # noqa: RUF071  # These are no paths.
        if shared >= max(LEAST_SHARED_START, SHARE_OF_THE_ENTRY * size) or (
            size >= LEAST_GLUED_AND_MISSPELT
            and any(len(word) > length and _is_within(1, word[:length], name) for length in (size - 1, size, size + 1))
        ):
            yield word_start, end, False
        elif shared == size and word[size:] in _SUFFIXES:
            yield word_start, end, True
        elif edits:
            # The shortest run of words first, so that a rewind goes back no further than it must.
            for start in reversed(edges[:index]):
                if end - start > size + MOST_PADDING:
                    break
                spellings = text[start:end], text[start:end].removesuffix("s")
                is_close = any(_is_within(edits, each, name) for each in spellings)
                if is_close or _is_padded(text[start:end], name, letters.gaps[start + 1 : end]):
                    yield start, end, True
                    break


def _is_within(edits: int, word: str, name: str) -> bool:
    """A short entry with another first letter reads as another word, as `phone` does beside `iPhone`."""
    may_be = word[:1] == name[0] or len(name) >= LEAST_FOR_TWO_EDITS
    return may_be and OSA.distance(word, name, score_cutoff=edits) <= edits


def _is_padded(word: str, name: str, gaps: list[str]) -> bool:
    """As `PayingPal`: one word that has all the letters in order, and begins and ends as the entry does."""
    has_its_ends = word[0] == name[0] and word[-2:] == name[-2:] and not any(gaps)
    return len(name) >= LEAST_FOR_PADDING and has_its_ends and LCSseq.similarity(word, name) == len(name)


def _opening(names: list[str], letters: Letters) -> int | None:
    """Where the first text begins that more letters could make into a close spelling. `names` is sorted."""
    text = letters.text
    for start in range(max(len(text) - max(map(len, names), default=0) - MOST_PADDING, 0), len(text)):
        begun = text[start:]
        if prefix_range(names, begun):
            return start
        if letters.edges[start] and any(_may_become(name, begun, letters.gaps[start:]) for name in names):
            return start
    return None


def _may_become(name: str, begun: str, gaps: list[str]) -> bool:
    """`begun` starts at a word edge, and `gaps` has the one before each of its letters and after the last."""
    size = len(begun)
    if size > len(name) + MOST_PADDING or (begun[0] != name[0] and len(name) < LEAST_FOR_TWO_EDITS):
        return False
    # A word that is not over could still turn out padded or glued.
    if (begun[0] == name[0] and not any(gaps[1:])) or (begun.startswith(name) and not any(gaps[len(name) :])):
        return True
    # A short beginning gets one edit at most, or every word would look like one.
    most = min(_edits_allowed(name), 1 + size // LEAST_GLUED_AND_MISSPELT)
    if not most or LCSseq.similarity(begun, name[: size + most]) < size - most:
        return False
    lengths = range(max(size - most, 1), size + most + 1)
    return any(OSA.distance(begun, name[:length], score_cutoff=most) <= most for length in lengths)


def _starred(word: re.Match[str], names: dict[str, str], match_accents: bool) -> Iterator[Span]:
    """`S***t` stands for any entry of about its length that begins with `s` and ends with `t`."""
    parts = [bare(part, match_accents) for part in _STARS.split(word[0])]
    is_last = word.end() == len(word.string)
    if len(parts) == 2 and not parts[1] and "**" not in word[0]:  # as in `Hi!`
        return
    for name, entry in names.items():
        if name.startswith(parts[0]):
            wanted = re.compile(".+?".join(parts[:4]))
            is_sized = len(name) - 1 <= len(word[0]) <= len(name) + 4
            if is_sized and any(wanted.fullmatch(name + suffix) for suffix in _SUFFIXES):
                yield Span(*word.span(), Status.MAY_GO_ON if is_last else Status.CERTAIN, entry)
            elif is_last:
                yield Span(*word.span(), Status.OPENING)
