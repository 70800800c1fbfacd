"""Counts the hits in audit logs. It keeps one count for each day, rule, action, tenant and part, and never a line."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import NamedTuple, NotRequired

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json
from typing_extensions import TypedDict


class _Line(TypedDict):
    time: datetime
    rule: str
    action: str
    tenant: NotRequired[str | None]
    part: NotRequired[str]  # Release 0.2.0 wrote none.
    repeated: NotRequired[bool]


class Key(NamedTuple):
    day: date  # in UTC
    rule: str
    action: str
    tenant: str | None
    part: str | None


@dataclass
class Summary:
    since: datetime | None = None
    rules: Iterable[str] = ()
    tenants: Iterable[str] = ()
    counts: Counter[Key] = field(default_factory=Counter)

    def read(self, lines: Iterable[str]) -> tuple[int, int]:
        """Returns how many lines could not be read, and the number of the first of them."""
        parse, rules, tenants = TypeAdapter(_Line).validator.validate_json, set(self.rules), set(self.tenants)
        broken = first = 0
        for number, data in enumerate(lines, 1):
            try:
                line = parse(data)
            except ValidationError:
                if data.strip() and not _is_a_change(data):
                    broken, first = broken + 1, first or number
                continue
            time, tenant = line["time"], line.get("tenant")
            time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
            is_wanted = (not rules or line["rule"] in rules) and (not tenants or tenant in tenants)
            if is_wanted and not line.get("repeated") and not (self.since and time < self.since):
                self.counts[Key(time.date(), line["rule"], line["action"], tenant, line.get("part"))] += 1
        return broken, first

    def by(self, *names: str) -> Counter[tuple[object, ...]]:
        totals = Counter[tuple[object, ...]]()
        for key, count in self.counts.items():
            totals[tuple(getattr(key, name) for name in names)] += count
        return totals


def _is_a_change(data: str) -> bool:
    """A pattern such as `hits*` also takes in the file of the policy's changes."""
    try:
        line = from_json(data)
    except ValueError:
        return False
    return isinstance(line, dict) and "event" in line
