"""A model replica's service when other engines compute its tokens."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from decoding.rules.policy import Policy
from deployments.cluster.status import UpstreamStatus
from deployments.messages import Failed, Job, Refused
from deployments.model.engine.loop import Totals
from deployments.model.outbox import Outbox
from deployments.model.sampler_client import MakeSteering, Sample
from deployments.model.service import JobService
from deployments.observations import Sampling
from deployments.settings import Settings
from deployments.upstream.decisions import Decisions
from deployments.upstream.pool import Party, Pool
from deployments.upstream.task import FollowedTask
from model.errors import ModelError
from model.vocabulary import Vocabulary


class UpstreamService(JobService):
    def __init__(
        self, settings: Settings, vocabulary: Vocabulary, sample: Sample, make_steering: MakeSteering, policy: Policy
    ) -> None:
        self.pool = Pool(settings, vocabulary)
        self._decisions = Decisions(sample, make_steering, policy, settings.run_ahead)
        super().__init__(self._decisions.sampler, settings.max_batch_size * len(settings.upstream))
        self._jobs: dict[Outbox, Job] = {}

    @property
    def totals(self) -> Totals:
        return Totals(sampler_seconds=self._sampler.seconds_waited)

    @property
    def status(self) -> dict[str, Any]:
        upstreams = [server.status for server in self.pool.servers]
        return {"running": len(self.pool.seated), "waiting": len(self.pool.waiting), "upstreams": upstreams}

    async def start(self) -> None:
        """An engine that is only absent may still be loading its model."""
        await self.pool.check_all()
        if self.pool.outage and any(server.is_misfit for server in self.pool.servers):
            await self.pool.close()
            raise ModelError(self.pool.outage)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.pool.watch())
            group.create_task(self._decisions.run())

    def rows_by_job(self, tenant: bytes | None = None) -> dict[Outbox, int]:
        return {outbox: job.rows for outbox, job in self._jobs.items() if tenant in (None, job.cache)}

    def most_new_tokens(self, job: Job) -> int | Refused:
        """A reply may move to any of the engines, so it must suit them all."""
        options = [task.spec.options for task in job.tasks.values()]
        for adapter in filter(None, (server.adapter for server in self.pool.servers)):
            if job.scores_prompts and not adapter.scores_prompts:
                return Refused(
                    "echo", f"{adapter.name} gives no log-probabilities for a prompt; leave out echo or logprobs"
                )
            if options[0].temperature > adapter.hottest and not options[0].is_greedy:
                return Refused(
                    "temperature",
                    f"it is {options[0].temperature:g}, and {adapter.name} takes at most {adapter.hottest:g}",
                )
            for name in adapter.unusable_fields:
                if getattr(Sampling.of(options[0]), name):
                    return Refused(name, f"this {adapter.name} does not apply it, as happens with speculative decoding")
        contexts = [server.description.context_length for server in self.pool.servers if server.description]
        if not contexts:
            return max(each.longest for each in options)
        rooms = [min(contexts) - len(task.prompt) for task in job.tasks.values()]
        for room, each in zip(rooms, options, strict=True):
            if room < max(each.min_tokens if job.may_shorten else each.max_tokens, 1):
                problem = f"the prompt has {min(contexts) - room} tokens and {each.max_tokens} more are asked for"
                problem += (
                    f", but the engine's context holds {min(contexts)}; send fewer, or set truncate_prompt_tokens"
                )
                return Refused("max_tokens" if room > 0 else "prompt", problem, "context_length_exceeded")
        return min((room for room, each in zip(rooms, options, strict=True) if room < each.longest), default=max(rooms))

    async def _prepare(self, job: Job) -> Failed | None:
        await self.pool.confirm(self.pool.blocks_of(job.cache, next(iter(job.tasks.values())).prompt), time.monotonic())
        return Failed(self.pool.outage, code="unavailable") if self.pool.outage and not _has_begun(job) else None

    @contextmanager
    def _running(self, job: Job, outbox: Outbox) -> Iterator[None]:
        # With one cache for all, the count would tell a tenant what another has sent.
        adapters = filter(None, (server.adapter for server in self.pool.servers))
        may_show_cached = not self.policy.tenants or all(adapter.separates_tenants for adapter in adapters)
        party = Party(job.cache, _has_begun(job))
        tasks = [
            FollowedTask(index, job, outbox, party, self.pool, self._decisions, may_show_cached) for index in job.tasks
        ]
        running = [asyncio.create_task(task.run()) for task in tasks]
        self._jobs[outbox] = job
        try:
            yield
        finally:
            del self._jobs[outbox]
            for each in running:
                each.cancel()


def _has_begun(job: Job) -> bool:
    return any(task.state.operator_digest for task in job.tasks.values())


async def survey(settings: Settings, vocabulary: Vocabulary) -> list[UpstreamStatus]:
    """Asks each engine once. Raises `ModelError` if any of them answers and cannot be used."""
    pool = Pool(settings, vocabulary)
    try:
        await pool.check_all()
    finally:
        await pool.close()
    if errors := [server.error for server in pool.servers if server.is_misfit and server.error]:
        raise ModelError("; ".join(errors))
    return [server.status for server in pool.servers]
