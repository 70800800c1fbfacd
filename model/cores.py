"""Counts the cores that this process may use, and limits torch's threads."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

CGROUPS = Path("/sys/fs/cgroup")
# The files that hold a container's CPU quota and period, in cgroups v2 and then v1.
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroups: Path = CGROUPS) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in QUOTA_FILES:
        try:
            quota, period = (int(word) for name in names for word in (cgroups / name).read_text().split())
        except (OSError, ValueError):  # no such file, or "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Use around many small operators. On busy cores, torch's threads would mostly spin waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
