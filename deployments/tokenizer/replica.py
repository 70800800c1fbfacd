"""The `tokenizer` deployment: the HTTP API. It validates, tokenizes, relays text and resumes."""

import asyncio
import os

from starlette.types import ASGIApp

from deployments.fingerprint import fingerprint_of
from deployments.process import Handle, prepare_replica
from deployments.settings import Settings
from deployments.status_board import StatusBoard
from deployments.tokenizer.audit import AuditLog
from deployments.tokenizer.http.app import build_app
from deployments.tokenizer.http.backend import Backend
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.keys import Keys
from deployments.tokenizer.metrics import RequestMetrics
from deployments.tokenizer.model_client import ModelClient
from deployments.tokenizer.relay import Relay
from model.checkpoint import Checkpoint


class TokenizerReplica:
    async def __init__(self, settings: Settings, model: Handle) -> None:  # type: ignore[misc]  # Ray awaits it.
        keys = Keys(os.environ.get("BRIDLE_API_KEY"), settings.policy)
        board = StatusBoard()
        translator = Translator(settings, Checkpoint(settings.model, settings.revision))
        fingerprint = fingerprint_of(translator.vocabulary, settings.match_accents)
        self._backend = Backend(
            translator,
            Relay(
                ModelClient(model, fingerprint),
                RequestMetrics(),
                settings.request_timeout,
                AuditLog(settings.audit_log),
            ),
            lambda: asyncio.to_thread(board.read),
            keys,
        )
        self._watching = asyncio.create_task(keys.watch())
        prepare_replica()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return build_app(self._backend)
