"""Attention over the paged KV cache, and the plain causal kind that training uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from model.scheduling.batch import PAGE_SIZE, Chunk, pages_for


def attend_causally(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Whole sequences, [batch, tokens, heads, head size], with no cache."""
    mixed = F.scaled_dot_product_attention(
        queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), is_causal=True, enable_gqa=True
    )
    return mixed.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class Bucket:
    """Chunks that share one attention call. They have equal numbers of queries and similar numbers of keys."""

    chunks: int
    query_rows: Tensor  # [chunks * queries]: indices into the batch's tokens
    pages: Tensor  # [chunks * pages]
    biases: dict[int | None, Tensor]  # for each attention window: [chunks, 1, queries, keys]


class PagedAttention:
    """One step's attention: stores the new keys and values, then lets each chunk see its own pages."""

    def __init__(self, cache: Tensor, chunks: Sequence[Chunk], windows: Sequence[int | None]) -> None:
        self._cache = cache  # [layers, keys and values, pages, PAGE_SIZE, kv heads, head size]
        self._windows = windows
        slots = [
            chunk.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for chunk in chunks for at in chunk.positions
        ]
        self._slots = torch.tensor(slots, device=cache.device)
        self._buckets = [self._bucket(members) for members in _similar_chunks(chunks)]

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        key_pages, value_pages = self._cache[layer].unbind()
        key_pages.flatten(0, 1).index_copy_(0, self._slots, keys)
        value_pages.flatten(0, 1).index_copy_(0, self._slots, values)

        mixed = queries.new_empty(queries.shape)
        for bucket in self._buckets:
            shape = (bucket.chunks, -1, *keys.shape[1:])
            seen_keys = key_pages.index_select(0, bucket.pages).view(shape).transpose(1, 2)
            seen_values = value_pages.index_select(0, bucket.pages).view(shape).transpose(1, 2)
            asked = queries.index_select(0, bucket.query_rows)
            bias = bucket.biases[self._windows[layer]]
            if len(asked) == bucket.chunks:
                # Decoding: treat the query heads of one KV head as its queries, so that its keys are read once.
                grouped = asked.view(bucket.chunks, keys.shape[1], -1, keys.shape[2])
                answers = F.scaled_dot_product_attention(grouped, seen_keys, seen_values, bias)
            else:
                by_head = asked.unflatten(0, (bucket.chunks, -1)).transpose(1, 2)
                answers = F.scaled_dot_product_attention(by_head, seen_keys, seen_values, bias, enable_gqa=True)
                answers = answers.transpose(1, 2)
            mixed.index_copy_(0, bucket.query_rows, answers.reshape(asked.shape))
        return mixed.flatten(1)

    def _bucket(self, members: list[tuple[int, Chunk]]) -> Bucket:
        device = self._cache.device
        page_count = max(pages_for(chunk.end) for _, chunk in members)
        # Pad with the chunk's own first page, because a NaN in another request's page would get through the mask.
        pages = [page for _, chunk in members for page in (*chunk.pages, *chunk.pages[:1] * page_count)[:page_count]]
        rows = [row for first, chunk in members for row in range(first, first + len(chunk.tokens))]
        positions = torch.tensor([list(chunk.positions) for _, chunk in members], device=device)
        age = positions[:, None, :, None] - torch.arange(page_count * PAGE_SIZE, device=device)
        biases = {}
        for window in set(self._windows):
            hidden = age < 0 if window is None else (age < 0) | (age >= window)
            biases[window] = self._cache.new_zeros(age.shape).masked_fill_(hidden, -torch.inf)
        return Bucket(len(members), torch.tensor(rows, device=device), torch.tensor(pages, device=device), biases)


def _similar_chunks(chunks: Sequence[Chunk]) -> Iterator[list[tuple[int, Chunk]]]:
    """Groups (first row, chunk) pairs by length, so that padding roughly doubles a chunk's keys at worst."""
    placed, first_row = [], 0
    for chunk in chunks:
        placed.append((first_row, chunk))
        first_row += len(chunk.tokens)
    members: list[tuple[int, Chunk]] = []
    for first_row, chunk in sorted(placed, key=lambda item: (len(item[1].tokens), item[1].end)):
        if members:
            shortest = members[0][1]
            if len(chunk.tokens) != len(shortest.tokens) or chunk.end > 2 * shortest.end + 4 * PAGE_SIZE:
                yield members
                members = []
        members.append((first_row, chunk))
    yield members
