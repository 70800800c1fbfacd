"""The `tokenizer` deployment: the HTTP API. It validates, tokenizes, relays text and resumes."""

import asyncio
import os

from starlette.types import ASGIApp

from deployments.handles import Handle, ModelHandle
from deployments.http.app import build_app
from deployments.http.backend import Backend
from deployments.http.jobs import Translator
from deployments.metrics import RequestMetrics
from deployments.process import prepare_replica
from deployments.relay import Relay
from deployments.settings import Settings
from deployments.status_board import StatusBoard
from model.checkpoint import Checkpoint


class TokenizerReplica:
    def __init__(self, settings: Settings, model: Handle) -> None:
        board = StatusBoard()
        self._backend = Backend(
            Translator(settings, Checkpoint(settings.model, settings.revision)),
            Relay(ModelHandle(model), RequestMetrics(), settings.request_timeout),
            lambda: asyncio.to_thread(board.read),
        )
        prepare_replica()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return build_app(self._backend, os.environ.get("BRIDLE_API_KEY"))
