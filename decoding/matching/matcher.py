"""What the mask needs of a list, whatever its entries are."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from decoding.arrays import Ids


class Finishers(NamedTuple):
    """Tokens that would complete a match."""

    ids: Ids
    # How many folded characters back the match began: 0 in the unfinished character, None in the token itself.
    depth: int | None = None


class Matcher(Protocol):
    token_ids: Ids  # masked everywhere

    @property
    def reach(self) -> int:
        """How many folded characters of the text can matter. 0 if the list holds only token ids."""

    def finishers(self, folded: str, pending: bytes) -> Iterable[Finishers]:
        """Every token in which a match would end, if the text stopped there."""

    def opening_depths(self, folded: str) -> Iterable[int]:
        """How far back each match that more text could complete would have begun."""

    def ends_in(self, folded: str, added: str) -> bool:
        """Whether a match ends in `added`, which is not yet folded."""
