"""What the mask and the gate need of a list, whatever its entries are.

In each method, `text` is a row's output so far, and `lead` is the end of its prompt if that can begin a match.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from decoding.arrays import Ids
from decoding.matching.spans import Span


class Matcher(Protocol):
    token_ids: Ids  # masked everywhere

    takes_forms: bool

    @property
    def reads_text(self) -> bool:
        """False for a list of token ids alone."""

    def scan(self, text: str, since: int, lead: str) -> list[Span]:
        """Every match that ends after `since`, and every opening. This is exact, and the promise rests on it."""

    def finishers(self, text: str, pending: bytes, lead: str) -> Iterable[Ids]:
        """The tokens of the whole vocabulary that would complete a phrase as it is written."""

    def suspects(self, text: str, lead: str, tokens: Sequence[int]) -> Iterable[int]:
        """Those of `tokens` that might complete another form of a phrase, and so are worth a scan."""

    def without_allowed(self, spans: list[Span], text: str, since: int, lead: str) -> list[Span]:
        """Applies this list's allowed phrases to spans that were found elsewhere."""
