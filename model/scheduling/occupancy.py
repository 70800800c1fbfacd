"""Decides which tasks hold pages of the KV cache, and which wait."""

from bisect import insort
from collections import Counter
from collections.abc import Iterable

from model.scheduling.pages import PagePool
from model.scheduling.sharing import may_run
from model.scheduling.task import ScheduledTask, by_tenant

UNFAIR_RATIO = 1.5
"""A waiting task preempts a tenant that holds this many times what its own would. At 1, equals would swap for ever."""

PATIENCE_STEPS, TURN_TOKENS = 128, 64
"""A tenant that has had no pages for this many steps preempts anyone, and keeps its pages for this many tokens."""

SPARE_SHARE = 16
"""A tenant's large tasks leave one page in this many free, so that a small one can start beside them."""


class Occupancy:
    """`running` is in order of each task's right to its pages, so the last one is preempted first."""

    def __init__(self, pool: PagePool, max_rows: int) -> None:
        self.running: list[ScheduledTask] = []
        self.waiting: list[ScheduledTask] = []  # in order of arrival
        self._pool, self._max_rows = pool, max_rows

    def admit(self, step: int) -> None:
        """Starts the waiting tasks that have room, beginning with the tenant that holds the fewest pages."""
        if self.waiting:
            held = {tenant: _size_of(tasks) for tenant, tasks in by_tenant(self.running).items()}
            lines = by_tenant(self.waiting)
            for tenant in sorted(lines, key=lambda each: (held.get(each, 0), -lines[each][0].steps_shut_out)):
                self._admit_from(lines[tenant], step)
        if len({task.tenant for task in self.running}) > 1:
            self.running.sort(key=self._claims().__getitem__)

    def preempt(self, task: ScheduledTask) -> None:
        """Its full pages stay in the prefix cache until their room is needed."""
        task.release(self._pool)
        task.turn_tokens = 0
        self.running.remove(task)
        insort(self.waiting, task, key=lambda each: each.arrival)

    def _admit_from(self, line: list[ScheduledTask], step: int) -> None:
        """`line` has one tenant's waiting tasks."""
        own = [task for task in self.running if task.tenant == line[0].tenant]
        pages = self._unpromised_pages()
        passed_over: set[object] = set()
        for task in line:
            if task.job in passed_over or not may_run(task, own, self._max_rows):
                passed_over.add(task.job)
                continue
            needed, spare = task.pages_to_catch_up, self._pool.size // SPARE_SHARE
            needed += spare if own and needed > spare else 0
            is_overdue = not own and task.steps_shut_out >= PATIENCE_STEPS
            if needed > pages and self.running:
                if not self._make_room(task, needed, 0 if is_overdue else UNFAIR_RATIO * _size_of([*own, task])):
                    task.steps_shut_out += not own
                    if _waits_for_later_tasks(task, own, needed - pages):
                        return
                    passed_over.add(task.job)
                    continue
                pages = self._unpromised_pages()
            pages -= task.pages_to_catch_up
            task.last_turn, task.turn_tokens = step, TURN_TOKENS if is_overdue else 0
            self.waiting.remove(task)
            self.running.append(task)
            own.append(task)

    def _make_room(self, task: ScheduledTask, needed: int, fair_claim: float) -> bool:
        """Preempts other tenants' tasks that claim more than is fair: as few as it must, and none in vain."""
        if all(each.tenant == task.tenant for each in self.running):
            return False
        claims = self._claims()
        victims = [each for each in self.running if each.tenant != task.tenant and claims[each] > fair_claim]
        staying = set(self.running).difference(victims)
        if not victims or len(_pages_of(staying)) + _promised(staying) + needed > self._pool.size:
            return False
        victims.sort(key=claims.__getitem__)
        while self._unpromised_pages() < needed:
            self.preempt(victims.pop())
        return True

    def _claims(self) -> dict[ScheduledTask, int]:
        """The pages of each task and of its tenant's earlier ones. A task that is having its turn claims none."""
        held: Counter[bytes] = Counter()
        claims = {}
        for task in self.running:
            held[task.tenant] += task.size
            claims[task] = 0 if task.turn_tokens else held[task.tenant]
        return claims

    def _unpromised_pages(self) -> int:
        return self._pool.free - _promised(self.running)


def _waits_for_later_tasks(task: ScheduledTask, own: list[ScheduledTask], missing_pages: int) -> bool:
    """Its tenant's tasks that came later hold the pages that it lacks, so no more of them may pass it."""
    later = [each for each in own if each.arrival > task.arrival]
    return len(later) == len(own) or len(_pages_of(later)) >= missing_pages


def _pages_of(tasks: Iterable[ScheduledTask]) -> set[int]:
    return {page for task in tasks for row in task.rows for page in row.pages}


def _promised(tasks: Iterable[ScheduledTask]) -> int:
    return sum(task.pages_to_catch_up for task in tasks)


def _size_of(tasks: Iterable[ScheduledTask]) -> int:
    return sum(task.size for task in tasks)
