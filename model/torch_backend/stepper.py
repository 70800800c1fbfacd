"""Runs each step through torch's operators: on a GPU, in bfloat16, or without the native kernels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model.checkpoint import Checkpoint
from model.networks.linear import activation_dtype
from model.networks.weights import load_network
from model.scheduling.batch import Batch, Chunk
from model.torch_backend.attention import PagedAttention, to_device
from model.torch_backend.cache import KvCache, LayerShape, page_bytes
from model.torch_backend.tiles import CPU_LIMITS, GPU_LIMITS, Packed, fixed_size


class PagedStepper(ABC):
    """Turns a batch into tensors, for any network that leaves its attention to `PagedAttention`."""

    def __init__(self, layers: Sequence[LayerShape], dtype: torch.dtype, device: torch.device) -> None:
        self._layers, self._dtype, self._device = layers, dtype, device
        self.page_bytes = page_bytes(layers, dtype)
        self.limits = GPU_LIMITS if device.type == "cuda" else CPU_LIMITS

    @torch.inference_mode()
    def allocate(self, pages: int) -> None:
        self._cache = KvCache(self._layers, pages, self._dtype, self._device)

    @torch.inference_mode()
    def next_logits(self, batch: Batch, kept: list[int]) -> Tensor:
        return self._next_logits(*self._inputs(batch, kept))[: len(kept)]

    @torch.inference_mode()
    def hidden_states(self, batch: Batch, kept: list[int]) -> Tensor:
        return self._hidden_states(*self._inputs(batch, kept))[: len(kept)]

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def _hidden_states(self, tokens: Tensor, positions: Tensor, kept: Tensor, attend: PagedAttention) -> Tensor: ...

    def _next_logits(self, tokens: Tensor, positions: Tensor, kept: Tensor, attend: PagedAttention) -> Tensor:
        return self.logits(self._hidden_states(tokens, positions, kept, attend))

    def _inputs(self, batch: Batch, kept: list[int]) -> tuple[Tensor, Tensor, Tensor, PagedAttention]:
        self._cache.prepare(batch)
        chunks = batch.chunks
        if self.limits.fixes_shapes and all(len(chunk.tokens) == 1 for chunk in chunks):
            rows, padding = fixed_size(len(chunks)), Chunk([0], 0, (self._cache.spare_page,), wants_next=False)
            chunks, kept = chunks + [padding] * (rows - len(chunks)), kept + [0] * (rows - len(kept))
        packed = Packed(chunks)
        numbers = to_device(np.concatenate((packed.tokens, packed.positions, np.array(kept, np.int64))), self._device)
        tokens, positions, kept_rows = numbers.split_with_sizes([len(packed.tokens), len(packed.tokens), len(kept)])
        return tokens, positions, kept_rows, PagedAttention(self._cache, packed, self.limits)


class TorchStepper(PagedStepper):
    def __init__(self, checkpoint: Checkpoint, precision: str, device: torch.device) -> None:
        self._network = load_network(checkpoint, precision, device)
        self._shape = shape = self._network.architecture
        sizes = shape.heads, shape.kv_heads, shape.head_size, shape.head_size
        layers = [LayerShape(*sizes, window) for window in shape.attention_windows]
        super().__init__(layers, activation_dtype(precision, device), device)

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._network.head(hidden) if len(hidden) else hidden.new_empty((0, self._shape.vocab_size))
        return logits

    def _hidden_states(self, tokens: Tensor, positions: Tensor, kept: Tensor, attend: PagedAttention) -> Tensor:
        hidden: Tensor = self._network(tokens, positions, attend)  # [tokens, width]
        return hidden.index_select(0, kept)
