"""Lets a task go on from its guessed tokens, so that one sampler call decides several steps while the model works."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from deployments.messages import Step, Task
from deployments.model.engine.reading import Draw, Logits
from deployments.model.engine.tasks import RunningTask, RunningTasks, Undecided
from model.scheduling.rows import CachedRow

LEAST_WAIT_SECONDS, WAIT_SECONDS_PER_REQUEST, MOST_WAIT_SECONDS = 0.04, 0.003, 0.08
"""How long a step may stay undecided. It sets the pace of streams, whose chunks cost more than tokens in a batch."""


class Reading(NamedTuple):
    """A task as it stood when its step began. The step's thread reads this, since a decision may change the task."""

    running: RunningTask
    start: int  # its first row in the step's logits
    task: Task
    rows: list[CachedRow]
    draft: list[int]
    output: list[int] | None  # with its guesses, if it may guess

    @classmethod
    def of(cls, running: RunningTask, start: int) -> "Reading":
        scheduled, output = running.scheduled, running.output if running.may_guess else None
        return cls(running, start, running.task, scheduled.rows, scheduled.draft, output)

    @property
    def is_current(self) -> bool:
        """False if the sampler has since refused a guess that this step was built on."""
        return self.running.is_fed and self.running.scheduled.rows is self.rows

    def draws(self) -> list[Draw]:
        """Those that `steps` may need."""
        options, rows = self.task.spec.options, self.task.state.rows
        if self.output is not None:
            ahead = range(len(self.draft) + 1)
            return [Draw.of(self.start + each, options, rows[0], len(self.output) + each) for each in ahead]
        rows = rows if len(rows) == len(self.rows) else ()
        return [Draw.of(at, options, row, len(row.ids)) for at, row in enumerate(rows, self.start)]

    def steps(self, logits: Logits, end_token_ids: Sequence[int]) -> list[Step]:
        """One, and one more for each drafted token that the model bears out."""
        _, spec, state = self.task
        if self.output is None:
            return [logits.step(self.start, len(self.rows), spec, state.rows)]
        output, steps = self.output, []
        for at, drafted in enumerate([*self.draft, None], self.start):
            steps.append(logits.guessed_step(at, spec, output, state.rows[0]))
            if drafted is None or steps[-1].guess != drafted or drafted in end_token_ids:
                break
            output = [*output, drafted]
        return steps


def take_due(tasks: RunningTasks, is_idle: bool, step_seconds: float) -> dict[RunningTask, Undecided]:
    """The tasks for a sampler call. If any has waited long enough, all go, so that calls are few and full."""
    waiting = {each: each.undecided for each in tasks if each.undecided and not each.sent}
    patience = min(LEAST_WAIT_SECONDS + WAIT_SECONDS_PER_REQUEST * (len(waiting) - 1), MOST_WAIT_SECONDS)
    deadline = time.monotonic() + step_seconds / 2 - patience
    is_time = is_idle or any(undecided.since < deadline for undecided in waiting.values())
    due = {each: undecided for each, undecided in waiting.items() if is_time or not each.is_fed}
    for running, undecided in due.items():
        running.sent, running.undecided = undecided.steps, None
    return due


def is_worth_waiting_for(due: Sequence[RunningTask], tasks: RunningTasks) -> bool:
    """Beams and choices need a decision for every step. If they fill most of the batch, the loop waits for it."""
    held_up = sum(each.scheduled.width for each in due if not each.runs_ahead)
    return held_up > 0 and held_up >= sum(each.may_guess for each in tasks)
