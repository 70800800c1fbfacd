"""The `tokenizer` deployment: the HTTP API. It validates, tokenizes, relays text and resumes."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from starlette.types import ASGIApp

from decoding.rules.files.inline import INLINE_SOURCE
from deployments.cluster.controller import Controller
from deployments.cluster.fingerprint import job_fingerprint
from deployments.cluster.handover import hand_over
from deployments.cluster.process import Handle, prepare_replica
from deployments.cluster.rollout import RolloutStore
from deployments.cluster.status import Rollout
from deployments.cluster.status_board import StatusBoard
from deployments.cluster.upstreams import UpstreamWatch
from deployments.policy import sources
from deployments.policy.watch import POLL_SECONDS
from deployments.settings import Settings
from deployments.tokenizer.auditor import Auditor
from deployments.tokenizer.drain import Drain
from deployments.tokenizer.http.app import build_app
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.keys import Keys, Tenants
from deployments.tokenizer.metrics import RequestMetrics
from deployments.tokenizer.model_client import ModelClient
from deployments.tokenizer.queues import TenantQueues
from deployments.tokenizer.relay import Relay

TENANTS = "tenants"
SLOW_POLL_SECONDS = 1.0


class TokenizerReplica:
    async def __init__(self, settings: Settings, rollout: Rollout, model: Handle) -> None:  # type: ignore[misc]
        board, store = StatusBoard(), RolloutStore(rollout)
        last_good = store.recall(TENANTS)
        keys = Keys(os.environ.get("BRIDLE_API_KEY"), settings.policy, last_good=last_good)
        sources.logger.disabled, self._has_started = True, False
        # Only at the start, so that no later reload waits for Ray's head.
        translator = Translator(
            settings, settings.checkpoint(), lambda name: None if self._has_started else store.recall(name)
        )
        self._has_started, auditor = True, Auditor(settings, translator.rules)
        fingerprint = job_fingerprint(translator.vocabulary, settings)
        metrics, longest = RequestMetrics(), translator.context_length

        def fit_context(engines: int) -> None:
            translator.context_length = min(longest, engines)

        upstreams = UpstreamWatch(lambda: board.read()[1], Controller().condition, fit_context)
        self._following = asyncio.create_task(upstreams.run()) if settings.upstream else None
        relay = Relay(
            TenantQueues(ModelClient(model, fingerprint), settings.max_batch_size, metrics.queued),
            metrics,
            settings.request_timeout,
            auditor,
            upstreams.condition,
        )
        self._app = Drain(build_app(translator, relay, lambda: asyncio.to_thread(board.read), keys))
        loops = [_watch_keys(keys, store, last_good)] if settings.policy else []
        if operator := translator.rules.operator:
            loops += [_repeat(translator.rules.poll, POLL_SECONDS)]
            loops += [_repeat(lambda: operator.follow_inline(store.recall(INLINE_SOURCE)), SLOW_POLL_SECONDS)]
        if file := auditor.log.file:
            loops += [
                _repeat(file.flush, SLOW_POLL_SECONDS),
                _repeat(lambda: metrics.audit(file.status), SLOW_POLL_SECONDS),
            ]
        self._loops = [asyncio.create_task(loop) for loop in loops]
        prepare_replica()
        await hand_over("tokenizer", fingerprint, store)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def drain(self) -> None:
        await self._app.wait()


async def _repeat(work: Callable[[], object], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        with suppress(Exception):  # Ray's head may be away for a while.
            await asyncio.to_thread(work)


async def _watch_keys(keys: Keys, store: RolloutStore, saved: Tenants | None) -> None:
    while True:
        if (tenants := keys.tenants) != saved and await asyncio.to_thread(store.save, TENANTS, tenants):
            saved = tenants
        await asyncio.sleep(POLL_SECONDS)
        await asyncio.to_thread(keys.poll)
