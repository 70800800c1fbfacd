"""Allocates the KV cache's pages, and keeps full pages as a prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_key(tenant: bytes) -> bytes:
    """What stands before a row's first page. No page has such a key."""
    return hashlib.blake2b(tenant, digest_size=16, person=b"root").digest()


def page_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """A full page's key in the prefix cache: a hash of its tokens and all the tokens before them."""
    return hashlib.blake2b(previous_key + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Reference-counted pages. Publishing one adds it to the prefix cache, where it stays until room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._owners = [0] * size
        # A stack, so that a light load reuses the same pages and the rest never take memory.
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and unowned, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if not self._blank:
            self.withdraw(next(iter(self._idle)))
        page = self._blank.pop()
        self._owners[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._owners[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that it is evicted first. A cached page is useless without those before it.
        for page in reversed(pages):
            self._owners[page] -= 1
            if self._owners[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def owners(self, page: int) -> int:
        return self._owners[page]

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def publish(self, key: bytes, page: int) -> None:
        if key in self._page_of:
            self.withdraw(self._page_of[key])
        self._page_of[key], self._key_of[page] = page, key

    def withdraw(self, page: int) -> None:
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

    def withdraw_all(self) -> None:
        for page in list(self._key_of):
            self.withdraw(page)
