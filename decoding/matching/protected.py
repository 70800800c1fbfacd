"""Protected text: a reply may not repeat eight of its words in a row, whatever stands between them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

import regex

from decoding.matching.folding import fold, origins
from decoding.matching.readings import Finder, Reading
from decoding.matching.spans import Span, Status

WORDS_IN_A_ROW = 8
# Where a script has no spaces, each character counts as a word. An apostrophe does not end one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{Nd}}]--[{_UNSPACED}]]"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|{_LETTER}+(?:'{_LETTER}+)*", regex.V1)


def words_of(text: str) -> list[str]:
    return _WORD.findall(fold(text))


def protected_text(texts: Iterable[str]) -> Finder:
    each_words = [words_of(text) for text in texts]
    runs = sorted(
        {
            " ".join(words[at : at + WORDS_IN_A_ROW])
            for words in each_words
            for at in range(len(words) + 1 - WORDS_IN_A_ROW)
        }
    )

    def first_from(start: str) -> str:
        at = bisect_left(runs, start)
        return runs[at] if at < len(runs) else ""

    def find(reading: Reading) -> Iterator[Span]:
        folded, old = fold(reading.text), len(fold(reading.text[: reading.since]))
        found = list(_WORD.finditer(folded))
        words = [word[0] for word in found]
        may_go_on = bool(found) and folded[found[-1].end() :] in ("", "'")
        spans = []
        for first in range(len(words)):
            last = first + WORDS_IN_A_ROW - 1
            run, is_last = " ".join(words[first : last + 1]), last >= len(words) - 1
            if last < len(words) and found[last].end() > old and first_from(run) == run:
                spans.append((first, last, Status.MAY_GO_ON if is_last and may_go_on else Status.CERTAIN))
            elif is_last and first_from(begun := run if may_go_on else run + " ").startswith(begun):
                spans.append((first, len(words) - 1, Status.OPENING))
                break
        places = origins(reading.text) if spans else []
        for first, last, status in spans:
            yield Span(places[found[first].start()], places[found[last].end() - 1] + 1, status, None, "protected")

    # Its reach is counted in letters, since any amount of punctuation may stand between two words.
    return Finder(find, lambda text: sum(map(str.isalnum, text)), max(map(len, runs), default=0))
