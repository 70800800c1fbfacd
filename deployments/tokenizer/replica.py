"""The `tokenizer` deployment: the HTTP API. It validates, tokenizes, relays text and resumes."""

import asyncio
import os

from starlette.types import ASGIApp

from deployments.fingerprint import fingerprint_of
from deployments.process import Handle, prepare_replica
from deployments.settings import Settings
from deployments.status_board import StatusBoard
from deployments.tokenizer.http.app import build_app
from deployments.tokenizer.http.backend import Backend
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.metrics import RequestMetrics
from deployments.tokenizer.model_client import ModelClient
from deployments.tokenizer.relay import Relay
from model.checkpoint import Checkpoint


class TokenizerReplica:
    def __init__(self, settings: Settings, model: Handle) -> None:
        board = StatusBoard()
        translator = Translator(settings, Checkpoint(settings.model, settings.revision))
        fingerprint = fingerprint_of(translator.vocabulary, settings.match_accents)
        self._backend = Backend(
            translator,
            Relay(ModelClient(model, fingerprint), RequestMetrics(), settings.request_timeout),
            lambda: asyncio.to_thread(board.read),
        )
        prepare_replica()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return build_app(self._backend, os.environ.get("BRIDLE_API_KEY"))
