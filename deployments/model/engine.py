"""The step loop: schedule a batch, compute its logits, and have the sampler decide."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

from decoding.arrays import Scores
from decoding.matching.patterns import SlowPatternError
from decoding.nucleus import LogitsError
from deployments.messages import Failed
from deployments.model.sampler_client import Ready, SamplerClient
from deployments.model.tasks import RunningTask, RunningTasks
from model.scheduling.scheduler import Plan

if TYPE_CHECKING:
    from model.runner import Runner

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

STEP_TIMEOUT_SECONDS = 60.0


@dataclass
class Totals:
    steps: int = 0
    rows: int = 0
    model_seconds: float = 0.0
    sampler_seconds: float = 0.0


class Engine:
    def __init__(self, runner: "Runner", tasks: RunningTasks, sampler: SamplerClient) -> None:
        self.totals = Totals()
        self._runner, self._tasks, self._sampler = runner, tasks, sampler
        self._thread = ThreadPoolExecutor(1, "steps")
        self._step_began: float | None = None

    async def run(self) -> None:
        while True:
            plan = self._tasks.scheduler.next_plan()
            if plan.batch.chunks:
                await self._sampler.decide(await self._compute(plan))
                self.totals.sampler_seconds = self._sampler.seconds_waited
            else:
                await self._tasks.wait_for_a_change()

    @property
    def is_stuck(self) -> bool:
        return self._step_began is not None and time.monotonic() - self._step_began > STEP_TIMEOUT_SECONDS

    async def _compute(self, plan: Plan) -> Ready:
        ready = [self._tasks.by_scheduled[scheduled] for scheduled in plan.ready]
        scoring = [(self._tasks.by_scheduled[scheduled], chunk.start) for scheduled, chunk in plan.scoring]
        self._step_began = began = time.monotonic()
        try:
            output = await self._on_thread(self._runner.run, plan.batch)
            for (running, start), logits in zip(scoring, output.all_logits, strict=True):
                await self._score_prompt(running, start, logits)
        except Exception:
            logger.exception("A step failed")
            self._find_the_culprit(plan)
            return {}
        finally:
            self._step_began = None
        self.totals.steps += 1
        self.totals.rows += len(plan.batch.chunks)
        self.totals.model_seconds += time.monotonic() - began
        edges = [0, *accumulate(len(running.scheduled.rows) for running in ready)]
        return {running: output.next_logits[edges[at] : edges[at + 1]] for at, running in enumerate(ready)}

    async def _score_prompt(self, running: RunningTask, start: int, logits: Iterator[Scores]) -> None:
        if running in self._tasks and running.scorer:
            mask = await self._sampler.local_mask(running.rules)
            try:
                await self._on_thread(running.scorer.read, start, logits, mask)
            except LogitsError as error:
                self._tasks.fail(running, Failed(f"the model failed on this request: {error}"))
            except SlowPatternError:
                self._tasks.fail(running, Failed("a pattern of the operator's policy took too long on this prompt"))

    def _find_the_culprit(self, plan: Plan) -> None:
        """A job fails only if it was alone in the step. Otherwise the scheduler now runs each of the jobs alone."""
        if len({task.job for task in plan.tasks}) == 1:
            # A first failure may be this replica's fault, and not the request's.
            may_resume = not any(task.is_suspect for task in plan.tasks)
            failed = Failed("the model failed in a step; the server's log has the cause", may_resume)
            for running in filter(None, map(self._tasks.by_scheduled.get, plan.tasks)):
                self._tasks.fail(running, failed)
        self._tasks.scheduler.undo(plan)

    def _on_thread(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
