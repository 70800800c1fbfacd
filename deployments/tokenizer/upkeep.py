"""The loops that keep a process's policy fresh and its audit log written."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress

from deployments.policy.text_policy import TextPolicy
from deployments.policy.watch import POLL_SECONDS
from deployments.tokenizer.auditor import Auditor
from deployments.tokenizer.metrics import RequestMetrics

SLOW_POLL_SECONDS = 1.0


def upkeep(rules: TextPolicy, auditor: Auditor, metrics: RequestMetrics) -> list[Coroutine[None, None, None]]:
    loops = [repeat(rules.poll, POLL_SECONDS), repeat(rules.follow_inline, SLOW_POLL_SECONDS)]
    if file := auditor.log.file:
        loops += [repeat(file.flush, SLOW_POLL_SECONDS), repeat(lambda: metrics.audit(file.status), SLOW_POLL_SECONDS)]
    return loops


async def repeat(work: Callable[[], object], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        with suppress(Exception):  # Ray's head may be away for a while.
            await asyncio.to_thread(work)
