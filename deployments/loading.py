"""From settings to an engine with its weights loaded. It needs no Ray."""

from functools import partial

from decoding.blocklist import Blocklist
from decoding.shortlist import shorten
from deployments.engine import Engine, Sample
from deployments.local_sampler import LocalSampler
from deployments.settings import Device, Settings
from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.pages import PagePool
from model.scheduler import Scheduler
from model.vocabulary import Vocabulary


def load_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    operator_list: Blocklist,
    has_gpu: bool,
    sample: Sample | None = None,
) -> Engine:
    """Without `sample`, the sampler runs in this process."""
    from model.runner import Runner  # Here, so that only model replicas load torch.

    context_length = settings.context_length(checkpoint.architecture)
    device = _choose_device(settings.device, has_gpu)
    cache_bytes = settings.kv_cache_memory
    runner = Runner(checkpoint, settings.precision, device, context_length, cache_bytes, threads=settings.threads)
    window = context_length if checkpoint.architecture.slides else None
    pool = PagePool(runner.pages)
    scheduler = Scheduler(pool, settings.max_batch_size, runner.prefill_tokens, window, runner.costly_depth)
    local = LocalSampler(vocabulary, settings.match_accents)
    # Only logits that travel are worth shortening.
    shortener = partial(shorten, end_tokens=len(vocabulary.end_token_ids)) if sample else None
    return Engine(runner, scheduler, sample or local, local.mask, operator_list, shortener)


def _choose_device(wanted: Device, has_gpu: bool) -> str:
    import torch

    if wanted == "cuda" and not has_gpu:
        raise ModelError("device is cuda, and Ray gave this replica no GPU; set num_gpus in its ray_actor_options")
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ModelError("device is cuda, and this build of torch cannot use a GPU here; install a CUDA build")
    return "cuda" if wanted != "cpu" and has_gpu and torch.cuda.is_available() else "cpu"
