"""Asks the sampler to decide each task's steps, and asks again for the tasks that it could not decide at once."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Generic, Protocol, TypeVar

from decoding.rules.policy import Policy
from decoding.rules.rule import Rule
from decoding.state import Decision, Delta
from decoding.steering.alternatives import PromptScorer
from decoding.steering.steering import Steering
from deployments.messages import Call, Failed, Job, Outcome, Resend, Step, Task, TaskSteps
from deployments.observations import Checked, Observed

logger = logging.getLogger("ray.serve")

Sample = Callable[[Call], Awaitable[list[Outcome]]]
MakeSteering = Callable[[Sequence[Rule], Call], Awaitable[Steering]]

SMALL_LISTS_AT_ONCE, LARGEST_SMALL_LIST = 2, 1000
REST_AFTER_A_LARGE_LIST = 3
"""Compiling slows every sampler call, so beside other tenants a lane then rests this many times as long as it took."""

NO_SAMPLER = Failed("no sampler replica answered")


class Running(Protocol):
    task: Task
    job: Job
    scorer: PromptScorer | None


R = TypeVar("R", bound=Running)
U = TypeVar("U", contravariant=True)


class Tasks(Protocol[R, U]):
    """An engine's running tasks. `U` is what one of them has computed since its last decision."""

    def __contains__(self, running: R, /) -> bool: ...
    def __iter__(self) -> Iterator[R]: ...
    def steps_of(self, undecided: U, is_whole: bool) -> Sequence[Step] | Observed: ...
    def decided(self, running: R, undecided: U, outcome: Decision | Checked) -> None: ...
    def fail(self, running: R, failed: Failed) -> None: ...
    def fail_with(self, running: R, error: Exception) -> None: ...


class SamplerClient(Generic[R, U]):
    def __init__(self, tasks: Tasks[R, U], sample: Sample, make_steering: MakeSteering, policy: Policy) -> None:
        self.policy = policy
        self.seconds_waited = 0.0
        self._tasks, self._sample, self._make_steering = tasks, sample, make_steering
        self._timeouts = 0
        self._lanes: dict[object, asyncio.Semaphore] = {}
        self._announced: Collection[str] = ()
        self._background: set[asyncio.Task[None]] = set()

    async def decide(self, ready: dict[R, U], resend: Resend | None = None) -> None:
        """Never raises: a fault ends only the tasks that have it."""
        for running, undecided in ready.items():
            if not running.task.spec.options.max_tokens:
                self._end_without_tokens(running, undecided)
            elif not self.policy.knows(running.job.tenant):
                self._tasks.fail(running, Failed("this request's tenant is no longer in the policy"))
        ready = {running: undecided for running, undecided in ready.items() if running in self._tasks}
        if not ready:
            return
        try:
            outcomes = dict(zip(ready, await self._ask(ready, resend), strict=True))
        except Exception as error:
            self._after_a_failed_call(ready, resend, error)
            return
        again: dict[tuple[str | None, Resend], dict[R, U]] = defaultdict(dict)
        for running, outcome in outcomes.items():
            if isinstance(outcome, Resend):
                wanted = Resend(outcome.digests + (resend.digests if resend else ()))
                again[running.job.tenant, wanted][running] = ready[running]
            else:
                self._apply(running, outcome, ready[running])
        # In the background, so that only these tasks wait while their lists compile or their whole rows travel.
        for (_, wanted), waiting in again.items():
            self._in_background(self._decide_again(waiting, wanted))

    async def switch_to(self, policy: Policy) -> None:
        """Has the lists compiled before any call names them, so that running requests do not wait for that."""
        lists = tuple(each.reference if each.digest in self._announced else each for each in policy.lists.values())
        with suppress(Exception):  # If no sampler answers, the first task that needs a list sends it again.
            await self._sample(Call([], policy.digest, lists))
            self._announced = set(policy.lists)
        if any(running.scorer for running in self._tasks):
            await self._make_steering((), Call([], policy.digest, tuple(policy.lists.values())))
        self.policy = policy

    async def prepare_scoring(self, job: Job) -> None:
        """Compiles the job's lists in this process, so that the step loop does not wait for them."""
        async with self._lane_for(job):
            await self.local_steering(job)

    async def local_steering(self, job: Job) -> Steering:
        """The job's rules in this process, for scoring a prompt, whose logits are too many to send."""
        rules = self._rules(job)
        return await self._make_steering(rules, self._call([], [job], {rule.blocklist.digest for rule in rules}))

    async def _decide_again(self, ready: dict[R, U], resend: Resend) -> None:
        async with self._lane_for(next(iter(ready)).job) if resend.digests else nullcontext():
            await self.decide(ready, resend)

    @asynccontextmanager
    async def _lane_for(self, job: Job) -> AsyncIterator[None]:
        """A sampler works on requests' lists in order of arrival, so each tenant may send it only a few at a time.

        Large lists have a lane of their own, so that a tenant's small ones pass them.
        """
        is_large = sum(len(each.phrases) + len(each.allowed) for each in job.rules.lists.values()) > LARGEST_SMALL_LIST
        lane = self._lanes.setdefault((job.tenant, is_large), asyncio.Semaphore(1 if is_large else SMALL_LISTS_AT_ONCE))
        await lane.acquire()
        began = time.monotonic()
        try:
            yield
        finally:
            if is_large and any(each.job.tenant != job.tenant for each in self._tasks):
                asyncio.get_running_loop().call_later(
                    REST_AFTER_A_LARGE_LIST * (time.monotonic() - began), lane.release
                )
            else:
                lane.release()

    def _end_without_tokens(self, running: R, undecided: U) -> None:
        state = running.task.state._replace(rows=(), operator_digest=self.policy.digest)
        deltas = [Delta(choice, (), "", "length") for choice in range(running.task.spec.options.n)]
        self._apply(running, Decision(state, deltas, []), undecided)

    def _apply(self, running: R, outcome: Decision | Checked | Failed, undecided: U) -> None:
        try:
            if isinstance(outcome, Failed):
                self._tasks.fail(running, outcome)
            else:
                self._tasks.decided(running, undecided, outcome)
        except Exception as error:
            self._tasks.fail_with(running, error)

    def _after_a_failed_call(self, ready: dict[R, U], resend: Resend | None, error: Exception) -> None:
        async def each_alone() -> None:
            timeouts = self._timeouts
            for running, undecided in ready.items():
                if self._timeouts == timeouts:
                    await self.decide({running: undecided}, resend)
                else:
                    self._tasks.fail(running, NO_SAMPLER)

        if isinstance(error, TimeoutError):
            logger.error("No sampler replica answered")
            self._timeouts += 1
            for running in ready:
                self._tasks.fail(running, NO_SAMPLER)
        elif len(ready) > 1:  # One task may be the cause, even of the death of every sampler that it reaches.
            self._in_background(each_alone())
        else:
            self._tasks.fail_with(next(iter(ready)), error)

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def _ask(self, ready: dict[R, U], resend: Resend | None) -> list[Outcome]:
        began = time.monotonic()
        try:
            tasks = [
                self._steps(running, undecided, is_whole=resend is not None) for running, undecided in ready.items()
            ]
            return await self._sample(self._call(tasks, (each.job for each in ready), resend.digests if resend else ()))
        finally:
            self.seconds_waited += time.monotonic() - began

    def _call(self, tasks: list[TaskSteps], jobs: Iterable[Job], wanted: Collection[str]) -> Call:
        """A call that brings the lists with the wanted digests."""
        operators = tuple(blocklist for digest, blocklist in self.policy.lists.items() if digest in wanted)
        lists = (rule.blocklist for job in jobs for rule in self._whole_rules(job)) if wanted else ()
        own = {each.digest: each for each in lists if each.digest not in self.policy.lists}
        return Call(tasks, self.policy.digest, operators, tuple(own[digest] for digest in own if digest in wanted))

    def _steps(self, running: R, undecided: U, is_whole: bool) -> TaskSteps:
        _, spec, state = running.task
        return TaskSteps(spec, state, self._tasks.steps_of(undecided, is_whole), self._rules(running.job))

    def _rules(self, job: Job) -> list[Rule]:
        return [rule._replace(blocklist=rule.blocklist.reference) for rule in self._whole_rules(job)]

    def _whole_rules(self, job: Job) -> list[Rule]:
        return [*self.policy.rules_for(job.tenant, job.system), *job.rules.rules]
