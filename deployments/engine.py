"""The step loop, which joins `model/` to `decoding/`. It runs without Ray."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from decoding.arrays import Scores
from decoding.blocklist import EMPTY_BLOCKLIST, Blocklist
from decoding.logprobs import PromptScorer
from decoding.mask import Mask
from decoding.nucleus import LogitsError
from decoding.request import Options
from decoding.sampler import Call, Failure, Missing, Outcome, Task, TooShort
from decoding.shortlist import Shortlist
from decoding.state import Decision, Delta
from deployments.admission import most_new_tokens
from deployments.messages import Accepted, Declined, Failed, Item, Job, ListStamp, Part, Progress, Refused, Update
from deployments.outbox import Outbox
from model.scheduler import Group, Plan, Scheduler

if TYPE_CHECKING:
    from model.runner import Runner

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
Sample = Callable[[Call], Awaitable[list[Outcome]]]
MakeMask = Callable[[Blocklist, Blocklist], Awaitable[Mask]]
Shorten = Callable[[Scores, Options], Scores | Shortlist]

WHOLE_ROWS = "logits"  # Among the digests of what a second call must carry. Every second call has them.
STEP_TIMEOUT_SECONDS = 60.0


@dataclass(eq=False)
class Work:
    """One part of a job, while it is on this replica."""

    index: int
    part: Part
    blocklist: Blocklist
    outbox: Outbox
    scorer: PromptScorer | None


@dataclass
class Totals:
    steps: int = 0
    rows: int = 0
    model_seconds: float = 0.0
    sampler_seconds: float = 0.0


class Engine:
    def __init__(
        self,
        runner: "Runner",
        scheduler: Scheduler,
        sample: Sample,
        make_mask: MakeMask,
        operator_list: Blocklist,
        shorten: Shorten | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.operator_list = operator_list
        self.stamp = ListStamp(operator_list.digest, time.time())
        self.totals = Totals()
        self._runner, self._sample, self._make_mask = runner, sample, make_mask
        self._shorten = shorten
        self._work: dict[Group, Work] = {}
        self._wake = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "steps")
        self._step_began: float | None = None
        self._background: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        while True:
            plan = self.scheduler.next_plan()
            if not plan.batch.chunks:
                self._wake.clear()
                await self._wake.wait()
            elif (logits := await self._compute(plan)) is not None:
                await self._decide(plan.ready, logits)

    async def generate(self, job: Job) -> AsyncGenerator[Item]:
        """Closing this generator gives the job's pages back."""
        first = await self._consider(job)
        if not isinstance(first, Accepted):
            yield first
            return
        outbox, stamp = Outbox(len(job.parts), job.stream), first.stamp
        groups = [self._add(index, part, job, outbox) for index, part in job.shortened(first.most_tokens).parts.items()]
        try:
            yield first
            is_finished = False
            while not is_finished:
                updates = await outbox.take()
                if outbox.failure or self.is_stuck:
                    yield outbox.failure or Failed("the model replica is stuck", may_resume=True)
                    return
                is_finished = not outbox.unfinished
                changed, stamp = self.stamp is not stamp, self.stamp
                yield Progress(updates, stamp if changed else None)
        finally:
            for group in groups:
                self._remove(group)

    async def adopt(self, operator_list: Blocklist) -> None:
        """Names a new list only once a sampler has compiled it, so that running requests do not wait for that."""
        with suppress(Exception):  # Then the first request to need the list sends it again.
            await self._sample(Call([], [], operator_list.digest, (operator_list,)))
        if any(work.scorer for work in self._work.values()):
            await self._make_mask(operator_list, EMPTY_BLOCKLIST)
        if operator_list.digest != self.stamp.digest:
            self.operator_list, self.stamp = operator_list, self.stamp.followed_by(operator_list.digest, time.time())

    @property
    def is_stuck(self) -> bool:
        return self._step_began is not None and time.monotonic() - self._step_began > STEP_TIMEOUT_SECONDS

    async def _consider(self, job: Job) -> Accepted | Refused | Declined:
        if self.is_stuck:
            return Declined("the model replica is stuck")
        if job.seen_list and self.stamp.is_behind(job.seen_list):
            return Declined("the remaining model replicas have an older blocklist than this request has run under")
        most_tokens = most_new_tokens(job, self.scheduler)
        if isinstance(most_tokens, Refused):
            return most_tokens
        if job.scores_prompts:  # Compiles the lists here, off the step loop.
            await self._make_mask(self.operator_list, job.blocklist)
        return Accepted(most_tokens, self.stamp)

    def _add(self, index: int, part: Part, job: Job, outbox: Outbox) -> Group:
        outputs = [row.ids for row in part.state.rows]
        is_new = not part.state.operator_digest
        options = part.request.options
        scorer = PromptScorer(part.prompt, options.top_logprobs) if job.scores_prompts and is_new else None
        group = self.scheduler.add(part.prompt, options.rows, scorer is not None, [()] if is_new else outputs)
        self._work[group] = Work(index, part, job.blocklist, outbox, scorer)
        self._wake.set()
        return group

    def _remove(self, group: Group) -> None:
        if self._work.pop(group, None):
            self.scheduler.remove(group)
            self._wake.set()

    def _fail(self, group: Group, failure: Failed) -> None:
        if work := self._work.get(group):
            work.outbox.fail(failure)
            self._remove(group)

    async def _compute(self, plan: Plan) -> Scores | None:
        self._step_began = began = time.monotonic()
        try:
            output = await self._on_thread(self._runner.run, plan.batch)
            for (group, chunk), logits in zip(plan.scoring, output.all_logits, strict=True):
                if (work := self._work.get(group)) and work.scorer:
                    mask = await self._make_mask(self.operator_list, work.blocklist)
                    try:
                        await self._on_thread(work.scorer.read, chunk.start, logits, mask)
                    except LogitsError as error:
                        self._fail(group, Failed(f"the model failed on this request: {error}"))
        except Exception:
            logger.exception("A step failed")
            for group in list(self.scheduler.running):
                self._fail(group, Failed("the model failed in a step; the server's log has the cause", may_resume=True))
            self.scheduler.pool.withdraw_all()  # Some were published for this step to fill.
            return None
        finally:
            self._step_began = None
        self.totals.steps += 1
        self.totals.rows += len(plan.batch.chunks)
        self.totals.model_seconds += time.monotonic() - began
        return output.next_logits

    async def _decide(self, groups: list[Group], logits: Scores, sent: tuple[str, ...] = ()) -> None:
        owners = np.repeat(np.arange(len(groups)), [len(group.rows) for group in groups])  # of each row of logits
        asking = [index for index, group in enumerate(groups) if self._needs_sampler(group)]
        if len(asking) < len(groups):
            await self._decide([groups[i] for i in asking], logits[np.isin(owners, asking)], sent)
        if not asking or len(asking) < len(groups):
            return

        outcomes = await self._ask_sampler(groups, logits, sent)
        missing: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, (group, outcome) in enumerate(zip(groups, outcomes, strict=True)):
            if isinstance(outcome, Missing | TooShort):
                missing[outcome.digests if isinstance(outcome, Missing) else (WHOLE_ROWS,)].append(index)
            elif isinstance(outcome, Failure):
                self._fail(group, Failed(outcome.message))
            elif group in self._work:
                self._apply(group, outcome)
        # Only these wait while their lists compile or their whole rows travel.
        for digests, indices in missing.items():
            own_logits = logits[np.isin(owners, indices)]
            self._in_background(self._decide([groups[i] for i in indices], own_logits, sent + digests))

    def _needs_sampler(self, group: Group) -> bool:
        """Not one whose client has left, nor one that wants only its prompt scored, which ends here."""
        work = self._work.get(group)
        if work and not work.part.request.options.max_tokens:
            state = work.part.state._replace(rows=(), operator_digest=self.operator_list.digest)
            deltas = [Delta(choice, (), "", "length") for choice in range(work.part.request.options.n)]
            self._apply(group, Decision(state, deltas, []))
        return group in self._work

    async def _ask_sampler(self, groups: list[Group], logits: Scores, sent: tuple[str, ...]) -> list[Outcome]:
        works = [self._work[group] for group in groups]
        tasks = [Task(w.part.request, w.part.state, len(group.rows)) for w, group in zip(works, groups, strict=True)]
        lists = {b.digest: b for b in (self.operator_list, *(work.blocklist for work in works)) if b.digest in sent}
        began = time.monotonic()
        try:
            options = [task.request.options for task in tasks for _ in range(task.rows)]
            rows = list(map(self._shorten, logits, options)) if self._shorten and not sent else list(logits)
            for work in works:
                work.outbox.use_idle_core()
            return await self._sample(Call(rows, tasks, self.operator_list.digest, tuple(lists.values())))
        except Exception as error:
            logger.error("No sampler answered (%s)", type(error).__name__)
            return [Failure("no sampler replica answered")] * len(groups)
        finally:
            self.totals.sampler_seconds += time.monotonic() - began

    def _apply(self, group: Group, decision: Decision) -> None:
        work = self._work[group]
        work.part = work.part._replace(state=decision.state)
        scores, work.scorer = work.scorer.scores if work.scorer else None, None
        update = Update(work.index, decision.deltas, decision.state, group.cached_tokens or 0, scores)
        work.outbox.put(update, len(self.scheduler.running))
        if decision.moves:
            self.scheduler.advance(group, decision.moves)
            self._wake.set()
        else:
            self._remove(group)

    def _on_thread(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _in_background(self, coroutine: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
