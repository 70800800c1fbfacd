"""From settings to a model service with its weights loaded. It needs no Ray."""

import time
from typing import TYPE_CHECKING

from decoding.rules.policy import Policy
from deployments.cluster.fingerprint import MismatchError
from deployments.messages import Call, Outcome
from deployments.model.engine.draft_model import DraftModel
from deployments.model.engine.drafts import Drafter
from deployments.model.engine.grammar_masks import GrammarMasks
from deployments.model.sampler_client import Sample
from deployments.model.service import JobService, ModelService
from deployments.sampler.local import LocalSampler
from deployments.settings import Settings
from deployments.upstream.service import UpstreamService
from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from model.vocabulary import Vocabulary

if TYPE_CHECKING:
    from model.runner import Runner

FALLBACK_SECONDS = 5.0
DRAFT_CACHE_BYTES = 512 * 2**20
MOST_TOKENS_WITH_DRAFTS = {"cpu": 16, "cuda": 128}
"""In a larger step, arithmetic and not memory sets the pace, so a drafted token costs as much as a real one."""


def load_model(
    settings: Settings,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    policy: Policy,
    has_gpu: bool,
    sample: Sample | None = None,
) -> JobService:
    """Without `sample`, the sampler runs in this process."""
    local = LocalSampler(vocabulary, settings.match_accents)
    sample = with_fallback(sample, local) if sample else local
    if settings.upstream:
        return UpstreamService(settings, vocabulary, sample, local.steering, policy)

    from model.device import choose_device  # Here, so that only model replicas load torch.

    device = choose_device(settings.device, settings.precision, has_gpu)
    context_length, draft_model = settings.context_length(checkpoint.architecture), None
    grammars = GrammarMasks(vocabulary)
    # The draft model comes first, since on a GPU the large model's cache takes a share of what is left.
    if draft := draft_checkpoint(settings, vocabulary):
        draft_context = min(context_length, draft.architecture.context_length)
        small = _load(settings, draft, device, draft_context, DRAFT_CACHE_BYTES)
        draft_model = DraftModel(*small, grammars, draft_context)
    runner, scheduler = _load(settings, checkpoint, device, context_length, settings.kv_cache_memory)
    drafter = Drafter(MOST_TOKENS_WITH_DRAFTS[device] * (settings.drafts == "auto"), draft_model)
    return ModelService(runner, scheduler, sample, local.steering, policy, grammars, settings.run_ahead, drafter)


def draft_checkpoint(settings: Settings, vocabulary: Vocabulary) -> Checkpoint | None:
    if settings.draft_model is None:
        return None
    if settings.run_ahead == 1 or settings.drafts == "off":
        raise ModelError("draft_model would do nothing with a run_ahead of 1 or with drafts off; leave one of them out")
    checkpoint = Checkpoint(settings.draft_model)
    if Vocabulary(checkpoint).token_bytes != vocabulary.token_bytes:
        raise ModelError(f"the draft model {checkpoint.name} has another vocabulary; choose one of the same family")
    return checkpoint


def _load(
    settings: Settings, checkpoint: Checkpoint, device: str, context_length: int, cache_bytes: int | None
) -> tuple["Runner", Scheduler]:
    from model.runner import Runner

    runner = Runner(checkpoint, settings.precision, device, context_length, cache_bytes, threads=settings.threads)
    window, pool = context_length if checkpoint.architecture.slides else None, PagePool(runner.pages)
    prefill = runner.prefill_tokens
    return runner, Scheduler(
        pool, settings.max_batch_size, prefill, window, runner.costly_depth, prefill // 4, device == "cpu"
    )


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
