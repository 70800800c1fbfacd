"""A row's tokens, and the pages that hold their keys and values."""

from collections import Counter
from dataclasses import dataclass, field

from model.scheduling.batch import PAGE_SIZE, Batch, pages_for
from model.scheduling.pages import PagePool, page_key


@dataclass(eq=False)
class CachedRow:
    tokens: list[int]
    root_key: bytes
    start: int = 0  # where the sliding window begins; positions in the cache count from here
    computed: int = 0  # tokens from `start` on that are in the cache
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # the prefix-cache keys of its full pages

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.start - self.computed

    def fork(self, tokens: list[int], kept: int, start: int, pool: PagePool) -> "CachedRow":
        """A row whose first `kept` tokens are this one's, sharing their pages."""
        # Once the window slides, every token has a different context, so no cached entry is valid.
        computed = min(self.computed, min(kept, len(tokens) - 1) - start) if start == self.start else 0
        pages = self.pages[: pages_for(computed)]
        pool.share(pages)
        return CachedRow(tokens, self.root_key, start, computed, pages, self.keys[: computed // PAGE_SIZE])

    def release(self, pool: PagePool) -> None:
        pool.release(self.pages)
        self.computed, self.pages, self.keys = 0, [], []

    def reuse_prefix(self, pool: PagePool, limit: int) -> None:
        """Reuses pages from the prefix cache for the row's next tokens, up to position `limit`."""
        while self.start == 0 and self.computed % PAGE_SIZE == 0 and self.computed + PAGE_SIZE <= limit:
            key = self._next_key()
            page = pool.find(key)
            if page is None:
                return
            pool.share([page])
            self.pages.append(page)
            self.keys.append(key)
            self.computed += PAGE_SIZE

    def extend(self, count: int, pool: PagePool, batch: Batch) -> None:
        """Makes room for `count` more tokens, which this batch will compute."""
        if self.computed % PAGE_SIZE and pool.owners(self.pages[-1]) > 1:
            shared, self.pages[-1] = self.pages[-1], pool.take()
            batch.page_copies.append((shared, self.pages[-1]))
            pool.release([shared])
        elif self.computed % PAGE_SIZE:
            pool.withdraw(self.pages[-1])  # After a rewind this page may be in the prefix cache, and it will change.
        self.computed += count
        while len(self.pages) < pages_for(self.computed):
            self.pages.append(pool.take())
            batch.fresh_pages.append(self.pages[-1])
        # Published before they are computed. Later rows in this batch can safely share them, because each layer
        # stores all of its keys and values before it reads any.
        while self.start == 0 and len(self.keys) < self.computed // PAGE_SIZE:
            self.keys.append(self._next_key())
            pool.publish(self.keys[-1], self.pages[len(self.keys) - 1])

    def _next_key(self) -> bytes:
        first = len(self.keys) * PAGE_SIZE
        return page_key(self.keys[-1] if self.keys else self.root_key, self.tokens[first : first + PAGE_SIZE])


def pages_needed(rows: list[CachedRow], count: int, pool: PagePool) -> int:
    """Exactly how many pages it takes to extend each of these rows by `count` tokens."""
    fresh = sum(pages_for(row.computed + count) - len(row.pages) for row in rows)
    writers = Counter(row.pages[-1] for row in rows if row.computed % PAGE_SIZE)
    # A row copies a shared page before writing to it, except for the last owner, which writes in place.
    return fresh + sum(min(writing, pool.owners(page) - 1) for page, writing in writers.items())
