"""The `model` deployment: loads the weights once, runs the engine, and owns the operator's policy."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import ray
from ray import serve

from decoding.blocklist import BlocklistError
from deployments.fingerprint import Envelope, MismatchError, fingerprint_of, unseal
from deployments.messages import Item
from deployments.model.loading import load_model
from deployments.model.metrics import ReplicaMetrics
from deployments.model.operator_policy import OperatorPolicy
from deployments.model.sampler_handle import SamplerHandle
from deployments.process import Handle, prepare_replica
from deployments.settings import Settings
from deployments.status import BlocklistStatus, ReplicaStatus, Report
from deployments.status_board import POST_SECONDS, StatusBoard
from deployments.watch import POLL_SECONDS
from model.checkpoint import Checkpoint
from model.vocabulary import Vocabulary

logger = logging.getLogger("ray.serve")

REPORT_SECONDS = 0.5


class ModelReplica:
    async def __init__(self, settings: Settings, sampler: Handle | None) -> None:  # type: ignore[misc]  # Ray awaits it.
        self._id = serve.get_replica_context().replica_id.unique_id
        self._board, self._metrics = StatusBoard(), ReplicaMetrics()
        self._posted: Report | None = None
        self._has_started = False

        checkpoint = Checkpoint(settings.model, settings.revision)
        vocabulary = Vocabulary(checkpoint)
        self._operator = OperatorPolicy(settings, vocabulary.has_token)
        self._adopting = asyncio.Lock()
        # A replica can see a GPU that Ray did not give it.
        has_gpu = bool(ray.get_gpu_ids())
        self._fingerprint = fingerprint_of(vocabulary, settings.match_accents)
        sample = None if sampler is None else SamplerHandle(sampler, self._fingerprint)
        self._model = load_model(settings, checkpoint, vocabulary, self._operator.policy, has_gpu, sample)
        prepare_replica()
        # Started here, since a task started in a request would be cancelled with it.
        loops = (self._model.engine.run(), self._watch_policy(), self._report())
        self._loops = [asyncio.create_task(loop) for loop in loops]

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

    async def reconfigure(self, user_config: object) -> None:
        try:
            await asyncio.to_thread(self._operator.set_inline, user_config)
        except BlocklistError:
            # Raising stops the replica, which is right only when it has no good list to keep.
            if not self._has_started:
                raise
        await self._adopt_policy()
        await self._post()

    async def check_health(self) -> None:
        """Ray's first call comes after the first `reconfigure`, and before any request."""
        for loop in self._loops:
            if loop.done():
                raise RuntimeError("a loop of the model replica has ended") from loop.exception()
        if self._model.engine.is_stuck:
            raise RuntimeError("a step of the model has not ended")
        if not self._has_started:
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
            if self._operator.policy.digest != self._model.policy.digest:
                await self._model.adopt(self._operator.policy)
                logger.info("Blocklist version %s is in force", self._model.policy.version)
                await self._post()

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await self._post()

    async def _post(self) -> None:
        status, posted = self._status(), self._posted
        if not self._has_started or (
            posted and posted.status == status and time.time() - posted.written < POST_SECONDS
        ):
            return
        self._posted = Report(status=status, list_since=self._model.stamp.since, written=time.time())
        self._metrics.report(status, self._model.engine.totals)
        try:
            await asyncio.to_thread(self._board.post, self._posted)
        except Exception as error:  # Requests go on while Ray's head is away.
            logger.warning("The replica's status was not posted (%s)", type(error).__name__)

    def _status(self) -> ReplicaStatus:
        policy, scheduler = self._model.policy, self._model.scheduler
        return ReplicaStatus(
            id=self._id,
            blocklist=BlocklistStatus(
                version=policy.version,
                phrases=sum(len(rule.blocklist.phrases) for rule in policy.rules),
                token_ids=sum(len(rule.blocklist.token_ids) for rule in policy.rules),
                error=self._operator.error,
            ),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages=scheduler.pool.size,
            free_pages=scheduler.pool.free,
        )
