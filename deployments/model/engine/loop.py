"""The step loop: draft, schedule a batch, compute its logits, and go on while the sampler decides."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from math import ceil
from typing import TYPE_CHECKING, TypeVar

from decoding.arrays import Scores
from decoding.matching.budget import TooCostlyError, budget, check_budget
from decoding.matching.patterns import SlowPatternError
from decoding.sampling.nucleus import LogitsError
from deployments.messages import Failed, Step
from deployments.model.engine.drafts import Drafter
from deployments.model.engine.grammar_masks import GrammarMasks
from deployments.model.engine.reading import Logits
from deployments.model.engine.run_ahead import Reading, is_worth_waiting_for, take_due
from deployments.model.engine.tasks import RunningTask, RunningTasks, Undecided, log_fault
from deployments.model.sampler_client import SamplerClient
from model.scheduling.batch import Batch, Chunk
from model.scheduling.scheduler import Plan

if TYPE_CHECKING:
    from model.output import Output
    from model.runner import Runner

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

STEP_TIMEOUT_SECONDS = 60.0
TRIAL_PAUSE_SECONDS = 1.0
USUAL_SCORING_SECONDS, MOST_SCORING_SECONDS = 0.25, 3.0
"""Of processor time, to score one chunk of a prompt under the request's own lists."""
STEP_FAILED = "the model failed in a step; the server's log has the cause"
COSTLY_SCORING = "this request's own list took too long on its prompt; send fewer long phrases that overlap"
SLOW_PATTERN = "a pattern of the operator's policy took too long on this prompt"


@dataclass
class Totals:
    steps: int = 0
    rows: int = 0
    model_seconds: float = 0.0
    sampler_seconds: float = 0.0
    guessed: int = 0
    guessed_right: int = 0
    drafted: int = 0
    drafted_right: int = 0


class Engine:
    def __init__(
        self,
        runner: "Runner",
        tasks: RunningTasks,
        sampler: SamplerClient[RunningTask, Undecided],
        drafter: Drafter,
        grammars: GrammarMasks,
    ) -> None:
        self.totals = Totals()
        self._runner, self._tasks, self._sampler, self._drafter = runner, tasks, sampler, drafter
        self._grammars, self._thread = grammars, ThreadPoolExecutor(1, "steps")
        self._step_began: float | None = None
        self._is_broken = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as calls:
            while True:
                await self._draft()
                plan = self._tasks.scheduler.next_plan()
                seconds = await self._compute(plan) if plan.batch.chunks else 0
                due = take_due(self._tasks, not plan.batch.chunks, seconds)
                if is_worth_waiting_for(list(due), self._tasks):
                    await self._decide(due)
                elif due:
                    calls.create_task(self._decide(due))
                elif not plan.batch.chunks:
                    await self._tasks.wait_for_a_change()

    async def _decide(self, due: dict[RunningTask, Undecided]) -> None:
        await self._sampler.decide(due)
        self.totals.sampler_seconds = self._sampler.seconds_waited
        self.totals.guessed, self.totals.guessed_right = self._tasks.guessed, self._tasks.guessed_right

    @property
    def is_stuck(self) -> bool:
        """A step has not ended, or even the simplest step fails."""
        began = self._step_began
        return self._is_broken or (began is not None and time.monotonic() - began > STEP_TIMEOUT_SECONDS)

    async def _draft(self) -> None:
        going = [task for task in self._tasks.scheduler.running if not task.awaits_decision]
        rows = sum(task.width + task.prefill_left for task in going)
        if wanted := self._drafter.copy([self._tasks.by_scheduled[task] for task in going], rows):
            self._step_began = time.monotonic()
            try:
                self._drafter.adopt(wanted, await self._on_thread(self._drafter.ask_model, wanted))
            except Exception as error:  # The step goes on without drafts.
                log_fault("The draft model", error)
            self._step_began = None

    async def _compute(self, plan: Plan) -> float:
        """Gives each task that got logits its new steps, and returns the seconds that this took."""
        scoring = [(self._tasks.by_scheduled[scheduled], chunk) for scheduled, chunk in plan.scoring]
        starts = [0, *accumulate(len(scheduled.rows) + len(scheduled.draft) for scheduled in plan.ready)]
        ready = [
            Reading.of(self._tasks.by_scheduled[each], start) for each, start in zip(plan.ready, starts, strict=False)
        ]

        def run() -> tuple["Output", Logits, list[list[Step]]]:
            output, draws = self._runner.run(plan.batch), (draw for each in ready for draw in each.draws())
            logits = Logits(output, self._grammars, self._runner.description.device == "cuda", draws)
            return output, logits, [each.steps(logits, self._grammars.end_token_ids) for each in ready]

        self._step_began = began = time.monotonic()
        try:
            output, logits, steps = await self._on_thread(run)
            for (running, chunk), prompt_logits in zip(scoring, output.all_logits, strict=True):
                await self._score_prompt(running, chunk, prompt_logits)
        except Exception:
            logger.exception("A step failed")
            self._find_the_culprit(plan)
            await self._wait_for_a_working_runner()
            return 0
        finally:
            self._step_began = None
        seconds = time.monotonic() - began
        self._record(plan, seconds)
        for reading, new_steps in zip(ready, steps, strict=True):
            self._drafter.record_draft(reading.running, len(reading.draft), len(new_steps) - 1)
            self.totals.drafted += len(reading.draft)
            self.totals.drafted_right += len(new_steps) - 1
            if reading.is_current:
                self._tasks.run_on(reading.running, new_steps, logits, reading.start, began)
        return seconds

    def _record(self, plan: Plan, seconds: float) -> None:
        self.totals.steps += 1
        self.totals.rows += len(plan.batch.chunks)
        self.totals.model_seconds += seconds
        if all(len(chunk.tokens) <= chunk.wants_next + 1 for chunk in plan.batch.chunks):
            self._drafter.record_step(sum(len(chunk.tokens) for chunk in plan.batch.chunks), seconds)

    async def _score_prompt(self, running: RunningTask, chunk: Chunk, logits: Iterator[Scores]) -> None:
        """The whole batch waits for this, so the time that a request's own lists take shortens its later chunks."""
        if running in self._tasks and (scorer := running.scorer):
            steering, has_own_lists = await self._sampler.local_steering(running.job), bool(running.job.rules.rules)

            def score() -> float:
                began = time.thread_time()
                with budget(MOST_SCORING_SECONDS if has_own_lists else None):
                    for position, row in enumerate(logits, chunk.start):
                        check_budget()
                        scorer.read(position, [row], steering)
                return (time.thread_time() - began) / len(chunk.tokens)

            try:
                seconds_each, task = await self._on_thread(score), running.scheduled
                if has_own_lists:
                    cost = ceil(seconds_each * self._tasks.scheduler.prefill_tokens / USUAL_SCORING_SECONDS)
                    task.token_cost = max(cost, task.token_cost // 2, 1) if task.scored is not None else 1
            except TooCostlyError:
                self._tasks.fail(running, Failed(COSTLY_SCORING))
            except LogitsError as error:
                self._tasks.fail(running, Failed(f"the model failed on this request: {error}"))
            except SlowPatternError:
                self._tasks.fail(running, Failed(SLOW_PATTERN))

    def _find_the_culprit(self, plan: Plan) -> None:
        """A job fails only if it was alone in the step. Otherwise the scheduler now runs each of the jobs alone."""
        if len({task.job for task in plan.tasks}) == 1:
            # A first failure may be this replica's fault, and not the request's.
            may_resume = not any(task.is_suspect for task in plan.tasks)
            failed = Failed(STEP_FAILED, may_resume)
            for running in filter(None, map(self._tasks.by_scheduled.get, plan.tasks)):
                self._tasks.fail(running, failed)
        self._tasks.scheduler.undo(plan)

    async def _wait_for_a_working_runner(self) -> None:
        """After a GPU's device assert every step fails, and only a new process helps. The health check sees to that.

        A trial step tells this from a request's own fault. It can use any page, since a failed step has freed them all.
        """
        trial = Batch([Chunk([0], 0, (0,), wants_next=True)], fresh_pages=[0])
        while True:
            try:
                await self._on_thread(lambda: self._runner.run(trial).next_logits)
                break
            except Exception:
                self._is_broken = True
            for running in list(self._tasks):
                self._tasks.fail(running, Failed(STEP_FAILED, may_resume=True))
            await asyncio.sleep(TRIAL_PAUSE_SECONDS)
        self._is_broken = False

    def _on_thread(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
