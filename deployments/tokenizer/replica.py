"""The `tokenizer` deployment: the HTTP API. It validates, tokenizes, relays text and resumes."""

import asyncio
import os

from ray.serve import metrics as instruments
from starlette.types import ASGIApp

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
from deployments.tokenizer.upkeep import upkeep

TENANTS = "tenants"


class TokenizerReplica:
    async def __init__(self, settings: Settings, rollout: Rollout, model: Handle) -> None:  # type: ignore[misc]
        board, store = StatusBoard(), RolloutStore(rollout)
        last_good = store.recall(TENANTS)
        keys = Keys(os.environ.get("BRIDLE_API_KEY"), settings.policy, last_good=last_good)
        sources.logger.disabled = True
        translator, controller = Translator(settings, settings.checkpoint(), store.recall), Controller()
        translator.rules.read_inline, auditor = controller.user_config, Auditor(settings, translator.rules)
        fingerprint = job_fingerprint(translator.vocabulary, settings)
        metrics, longest = RequestMetrics(instruments), translator.context_length

        def fit_context(engines: int) -> None:
            translator.context_length = min(longest, engines)

        upstreams = UpstreamWatch(lambda: board.read()[1], controller.condition, fit_context)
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
        loops += upkeep(translator.rules, auditor, metrics)
        self._loops = [asyncio.create_task(loop) for loop in loops]
        prepare_replica()
        await hand_over("tokenizer", fingerprint, store)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app

    async def drain(self) -> None:
        await self._app.wait()


async def _watch_keys(keys: Keys, store: RolloutStore, saved: Tenants | None) -> None:
    while True:
        if (tenants := keys.tenants) != saved and await asyncio.to_thread(store.save, TENANTS, tenants):
            saved = tenants
        await asyncio.sleep(POLL_SECONDS)
        await asyncio.to_thread(keys.poll)
