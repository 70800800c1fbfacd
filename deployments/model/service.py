"""A model replica without Ray: it accepts jobs, streams their progress, and switches the operator's policy."""

import time
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from decoding.rules.policy import Policy
from deployments.messages import Accepted, Declined, Failed, Item, Job, ListStamp, Progress, Refused, SourceStamp
from deployments.model.admission import lack_of_room, most_new_tokens
from deployments.model.engine.drafts import Drafter
from deployments.model.engine.grammar_masks import GrammarMasks
from deployments.model.engine.loop import Engine
from deployments.model.engine.tasks import RunningTasks
from deployments.model.outbox import Outbox
from deployments.model.sampler_client import MakeSteering, Sample, SamplerClient
from model.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from model.runner import Runner


class ModelService:
    """Jobs make progress only while `engine.run()` is running."""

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
        self.weights = ""  # their hash, where a job could move between replicas
        self.stamp = ListStamp(policy.digest, time.time())
        self._tasks, self._grammars = RunningTasks(scheduler, run_ahead, grammars.end_token_ids), grammars
        self._sampler = SamplerClient(self._tasks, sample, make_steering, policy)
        self.engine = Engine(runner, self._tasks, self._sampler, drafter, grammars)

    @property
    def policy(self) -> Policy:
        return self._sampler.policy

    async def generate(self, job: Job) -> AsyncGenerator[Item]:
        """Closing this generator gives the job's pages back."""
        for source in filter(None, {task.spec.options.grammar for task in job.tasks.values()}):
            await self._grammars.prepare(source)
        first = await self._consider(job)
        if not isinstance(first, Accepted):
            yield first
            return
        job, stamp = job.shortened(first.most_tokens), first.stamp
        outbox = Outbox(len(job.tasks), job.stream, never_waits=job.is_suspect)
        added = [self._tasks.add(index, job, outbox) for index in job.tasks]
        try:
            yield first
            is_finished = False
            while not is_finished:
                updates = await outbox.take()
                if outbox.failure or self.engine.is_stuck:
                    yield outbox.failure or Failed("the model replica is stuck", may_resume=True)
                    return
                is_finished = not outbox.unfinished
                changed, stamp = self.stamp is not stamp, self.stamp
                yield Progress(updates, stamp if changed else None)
        finally:
            for running in added:
                self._tasks.remove(running)

    async def adopt(self, policy: Policy, sources: tuple[SourceStamp, ...] = ()) -> None:
        await self._sampler.switch_to(policy)
        if policy.digest != self.stamp.digest:
            self.stamp = self.stamp.followed_by(policy.digest, time.time(), sources)

    async def _consider(self, job: Job) -> Accepted | Refused | Declined:
        if self.engine.is_stuck:
            return Declined("the model replica is stuck")
        if job.weights not in (None, self.weights):
            return Declined("the model that began this reply has been replaced; send the request again")
        if job.seen_list and self.stamp.is_behind(job.seen_list):
            return Declined("the remaining model replicas have an older blocklist than this request has run under")
        if not self.policy.knows(job.tenant):
            return Declined("this request's tenant is not in the policy that the model replicas have in force")
        most_tokens = most_new_tokens(job, self.scheduler)
        if isinstance(most_tokens, Refused):
            return most_tokens
        if job.scores_prompts and not lack_of_room(job, self.scheduler):
            await self._sampler.prepare_scoring(job)
        if declined := lack_of_room(job, self.scheduler):
            return declined
        protects_system = any(rule.blocklist is job.system for rule in self.policy.rules_for(job.tenant, job.system))
        return Accepted(most_tokens, self.stamp, self.weights, protects_system)
