"""`match: words`: a phrase matches its own whole words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from decoding.matching.folding import fold, is_word_edge, origins, traits_before
from decoding.matching.phrases import PhraseSet
from decoding.matching.readings import Finder, Reading
from decoding.matching.spans import Span, Status
from decoding.rules.blocklist import parse_entry


class Words:
    def __init__(self, entries: Iterable[str], match_accents: bool, undisguises: bool = False) -> None:
        self._match_accents = match_accents
        parsed = {entry: parse_entry(entry, match_accents) for entry in entries}
        self.phrases = PhraseSet(parsed.values())
        self._entries: dict[str, tuple[str, ...]] = defaultdict(tuple)
        for entry, phrase in parsed.items():
            self._entries[phrase.text] += (entry,)
        self.finder = Finder(self._find, lambda text: len(fold(text, match_accents)), self.phrases.longest, undisguises)

    def _find(self, reading: Reading) -> Iterator[Span]:
        folded = fold(reading.text, self._match_accents)
        old = len(fold(reading.text[: reading.since], self._match_accents))
        matches = list(self.phrases.matches(folded, old, self.phrases.openings(folded[:old])))
        openings = self.phrases.openings(folded)
        if not matches and not openings:
            return
        is_plain = len(folded) == len(reading.text) and reading.text.isascii()
        places = range(len(folded)) if is_plain else origins(reading.text, self._match_accents)
        for opening in openings[:1]:
            yield Span(places[-len(opening.text)], len(reading.text), Status.OPENING)
        for start, end in matches:
            for entry in self._entries[folded[start:end]]:
                _, open_start, open_end = parse_entry(entry, self._match_accents)
                if (open_start or is_word_edge(folded, start)) and (open_end or is_word_edge(folded, end)):
                    may_go_on = end == len(folded) and not open_end and traits_before(folded[-1])
                    status = Status.MAY_GO_ON if may_go_on else Status.CERTAIN
                    yield Span(places[start], places[end - 1] + 1, status, entry)
