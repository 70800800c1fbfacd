"""Runs each step through torch's operators: on a GPU, in bfloat16, or without the native kernels."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.checkpoint import Checkpoint
from model.networks.linear import activation_dtype
from model.networks.weights import load_network
from model.scheduling.batch import PAGE_SIZE, Batch
from model.torch_backend.attention import PagedAttention


class TorchStepper:
    def __init__(self, checkpoint: Checkpoint, precision: str, device: torch.device) -> None:
        self._shape = shape = checkpoint.architecture
        self._device, self._dtype = device, activation_dtype(precision, device)
        self._network = load_network(checkpoint, precision, device)
        self.page_bytes = shape.layers * 2 * PAGE_SIZE * shape.kv_heads * shape.head_size * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        shape = self._shape
        # Left uninitialised, so that a page takes memory only once it is used.
        self._cache = torch.empty(
            (shape.layers, 2, pages, PAGE_SIZE, shape.kv_heads, shape.head_size), dtype=self._dtype, device=self._device
        )

    def next_logits(self, batch: Batch, kept: list[int]) -> NDArray[np.float32]:
        return self.logits(self.hidden_states(batch, kept))

    @torch.inference_mode()
    def hidden_states(self, batch: Batch, kept: list[int]) -> Tensor:
        self._prepare_pages(batch)
        tokens = torch.tensor([token for chunk in batch.chunks for token in chunk.tokens], device=self._device)
        positions = torch.tensor([at for chunk in batch.chunks for at in chunk.positions], device=self._device)
        attend = PagedAttention(self._cache, batch.chunks, self._shape.attention_windows)
        hidden: Tensor = self._network(tokens, positions, attend)  # [tokens, width]
        return hidden[kept]

    @torch.inference_mode()
    def logits(self, hidden: Tensor) -> NDArray[np.float32]:
        if not len(hidden):
            return np.empty((0, self._shape.vocab_size), np.float32)
        logits: Tensor = self._network.head(hidden)
        return logits.float().cpu().numpy()

    def _prepare_pages(self, batch: Batch) -> None:
        if batch.page_copies:
            sources, destinations = map(list, zip(*batch.page_copies, strict=True))
            self._cache[:, :, destinations] = self._cache[:, :, sources]
        # Zero new pages: attention reads whole pages, and a stale NaN would get through its mask.
        for page in batch.fresh_pages:
            self._cache[:, :, page] = 0
