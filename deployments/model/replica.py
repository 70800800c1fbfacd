"""The `model` deployment: loads the weights once, runs the engine, and owns the operator's policy."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import ray
from ray import serve

from decoding.rules.blocklist import BlocklistError
from deployments.audit.changes import ChangeTrail
from deployments.cluster.fingerprint import (
    Envelope,
    MismatchError,
    fingerprint_of,
    job_fingerprint,
    unseal,
)
from deployments.cluster.handover import hand_over
from deployments.cluster.process import Handle, prepare_replica
from deployments.cluster.rollout import RolloutStore
from deployments.cluster.status import BlocklistStatus, ReplicaStatus, Report, Rollout
from deployments.cluster.status_board import POST_SECONDS, StatusBoard
from deployments.messages import Item
from deployments.model.autoscaling import autoscaling_stats
from deployments.model.loading import load_model
from deployments.model.metrics import ReplicaMetrics
from deployments.model.sampler_handle import SamplerHandle
from deployments.policy.operator_policy import OperatorPolicy
from deployments.policy.sources import LastGood
from deployments.policy.watch import POLL_SECONDS
from deployments.settings import Settings
from model.vocabulary import Vocabulary

logger = logging.getLogger("ray.serve")

REPORT_SECONDS = 0.5


class ModelReplica:
    async def __init__(self, settings: Settings, rollout: Rollout, sampler: Handle | None) -> None:  # type: ignore[misc]
        self._id, self._rollout = serve.get_replica_context().replica_id.unique_id, rollout
        self._board, self._store, self._metrics = StatusBoard(), RolloutStore(rollout), ReplicaMetrics()
        self._posted: Report | None = None
        self._saved: dict[str, LastGood[Any]] = {}
        self._has_started = False

        checkpoint = settings.checkpoint()
        vocabulary = Vocabulary(checkpoint)
        self._operator = OperatorPolicy(
            settings, vocabulary.has_token, recall=self._recall, trail=ChangeTrail(settings.audit_log)
        )
        self._adopting = asyncio.Lock()
        # Ask Ray and not torch, since a replica can see a GPU that Ray did not give it.
        has_gpu = bool(ray.get_gpu_ids())
        self._fingerprint = job_fingerprint(vocabulary, settings)
        sample = None if sampler is None else SamplerHandle(sampler, fingerprint_of(vocabulary, settings.match_accents))
        self._model = load_model(settings, checkpoint, vocabulary, self._operator.policy, has_gpu, sample)
        self._model.weights = "" if settings.upstream else checkpoint.weights_hash
        await self._model.start()
        prepare_replica()
        # Started here, since a task started in a request would be cancelled with it.
        loops = (self._model.run(), self._watch_policy(), self._report())
        self._loops = [asyncio.create_task(loop) for loop in loops]
        await hand_over("model", self._fingerprint, self._store)

    async def generate(self, envelope: Envelope) -> AsyncGenerator[Item | None]:
        """Yields only None to a caller with another fingerprint."""
        try:
            job = unseal(envelope, self._fingerprint)
        except MismatchError:
            yield None
            return
        async with aclosing(self._model.generate(job)) as items:
            async for item in items:
                yield item

    async def reconfigure(self, user_config: object, rank: object) -> None:
        """Ray calls this for a `user_config` of None only if it takes `rank`."""
        try:
            await asyncio.to_thread(self._operator.set_inline, user_config)
        except BlocklistError:
            # Raising stops the replica, which is right only when it has no good list to keep.
            if not self._operator.has_inline:
                raise
        await self._adopt_policy()
        await self._post()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return autoscaling_stats(self._model.rows_by_job().values(), self._model.max_rows)

    async def check_health(self) -> None:
        """Ray's first call comes after the first `reconfigure`, and before any request."""
        for loop in self._loops:
            if loop.done():
                raise RuntimeError("a loop of the model replica has ended") from loop.exception()
        if self._model.is_stuck:
            raise RuntimeError("a step of the model has not ended, or every step fails")
        if not self._has_started:
            await self._save_last_good()
            self._has_started = True
            await self._post()

    async def __del__(self) -> None:
        for loop in getattr(self, "_loops", ()):
            loop.cancel()
        if self._posted:
            self._board.post(self._posted.model_copy(update={"is_last": True, "written": time.time()}))

    async def _watch_policy(self) -> None:
        async with self._adopting:
            await self._model.adopt(self._operator.policy)  # So that the first request finds it compiled.
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self._operator.poll)
            await self._adopt_policy()

    async def _adopt_policy(self) -> None:
        async with self._adopting:
            policy, sources = self._operator.policy, tuple(good.stamp for good in self._operator.last_good)
            if policy.digest != self._model.policy.digest:
                await self._model.adopt(policy, sources)
                logger.info("Blocklist version %s is in force", policy.version)
                await self._post()
            elif sources != self._model.stamp.sources:
                self._model.stamp = self._model.stamp._replace(sources=sources)

    def _recall(self, name: str) -> LastGood[Any] | None:
        """Only at the start, so that no later reload waits for Ray's head."""
        good: LastGood[Any] | None = None if self._has_started else self._store.recall(name)
        if good:
            self._saved[name] = good
        return good

    async def _save_last_good(self) -> None:
        for good in self._operator.last_good:
            name = good.stamp.name
            if self._saved.get(name) is not good and await asyncio.to_thread(self._store.save, name, good):
                self._saved[name] = good

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await self._save_last_good()
            await self._post()

    async def _post(self) -> None:
        status, posted = self._status(), self._posted
        if not self._has_started or (
            posted and posted.status == status and time.time() - posted.written < POST_SECONDS
        ):
            return
        self._posted = Report(
            status=status,
            list_since=self._model.stamp.since,
            written=time.time(),
            fingerprint=self._fingerprint,
            rollout=self._rollout,
        )
        self._metrics.report(status, self._model.totals)
        try:
            await asyncio.to_thread(self._board.post, self._posted)
        except Exception as error:  # Requests go on while Ray's head is away.
            logger.warning("The replica's status was not posted (%s)", type(error).__name__)

    def _status(self) -> ReplicaStatus:
        policy = self._model.policy
        return ReplicaStatus(
            id=self._id,
            blocklist=BlocklistStatus(
                version=policy.version,
                phrases=sum(len(rule.blocklist.phrases) for rule in policy.rules),
                token_ids=sum(len(rule.blocklist.token_ids) for rule in policy.rules),
                error=self._operator.error,
                warning=self._operator.warning,
                waiting=self._operator.waiting,
            ),
            **self._model.status,
        )
