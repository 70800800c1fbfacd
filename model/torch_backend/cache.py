"""The KV cache as torch tensors."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from model.scheduling.batch import PAGE_SIZE, Batch


class LayerShape(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int | None  # how many tokens a query sees, if not all


def page_bytes(layers: Sequence[LayerShape], dtype: torch.dtype) -> int:
    return sum(PAGE_SIZE * each.kv_heads * (each.key_size + each.value_size) * dtype.itemsize for each in layers)


class KvCache:
    """Layers of one shape share a pair of tensors, so that a page is copied or cleared in all of them at once."""

    def __init__(self, layers: Sequence[LayerShape], pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.shapes, self.dtype, self.device = layers, dtype, device
        self.spare_page = pages  # belongs to no request; the rows that pad a step write to it
        try:
            # Left uninitialised, so that on a CPU a page takes memory only once it is used.
            pairs = {
                shape: [
                    torch.empty((count, pages + 1, shape.kv_heads, PAGE_SIZE, size), dtype=dtype, device=device)
                    for size in (shape.key_size, shape.value_size)
                ]
                for shape, count in Counter(layers).items()
            }
        except (RuntimeError, TypeError) as error:  # A size beyond 64 bits gives the TypeError.
            raise MemoryError(str(error)) from None
        self._tensors = [tensor for pair in pairs.values() for tensor in pair]
        unbound = {shape: zip(keys.unbind(), values.unbind(), strict=True) for shape, (keys, values) in pairs.items()}
        self.layers = [next(unbound[shape]) for shape in layers]  # keys and values: [pages, kv heads, PAGE_SIZE, size]
        self.prepare(Batch(fresh_pages=[self.spare_page]))

    def prepare(self, batch: Batch) -> None:
        if batch.page_copies:
            sources, destinations = torch.tensor(list(zip(*batch.page_copies, strict=True)), device=self.device)
            for tensor in self._tensors:
                tensor[:, destinations] = tensor[:, sources]
        # Attention reads whole pages, and a stale NaN would get through its mask.
        if batch.fresh_pages:
            fresh = torch.tensor(batch.fresh_pages, device=self.device)
            for tensor in self._tensors:
                tensor.index_fill_(1, fresh, 0)
