"""Keeps old and new replicas from misreading each other while an update replaces them one deployment at a time."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

import numpy as np

from deployments.messages import Call, Item, Job, Outcome
from deployments.settings import Settings
from model.vocabulary import Vocabulary

PROTOCOL = 2
"""Raise it when a message changes its meaning and keeps its fields. A change of fields is noticed without it."""

LEAST_UNCOPIED_BYTES = 2**14

# Built-in types only, so that any version of Bridle can unpickle it and compare the fingerprint.
Envelope = tuple[str, bytes, list[Any]]


class MismatchError(Exception):
    """The two replicas differ in their protocol, their model or their matching options."""


def fingerprint_of(vocabulary: Vocabulary, match_accents: bool) -> str:
    shapes = [shape for message in (Job, Item, Call, Outcome) for shape in _shapes(message)]
    facts = (PROTOCOL, shapes, vocabulary.token_bytes, vocabulary.end_token_ids, match_accents)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def job_fingerprint(vocabulary: Vocabulary, settings: Settings) -> str:
    """For the hop from the tokenizer, which fits a job to one model's template and context, and names that model."""
    facts = (fingerprint_of(vocabulary, settings.match_accents), settings.model, settings.revision)
    return hashlib.sha256(repr((*facts, settings.max_model_len)).encode()).hexdigest()[:16]


def seal(message: Job | Call, fingerprint: str) -> Envelope:
    large: list[Any] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        """Whole rows of logits stay outside the pickle, so that they are not copied once more."""
        if buffer.raw().nbytes < LEAST_UNCOPIED_BYTES:
            return True
        large.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    return fingerprint, pickle.dumps(message, 5, buffer_callback=is_inline), large


def unseal(envelope: Envelope, fingerprint: str) -> Any:
    senders, message, large = envelope
    if senders != fingerprint:
        raise MismatchError
    return pickle.loads(message, buffers=large)


def _shapes(kind: Any) -> Iterator[tuple[str, ...]]:
    """The names of each class in a message and of its fields, which is all that a pickle relies on."""
    is_ours = isinstance(kind, type) and kind.__module__.startswith(("decoding.", "deployments."))
    fields = get_type_hints(kind) if is_ours else {}
    if is_ours:
        yield kind.__module__, kind.__name__, *fields
    for inner in fields.values() or get_args(kind):
        yield from _shapes(inner)
