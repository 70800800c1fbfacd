"""The policy in force: the last good policy file, beside the operator's list."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from decoding.blocklist import Blocklist, BlocklistError
from decoding.lists.options import ReadOptions
from decoding.lists.policy_file import PolicyFile, read_policy
from decoding.lists.reader import ListFile, UnreadableFileError, read_blocklist
from decoding.policy import EMPTY_POLICY, Policy
from deployments.model.operator_list import OperatorList
from deployments.settings import Settings
from deployments.watch import FileWatch

logger = logging.getLogger("ray.serve")


class OperatorPolicy:
    """`policy` and `error` are replaced whole, so reading them never waits for a load."""

    def __init__(
        self, settings: Settings, has_token: Callable[[int], bool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._settings, self._has_token, self._clock = settings, has_token, clock
        self._list = OperatorList(settings.blocklist, settings.read_options, has_token, clock)
        self._file = PolicyFile()
        self._file_error: str | None = None
        self._watches: dict[Path, FileWatch] = {}
        self._combined: tuple[object, object, Policy] = (None, None, EMPTY_POLICY)
        if settings.policy:
            self._accept(self._read(settings.policy))
        self._combine()

    @property
    def policy(self) -> Policy:
        return self._combined[2]

    @property
    def error(self) -> str | None:
        return "\n".join(filter(None, (self._list.error, self._file_error))) or None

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
            self._reload(self._settings.policy)
        self._combine()

    def _reload(self, path: Path) -> None:
        outcome: PolicyFile | BlocklistError
        try:
            outcome = self._read(path)
        except BlocklistError as error:
            outcome = error
        except Exception as error:  # No file may end the watching. The error's own text could quote an entry.
            outcome = BlocklistError(f"{path}: reading failed ({type(error).__name__}); try `bridle check` on it")
        if not all([watch.confirm_read() for watch in self._watches.values()]):  # noqa: C419  # Each must be asked.
            return
        if isinstance(outcome, PolicyFile):
            self._accept(outcome)
            return
        if isinstance(outcome, UnreadableFileError):
            self._watches[path].read_again_later()
        if str(outcome) != self._file_error:
            logger.error("The last good policy stays in force. %s", outcome)
        self._file_error = str(outcome)

    def _read(self, path: Path) -> PolicyFile:
        """Afterwards the policy is watched, with every file that this reading came to."""
        known, self._watches = self._watches, {}

        def watch(file: Path) -> None:
            self._watches[file] = known.get(file) or FileWatch(file, self._clock)
            if self._watches[file].is_special:
                raise BlocklistError(f"{file}: this is a folder, pipe or device; give the path of a file")

        def read_list(file: Path, options: ReadOptions) -> ListFile:
            watch(file)
            return read_blocklist(file, options, self._has_token)

        watch(path)
        return read_policy(path, self._settings.match_accents, read_list)

    def _accept(self, file: PolicyFile) -> None:
        for warning in file.warnings:
            if warning not in self._file.warnings:
                logger.warning("Policy: %s", warning)
        self._file, self._file_error = file, None

    def _combine(self) -> None:
        listed, file = self._list.blocklist, self._file
        if listed is not self._combined[0] or file is not self._combined[1]:
            match = self._settings.match
            matched = listed if match == "words" else Blocklist.of(listed.phrases, listed.token_ids, match=match)
            self._combined = listed, file, Policy.of(matched, file.rules, file.tenants)
