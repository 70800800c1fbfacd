"""The tasks that are on this replica, each with its place in the scheduler and its job's outbox."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from decoding.arrays import Scores
from decoding.state import Decision, Move
from decoding.steering.alternatives import PromptScorer
from deployments.messages import Failed, Job, Step, Task, Update
from deployments.model.engine.reading import Logits
from deployments.model.outbox import Outbox
from deployments.observations import Checked
from model.scheduling.scheduler import Scheduler
from model.scheduling.task import ScheduledTask

logger = logging.getLogger("ray.serve")

FIRST_SCORING_COST = 16
"""A prompt that is scored under the request's own lists starts in short chunks, until it is known how slow that is."""


class Undecided(NamedTuple):
    """The steps that a task has taken since it was last sent to the sampler."""

    steps: list[Step]
    whole_rows: Callable[[], Scores]  # of the first step, in case its shortlists are too short
    since: float


@dataclass(eq=False)
class RunningTask:
    index: int  # in its job
    task: Task
    scheduled: ScheduledTask
    job: Job
    outbox: Outbox
    scorer: PromptScorer | None
    run_ahead: int  # the most steps that it may take between decisions
    sent: Sequence[Step] = ()  # the steps that the sampler is deciding
    undecided: Undecided | None = None  # those that followed
    is_fed: bool = True  # the scheduler has its latest token, whether decided or guessed
    recent: dict[int, Logits] = field(default_factory=dict)  # by position; the logits that a rewind could need again

    @property
    def runs_ahead(self) -> bool:
        """Rows that depend on each other are decided step by step."""
        return self.run_ahead > 1 and self.task.spec.options.rows == 1

    @property
    def may_guess(self) -> bool:
        """The first token goes to the sampler at once."""
        return self.scheduled.has_begun and self.runs_ahead

    @property
    def ahead(self) -> list[Step]:
        return [*self.sent, *(self.undecided.steps if self.undecided else ())]

    @property
    def output(self) -> list[int]:
        """Of a task with one row, with its guesses."""
        return [*self.task.state.rows[0].ids, *(step.guess for step in self.ahead if step.guess is not None)]

    @property
    def room(self) -> int:
        """The number of steps that it may still take before its next decision."""
        if not self.may_guess:
            return 0
        left = self.task.spec.options.max_tokens - len(self.task.state.rows[0].ids)
        return min(self.run_ahead, left) - len(self.ahead)


class RunningTasks:
    """A client can leave at any `await`, so every method here ignores a task that was already removed."""

    def __init__(self, scheduler: Scheduler, run_ahead: int, end_token_ids: Sequence[int]) -> None:
        self.scheduler, self._run_ahead, self._end_token_ids = scheduler, run_ahead, end_token_ids
        self.guessed = self.guessed_right = 0
        self.by_scheduled: dict[ScheduledTask, RunningTask] = {}
        self._changed = asyncio.Event()

    def __contains__(self, running: RunningTask) -> bool:
        return running.scheduled in self.by_scheduled

    def __iter__(self) -> Iterator[RunningTask]:
        return iter(self.by_scheduled.values())

    def add(self, index: int, job: Job, outbox: Outbox) -> RunningTask:
        task = job.tasks[index]
        options, is_new = task.spec.options, not task.state.operator_digest
        scorer = PromptScorer(task.prompt, options.top_logprobs) if job.scores_prompts and is_new else None
        outputs = [()] if is_new else [row.ids for row in task.state.rows]
        scheduled = self.scheduler.add(
            task.prompt, options.rows, scorer is not None, outputs, job.cache, outbox, options.max_tokens
        )
        if scorer and job.rules.rules:
            scheduled.token_cost = FIRST_SCORING_COST
        self.by_scheduled[scheduled] = running = RunningTask(
            index, task, scheduled, job, outbox, scorer, self._run_ahead
        )
        self._changed.set()
        return running

    def remove(self, running: RunningTask) -> None:
        if self.by_scheduled.pop(running.scheduled, None):
            self.scheduler.remove(running.scheduled)
            running.is_fed = False  # A draft or a step that is under way for it is then dropped.
            self._changed.set()

    def fail(self, running: RunningTask, failed: Failed) -> None:
        if running in self:
            running.outbox.fail(failed)
            self.remove(running)

    def fail_with(self, running: RunningTask, error: Exception) -> None:
        log_fault("A request", error)
        self.fail(running, Failed("the model replica failed on this request; the server's log has the cause"))

    def steps_of(self, undecided: Undecided, is_whole: bool) -> list[Step]:
        first, *rest = undecided.steps
        return [first._replace(logits=list(undecided.whole_rows())) if is_whole else first, *rest]

    def decided(self, running: RunningTask, undecided: Undecided, outcome: Decision | Checked) -> None:
        assert isinstance(outcome, Decision)
        self._count_guesses(running, undecided.steps, outcome)
        self.apply(running, outcome)

    def apply(self, running: RunningTask, decision: Decision) -> None:
        if running not in self:
            return
        guessed = [*running.task.state.rows[0].ids, *(step.guess for step in running.sent)] if running.may_guess else []
        running.task, running.sent = running.task._replace(state=decision.state), ()
        scores, running.scorer = running.scorer.scores if running.scorer else None, None
        update = Update(running.index, decision.deltas, decision.state, running.scheduled.cached_tokens or 0, scores)
        running.outbox.put(update, len(self.scheduler.running), is_paced=running.may_guess)
        if not decision.moves:
            self.remove(running)
            return
        (_, kept, token), row = decision.moves[0], decision.state.rows[0]
        goes_on = bool(running.undecided or running.is_fed) and token is not None and list(row.ids) == guessed
        recent = running.recent.items()
        running.recent = {at: logits for at, logits in recent if row.committed <= at and (goes_on or at <= kept)}
        if goes_on:
            self._feed(running)
        elif token is None and (logits := running.recent.get(kept)):
            running.undecided, running.scheduled.awaits_decision = None, True
            steps = [logits.guessed_step(0, running.task.spec, row.ids, row)]
            self.run_on(running, steps, logits, 0, time.monotonic())
        else:
            running.undecided, running.is_fed = None, True
            self.scheduler.advance(running.scheduled, decision.moves)
        self._changed.set()

    def run_on(self, running: RunningTask, steps: list[Step], logits: Logits, start: int, began: float) -> None:
        """Adds the task's new steps, and feeds the last guess to the model unless it must now wait for the sampler."""
        if running not in self:
            return
        if running.may_guess and running.task.state.rewinds:  # A reply that has gone back once often does so again.
            rows = ((len(running.output) + at, logits.kept(start + at)) for at in range(len(steps)))
            running.recent |= {position: row for position, row in rows if row}
        if running.undecided is None:
            running.undecided = Undecided([], partial(logits.whole, start, len(running.scheduled.rows)), began)
        running.undecided.steps.extend(steps)
        running.is_fed = False
        self._feed(running)

    def _feed(self, running: RunningTask) -> None:
        if running.is_fed or running.undecided is None:
            return
        guess, options = running.undecided.steps[-1].guess, running.task.spec.options
        ends = guess in self._end_token_ids or guess in options.stop_token_ids
        if guess is not None and not ends and running.room > 0:
            self.scheduler.advance(running.scheduled, [Move(0, len(running.output) - 1, guess)])
            running.is_fed = True

    def _count_guesses(self, running: RunningTask, steps: list[Step], decision: Decision) -> None:
        guesses = [step.guess for step in steps if step.guess is not None]
        right = len(guesses)
        if guesses and decision.moves:
            chosen = decision.state.rows[0].ids[len(running.task.state.rows[0].ids) :]
            right = sum(guess == token for guess, token in zip(guesses, chosen, strict=False))
        self.guessed, self.guessed_right = self.guessed + len(guesses), self.guessed_right + right

    async def wait_for_a_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def log_fault(what: str, error: Exception) -> None:
    """Leaves out the exception's own text, which could quote a prompt or an entry."""
    logger.error("%s failed with %s\n%s", what, type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
