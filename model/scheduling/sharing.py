"""Shares the rows of a batch between jobs, so that a job with many rows cannot shut out one with few."""

from collections import Counter
from collections.abc import Iterable, Sequence

from model.scheduling.task import ScheduledTask


def has_room(rows: int, others: Iterable[int], limit: int) -> bool:
    """Whether a job's rows fit beside those of other jobs, if no other job counts for more rows than it has itself.

    With a limit of 32 and two jobs of 16 rows, there is room for a job of one row, and none for a third job of 16.
    """
    return rows + sum(min(other, rows) for other in others) <= limit


def may_run(task: ScheduledTask, running: Iterable[ScheduledTask], max_rows: int) -> bool:
    """Only tasks that came earlier count, so later ones cannot keep it waiting for ever."""
    earlier = rows_by_job(each for each in running if each.arrival < task.arrival)
    return not earlier or has_room(earlier.pop(task.job, 0) + task.width, earlier.values(), max_rows)


def choose_turns(
    running: Sequence[ScheduledTask], step: int, max_rows: int, prefill_tokens: int
) -> list[ScheduledTask]:
    """The tasks of this step, in their given order. If they do not all fit, a job of N rows is due every N steps."""
    rows = rows_by_job(running)
    due = {task: task.last_turn + rows[task.job] for task in running if not task.awaits_decision}
    # Wide jobs sit out a step that gives a narrower job its first token, which makes that step short.
    starting = [rows[task.job] for task in due if not task.has_begun and task.prefill_left <= prefill_tokens]
    widest = max(min(starting), max_rows // 4) if starting else max(rows.values(), default=0)
    chosen: set[ScheduledTask] = set()
    free = max_rows
    for task in sorted(due, key=due.__getitem__):
        if (rows[task.job] <= widest or due[task] <= step) and (task.width <= free or not chosen):
            chosen.add(task)
            free -= task.width
    return [task for task in running if task in chosen]


def least_to_prefill(tasks: Iterable[ScheduledTask], prefill_tokens: int) -> tuple[object, int]:
    """A job and its count of tokens. A prompt that was not yet looked up in the prefix cache counts as short."""
    left: Counter[object] = Counter()
    for task in filter(lambda task: task.prefill_left, tasks):
        left[task.job] += (
            task.prefill_left if task.cached_tokens is not None else min(task.prefill_left, prefill_tokens)
        )
    return min(left.items(), key=lambda each: each[1], default=(None, 0))


def rows_by_job(tasks: Iterable[ScheduledTask]) -> Counter[object]:
    rows: Counter[object] = Counter()
    for task in tasks:
        rows[task.job] += task.width
    return rows
