"""Names each change of the policy and each failed load, in the log and in a file beside the audit log."""

import logging
from collections.abc import Iterator
from pathlib import Path

from decoding.rules.description import ENTRY_KEYS, described
from decoding.rules.policy import Policy
from deployments.audit.lines import LineFile, now

logger = logging.getLogger("ray.serve")

MOST_LISTED = 1000
"""A longer list stands in the file as its length and its digest."""

_SHOWN_VALUES = ("action", "match", "match_case", "replaces", "keep_last", "parts", "tenants", "except_tools")


def changes_path(audit_log: Path) -> Path:
    return audit_log.with_name(f"{audit_log.stem}.changes{audit_log.suffix}")


class ChangeTrail:
    def __init__(self, audit_log: Path | None) -> None:
        self.file = LineFile(changes_path(audit_log)) if audit_log else None
        self._written: Policy | None = None
        self._version = self._error = ""

    def note_policy(self, written: Policy, in_force: Policy) -> None:
        """The two differ while something that was removed is still in force."""
        changes = list(_changes(self._written, written)) if self._written else []
        previous, self._written, self._version = self._version, written, in_force.version
        if not changes and previous == in_force.version:
            return
        for change in changes:
            logger.warning("Policy: %s", change)
        if self.file:
            rules = [described(rule, MOST_LISTED) for rule in in_force.rules]
            line = {"version": in_force.version, "previous": previous or None, "changes": changes, "rules": rules}
            self.file.append({"time": now(), "event": "policy", **line, "tenants": sorted(in_force.tenants)})

    def note_error(self, error: str | None) -> None:
        if self.file and error and error != self._error:
            self.file.append({"time": now(), "event": "failed load", "version": self._version, "error": error})
        elif self.file:
            self.file.flush()
        self._error = error or ""


def _changes(before: Policy, after: Policy) -> Iterator[str]:
    """They quote no entry, since they reach the server's log."""
    old, new = ({rule.name: described(rule) for rule in policy.as_written()} for policy in (before, after))
    for name in old | new:
        if name not in old or name not in new:
            yield f"the rule `{name}` was {'added' if name in new else 'removed'}"
            continue
        for key, value in new[name].items():
            if (had := old[name][key]) == value:
                continue
            if key in ENTRY_KEYS:
                added, removed = len({*value} - {*had}), len({*had} - {*value})
                yield f"the rule `{name}` gained {added:,} and lost {removed:,} of its `{key}`"
            else:
                values = f" from {had} to {value}" * (key in _SHOWN_VALUES)
                yield f"the rule `{name}` changed its `{key}`{values}"
    for name in {**before.keys, **after.keys}:
        if name not in before.keys or name not in after.keys:
            yield f"the tenant `{name}` was {'added' if name in after.keys else 'removed'}"
        elif before.keys[name] != after.keys[name]:
            yield f"the tenant `{name}` changed its keys"
