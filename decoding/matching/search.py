"""Searches text for everything on one list. It needs no vocabulary, so `bridle check` runs it as the server does."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Self

from decoding.matching.forms import Forms
from decoding.matching.kinds.allowed import holds
from decoding.matching.kinds.search import KindSearch
from decoding.matching.letter_case import in_given_case
from decoding.matching.letters import bare
from decoding.matching.patterns import Pattern, allowed_patterns, patterns
from decoding.matching.protected import protected_text
from decoding.matching.readings import Finder
from decoding.matching.spans import Span, Status, excuse
from decoding.matching.words import Words
from decoding.rules.blocklist import Blocklist


class ListSearch:
    def __init__(self, blocklist: Blocklist, match_accents: bool) -> None:
        takes_forms = blocklist.match == "forms"
        self.forms = Forms(blocklist.phrases, match_accents) if takes_forms and blocklist.phrases else None
        self.words = Words(self.forms.marked if self.forms else blocklist.phrases, match_accents, takes_forms)
        self._finders: list[Finder | KindSearch] = [self.words.finder] if self.words.phrases else []
        if self.forms:
            self._finders.append(self.forms.finder)
        if blocklist.match_case:
            self._finders = [in_given_case(finder) for finder in self._finders if isinstance(finder, Finder)]
        self.match_case = blocklist.match_case
        self._kinds = {str(kind): kind for kind in blocklist.kinds}
        if blocklist.kinds:
            self._finders.append(KindSearch(blocklist.kinds, blocklist.allowed))
        if blocklist.patterns:
            self._finders.append(patterns(Pattern(each, blocklist.group) for each in blocklist.patterns))
        self._allowed: ListSearch | None = None
        if blocklist.allowed or blocklist.allowed_patterns:
            self._allowed = ListSearch(Blocklist.of(blocklist.allowed, match=blocklist.match), match_accents)
            self._allowed._finders += [allowed_patterns(blocklist.allowed_patterns)] * bool(blocklist.allowed_patterns)
        if blocklist.protected:
            pieces = (piece for text in blocklist.protected for piece in self._outside_allowed(text))
            self._finders.append(protected_text(pieces))

    @classmethod
    def narrowed(cls, blocklist: Blocklist, text: str, match_accents: bool) -> "ListSearch":
        """A search for one short text, which leaves out the phrases whose letters are not in it."""
        letters = bare(text, match_accents)
        phrases = tuple(phrase for phrase in blocklist.phrases if bare(phrase, match_accents) in letters)
        return cls(replace(blocklist, phrases=phrases), match_accents)

    def with_allowed_of(self, other: "ListSearch") -> Self:
        """A search that shares this one's phrases. It is not for kinds, which build in what is allowed."""
        changed = copy(self)
        changed._allowed = other._allowed
        return changed

    @property
    def reads_text(self) -> bool:
        return bool(self._finders)

    @property
    def has_exceptions(self) -> bool:
        return self._allowed is not None

    def scan(self, text: str, since: int = 0, lead: str = "") -> list[Span]:
        """Every match that ends after `since`, and every opening. `lead` is a prompt that can begin a match."""
        spans = dict.fromkeys(span for finder in self._finders for span in finder.scan(text, since, lead))
        return self.without_allowed(list(spans), text, since, lead)

    def without_allowed(self, spans: list[Span], text: str, since: int, lead: str) -> list[Span]:
        """Applies this list's allowed phrases to spans that were found in the text."""
        if not self._allowed or all(span.status is Status.OPENING for span in spans):
            return spans

        def may_excuse(cover: Span, span: Span) -> bool:
            """A phrase matches loosely, but `help@north-bank.example` is not `help@northbank.example`."""
            kind = self._kinds.get(span.entry or "") if span.source == "pattern" else None
            if kind is None or cover.entry is None or cover.source == "pattern":
                return True
            return holds(kind, cover.entry, (lead + text)[len(lead) + span.start : len(lead) + span.end])

        return excuse(spans, self._allowed.scan(text, since, lead), may_excuse)

    def matches(self, text: str) -> list[Span]:
        """In a whole text, in order."""
        found = (span for span in self.scan(text) if span.is_match and span.source != "context")
        return sorted(found, key=lambda span: span[:2])

    def _outside_allowed(self, text: str) -> Iterator[str]:
        """An allowed phrase in protected text counts towards no run of words, however short the phrase is."""
        done = 0
        for span in self._allowed.matches(text) if self._allowed else ():
            yield text[done : span.start]
            done = max(done, span.end)
        yield text[done:]
