"""A limit on the processor time that one decision may spend on lists, so that a costly one stalls no one else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[tuple[float, float] | None] = ContextVar("deadline", default=None)


class TooCostlyError(Exception):
    pass


@contextmanager
def budget(seconds: float | None) -> Iterator[None]:
    before = _deadline.set(None if seconds is None else (time.monotonic() + seconds, time.thread_time() + seconds))
    try:
        yield
    finally:
        _deadline.reset(before)


def check_budget() -> None:
    """Call it in any loop that a list can make long."""
    # The thread's clock is slow to read, and it cannot pass its deadline before the wall clock does.
    if (deadline := _deadline.get()) and time.monotonic() >= deadline[0] and time.thread_time() > deadline[1]:
        raise TooCostlyError
