"""Cuts a step's attention into tiles of bounded size. This is arithmetic on whole arrays, with no loop over rows."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model.scheduling.batch import PAGE_SIZE, Chunk
from model.torch_backend.cache import LayerShape

Ints = NDArray[np.int64]


class Limits(NamedTuple):
    gathered: int  # numbers of keys and values that one tile may copy out of the cache
    masked: int  # entries in one tile's mask
    queries: int  # of one chunk in one tile
    segment_pages: int  # in each piece of a decoding row that has to be split
    fixes_shapes: bool  # whether decoding steps are padded to a few sizes


CPU_LIMITS = Limits(gathered=2**20, masked=2**22, queries=128, segment_pages=16, fixes_shapes=False)
GPU_LIMITS = Limits(gathered=2**27, masked=2**25, queries=1024, segment_pages=16, fixes_shapes=True)


class Packed:
    """A batch's chunks, laid end to end."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        tokens, pages = [chunk.tokens for chunk in chunks], [chunk.pages for chunk in chunks]
        self.counts, self.tokens = _flatten(tokens)
        page_counts, self.pages = _flatten(pages)
        self.first_tokens, self.first_pages = self.counts.cumsum() - self.counts, page_counts.cumsum() - page_counts
        self.chunk_of, offsets = _expand(self.counts)  # for each token
        self.positions = np.array([chunk.start for chunk in chunks])[self.chunk_of] + offsets

    def pages_at(self, tokens: Ints, indices: Ints) -> Ints:
        """The pages with these indices in the rows of these tokens."""
        pages: Ints = self.pages[self.first_pages[self.chunk_of[tokens]] + indices]
        return pages


class Tile(NamedTuple):
    """Runs of consecutive queries, each with a run of its row's pages. The runs share one attention call."""

    tokens: Ints  # [runs, queries]: indices into the batch's tokens
    pages: Ints  # [runs, pages]
    offsets: Ints  # [runs, queries]: each query's position, counted from the start of its run's first page


class Split(NamedTuple):
    """Decoding rows cut into segments of equal length, whose results must then be merged."""

    tiles: list[Tile]
    tokens: Ints  # [rows]
    owners: Ints  # [segments]: each one's index in `tokens`, or one past the last for a segment that is padding


def fixed_size(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    step = 1 << max((count - 1).bit_length() - 2, 0)
    return -(-count // step) * step


def plan_tiles(packed: Packed, shape: LayerShape, limits: Limits) -> tuple[list[Tile], Split | None]:
    """Every token is in exactly one of the tiles, or in the split."""
    most_pages = max(limits.gathered // (PAGE_SIZE * shape.kv_heads * (shape.key_size + shape.value_size)), 1)
    tiles = list(_prefill_tiles(packed, shape, limits, most_pages))
    tokens = packed.first_tokens[packed.counts == 1]
    if not len(tokens):
        return tiles, None

    first, counts = _visible_pages(packed, tokens, tokens, shape.window)
    round_up = fixed_size if limits.fixes_shapes else int
    longest, segment = round_up(int(counts.max())), min(limits.segment_pages, most_pages)
    # Padding every row to the longest is the quickest, unless one row is much longer than the rest.
    if longest <= most_pages and longest * len(tokens) <= 2 * counts.sum() + segment * len(tokens):
        return [*tiles, *_tiles(packed, tokens[:, None], first, longest, most_pages // longest)], None

    owners, numbers = _expand(-(-counts // segment))
    padding = (0, round_up(len(owners)) - len(owners))
    sources, numbers = np.pad(owners, padding), np.pad(numbers, padding)  # Padding repeats the first segment.
    pieces = _tiles(packed, tokens[sources, None], first[sources] + numbers * segment, segment, most_pages // segment)
    return tiles, Split(list(pieces), tokens, np.pad(owners, padding, constant_values=len(tokens)))


def _prefill_tiles(packed: Packed, shape: LayerShape, limits: Limits, most_pages: int) -> Iterator[Tile]:
    chunks = np.flatnonzero(packed.counts > 1)
    starts, lengths = packed.first_tokens[chunks], packed.counts[chunks]
    mask_for_a_page = PAGE_SIZE * shape.heads // shape.kv_heads  # of one query
    _, counts = _visible_pages(packed, starts, starts + lengths - 1, shape.window)
    most_queries = (limits.masked // (counts * mask_for_a_page)).clip(1, limits.queries)

    owners, numbers = _expand(-(-lengths // most_queries))
    skipped = numbers * most_queries[owners]
    starts, lengths = starts[owners] + skipped, np.minimum(most_queries[owners], lengths[owners] - skipped)
    first, counts = _visible_pages(packed, starts, starts + lengths - 1, shape.window)
    # Runs share a tile if they have as many queries, and if padding would at most double their pages.
    kinds = lengths * 64 + np.ceil(np.log2(counts)).astype(np.int64)
    for kind in np.unique(kinds):
        alike = kinds == kind
        queries, pages = int(lengths[alike][0]), int(counts[alike].max())
        at_once = min(most_pages, limits.masked // (queries * mask_for_a_page)) // pages
        yield from _tiles(packed, starts[alike, None] + np.arange(queries), first[alike], pages, max(at_once, 1))


def _tiles(packed: Packed, tokens: Ints, first_pages: Ints, page_count: int, at_once: int) -> Iterator[Tile]:
    positions = packed.positions[tokens]
    # A short run repeats its own last page, because a NaN in another request's page would get through the mask.
    indices = np.minimum(first_pages[:, None] + np.arange(page_count), positions[:, -1:] // PAGE_SIZE)
    whole = Tile(tokens, packed.pages_at(tokens[:, :1], indices), positions - first_pages[:, None] * PAGE_SIZE)
    for start in range(0, len(tokens), at_once):
        yield Tile(*(part[start : start + at_once] for part in whole))


def _visible_pages(packed: Packed, first_tokens: Ints, last_tokens: Ints, window: int | None) -> tuple[Ints, Ints]:
    """For each run of tokens, the index of the first page that it sees, and the number of pages."""
    positions = packed.positions[first_tokens]
    first = np.zeros_like(positions) if window is None else np.maximum(positions - window + 1, 0) // PAGE_SIZE
    return first, packed.positions[last_tokens] // PAGE_SIZE + 1 - first


def _flatten(lists: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    return np.fromiter(map(len, lists), np.int64), np.fromiter(chain.from_iterable(lists), np.int64)


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """[2, 3] gives the owners [0, 0, 1, 1, 1] and the numbers [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
