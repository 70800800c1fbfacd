"""Attention over the paged KV cache, and the plain causal kind that training uses."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.scheduling.batch import PAGE_SIZE
from model.torch_backend.cache import KvCache, LayerShape
from model.torch_backend.tiles import Ints, Limits, Packed, Tile, plan_tiles


def attend_causally(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Whole sequences, [batch, tokens, heads, head size], with no cache."""
    mixed = F.scaled_dot_product_attention(
        queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), is_causal=True, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(2)


def to_device(numbers: Ints, device: torch.device) -> Tensor:
    return torch.from_numpy(numbers).to(device)


class Scoring(NamedTuple):
    """How a layer's scores differ from the usual scaled dot products."""

    scale: float | None = None
    cap: float | None = None  # Gemma 2 squashes its scores into this range.
    sinks: Tensor | None = None  # [heads]: gpt-oss adds a key with this score and no value.


USUAL_SCORING = Scoring()


class PagedAttention:
    """One step's attention: stores the new keys and values, then lets each token see its own row's pages."""

    def __init__(self, cache: KvCache, packed: Packed, limits: Limits) -> None:
        self._cache = cache
        pages = packed.pages_at(np.arange(len(packed.tokens)), packed.positions // PAGE_SIZE)
        self._pages, self._slots = to_device(np.stack((pages, packed.positions % PAGE_SIZE)), cache.device)
        self._plans = {shape: Plan(cache, packed, shape, limits) for shape in set(cache.shapes)}

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring = USUAL_SCORING
    ) -> Tensor:
        key_pages, value_pages = self._cache.layers[layer]
        # All keys are stored before any is read: a row may see pages that another fills in this step.
        key_pages[self._pages, :, self._slots] = keys.to(key_pages.dtype)
        value_pages[self._pages, :, self._slots] = values.to(value_pages.dtype)
        plan = self._plans[self._cache.shapes[layer]]
        return plan.attend(queries.to(key_pages.dtype), key_pages, value_pages, scoring).flatten(1)


class Plan:
    """The tiles of one step, which all the layers of one shape share."""

    def __init__(self, cache: KvCache, packed: Packed, shape: LayerShape, limits: Limits) -> None:
        tiles, split = plan_tiles(packed, shape, limits)
        self._tiles = [DeviceTile(tile, shape, cache) for tile in tiles]
        self._segments = [DeviceTile(tile, shape, cache) for tile in split.tiles] if split else []
        if split:
            self._split_tokens, self._owners = (to_device(each, cache.device) for each in (split.tokens, split.owners))
        # Masks are kept for the next layer only while they are small, or they would add up to a whole score matrix.
        room = limits.masked
        for tile in (*self._segments, *reversed(self._tiles)):
            room -= tile.mask_size
            if room >= 0:
                tile.kept_mask = tile.mask()

    def attend(self, queries: Tensor, key_pages: Tensor, value_pages: Tensor, scoring: Scoring) -> Tensor:
        """[tokens, heads, key size] to [tokens, heads, value size]."""
        mixed = queries.new_empty((*queries.shape[:2], value_pages.shape[-1]))
        for tile in self._tiles:
            if scoring.cap is None and scoring.sinks is None:
                answers = tile.attend(queries, key_pages, value_pages, scoring.scale)
            else:
                answers = _with_sinks(*tile.attend_in_part(queries, key_pages, value_pages, scoring), scoring)
            mixed.index_copy_(0, tile.tokens, answers.to(mixed.dtype))
        if self._segments:
            parts = [tile.attend_in_part(queries, key_pages, value_pages, scoring) for tile in self._segments]
            answers = _with_sinks(*self._merge(*map(torch.cat, zip(*parts, strict=True))), scoring)
            mixed.index_copy_(0, self._split_tokens, answers.to(mixed.dtype))
        return mixed

    def _merge(self, answers: Tensor, log_totals: Tensor) -> tuple[Tensor, Tensor]:
        """Weights each segment's answer by its share of its row's softmax."""
        owners, rows = self._owners, len(self._split_tokens) + 1  # The extra row collects the padding.
        peaks = log_totals.new_full((rows, *log_totals.shape[1:]), -torch.inf)
        peaks.scatter_reduce_(0, owners[:, None, None].expand_as(log_totals), log_totals, "amax")
        weights = (log_totals - peaks[owners]).exp()
        totals = torch.zeros_like(peaks).index_add_(0, owners, weights)
        sums = weights.new_zeros((rows, *answers.shape[1:])).index_add_(0, owners, answers * weights)
        return (sums / totals)[:-1], (peaks + totals.log())[:-1]


class DeviceTile:
    """The query heads of one KV head are laid out as its queries, so that its keys are read once and not repeated.

    This also avoids `enable_gqa`, which with a mask would make CUDA fall back to its slowest kernel.
    """

    def __init__(self, tile: Tile, shape: LayerShape, cache: KvCache) -> None:
        self._shape, self._dtype = shape, cache.dtype
        self._runs, self._queries = tile.tokens.shape
        self._group, self._keys = shape.heads // shape.kv_heads, tile.pages.shape[1] * PAGE_SIZE
        blocks = tile.pages[:, None] * shape.kv_heads + np.arange(shape.kv_heads)[:, None]
        parts = tile.tokens.ravel(), blocks.ravel(), tile.offsets.ravel()
        together = to_device(np.concatenate(parts), cache.device)
        self.tokens, self._blocks, self._offsets = together.split_with_sizes([len(part) for part in parts])
        # One query's mask is broadcast over its group.
        self._mask_copies = self._group if self._queries > 1 else 1
        self.mask_size = len(self.tokens) * self._mask_copies * self._keys
        self.kept_mask: Tensor | None = None

    def mask(self) -> Tensor:
        if self.kept_mask is not None:
            return self.kept_mask
        offsets = self._offsets.view(self._runs, 1, self._queries, 1)
        keys = torch.arange(self._keys, device=offsets.device)
        hidden = keys > offsets
        if self._shape.window is not None:
            hidden |= keys <= offsets - self._shape.window
        mask = offsets.new_zeros((self._runs, self._mask_copies, self._queries, self._keys), dtype=self._dtype)
        return mask.masked_fill_(hidden, -torch.inf).view(self._runs, 1, -1, self._keys)

    def attend(self, queries: Tensor, key_pages: Tensor, value_pages: Tensor, scale: float | None) -> Tensor:
        """Uses torch's fused kernel, which never stores the scores."""
        asked, keys, values = self._grouped(queries), self._gather(key_pages), self._gather(value_pages)
        return self._by_token(F.scaled_dot_product_attention(asked, keys, values, self.mask(), scale=scale))

    def attend_in_part(
        self, queries: Tensor, key_pages: Tensor, value_pages: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        """Also returns the log of each softmax's denominator, which the fused kernel does not give."""
        scale = queries.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale
        # In float32, as in the fused kernel. bfloat16 would round a score of 20 by up to 0.06.
        scores = (self._grouped(queries).float() * scale) @ self._gather(key_pages).float().mT
        if scoring.cap is not None:
            scores = scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
        scores += self.mask()
        peaks = scores.amax(-1, keepdim=True)
        totals = scores.sub_(peaks).exp_().sum(-1, keepdim=True)
        answers = scores.div_(totals).to(self._dtype) @ self._gather(value_pages)
        return self._by_token(answers), self._by_token(peaks + totals.log())

    def _gather(self, pages: Tensor) -> Tensor:
        """[runs, kv heads, keys, size]."""
        blocks = pages.flatten(0, 1).index_select(0, self._blocks)
        return blocks.view(self._runs, self._shape.kv_heads, self._keys, -1)

    def _grouped(self, queries: Tensor) -> Tensor:
        """[tokens, heads, size] to [runs, kv heads, group * queries, size]."""
        asked = queries.index_select(0, self.tokens).view(self._runs, self._queries, *queries.shape[1:])
        return asked.transpose(1, 2).reshape(self._runs, self._shape.kv_heads, -1, queries.shape[-1])

    def _by_token(self, grouped: Tensor) -> Tensor:
        return grouped.reshape(self._runs, self._shape.heads, self._queries, -1).transpose(1, 2).flatten(0, 1)


def _with_sinks(answers: Tensor, log_totals: Tensor, scoring: Scoring) -> Tensor:
    return answers if scoring.sinks is None else answers * (log_totals - scoring.sinks[:, None]).sigmoid()
