"""`GET /info` and `GET /v1/models`. Neither wakes a model replica."""

import time
from importlib.metadata import version

from pydantic import BaseModel

from deployments.audit.lines import AuditStatus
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
    audit: AuditStatus | None  # of the tokenizer replica that answers; None with no audit log


def info(
    translator: Translator, blocklist: BlocklistStatus | None, replicas: list[ReplicaStatus], audit: AuditStatus | None
) -> Info:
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
        audit=audit,
    )


def as_a_tenant_sees_it(whole: Info, translator: Translator, tenant: str) -> Info:
    """With the size of its own rules, and nothing of the operator's files or of other tenants' load."""
    lists = [rule.blocklist for rule in translator.rules.policy.of_tenant(tenant)]
    phrases, token_ids = sum(len(each.phrases) for each in lists), sum(len(each.token_ids) for each in lists)
    own = whole.blocklist and BlocklistStatus(
        version=whole.blocklist.version, phrases=phrases, token_ids=token_ids, error=None
    )
    return whole.model_copy(update={"blocklist": own, "replicas": [], "audit": None})


def model_card(translator: Translator) -> ModelCard:
    return {
        "id": translator.settings.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "bridle",
        "max_model_len": translator.context_length,
    }
