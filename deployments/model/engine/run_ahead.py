"""Lets a task go on from its guessed tokens, so that one sampler call decides several steps."""

import time
from collections.abc import Sequence

from deployments.messages import Step
from deployments.model.engine.reading import Draw, Logits
from deployments.model.engine.tasks import RunningTask, RunningTasks, Undecided

LEAST_WAIT_SECONDS, WAIT_SECONDS_PER_REQUEST, MOST_WAIT_SECONDS = 0.04, 0.007, 0.15
"""How long a step may stay undecided. It sets the pace of streams, whose chunks cost more than tokens in a batch."""


class RunAhead:
    def __init__(self, tasks: RunningTasks, end_token_ids: Sequence[int]) -> None:
        self._tasks, self._end_token_ids = tasks, end_token_ids

    def draws(self, running: RunningTask, start: int) -> list[Draw]:
        """Those that `read` may need. The task's logits begin at row `start`."""
        scheduled, (_, spec, state) = running.scheduled, running.task
        if running.may_guess:
            length, ahead = len(running.output), range(len(scheduled.draft) + 1)
            return [Draw.of(start + each, spec.options, state.rows[0], length + each) for each in ahead]
        rows = state.rows if len(state.rows) == len(scheduled.rows) else ()
        return [Draw.of(at, spec.options, row, len(row.ids)) for at, row in enumerate(rows, start)]

    def read(self, running: RunningTask, logits: Logits, start: int) -> list[Step]:
        """The task's new steps: one, and one more for each drafted token that the model bears out."""
        scheduled, (_, spec, state) = running.scheduled, running.task
        if not running.may_guess:
            return [logits.step(start, len(scheduled.rows), spec, state.rows)]
        output, steps = running.output, []
        for at, drafted in enumerate([*scheduled.draft, None], start):
            steps.append(logits.guessed_step(at, spec, output, state.rows[0]))
            if drafted is None or steps[-1].guess != drafted or drafted in self._end_token_ids:
                break
            output.append(drafted)
        return steps

    def take_due(self, is_idle: bool, step_seconds: float) -> dict[RunningTask, Undecided]:
        """The tasks for a sampler call. If any has waited long enough, all go, so that calls are few and full."""
        waiting = {each: each.undecided for each in self._tasks.by_scheduled.values() if each.undecided}
        patience = min(LEAST_WAIT_SECONDS + WAIT_SECONDS_PER_REQUEST * (len(waiting) - 1), MOST_WAIT_SECONDS)
        deadline = time.monotonic() + step_seconds / 2 - patience
        is_time = is_idle or any(undecided.since < deadline for undecided in waiting.values())
        due = {each: undecided for each, undecided in waiting.items() if is_time or each.scheduled.awaits_decision}
        for running in due:
            running.undecided, running.scheduled.awaits_decision = None, True
        return due
