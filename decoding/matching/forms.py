"""What `match: forms` adds to `words`: plurals, and joined, split and spaced spellings. See tests/forms_rule.py."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from decoding.matching.budget import check_budget
from decoding.matching.letters import HYPHEN, MARKUP, Letters, Outline, bare, letters_of
from decoding.matching.phrases import PhraseSet
from decoding.matching.readings import Finder, Reading
from decoding.matching.spans import Span, Status
from decoding.rules.blocklist import Phrase, parse_entry, without_ellipsis

LEAST_FOR_A_PLURAL = 4
LEAST_SPACED_LETTERS = 3
MOST_INITIALS = 3
LEAST_GLUED_IN_A_TAG = 6  # as in `#walmartdeals`; a shorter entry begins too many other words
_SPLITS_ANYWHERE = frozenset({HYPHEN, MARKUP})
_SENTENCE_END = re.compile("[.!?].* ")
_SPACES_LETTERS = _SPLITS_ANYWHERE | {" ", "."}


class _Entry(NamedTuple):
    letters: Letters
    before: str  # marks that must touch the first letter, as in `.NET`
    after: str
    open_start: bool
    open_end: bool


class Forms:
    """Looks an entry up by its letters alone, and then checks the gaps between them."""

    def __init__(self, entries: Iterable[str], match_accents: bool) -> None:
        self._match_accents = match_accents
        self._entries: dict[str, tuple[str, ...]] = defaultdict(tuple)
        self.marked: list[str] = []
        """Entries with punctuation or symbols, which also need the `words` search."""
        phrases = []
        for entry in entries:
            phrase, open_start, open_end = parse_entry(entry, match_accents)
            if not (letters := bare(entry, match_accents)) or letters != phrase.replace(" ", ""):
                self.marked.append(entry)
            if letters:
                self._entries[letters] += (entry,)
                phrases.append(Phrase(letters, open_start, open_end))
        self._phrases = PhraseSet(phrases)
        marked = (entry for each in self._entries.values() for entry in each if not entry[0].isalnum())
        self._first_marks = {"", *(_parse(entry, match_accents).before for entry in marked)}
        self._begins_anywhere = bool(self._phrases.open_ends[False])
        reach = self._phrases.longest + len("es")
        self.finder = Finder(self._find, lambda text: len(bare(text, match_accents)), reach, undisguises=True)

    def _find(self, reading: Reading) -> Iterator[Span]:
        outline, reach = Outline(reading.text, self._match_accents), self.finder.reach
        stem_end = len(bare(reading.text[: reading.since], self._match_accents)) - len("es")
        letters, first = None, 0
        for start, (ends, is_open) in self._candidates(outline, stem_end):
            if not ends and len(self._first_marks) == 1 and (place := outline.place_near_the_end(start)) is not None:
                yield Span(place, len(reading.text), Status.OPENING)
                continue
            if not letters or first + len(letters.text) < min(start + reach + 1, len(outline.text)):
                letters, first = outline.around(start, start + 2 * reach)
            for end in ends:
                for written in self._entries[outline.text[start:end]]:
                    spans, may_grow = self._judge(written, reading.text, letters, start - first, end - first)
                    yield from spans
                    is_open |= may_grow
            if is_open:
                gap = letters.gaps[start - first]
                marks = max(size for size in range(len(gap) + 1) if gap[len(gap) - size :] in self._first_marks)
                yield Span(max(letters.places[start - first] - marks, 0), len(reading.text), Status.OPENING)

    def _candidates(self, outline: Outline, stem_end: int) -> list[tuple[int, tuple[list[int], bool]]]:
        """By letters alone: each start, the ends of its entries after `stem_end`, and whether more could follow."""
        text, phrases = outline.text, self._phrases
        starts = range(len(text)) if self._begins_anywhere else outline.edges[:-1]
        last = phrases.may_open(text, starts[bisect_left(starts, len(text) - phrases.longest) :])
        found = {at: (list[int](), True) for at in last if phrases.has_longer(text[at:], outline.is_edge(at))}
        for start, first_end in phrases.spelled(text, starts[bisect_left(starts, stem_end - phrases.longest) :]):
            at_edge = outline.is_edge(start)
            ends = [
                end
                for end in phrases.ends(text, start, max(stem_end, first_end - 1), at_edge)
                if outline.is_edge(end)
                or phrases.open_ends[at_edge][text[start:end]]
                or end - start >= LEAST_GLUED_IN_A_TAG
                or (end - start >= LEAST_FOR_A_PLURAL and text[end] in "es")
            ]
            if ends:
                found[start] = ends, start in found
        return sorted(found.items())

    def _judge(self, written: str, source: str, letters: Letters, start: int, end: int) -> tuple[list[Span], bool]:
        """The matches of an entry whose letters stand here, and whether more text could make one."""
        check_budget()
        entry, is_open = _parse(written, self._match_accents), False
        gaps, spelt = letters.gaps[start:end], [source[at] for at in letters.places[start:end]]
        fits = _has_fitting_gaps(entry.letters, gaps) and not _spans_sentences(entry.letters, gaps, spelt)
        if fits and _is_another_word(entry, written, gaps, spelt):
            following = letters.gaps[end] if end < len(letters.text) else None
            is_open = following is None and letters.gaps[end] in ("", ".")
            fits = following == "." or gaps[0].endswith(("#", "@", "/", "."))  # as in `att.com`
        if not (fits and _begins_well(entry, letters, start)):
            return [], is_open
        return list(_endings(entry, written, letters, start, end)), is_open or _awaits_its_ending(entry, letters, end)


@lru_cache(2**12)
def _parse(written: str, match_accents: bool) -> _Entry:
    _, open_start, open_end = parse_entry(written, match_accents)
    letters = letters_of(without_ellipsis(written), match_accents)
    before = letters.gaps[0].lstrip(" " + HYPHEN).removeprefix(MARKUP * open_start)
    after = letters.gaps[-1].rstrip(" " + HYPHEN).removesuffix(MARKUP * open_end)
    return _Entry(letters, before, after, open_start, open_end)


def _begins_well(entry: _Entry, text: Letters, start: int) -> bool:
    return text.gaps[start].endswith(entry.before) and (entry.open_start or text.edges[start])


def _has_fitting_gaps(entry: Letters, gaps: list[str]) -> bool:
    inner = [set(gap) for gap in gaps[1:]]
    if len(gaps) >= LEAST_SPACED_LETTERS and all(gap and gap <= _SPACES_LETTERS for gap in inner):
        return True
    for gap, own, is_edge in zip(inner, map(set, entry.gaps[1:]), entry.edges[1:], strict=False):
        takes_a_space = own & {" ", HYPHEN} or own & gap if own else is_edge
        if not gap <= _SPLITS_ANYWHERE | own | ({" "} if takes_a_space else set()):
            return False
    return True


def _spans_sentences(entry: Letters, gaps: list[str], spelt: list[str]) -> bool:
    """Whether a sentence ends inside the text where the entry has only a dot, as in `call us. Bank` for `U.S. Bank`."""
    return any(
        _SENTENCE_END.search(gaps[at]) and spelt[at - 1].islower() and spelt[at].isupper() and not gaps[at - 1]
        for at in range(2, len(gaps))
        if " " not in entry.gaps[at] or entry.gaps[at - 1]
    )


def _is_another_word(entry: _Entry, written: str, gaps: list[str], spelt: list[str]) -> bool:
    """Whether the entry without its marks reads as an ordinary word, as `us` does for `U.S.` and `were` for `we're`."""
    marks = set("".join(entry.letters.gaps[1:-1])) - _SPLITS_ANYWHERE - {" "}
    if not marks or any(gaps[1:]):
        return False
    return "'" in marks if written.islower() else len(spelt) <= MOST_INITIALS and "".join(spelt).islower()


def _plurals(entry: _Entry) -> tuple[str, ...]:
    if entry.after or len(entry.letters.text) < LEAST_FOR_A_PLURAL:
        return ()
    return ("s", "es") if entry.letters.text.endswith(("s", "x", "z", "ch", "sh")) else ("s",)


def _endings(entry: _Entry, written: str, text: Letters, start: int, stem_end: int) -> Iterator[Span]:
    is_in_a_tag = text.gaps[start].endswith(("#", "@")) and stem_end - start >= LEAST_GLUED_IN_A_TAG
    open_end = entry.open_end or is_in_a_tag
    for suffix in ("", *_plurals(entry)):
        end = stem_end + len(suffix)
        is_attached = text.text[stem_end:end] == suffix and not any(text.gaps[stem_end:end])
        if is_attached and text.gaps[end].startswith(entry.after) and (open_end or text.edges[end]):
            may_go_on = end == len(text.text) and not text.gaps[end] and not open_end
            first, last = max(text.places[start] - len(entry.before), 0), text.places[end - 1] + len(entry.after)
            yield Span(first, last + 1, Status.MAY_GO_ON if may_go_on else Status.CERTAIN, written)


def _awaits_its_ending(entry: _Entry, text: Letters, stem_end: int) -> bool:
    """Whether the text stops inside the entry's plural or its last marks."""
    rest, gap = text.text[stem_end:], text.gaps[-1]
    if entry.after:
        return not rest and entry.after.startswith(gap) and gap != entry.after
    return not gap and any(plural.startswith(rest) and plural != rest for plural in _plurals(entry))
