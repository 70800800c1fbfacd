"""Runs a batch through the network. Owns the KV cache's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.attention import PagedAttention
from model.batch import PAGE_SIZE, Batch, pages_for
from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.linear import activation_dtype
from model.weights import load_network

MIB = 2**20
LEAST_DEFAULT_CPU_CACHE, MOST_DEFAULT_CPU_CACHE = 512 * MIB, 4096 * MIB
SCORED_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Output:
    next_logits: NDArray[np.float32]  # [chunks that want them, vocab]
    all_logits: list[Iterator[NDArray[np.float32]]]  # for each chunk that wants them, a row per token, made as read


class Runner:
    def __init__(
        self, checkpoint: Checkpoint, precision: str, device: str, context_length: int, cache_bytes: int | None = None
    ) -> None:
        self._device = torch.device(device)
        self._shape = shape = checkpoint.architecture
        self._network = load_network(checkpoint, precision, self._device)

        dtype = activation_dtype(precision, self._device)
        page_bytes = shape.layers * 2 * PAGE_SIZE * shape.kv_heads * shape.head_size * dtype.itemsize
        if cache_bytes is None:
            cache_bytes = self._default_cache_bytes(pages_for(context_length) * page_bytes)
        self.pages = cache_bytes // page_bytes
        if not self.pages:
            raise ModelError(f"kv_cache_memory is {cache_bytes} bytes, and one page of this model takes {page_bytes}")
        # Left uninitialised, so that a page takes memory only once it is used.
        self._cache = torch.empty(
            (shape.layers, 2, self.pages, PAGE_SIZE, shape.kv_heads, shape.head_size), dtype=dtype, device=self._device
        )

    @property
    def prefill_tokens(self) -> int:
        """Prompt tokens a step: enough to keep the products efficient, and few enough that streams keep moving."""
        if self._device.type == "cuda":
            return 2048
        return min(64 * (1 + 2**29 // self._shape.approximate_parameters), 2048)

    @torch.inference_mode()
    def run(self, batch: Batch) -> Output:
        self._prepare_pages(batch)
        tokens = torch.tensor([token for chunk in batch.chunks for token in chunk.tokens], device=self._device)
        positions = torch.tensor([at for chunk in batch.chunks for at in chunk.positions], device=self._device)
        attend = PagedAttention(self._cache, batch.chunks, self._shape.attention_windows)
        hidden = self._network(tokens, positions, attend)  # [tokens, width]

        ends = list(zip(batch.chunks, accumulate(len(chunk.tokens) for chunk in batch.chunks), strict=True))
        return Output(
            self._logits(hidden[[end - 1 for chunk, end in ends if chunk.wants_next]]),
            [self._each_logits(hidden[end - len(chunk.tokens) : end]) for chunk, end in ends if chunk.wants_all],
        )

    def _prepare_pages(self, batch: Batch) -> None:
        if batch.page_copies:
            sources, destinations = map(list, zip(*batch.page_copies, strict=True))
            self._cache[:, :, destinations] = self._cache[:, :, sources]
        # Attention reads whole pages, and its mask does not stop a NaN.
        for page in batch.fresh_pages:
            self._cache[:, :, page] = 0

    @torch.inference_mode()
    def _logits(self, hidden: Tensor) -> NDArray[np.float32]:
        if not len(hidden):
            return np.empty((0, self._shape.vocab_size), np.float32)
        logits: Tensor = self._network.head(hidden)
        return logits.float().cpu().numpy()

    def _each_logits(self, hidden: Tensor) -> Iterator[NDArray[np.float32]]:
        for rows in hidden.split(SCORED_ROWS_AT_ONCE):
            yield from self._logits(rows)

    def _default_cache_bytes(self, one_context: int) -> int:
        if self._device.type == "cuda":
            free: int = torch.cuda.mem_get_info(self._device)[0]
            return free // 2
        return min(max(one_context, LEAST_DEFAULT_CPU_CACHE), MOST_DEFAULT_CPU_CACHE)
