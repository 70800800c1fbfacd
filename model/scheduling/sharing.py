"""Shares a step's rows and prefill: equally between tenants, and within a tenant so that no job shuts out another."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence

from model.scheduling.task import ScheduledTask, by_tenant

MUCH_LONGER = 8
FIRST_TOKENS = 8


def has_room(rows: int, others: Iterable[int], limit: int) -> bool:
    """Whether a job's rows fit beside those of other jobs, if no other job counts for more rows than it has itself.

    With a limit of 32 and two jobs of 16 rows, there is room for a job of one row, and none for a third job of 16.
    """
    return rows + sum(min(other, rows) for other in others) <= limit


def may_run(task: ScheduledTask, running: Iterable[ScheduledTask], max_rows: int) -> bool:
    """Whether a task may join its tenant's running tasks.

    Only those that came earlier count, so later ones cannot keep it waiting for ever. Those that may write far more
    than it do not count either, so a short reply does not wait for long ones to end.
    """
    longest = MUCH_LONGER * task.max_tokens
    earlier = rows_by_job(
        each for each in running if each.arrival < task.arrival and (each.max_tokens <= longest or each.job is task.job)
    )
    return not earlier or has_room(earlier.pop(task.job, 0) + task.width, earlier.values(), max_rows)


class Turns:
    """Chooses each step's tasks. The next rows always go to the tenant that has lately had the fewest."""

    def __init__(self, max_rows: int, prefill_tokens: int, small_steps_are_quick: bool) -> None:
        self._max_rows, self._prefill_tokens = max_rows, prefill_tokens
        self._allowance = max_rows if small_steps_are_quick else 0  # of tokens in small steps, after each full one
        self._allowance_left = 0
        self._lead: dict[bytes, int] = {}  # how many more rows each tenant has had than the one with the fewest

    def choose(self, running: Sequence[ScheduledTask], step: int) -> list[ScheduledTask]:
        """The tasks of this step, in their given order."""
        groups = by_tenant(running)
        if len(groups) > 1 and (small_step := self._small_step(groups)):
            return small_step
        self._allowance_left = self._allowance
        lines = {tenant: deque(self._by_urgency(tasks, step)) for tenant, tasks in groups.items()}
        had = {tenant: self._lead.get(tenant, 0) for tenant in lines}
        chosen: set[ScheduledTask] = set()
        served: set[bytes] = set()
        free = self._max_rows
        while tenants := [tenant for tenant, line in lines.items() if line]:
            task = lines[tenant := min(tenants, key=had.__getitem__)].popleft()
            if task.width <= free or not chosen:
                chosen.add(task)
                served.add(tenant)
                free -= task.width
                had[tenant] += task.width
            elif tenant not in served:  # The tenant sits this step out, and so comes first in a later one.
                lines[tenant].clear()
        # The lead is capped, so that a tenant cannot save up turns while it needs few.
        fewest, most = min(had.values(), default=0), max([self._max_rows, *(task.width for task in running)])
        self._lead = {tenant: min(rows - fewest, most) for tenant, rows in had.items()}
        return [task for task in running if task in chosen]

    def _small_step(self, groups: Mapping[bytes, Sequence[ScheduledTask]]) -> list[ScheduledTask]:
        """Beside a full batch, a tenant with few rows gets a reply's first tokens in quick steps of its own."""
        few = self._max_rows // 8
        rows = {tenant: sum(task.width for task in tasks) for tenant, tasks in groups.items()}
        if sum(rows.values()) < self._max_rows - few:
            return []
        for tenant, tasks in groups.items():
            going = [task for task in tasks if not task.awaits_decision] if rows[tenant] <= few else []
            tokens = max(sum(task.width + task.prefill_left for task in going), few)
            if tokens <= self._allowance_left and any(task.generated < FIRST_TOKENS for task in going):
                self._allowance_left -= tokens
                return going
        return []

    def _by_urgency(self, tasks: Sequence[ScheduledTask], step: int) -> list[ScheduledTask]:
        """Those of one tenant's tasks that may be in this step. A job of N rows is due every N steps."""
        rows = rows_by_job(tasks)
        due = {task: task.last_turn + rows[task.job] for task in tasks if not task.awaits_decision}
        # Wide jobs sit out a step that gives a narrower job its first token, which makes that step short.
        starting = [rows[task.job] for task in due if not task.has_begun and task.prefill_left <= self._prefill_tokens]
        widest = max(min(starting), self._max_rows // 4) if starting else max(rows.values())
        in_order = sorted(due, key=lambda task: (due[task], task.max_tokens))
        return [task for task in in_order if rows[task.job] <= widest or due[task] <= step]


class PrefillBudget:
    """One step's prompt tokens, in equal shares for the tenants that have a prompt to read.

    A tenant's prompts are read in order, but up to half of its share is kept for its job with the least left to read.
    """

    def __init__(self, tasks: Iterable[ScheduledTask], tokens: int, short_prompt: int) -> None:
        reading = by_tenant(task for task in tasks if task.prefill_left)
        share = max(tokens // max(len(reading), 1), 1)
        self._left = Counter(dict.fromkeys(reading, share))
        self._kept: dict[bytes, tuple[object, int]] = {}
        for tenant, own in reading.items():
            shortest, left = _least_to_prefill(own, short_prompt)
            self._kept[tenant] = shortest, min(left, share // 2)

    def offer(self, task: ScheduledTask) -> int:
        job, kept = self._kept.get(task.tenant, (None, 0))
        if task.job is job:
            del self._kept[task.tenant]
            kept = 0
        return self._left[task.tenant] - kept

    def spend(self, task: ScheduledTask, tokens: int) -> None:
        self._left[task.tenant] -= tokens


def _least_to_prefill(tasks: Iterable[ScheduledTask], short_prompt: int) -> tuple[object, int]:
    """A job and its count of tokens. A prompt that was not yet looked up in the prefix cache counts as short."""
    left: Counter[object] = Counter()
    for task in tasks:
        left[task.job] += task.prefill_left if task.cached_tokens is not None else min(task.prefill_left, short_prompt)
    return min(left.items(), key=lambda each: each[1])


def rows_by_job(tasks: Iterable[ScheduledTask]) -> Counter[object]:
    rows: Counter[object] = Counter()
    for task in tasks:
        rows[task.job] += task.width
    return rows
