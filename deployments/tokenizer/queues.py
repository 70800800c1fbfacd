"""A queue for each tenant, in which its jobs wait until a model replica has a place for them."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing

from deployments.messages import BUSY, Item, Job
from deployments.tokenizer.relay import QUEUE_FULL

QUEUED_BATCHES = 8
OFFER_SECONDS = 0.1
PATIENCE_SECONDS = 2.0

Answer = tuple[Item | None, AsyncGenerator[Item]]
"""A replica's first item, and the rest of its stream."""


class TenantQueues:
    """Ray's own queue is first come, first served, so one tenant could fill it for all."""

    def __init__(
        self, generate: Callable[[Job], AsyncGenerator[Item]], max_batch_size: int, report: Callable[[int], None]
    ) -> None:
        """`report` is told how many jobs are waiting, whenever that changes."""
        self._generate, self._limit, self._report = generate, QUEUED_BATCHES * max_batch_size, report
        self._unanswered: Counter[str | None] = Counter()
        self._fronts: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def __call__(self, job: Job) -> AsyncGenerator[Item]:
        """Gives the items of the first replica that is not busy. A job that has lost its replica does not queue."""
        if self._unanswered[job.tenant] >= self._limit and not job.seen_list:
            yield QUEUE_FULL
            return
        self._count(job, +1)
        try:
            first, items = await self._wait_for_a_place(job)
        finally:
            self._count(job, -1)
        async with aclosing(items):
            if first is not None:
                yield first
            async for item in items:
                yield item

    async def _wait_for_a_place(self, job: Job) -> Answer:
        front = self._fronts[job.tenant]
        if (job.seen_list or not front.locked()) and (answer := await self._offer(job)):
            return answer
        await front.acquire()  # A lock is granted in order of arrival.
        with ExitStack() as at_the_front:
            at_the_front.callback(front.release)
            while True:
                # If this offer goes to a hung replica, the jobs behind must not wait with it.
                stepping_aside = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, at_the_front.close)
                if answer := await self._offer(job):
                    return answer
                stepping_aside.cancel()
                await asyncio.sleep(OFFER_SECONDS)

    async def _offer(self, job: Job) -> Answer | None:
        items = self._generate(job)
        if (first := await anext(items, None)) != BUSY:
            return first, items
        async for _ in items:  # Closing the stream before its end would cost a call to cancel it.
            pass
        return None

    def _count(self, job: Job, change: int) -> None:
        self._unanswered[job.tenant] += change
        self._report(self._unanswered.total())
