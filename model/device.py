"""Chooses the device that a model runs on."""

import logging

import torch

from model.errors import ModelError

logger = logging.getLogger(__name__)

CPU_PRECISIONS = ("int8", "int4")


def choose_device(wanted: str, precision: str, has_gpu: bool) -> str:
    """`wanted` is auto, cpu or cuda. `has_gpu` says whether this process was given a GPU, not whether it sees one."""
    if wanted == "cuda":
        if precision in CPU_PRECISIONS:
            raise ModelError(f"precision {precision} runs only on the CPU; on cuda, use auto")
        if not has_gpu:
            raise ModelError("device is cuda, and Ray gave this replica no GPU; set num_gpus in its ray_actor_options")
        if problem := _cuda_problem():
            raise ModelError(f"device is cuda, and {problem}")
        return "cuda"
    if wanted == "cpu" or not has_gpu:
        return "cpu"
    if problem := f"precision {precision} cannot use it" if precision in CPU_PRECISIONS else _cuda_problem():
        logger.warning("The model runs on the CPU. There is a GPU, but %s", problem)
        return "cpu"
    return "cuda"


def _cuda_problem() -> str | None:
    if not torch.backends.cuda.is_built():
        return "this build of torch cannot use a GPU; install a CUDA build"
    try:
        # A real kernel, since `is_available` is also true of a card that this build has no code for.
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        return f"torch cannot use the GPU: {cause}"
    return None
