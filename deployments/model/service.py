"""A model replica without Ray: it accepts jobs, streams their progress, and switches the operator's policy."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from decoding.rules.policy import Policy
from deployments.messages import Accepted, Declined, Failed, Item, Job, ListStamp, Progress, Refused, SourceStamp
from deployments.model.admission import lack_of_room, most_new_tokens
from deployments.model.engine.drafts import Drafter
from deployments.model.engine.grammar_masks import GrammarMasks
from deployments.model.engine.loop import Engine, Totals
from deployments.model.engine.tasks import RunningTasks
from deployments.model.outbox import Outbox
from deployments.model.sampler_client import MakeSteering, Sample, SamplerClient
from model.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from model.runner import Runner


class JobService(ABC):
    """All that does not depend on which engine computes the tokens. Jobs make progress only while `run` is running."""

    def __init__(self, sampler: SamplerClient[Any, Any], max_rows: int) -> None:
        self.max_rows, self._sampler = max_rows, sampler
        self.weights = ""  # their hash, where a job could move between replicas
        self.stamp = ListStamp(sampler.policy.digest, time.time())

    @property
    def policy(self) -> Policy:
        return self._sampler.policy

    @property
    def is_stuck(self) -> bool:
        return False

    @property
    @abstractmethod
    def totals(self) -> Totals: ...

    @property
    @abstractmethod
    def status(self) -> dict[str, Any]:
        """The engine's part of a `ReplicaStatus`."""

    async def start(self) -> None:  # noqa: B027
        """Raises `ModelError` if the engine cannot be used."""

    @abstractmethod
    async def run(self) -> None: ...

    @abstractmethod
    def rows_by_job(self, tenant: bytes | None = None) -> Mapping[Any, int]: ...

    @abstractmethod
    def most_new_tokens(self, job: Job) -> int | Refused:
        """The most tokens that each of the job's rows has room for."""

    @abstractmethod
    async def _prepare(self, job: Job) -> Failed | None:
        """Does what must be waited for before the job can be accepted."""

    @abstractmethod
    def _running(self, job: Job, outbox: Outbox) -> AbstractContextManager[None]: ...

    async def generate(self, job: Job) -> AsyncGenerator[Item]:
        """Closing this generator gives the job's place in the engine back."""
        first = await self._consider(job)
        if not isinstance(first, Accepted):
            yield first
            return
        job, stamp = job.shortened(first.most_tokens), first.stamp
        outbox = Outbox(len(job.tasks), job.stream, never_waits=job.is_suspect)
        with self._running(job, outbox):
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

    async def adopt(self, policy: Policy, sources: tuple[SourceStamp, ...] = ()) -> None:
        await self._sampler.switch_to(policy)
        if policy.digest != self.stamp.digest:
            self.stamp = self.stamp.followed_by(policy.digest, time.time(), sources)

    async def _consider(self, job: Job) -> Accepted | Refused | Declined | Failed:
        if not self._lack_of_room(job) and (failed := await self._prepare(job)):
            return failed
        if self.is_stuck:
            return Declined("the model replica is stuck")
        if job.weights not in (None, self.weights):
            return Declined("the model that began this reply has been replaced; send the request again")
        if job.seen_list and self.stamp.is_behind(job.seen_list):
            return Declined("the remaining model replicas have an older blocklist than this request has run under")
        if not self.policy.knows(job.tenant):
            return Declined("this request's tenant is not in the policy that the model replicas have in force")
        most_tokens = self.most_new_tokens(job)
        if isinstance(most_tokens, Refused):
            return most_tokens
        if job.scores_prompts and not self._lack_of_room(job):
            await self._sampler.prepare_scoring(job)
        if declined := self._lack_of_room(job):
            return declined
        return Accepted(most_tokens, self.stamp, self.weights)

    def _lack_of_room(self, job: Job) -> Declined | None:
        return lack_of_room(job, self.rows_by_job(job.cache).values(), self.max_rows)


class ModelService(JobService):
    """With Bridle's own engine."""

    def __init__(
        self,
        runner: "Runner",
        scheduler: Scheduler,
        sample: Sample,
        make_steering: MakeSteering,
        policy: Policy,
        grammars: GrammarMasks,
        run_ahead: int,
        drafter: Drafter,
    ) -> None:
        self.runner, self.scheduler = runner, scheduler
        self._tasks, self._grammars = RunningTasks(scheduler, run_ahead, grammars.end_token_ids), grammars
        super().__init__(SamplerClient(self._tasks, sample, make_steering, policy), scheduler.max_rows)
        self.engine = Engine(runner, self._tasks, self._sampler, drafter, grammars)

    @property
    def is_stuck(self) -> bool:
        return self.engine.is_stuck

    @property
    def totals(self) -> Totals:
        return self.engine.totals

    @property
    def status(self) -> dict[str, Any]:
        scheduler = self.scheduler
        load = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        return load | {
            "pages": scheduler.pool.size,
            "free_pages": scheduler.pool.free,
            **self.runner.description._asdict(),
        }

    async def run(self) -> None:
        await self.engine.run()

    def rows_by_job(self, tenant: bytes | None = None) -> Mapping[Any, int]:
        return self.scheduler.rows_by_job(tenant)

    def most_new_tokens(self, job: Job) -> int | Refused:
        return most_new_tokens(job, self.scheduler)

    async def _prepare(self, job: Job) -> None:
        for source in filter(None, {task.spec.options.grammar for task in job.tasks.values()}):
            await self._grammars.prepare(source)

    @contextmanager
    def _running(self, job: Job, outbox: Outbox) -> Iterator[None]:
        added = [self._tasks.add(index, job, outbox) for index in job.tasks]
        try:
            yield
        finally:
            for running in added:
                self._tasks.remove(running)
