"""`GET /info`, `GET /health` and `GET /v1/models`. None of them wakes a model replica."""

import time
from importlib.metadata import version

from pydantic import BaseModel

from deployments.cluster.status import BlocklistStatus, ReplicaStatus
from deployments.tokenizer.http import fields
from deployments.tokenizer.http.backend import Backend
from deployments.tokenizer.http.body import LARGEST_BODY
from deployments.tokenizer.http.shapes import Health, ModelCard
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.retries import unavailable

STARTED = int(time.time())


class Limits(BaseModel):
    max_tokens: int
    max_batch_size: int
    request_timeout: float
    choices: int = fields.MOST_CHOICES
    rows: int = fields.MOST_ROWS
    stop_strings: int = fields.MOST_STOPS
    blocked_phrases: int = fields.MOST_PHRASES
    phrase_characters: int = fields.LONGEST_ENTRY
    top_logprobs: int = fields.MOST_ALTERNATIVES
    body_bytes: int = LARGEST_BODY


class Info(BaseModel):
    version: str
    model: str
    context_length: int
    sliding_window: bool
    vocab_size: int
    chat: bool
    precision: str
    sampler: str
    limits: Limits
    blocklist: BlocklistStatus | None  # None until a model replica has started
    replicas: list[ReplicaStatus]


async def info(backend: Backend) -> Info:
    translator, settings = backend.translator, backend.translator.settings
    blocklist, replicas = await backend.read_status()
    return Info(
        version=version("bridle"),
        model=settings.name,
        context_length=translator.context_length,
        sliding_window=translator.slides,
        vocab_size=translator.vocabulary.size,
        chat=translator.chat.is_usable,
        precision=settings.precision,
        sampler=settings.sampler,
        limits=Limits(**settings.model_dump(include={"max_tokens", "max_batch_size", "request_timeout"})),
        blocklist=blocklist,
        replicas=replicas,
    )


async def health(backend: Backend) -> Health:
    if outage := (await backend.relay.condition()).outage:
        raise unavailable(outage)
    return {"status": "ok"}


def model_card(translator: Translator) -> ModelCard:
    return {
        "id": translator.settings.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "bridle",
        "max_model_len": translator.context_length,
    }
