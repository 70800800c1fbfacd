"""The policy file as a source of rules. Each list file that it names is a source of its own."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.options import ReadOptions
from decoding.rules.files.policy_file import parse_policy
from decoding.rules.files.reader import ListFile
from decoding.rules.policy import Policy
from decoding.rules.rule import Rule
from deployments.messages import SourceStamp
from deployments.policy.sources import ListFileSource, Recall, Source, count_dropped, shrink_warning, waiting_note
from deployments.policy.watch import WatchedFile, attempt
from deployments.settings import PolicySettings

OpenList = Callable[[Path, ReadOptions], ListFileSource]


class PolicyRead(NamedTuple):
    data: bytes  # Kept so that its lists go on updating while the file is broken.
    policy: Policy
    kept: tuple[Rule, ...] = ()  # earlier rules that this version drops or changes


class PolicySource(Source[PolicyRead]):
    def __init__(self, recall: Recall, file: WatchedFile[bytes], settings: PolicySettings, open_list: OpenList) -> None:
        super().__init__("policy file", recall)
        self.lists: list[ListFileSource] = []  # those that the last good version names
        self._opened: dict[tuple[Path, ReadOptions], ListFileSource] = {}
        self._file, self._settings, self._open_list = file, settings, open_list
        self._update()
        self._lift_if_rested()

    @property
    def in_force(self) -> Policy:
        _, policy, kept = self.good.content if self.good else PolicyRead(b"", Policy())
        return Policy(policy.rules + kept, policy.tenants)

    @property
    def written(self) -> Policy:
        return self.good.content.policy if self.good else Policy()

    def poll(self) -> None:
        changes = [self._file.poll(), *(each.poll() for each in self._opened.values())]
        if any(changes):
            self._update()
        self._lift_if_rested()

    def _update(self) -> None:
        outcome = self._file.outcome
        error = outcome if isinstance(outcome, BlocklistError) else self._take(outcome, self._file.written)
        if error is None:
            self.error = None
            return
        self._fail(error)
        if self.good:
            self._take(self.good.content.data, self.good.stamp.written)

    def _take(self, data: bytes, written: float) -> BlocklistError | None:
        path, named = self._file.path, []

        def read_list(file: Path, options: ReadOptions) -> ListFile:
            if (file, options) not in self._opened:
                self._opened[file, options] = self._open_list(file, options)
            named.append(source := self._opened[file, options])
            if not source.good:
                raise BlocklistError(source.error)
            return ListFile(source.in_force, ())

        policy = attempt(path, lambda: parse_policy(path, data, self._settings.match_accents, read_list))
        if isinstance(policy, BlocklistError):
            return policy
        before = self.good.content if self.good else PolicyRead(data, policy)
        kept, shrunk = before.kept, None
        if data != before.data:
            kept = tuple(rule for rule in self.in_force.rules if not _lives_on(rule, policy.rules))
            shrunk = _shrink_warning(path, before.policy, policy)
        stamp = SourceStamp(self.name, hashlib.sha256(data).hexdigest(), written)
        self._accept(PolicyRead(data, policy, kept), stamp, shrunk, policy.warnings)
        self.lists = list(dict.fromkeys(named))
        return None

    def _lift_if_rested(self) -> None:
        if not self.good:
            return
        delay, read = self._settings.removal_delay, self.good.content
        # Entries may have moved to a new list file, which must be whole too.
        if not self.error and self._file.has_rested(delay) and all(each.was_whole for each in self.lists):
            self._opened = {key: source for key, source in self._opened.items() if source in self.lists}
            if read.kept:
                self.good = self.good._replace(content=read._replace(kept=()))
        count = len({rule.name for rule in self.good.content.kept})
        self.waiting = waiting_note(self._file, f"removed or changed rules ({count})", delay) if count else None


def _lives_on(old: Rule, rules: Sequence[Rule]) -> bool:
    """Whether the rules still have all of its entries, on the same terms. A rule on trial may take any action."""
    heirs = [
        rule.blocklist
        for rule in rules
        if _terms(rule) == _terms(old._replace(action=rule.action) if old.action == "report" else old)
    ]
    is_empty = not (old.blocklist or old.protects_system)
    return bool(heirs or is_empty) and not count_dropped([old.blocklist], heirs)


def _terms(rule: Rule) -> Rule:
    """All that decides where a rule's entries are blocked, and how: its action, tenants, allowed phrases and so on."""
    no_entries = replace(rule.blocklist, phrases=(), token_ids=(), patterns=(), kinds=(), digest="")
    return rule._replace(blocklist=no_entries, replacement="")


def _shrink_warning(path: Path, before: Policy, after: Policy) -> str | None:
    """An entry that has only moved to another rule is not dropped."""
    for name, rules in groupby(before.rules, lambda rule: rule.name):
        lists = [rule.blocklist for rule in rules]
        if warning := shrink_warning(f"{path}, rule `{name}`", lists, [*after.lists.values()]):
            return warning
    return None
