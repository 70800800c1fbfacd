"""From settings to a model service with its weights loaded. It needs no Ray."""

import time
from functools import partial

from decoding.policy import Policy
from decoding.shortlist import shorten
from deployments.fingerprint import MismatchError
from deployments.messages import Call, Outcome
from deployments.model.sampler_client import Sample
from deployments.model.service import ModelService
from deployments.sampler.local import LocalSampler
from deployments.settings import Settings
from model.checkpoint import Checkpoint
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from model.vocabulary import Vocabulary

FALLBACK_SECONDS = 5.0


def load_model(
    settings: Settings,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    policy: Policy,
    has_gpu: bool,
    sample: Sample | None = None,
) -> ModelService:
    """Without `sample`, the sampler runs in this process."""
    # Imported here, so that only model replicas load torch.
    from model.device import choose_device
    from model.runner import Runner

    context_length = settings.context_length(checkpoint.architecture)
    device = choose_device(settings.device, settings.precision, has_gpu)
    cache_bytes = settings.kv_cache_memory
    runner = Runner(checkpoint, settings.precision, device, context_length, cache_bytes, threads=settings.threads)
    window = context_length if checkpoint.architecture.slides else None
    pool = PagePool(runner.pages)
    scheduler = Scheduler(pool, settings.max_batch_size, runner.prefill_tokens, window, runner.costly_depth)
    local = LocalSampler(vocabulary, settings.match_accents)
    # Shortening the logits saves time only when they are sent to another process.
    shortener = partial(shorten, end_tokens=len(vocabulary.end_token_ids)) if sample else None
    sample = with_fallback(sample, local) if sample else local
    return ModelService(runner, scheduler, sample, local.mask, policy, shortener)


def with_fallback(remote: Sample, local: Sample) -> Sample:
    """Samples in this process while an update has left no sampler replica with this replica's fingerprint."""
    local_until = 0.0

    async def sample(call: Call) -> list[Outcome]:
        nonlocal local_until
        if time.monotonic() >= local_until:
            try:
                return await remote(call)
            except MismatchError:
                local_until = time.monotonic() + FALLBACK_SECONDS
        return await local(call)

    return sample
