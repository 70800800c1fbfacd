"""What a rule has found in a text."""

from collections.abc import Iterable
from typing import NamedTuple
from unicodedata import east_asian_width

from decoding.matching.spans import Span, Status
from decoding.rules.rule import Hit, Rule

LEAST_TELLING_LETTERS = 4
"""From this many letters on, the beginning of a phrase gives the phrase away, as `Star` does for `Starbucks`.

A Chinese, Japanese or Korean character counts as two.
"""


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
        return self.rule.hit("rewind" if self.rule.rewinds else self.rule.action, self.span.entry, self.span.part)

    def is_telling(self, text: str, end: int) -> bool:
        """Whether a reply that was cut off at `end` would give away too much of this possible match."""
        if self.rule.action in ("report", "mask"):
            return False
        return self.span.source == "pattern" or self.letters_before(text, end) >= LEAST_TELLING_LETTERS

    def letters_before(self, text: str, end: int) -> int:
        return sum(
            1 + (east_asian_width(each) == "W") for each in text[max(self.span.start, 0) : end] if each.isalnum()
        )

    def counted_from(self, origin: int) -> "Finding":
        """The part of the finding that lies after `origin`, with its places counted from there."""
        span = self.span
        return Finding(Span(max(span.start - origin, 0), span.end - origin, *span[2:]), self.rule)


def settled(findings: Iterable[Finding]) -> list[Finding]:
    """The findings as they stand if no more text comes."""
    return [Finding(span._replace(status=Status.CERTAIN), rule) for span, rule in findings if span.is_match]
