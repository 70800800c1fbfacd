"""Searches a text for several rules at once, and says which rule found what."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache
from typing import NamedTuple
from unicodedata import east_asian_width

from decoding.matching.json_strings import as_written_at, scan_strings, with_whole_escape
from decoding.matching.search import ListSearch
from decoding.matching.spans import Span, Status
from decoding.rules.rule import Hit, Rule

LEAST_TELLING_LETTERS = 4
"""From this many letters on, the beginning of a phrase gives the phrase away, as `Star` does for `Starbucks`.

A Chinese, Japanese or Korean character counts as two.
"""

LETTERLESS_REPLACEMENT = "[…]"
"""What `auto` writes where its replacement is itself blocked, as `[redacted]` is by `red*`."""


class Finding(NamedTuple):
    span: Span
    rule: Rule

    @property
    def is_certain(self) -> bool:
        return self.span.status is Status.CERTAIN

    @property
    def is_opening(self) -> bool:
        return self.span.status is Status.OPENING

    @property
    def hit(self) -> Hit:
        """As steering reports it. The guard reports a match that it redacts."""
        return Hit(self.rule.name, "rewind" if self.rule.rewinds else self.rule.action, self.span.entry)

    def is_telling(self, text: str, end: int) -> bool:
        """Whether a reply that was cut off at `end` would give away too much of this possible match."""
        if self.rule.action in ("report", "mask"):
            return False
        letters = sum(
            1 + (east_asian_width(each) == "W") for each in text[max(self.span.start, 0) : end] if each.isalnum()
        )
        return self.span.source == "pattern" or letters >= LEAST_TELLING_LETTERS

    def counted_from(self, origin: int) -> "Finding":
        """The part of the finding that lies after `origin`, with its places counted from there."""
        span = self.span
        return Finding(span._replace(start=max(span.start - origin, 0), end=span.end - origin), self.rule)


def settled(findings: Iterable[Finding]) -> list[Finding]:
    """The findings as they stand if no more text comes."""
    return [Finding(span._replace(status=Status.CERTAIN), rule) for span, rule in findings if span.is_match]


class Scanner:
    """Remembers its searches, since steering and the guard ask about the same texts."""

    def __init__(self, rules: Sequence[tuple[Rule, ListSearch]] = (), lead: str = "", in_json: bool = False) -> None:
        """`lead` is the end of a prompt that can begin a match. `in_json` keeps matches within JSON's strings."""
        self.rules = [(rule, search) for rule, search in rules if search.reads_text]
        self.lead, self.in_json = lead, in_json
        blocking = [search for rule, search in self.rules if rule.action != "report"]
        self._is_blocked = cache(lambda replacement: any(search.matches(replacement) for search in blocking))
        self._found: dict[tuple[ListSearch, str, int], list[Span]] = {}

    def __bool__(self) -> bool:
        return bool(self.rules)

    def only(self, is_wanted: Callable[[Rule], bool]) -> "Scanner":
        """A scanner for some of the rules, which shares this one's memory."""
        narrowed = copy(self)
        narrowed.rules = [each for each in self.rules if is_wanted(each[0])]
        return narrowed

    def forget(self) -> None:
        self._found.clear()

    def scan(self, text: str, since: int) -> list[Finding]:
        """Every match that ends after `since`, and every place where more text could complete one."""
        return [
            Finding(span, self._as_written(rule, text, span))
            for rule, search in self.rules
            for span in self._spans(search, text, since)
        ]

    def _spans(self, search: ListSearch, text: str, since: int) -> list[Span]:
        if (spans := self._found.get((search, text, since))) is None:
            if self.in_json:
                spans = scan_strings(search, text, since, self.lead)
            else:
                spans = [with_whole_escape(span, text) for span in search.scan(text, since, self.lead)]
            self._found[search, text, since] = spans
        return spans

    def _as_written(self, rule: Rule, text: str, span: Span) -> Rule:
        if rule.action == "auto" and span.is_match and self._is_blocked(rule.replacement):
            rule = rule._replace(replacement=LETTERLESS_REPLACEMENT)
        return rule._replace(replacement=as_written_at(rule.replacement, text, span.start)) if self.in_json else rule
