"""The operator's list: the union of the last good list of each file and of `user_config`."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist, BlocklistError
from decoding.rules.files.entries import MOST_PHRASES
from decoding.rules.files.inline import INLINE_SOURCE, read_inline
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.reader import ListFile, UnreadableFileError, read_blocklist
from deployments.messages import SourceStamp
from deployments.policy.sources import LastGood, Recall, entries_of, recall_nothing, shrink_warning
from deployments.policy.watch import FileWatch

logger = logging.getLogger("ray.serve")


@dataclass(eq=False)
class _Source:
    name: str
    good: LastGood[Blocklist] | None
    waiting: LastGood[Blocklist] | None = None  # valid, but with no room yet under the limit
    error: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def in_force(self) -> Blocklist:
        return self.good.content if self.good else EMPTY_BLOCKLIST


class OperatorList:
    """Thread-safe. `blocklist` and `error` are replaced whole, so reading them never waits for a load."""

    def __init__(
        self,
        paths: Sequence[Path],
        options: ReadOptions,
        has_token: Callable[[int], bool],
        clock: Callable[[], float] = time.monotonic,
        recall: Recall = recall_nothing,
    ) -> None:
        """Raises if a file is broken and no replica has had a good list from it."""
        self.error: str | None = None
        self._options = options
        self._has_token = has_token
        self._files = {FileWatch(path, clock): _Source(str(path), recall(str(path))) for path in dict.fromkeys(paths)}
        self._inline = _Source(INLINE_SOURCE, recall(INLINE_SOURCE))
        self._sources = [*self._files.values(), self._inline]
        self.blocklist = _union(source.in_force for source in self._sources)
        self._logged_errors: list[str] = []
        self._polling = threading.Lock()
        self._updating = threading.Lock()
        for watch, source in self._files.items():
            self._record(source, self._read(watch), watch.written)
        self._admit_waiting_lists()
        if errors := [source.error for source in self._sources if source.error and not source.good]:
            raise BlocklistError("\n".join(errors))
        self._report_errors()

    @property
    def last_good(self) -> list[LastGood[Blocklist]]:
        return [source.good for source in self._sources if source.good]

    @property
    def has_inline(self) -> bool:
        return self._inline.good is not None

    def poll(self) -> None:
        """Reloads each file that has changed and come to rest. Never raises."""
        with self._polling:
            outcomes = {}
            for watch, source in self._files.items():
                if watch.is_due():
                    outcome = self._read(watch)
                    if watch.confirm_read():
                        outcomes[source] = outcome, watch.written
                    if isinstance(outcome, UnreadableFileError):
                        watch.read_again_later()
            if outcomes:
                self._update(outcomes)

    def set_inline(self, config: object) -> None:
        """A config may have no `user_config`, but leaving it out never lifts entries that are in force."""
        outcome: ListFile | BlocklistError
        if config is None and not self._inline.in_force:
            config = {"phrases": []}
        try:
            outcome = read_inline(config, self._options.match_accents, self._has_token)
        except BlocklistError as error:
            outcome = error
        self._update({self._inline: (outcome, time.time())})
        if problem := self._inline.error:
            raise BlocklistError(problem)

    def _read(self, watch: FileWatch) -> ListFile | BlocklistError:
        if watch.is_special:
            return BlocklistError(f"{watch.path}: this is a folder, pipe or device; give the path of a list file")
        try:
            return read_blocklist(watch.path, self._options, self._has_token)
        except BlocklistError as error:
            return error
        except Exception as error:  # No file may end the watching. The error's own text could quote an entry.
            return BlocklistError(f"{watch.path}: reading failed ({type(error).__name__}); try `bridle check` on it")

    def _update(self, outcomes: dict[_Source, tuple[ListFile | BlocklistError, float]]) -> None:
        with self._updating:
            for source, (outcome, written) in outcomes.items():
                self._record(source, outcome, written)
            self._admit_waiting_lists()
            self._report_errors()

    def _report_errors(self) -> None:
        errors = [source.error for source in self._sources if source.error]
        for error in errors:
            if error not in self._logged_errors:
                logger.error("The last good blocklist stays in force. %s", error)
        self._logged_errors = errors
        self.error = "\n".join(errors) or None

    def _record(self, source: _Source, outcome: ListFile | BlocklistError, written: float) -> None:
        source.waiting = None
        if isinstance(outcome, BlocklistError):
            source.error = str(outcome)
            return
        for warning in outcome.warnings:
            if warning not in source.warnings:
                logger.warning("Blocklist: %s", warning)
        source.error, source.warnings = None, outcome.warnings
        stamp = SourceStamp(source.name, outcome.blocklist.digest, written)
        if source.good and source.good.stamp.digest == stamp.digest:
            source.good = source.good._replace(stamp=stamp)
        else:
            shrunk = shrink_warning(source.name, entries_of(source.in_force), entries_of(outcome.blocklist))
            source.waiting = LastGood(outcome.blocklist, stamp, shrunk)

    def _admit_waiting_lists(self) -> None:
        waiting = {source: source.waiting.content for source in self._sources if source.waiting}
        admitted = waiting if self._fits(waiting) else self._those_that_fit(waiting)
        for source in waiting:
            source.error = (
                f"{source.name}: with this list, all sources together pass the limit of {MOST_PHRASES:,} phrases; "
                "shorten one of them"
            )
        for source in admitted:
            source.good, source.waiting, source.error = source.waiting, None, None
            if source.good and source.good.warning:
                logger.warning("Blocklist: %s", source.good.warning)
        if admitted:
            union = _union(source.in_force for source in self._sources)
            if union.digest != self.blocklist.digest:
                self.blocklist = union

    def _those_that_fit(self, waiting: dict[_Source, Blocklist]) -> dict[_Source, Blocklist]:
        admitted: dict[_Source, Blocklist] = {}
        # Lists that shrink go first, since they make room.
        for source in sorted(waiting, key=lambda source: len(waiting[source].phrases) - len(source.in_force.phrases)):
            if self._fits(admitted | {source: waiting[source]}):
                admitted[source] = waiting[source]
        return admitted

    def _fits(self, changes: dict[_Source, Blocklist]) -> bool:
        lists = [changes.get(source, source.in_force).phrases for source in self._sources]
        return sum(map(len, lists)) <= MOST_PHRASES or len(set().union(*lists)) <= MOST_PHRASES


def _union(blocklists: Iterable[Blocklist]) -> Blocklist:
    filled = [blocklist for blocklist in blocklists if blocklist]
    if len(filled) == 1:
        return filled[0]
    return Blocklist.of(
        (phrase for blocklist in filled for phrase in blocklist.phrases),
        (token_id for blocklist in filled for token_id in blocklist.token_ids),
    )
