"""The sources of the operator's rules. Each keeps in force what it last read without a fault.

A file that is half written can look like a whole one. So what it adds takes effect at once, and what it drops stays in
force until it has been unchanged for `removal_delay` seconds.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist, BlocklistError
from decoding.rules.files.reader import ListFile
from deployments.messages import SourceStamp
from deployments.policy.watch import WatchedFile

logger = logging.getLogger("ray.serve.policy")  # Each tokenizer replica switches it off, so that faults show once.

T = TypeVar("T")


class LastGood(NamedTuple, Generic[T]):
    content: T
    stamp: SourceStamp
    warning: str | None = None  # it has dropped most of the entries that the source had before


Recall = Callable[[str], LastGood[Any] | None]
"""Gives what other replicas last read from the source of this name."""


def recall_nothing(name: str) -> None:
    return None


class Source(Generic[T]):
    def __init__(self, name: str, recall: Recall) -> None:
        self.name = name
        self.good: LastGood[T] | None = recall(name)
        self.error: str | None = None
        self.waiting: str | None = None  # says what the file has dropped that is still in force
        self._warnings: Sequence[str] = ()

    def _fail(self, error: BlocklistError) -> None:
        if self.good and str(error) != self.error:
            logger.error("The last good rules stay in force. %s", error)
        self.error = str(error)

    def _accept(self, content: T, stamp: SourceStamp, shrunk: str | None, warnings: Sequence[str]) -> None:
        if self.good and self.good.stamp.digest == stamp.digest:
            shrunk = self.good.warning
        elif shrunk:
            logger.warning("Blocklist: %s", shrunk)
        for warning in warnings:
            if warning not in self._warnings:
                logger.warning("Blocklist: %s", warning)
        self._warnings = warnings
        if (good := LastGood(content, stamp, shrunk)) != self.good:  # A replica saves each new one for the others.
            self.good = good


class ListSource(Source[Blocklist]):
    _whole: Blocklist | None = None  # while removals wait, the list as it was before them

    @property
    def in_force(self) -> Blocklist:
        return self.good.content if self.good else EMPTY_BLOCKLIST

    def take(self, outcome: ListFile | BlocklistError, place: str, written: float, keeps_dropped: bool = False) -> int:
        """Returns how many entries are in force that the outcome lacks."""
        if isinstance(outcome, BlocklistError):
            self._fail(outcome)
            return 0
        before, latest = self.in_force, outcome.blocklist
        kept = count_dropped([before], [latest]) if keeps_dropped else 0
        content = Blocklist.of(latest.phrases + before.phrases, latest.token_ids + before.token_ids) if kept else latest
        content, whole = before if content.digest == before.digest else content, self._whole or before
        stamp = SourceStamp(self.name, latest.digest, written)
        self._accept(content, stamp, shrink_warning(place, [whole], [latest]), outcome.warnings)
        self.error, self._whole = None, whole if kept else None
        return kept


class ListFileSource(ListSource):
    def __init__(self, name: str, recall: Recall, file: WatchedFile[ListFile], removal_delay: float) -> None:
        super().__init__(name, recall)
        self._file, self._delay = file, removal_delay
        self.was_whole = self.good is not None  # If not, it is new and may still be being written for the first time.
        self._update()

    def poll(self) -> bool:
        """Returns whether anything may have changed."""
        if is_due := self._file.poll() or bool(self.waiting and self._file.has_rested(self._delay)):
            self._update()
        self.was_whole = self.was_whole or self._file.has_rested(self._delay)
        return is_due

    def _update(self) -> None:
        file = self._file
        kept = self.take(file.outcome, str(file.path), file.written, not file.has_rested(self._delay))
        self.waiting = waiting_note(file, f"removed entries ({kept:,})", self._delay) if kept else None


def waiting_note(file: WatchedFile[Any], what: str, delay: float) -> str:
    return f"{file.path}: {what} stay in force until the file has been unchanged for {delay:g} s"


def count_dropped(before: Iterable[Blocklist], after: Sequence[Blocklist]) -> int:
    unchanged = {each.digest for each in after}
    dropped = {entry for each in before if each.digest not in unchanged for entry in _entries(each)}
    return len(dropped and dropped.difference(*map(_entries, after)))


def shrink_warning(place: str, before: Sequence[Blocklist], after: Sequence[Blocklist]) -> str | None:
    """A file that was cut short for good can still be a valid list."""
    dropped = count_dropped(before, after)
    if not dropped or 2 * dropped <= (had := sum(len(list(_entries(each))) for each in before)):
        return None
    return f"{place}: the last change dropped {dropped:,} of its {had:,} entries; check that this was meant"


def _entries(blocklist: Blocklist) -> Iterable[str | int]:
    return chain(blocklist.phrases, blocklist.token_ids, blocklist.patterns, blocklist.kinds)
