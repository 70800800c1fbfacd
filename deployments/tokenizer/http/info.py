"""`GET /info` and `GET /v1/models`. Neither wakes a model replica."""

import time
from importlib.metadata import version

from pydantic import BaseModel

from deployments.cluster.status import BlocklistStatus, ReplicaStatus
from deployments.tokenizer.http import fields
from deployments.tokenizer.http.body import LARGEST_BODY
from deployments.tokenizer.http.shapes import ModelCard
from deployments.tokenizer.jobs import Translator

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


def info(translator: Translator, blocklist: BlocklistStatus | None, replicas: list[ReplicaStatus]) -> Info:
    settings = translator.settings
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


def model_card(translator: Translator) -> ModelCard:
    return {
        "id": translator.settings.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "bridle",
        "max_model_len": translator.context_length,
    }
