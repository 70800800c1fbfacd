"""One step's work, as the scheduler hands it to the runner."""

from dataclasses import dataclass, field

PAGE_SIZE = 16
"""Tokens in one page of the KV cache."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one row, whose earlier tokens are in the cache."""

    tokens: list[int]
    start: int
    pages: tuple[int, ...]  # the row's pages, from its start to this chunk's end
    wants_next: int  # the logits are returned after each of this many last tokens; True counts as 1
    wants_all: bool = False  # whether to return the logits after every token, to score a prompt

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def positions(self) -> range:
        return range(self.start, self.end)


@dataclass
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, destination), copied before the step
    fresh_pages: list[int] = field(default_factory=list)  # newly allocated, so they still hold old data
