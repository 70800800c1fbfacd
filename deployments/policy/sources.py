"""What is known of each source of the operator's rules, as it was when it was last read without a fault."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from decoding.rules.blocklist import Blocklist
from deployments.messages import SourceStamp

T = TypeVar("T")


class LastGood(NamedTuple, Generic[T]):
    content: T
    stamp: SourceStamp
    warning: str | None = None  # it has dropped most of the entries that the source had before


Recall = Callable[[str], LastGood[Any] | None]
"""Gives what other replicas last read from the source of this name."""


def recall_nothing(name: str) -> None:
    return None


def entries_of(blocklist: Blocklist) -> set[str | int]:
    return {*blocklist.phrases, *blocklist.token_ids, *blocklist.patterns, *blocklist.kinds}


def shrink_warning(name: str, before: set[str | int], after: set[str | int]) -> str | None:
    """A file that was cut short can still be a valid list."""
    dropped = len(before - after)
    if 2 * dropped <= len(before):
        return None
    return f"{name}: the last change dropped {dropped:,} of its {len(before):,} entries; check that this was meant"
