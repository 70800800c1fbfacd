"""The policy in force: the last good policy file, beside the operator's list."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from decoding.rules.blocklist import Blocklist, BlocklistError
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_file import read_policy
from decoding.rules.files.reader import ListFile, UnreadableFileError, read_blocklist
from decoding.rules.policy import EMPTY_POLICY, Policy
from deployments.messages import SourceStamp
from deployments.policy.operator_list import OperatorList
from deployments.policy.sources import LastGood, Recall, entries_of, recall_nothing, shrink_warning
from deployments.policy.watch import FileWatch
from deployments.settings import Settings

logger = logging.getLogger("ray.serve")

POLICY_SOURCE = "policy file"
NO_FILE = Policy()


class _Read(NamedTuple):
    file: Policy
    lists: dict[Path, Blocklist]  # of the files that it names

    def parts(self, name: str) -> dict[str, set[str | int]]:
        """The entries of each file and of each rule, and all of them together."""
        rules = {f"{name}, rule `{rule.name}`": entries_of(rule.blocklist) for rule in self.file.rules}
        files = {str(path): entries_of(blocklist) for path, blocklist in self.lists.items()}
        return files | rules | {name: set().union(*rules.values())}


class OperatorPolicy:
    """`policy` and `error` are replaced whole, so reading them never waits for a load."""

    def __init__(
        self,
        settings: Settings,
        has_token: Callable[[int], bool],
        clock: Callable[[], float] = time.monotonic,
        recall: Recall = recall_nothing,
    ) -> None:
        """Raises if a source is broken and no replica has had good rules from it."""
        self._settings, self._has_token, self._clock = settings, has_token, clock
        self._list = OperatorList(settings.blocklist, settings.read_options, has_token, clock, recall)
        self._good: LastGood[_Read] | None = recall(POLICY_SOURCE) if settings.policy else None
        self._file_error: str | None = None
        self._watches: dict[Path, FileWatch] = {}
        self._combined: tuple[object, object, Policy] = (None, None, EMPTY_POLICY)
        self._combining = threading.Lock()
        if settings.policy:
            outcome = self._try_reading(settings.policy)
            if isinstance(outcome, BlocklistError) and not self._good:
                raise outcome
            self._record(settings.policy, outcome)
        self._combine()

    @property
    def policy(self) -> Policy:
        return self._combined[2]

    @property
    def last_good(self) -> list[LastGood[Any]]:
        return [*self._list.last_good, *([self._good] if self._good else [])]

    @property
    def has_inline(self) -> bool:
        return self._list.has_inline

    @property
    def error(self) -> str | None:
        return "\n".join(filter(None, (self._list.error, self._file_error))) or None

    @property
    def warning(self) -> str | None:
        return "\n".join(good.warning for good in self.last_good if good.warning) or None

    def set_inline(self, config: object) -> None:
        try:
            self._list.set_inline(config)
        finally:
            self._combine()

    def poll(self) -> None:
        """Reloads what has changed and come to rest. Never raises."""
        self._list.poll()
        due = [watch.is_due() for watch in self._watches.values()]
        if self._settings.policy and any(due) and all(watch.is_still for watch in self._watches.values()):
            outcome = self._try_reading(self._settings.policy)
            if all([watch.confirm_read() for watch in self._watches.values()]):  # noqa: C419  # Each must be asked.
                self._record(self._settings.policy, outcome)
        self._combine()

    def _try_reading(self, path: Path) -> _Read | BlocklistError:
        try:
            return self._read(path)
        except BlocklistError as error:
            return error
        except Exception as error:  # No file may end the watching. The error's own text could quote an entry.
            return BlocklistError(f"{path}: reading failed ({type(error).__name__}); try `bridle check` on it")

    def _read(self, path: Path) -> _Read:
        """Afterwards the policy is watched, with every file that this reading came to."""
        known, self._watches = self._watches, {}
        lists = {}

        def watch(file: Path) -> None:
            self._watches[file] = known.get(file) or FileWatch(file, self._clock)
            if self._watches[file].is_special:
                raise BlocklistError(f"{file}: this is a folder, pipe or device; give the path of a file")

        def read_list(file: Path, options: ReadOptions) -> ListFile:
            watch(file)
            listed = read_blocklist(file, options, self._has_token)
            lists[file] = listed.blocklist
            return listed

        watch(path)
        return _Read(read_policy(path, self._settings.match_accents, read_list), lists)

    def _record(self, path: Path, outcome: _Read | BlocklistError) -> None:
        if isinstance(outcome, _Read):
            self._accept(path, outcome)
            return
        if isinstance(outcome, UnreadableFileError):
            self._watches[path].read_again_later()
        if str(outcome) != self._file_error:
            logger.error("The last good policy stays in force. %s", outcome)
        self._file_error = str(outcome)

    def _accept(self, path: Path, read: _Read) -> None:
        before, file = self._good, read.file
        digest = Policy.of(rules=file.rules, tenants=file.tenants).digest
        if before and before.stamp.digest == digest:
            shrunk = before.warning
        elif shrunk := before and _shrink_warning(str(path), before.content, read):
            logger.warning("Policy: %s", shrunk)
        for warning in file.warnings:
            if not before or warning not in before.content.file.warnings:
                logger.warning("Policy: %s", warning)
        stamp = SourceStamp(POLICY_SOURCE, digest, max(watch.written for watch in self._watches.values()))
        self._good, self._file_error = LastGood(read, stamp, shrunk), None

    def _combine(self) -> None:
        with self._combining:  # `poll` and `set_inline` run on different threads.
            listed, file = self._list.blocklist, self._good.content.file if self._good else NO_FILE
            if listed is not self._combined[0] or file is not self._combined[1]:
                match = self._settings.match
                matched = listed if match == "words" else Blocklist.of(listed.phrases, listed.token_ids, match=match)
                self._combined = listed, file, Policy.of(matched, file.rules, file.tenants)


def _shrink_warning(name: str, before: _Read, after: _Read) -> str | None:
    """Names the smallest part that has shrunk. An entry that has only moved to another rule is not dropped."""
    remaining = after.parts(name)[name]
    return next(filter(None, (shrink_warning(*part, remaining) for part in before.parts(name).items())), None)
