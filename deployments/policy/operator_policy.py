"""The policy in force: that of the list files, `user_config` and the policy file together."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.inline import INLINE_SOURCE, read_inline
from decoding.rules.files.joining import whole_policy
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_file import read_named_list
from decoding.rules.files.reader import read_blocklist, read_bytes
from decoding.rules.policy import Policy
from deployments.audit.changes import ChangeTrail
from deployments.policy.policy_source import PolicySource
from deployments.policy.sources import LastGood, ListFileSource, ListSource, Recall, Source, recall_nothing
from deployments.policy.watch import WatchedFile, attempt
from deployments.settings import PolicySettings


class OperatorPolicy:
    """`policy` is replaced whole, so reading it never waits for a load."""

    def __init__(
        self,
        settings: PolicySettings,
        has_token: Callable[[int], bool],
        clock: Callable[[], float] = time.monotonic,
        recall: Recall = recall_nothing,
        trail: ChangeTrail | None = None,
    ) -> None:
        """Raises if a source is broken and no replica has had good rules from it."""

        def open_list(path: Path, options: ReadOptions, in_policy: bool = True) -> ListFileSource:
            read = read_named_list if in_policy else read_blocklist
            file = WatchedFile(path, clock, lambda path: read(path, options, has_token))
            return ListFileSource(f"{path} {options} {in_policy}", recall, file, settings.removal_delay)

        self._settings, self._has_token, self._trail = settings, has_token, trail
        self._files = [open_list(path, settings.read_options, False) for path in dict.fromkeys(settings.blocklist)]
        self._inline = ListSource(INLINE_SOURCE, recall)
        self._rules: PolicySource | None = None
        if settings.policy:
            self._rules = PolicySource(recall, WatchedFile(settings.policy, clock, read_bytes), settings, open_list)
        if errors := _lines(source.error for source in self._sources if not source.good):
            raise BlocklistError(errors)
        self._joined: object = None
        self._joining = threading.Lock()  # `poll` and `set_inline` run on different threads.
        self._join()

    @property
    def last_good(self) -> list[LastGood[Any]]:
        return [source.good for source in self._sources if source.good]

    @property
    def has_inline(self) -> bool:
        return self._inline.good is not None

    @property
    def error(self) -> str | None:
        return _lines(source.error for source in self._sources)

    @property
    def warning(self) -> str | None:
        return _lines(good.warning for good in self.last_good)

    @property
    def waiting(self) -> str | None:
        return _lines(source.waiting for source in self._sources)

    def set_inline(self, config: object) -> None:
        """A config may have no `user_config`, but leaving it out never lifts entries that are in force."""
        if config is None and not self._inline.in_force:
            config = {"phrases": []}
        outcome = attempt(INLINE_SOURCE, lambda: read_inline(config, self._settings.match_accents, self._has_token))
        self._inline.take(outcome, INLINE_SOURCE, time.time())
        self._join()
        if isinstance(outcome, BlocklistError):
            raise outcome

    def poll(self) -> None:
        """Reloads what has changed. Never raises."""
        for source in self._files:
            source.poll()
        if self._rules:
            self._rules.poll()
        self._join()

    @property
    def _sources(self) -> list[Source[Any]]:
        listed: list[Source[Any]] = [*self._files, self._inline]
        return [*listed, self._rules, *self._rules.lists] if self._rules else listed

    def _join(self) -> None:
        with self._joining:
            lists = [source.in_force for source in (*self._files, self._inline)]
            file, written = (self._rules.in_force, self._rules.written) if self._rules else (Policy(), Policy())
            if (joined := (lists, file, written, written.keys)) != self._joined:
                self.policy = whole_policy(lists, self._settings.match, self._settings.on_block, file)
                listed = self.policy.rules[: len(self.policy.rules) - len(file.rules)]
                if self._trail:
                    self._trail.note_policy(replace(written, rules=listed + written.rules), self.policy)
            self._joined = joined
            if self._trail:
                self._trail.note_error(self.error)


def _lines(messages: Iterable[str | None]) -> str | None:
    return "\n".join(dict.fromkeys(filter(None, messages))) or None
