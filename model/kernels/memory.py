"""Memory in huge pages. A step reads every weight once, so small pages would cause constant TLB misses."""

import contextlib
import mmap
import sys

import torch
from torch import Tensor

CACHE_LINE = 64
SLAB_BYTES = 64 * 2**20


def reserve(size: int) -> Tensor:
    """Returns `size` zeroed bytes, which take physical memory only once they are used."""
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"the system refused {size} bytes of memory") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


class Arena:
    """Lays matrices end to end, since most are smaller than a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = reserve(max(size, SLAB_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken
