"""Runs a batch through the network. Owns the KV cache's memory."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.checkpoint import Checkpoint
from model.cores import usable_cores
from model.device import CPU_PRECISIONS
from model.errors import ModelError, suggesting_upstream
from model.kernels.machine import Machine, find_library
from model.kernels.stepper import NativeStepper
from model.kernels.survey import survey_natively
from model.networks.architecture import OwnArchitecture
from model.networks.linear import automatic_precision
from model.output import Output, Surveyor, to_host
from model.scheduling.batch import Batch, pages_for
from model.torch_backend.stepper import TorchStepper
from model.torch_backend.survey import survey_on_device

PRECISIONS = ("auto", "float32", "float16", "bfloat16", "int8", "int4")
MIB = 2**20
LEAST_DEFAULT_CPU_CACHE, MOST_DEFAULT_CPU_CACHE = 512 * MIB, 4096 * MIB
SCORED_ROWS_AT_ONCE = 64
FORCE_TRANSFORMERS = "BRIDLE_FORCE_TRANSFORMERS"
"""Set this environment variable to 1 to run even a network that Bridle implements through transformers."""


class Description(NamedTuple):
    device: str  # cpu or cuda
    precision: str  # of the weights, and never "auto"
    kernels: str  # native, torch or transformers


class Stepper(Protocol):
    """A network with its KV cache. `kept` has the ascending indices of the tokens whose outputs are wanted."""

    page_bytes: int

    def allocate(self, pages: int) -> None: ...

    def next_logits(self, batch: Batch, kept: list[int]) -> Tensor:
        """Runs the step, and returns [kept, vocab]."""

    def hidden_states(self, batch: Batch, kept: list[int]) -> Tensor:
        """Runs the step, and returns hidden states [kept, width] to pass to `logits`."""

    def logits(self, hidden: Tensor) -> Tensor: ...


class Runner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        precision: str,
        device: str,
        context_length: int,
        cache_bytes: int | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        self._device, self._shape = torch.device(device), checkpoint.architecture
        self.threads = usable_cores() if threads is None else threads
        try:
            with suggesting_upstream(checkpoint.name):
                kernels, self._stepper = _choose_stepper(
                    checkpoint, precision, self._device, context_length, self.threads
                )
        except torch.OutOfMemoryError:
            raise ModelError(f"the weights of {checkpoint.name} do not fit in the GPU's free memory") from None
        precision = automatic_precision(self._device) if precision == "auto" else precision
        self.description = Description(self._device.type, precision, kernels)

        self._surveyor: Surveyor | None = survey_on_device if self._device.type == "cuda" else None
        if isinstance(self._stepper, NativeStepper):
            self._surveyor = partial(survey_natively, self._stepper.machine)
        elif kernels == "transformers" and not self._surveyor and (library := find_library()):
            self._surveyor = partial(survey_natively, Machine(library, 1))

        self.page_bytes = page_bytes = self._stepper.page_bytes
        if cache_bytes is None:
            cache_bytes = self._default_cache_bytes(pages_for(context_length) * page_bytes)
        self.pages = cache_bytes // page_bytes
        if not self.pages:
            raise ModelError(f"kv_cache_memory is {cache_bytes} bytes, and one page of this model takes {page_bytes}")
        try:
            self._stepper.allocate(self.pages)
        except MemoryError:
            raise ModelError(f"kv_cache_memory is {cache_bytes} bytes, more than this machine will give") from None

    @property
    def prefill_tokens(self) -> int:
        """The most prompt tokens in a step: enough for efficient matrix products, yet too few to stall streams."""
        if self._device.type == "cuda":
            return 2048
        return min(64 * (1 + 2**29 // self._shape.approximate_parameters), 2048)

    @property
    def costly_depth(self) -> int:
        """The approximate context length at which a token's attention costs as much as its matrix products."""
        return self._shape.width * (8 if self._device.type == "cuda" else 1)

    def run(self, batch: Batch) -> Output:
        ends = list(zip(batch.chunks, accumulate(len(chunk.tokens) for chunk in batch.chunks), strict=True))
        if not all(0 <= chunk.wants_next <= len(chunk.tokens) for chunk in batch.chunks):
            raise IndexError("a chunk's wants_next must be from 0 to its number of tokens")
        last_tokens = [token for chunk, end in ends for token in range(end - chunk.wants_next, end)]
        scored = [slice(end - len(chunk.tokens), end) for chunk, end in ends if chunk.wants_all]
        if not scored:
            return Output(self._stepper.next_logits(batch, last_tokens), [], self._surveyor)
        hidden = self._stepper.hidden_states(batch, list(range(ends[-1][1])))
        all_logits = [self._each_logits(hidden[rows]) for rows in scored]
        return Output(self._stepper.logits(hidden[last_tokens]), all_logits, self._surveyor)

    def _each_logits(self, hidden: Tensor) -> Iterator[NDArray[np.float32]]:
        for rows in hidden.split(SCORED_ROWS_AT_ONCE):
            yield from to_host(self._stepper.logits(rows))

    def _default_cache_bytes(self, one_context: int) -> int:
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # Loading leaves blocks that torch holds and no longer uses.
            free: int = torch.cuda.mem_get_info(self._device)[0]
            return free // 2
        return min(max(one_context, LEAST_DEFAULT_CPU_CACHE), MOST_DEFAULT_CPU_CACHE)


def _choose_stepper(
    checkpoint: Checkpoint, precision: str, device: torch.device, context_length: int, threads: int
) -> tuple[str, Stepper]:
    if precision not in PRECISIONS:
        raise ModelError(f"precision is {precision!r}, and must be one of {', '.join(PRECISIONS)}")
    if precision in CPU_PRECISIONS and device.type != "cpu":
        raise ModelError(f"precision {precision} runs only on the CPU; on {device.type}, use auto")
    if threads < 1:
        raise ModelError(f"threads is {threads}, and must be at least 1")
    library = find_library() if device.type == "cpu" and precision != "bfloat16" else None
    is_own = isinstance(checkpoint.architecture, OwnArchitecture) and os.environ.get(FORCE_TRANSFORMERS) != "1"
    if is_own and library:
        return "native", NativeStepper(library, checkpoint, precision, threads)
    if precision == "int4":
        lack = "the CPU kernels, which are unavailable" if is_own else "one of Bridle's own networks"
        raise ModelError(f"precision int4 needs {lack}; for {checkpoint.name}, use int8 or auto")
    torch.set_num_threads(threads)
    if device.type == "cuda":
        # cuDNN's attention builds a plan for each new shape, and almost every prompt has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if is_own:
        return "torch", TorchStepper(checkpoint, precision, device)

    from model.transformers_backend.stepper import TransformersStepper  # Importing transformers takes seconds.

    return "transformers", TransformersStepper(library, checkpoint, precision, device, context_length, threads)
