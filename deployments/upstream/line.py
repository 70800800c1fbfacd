"""One reply's use of the engines: its seat, its one piece of work at a time, and what follows a failure."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import NamedTuple, TypeVar

from deployments.messages import Failed, Refused
from deployments.upstream.pool import Pool, Seat
from deployments.upstream.protocol import Adapter, Cached, EngineError, Request, Seen
from deployments.upstream.server import Server

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

MOST_FAILURES = 4
"""In a row, with no token between them. A request may be what kills its engine."""

RETRY_SECONDS = 0.2
MOST_BUSY_SECONDS = 10.0
MOST_SILENT_SECONDS = 60.0
"""Between two tokens of a reply. An engine's first token may take any time, since it must read the prompt."""

FRESH_SECONDS = 1.0


class EndedError(Exception):
    """The job cannot go on."""

    def __init__(self, item: Failed | Refused) -> None:
        self.item = item


class Access(NamedTuple):
    """An engine, as one piece of work uses it."""

    server: Server
    adapter: Adapter
    on_cached: Callable[[int], object]
    warm: set[Server]  # the engines that have read this reply's prompt

    async def generate(self, request: Request) -> AsyncGenerator[Seen]:
        server, loop, is_first = self.server, asyncio.get_running_loop(), True
        server.requests += 1
        patience = MOST_SILENT_SECONDS if server in self.warm else None
        try:
            async with aclosing(self.adapter.generate(request)) as items, asyncio.timeout(patience) as silence:
                while True:
                    with server.connection.reading():
                        item = await anext(items, None)
                        seen = self._checked(item) if isinstance(item, Seen) else None
                    if isinstance(item, Cached):
                        self.on_cached(item.tokens)
                    elif seen is None:
                        break
                    else:
                        server.tokens += 1
                        is_first = False
                        self.warm.add(server)
                        if (silence.when() or 0) < loop.time() + MOST_SILENT_SECONDS:
                            silence.reschedule(loop.time() + MOST_SILENT_SECONDS * 1.1)
                        yield seen
        except TimeoutError:
            raise EngineError(f"the engine at {server.connection.url} fell silent") from None
        if is_first:
            raise EngineError(f"the engine at {server.connection.url} sent no token", 502)

    async def one(self, request: Request) -> Seen:
        """The request is for one position and its log-probabilities."""
        seen = [each async for each in self.generate(request)][0]  # noqa: RUF015  # The stream is read to its end.
        if not seen.logprobs:
            raise EngineError(f"the engine at {self.server.connection.url} sent no log-probabilities", 502)
        return seen

    def _checked(self, seen: Seen) -> Seen:
        known = range(self.server.vocab_size)
        if seen.token is not None and (type(seen.token) is not int or seen.token not in known):
            raise EngineError(f"the engine at {self.server.connection.url} sent a token that the model lacks")
        return seen._replace(logprobs={token: each for token, each in seen.logprobs.items() if token in known})


class Line:
    def __init__(
        self, pool: Pool, seat: Seat, on_cached: Callable[[int], object], on_idle: Callable[[], object]
    ) -> None:
        self.news = asyncio.Event()
        self._pool, self._seat, self._on_cached, self._on_idle = pool, seat, on_cached, on_idle
        self._work: asyncio.Task[None] | None = None
        self._failures, self._refusals, self._full_since, self._warm = 0, 0, 0.0, set[Server]()

    @property
    def is_working(self) -> bool:
        return self._work is not None and not (self._work.done() or self._work.cancelling())

    def made_progress(self) -> None:
        self._failures = self._refusals = 0

    def interrupt(self) -> None:
        if self._work:
            self._work.cancel()

    def close(self) -> None:
        self.interrupt()
        self._pool.give_back(self._seat)

    async def stop(self) -> None:
        """Ends the last piece of work. If it had failed, gives up the seat, or raises `EndedError`."""
        work, server, self._work = self._work, self._seat.server, None
        if work is None:
            return
        work.cancel()
        await asyncio.wait([work])
        if isinstance(error := None if work.cancelled() else work.exception(), EngineError):
            await self._after(error, server)
        elif error:
            raise error

    async def start(self, work: Callable[[Access], Coroutine[None, None, None]]) -> None:
        """`news` is set when the work ends."""
        while True:
            is_new = self._seat.server is None
            if not (server := await self._pool.take(self._seat)):
                raise EndedError(Failed(self._pool.outage or "", code="unavailable"))
            # In any case this waits for a check that is under way, since the engine may have been replaced.
            await server.check(time.monotonic() - FRESH_SECONDS if is_new else -math.inf)
            if server is self._seat.server and server.adapter:
                break
        self._work = asyncio.create_task(work(Access(server, server.adapter, self._on_cached, self._warm)))
        self._work.add_done_callback(self._on_done)

    async def wait_until_idle(self) -> None:
        if self._work:
            await asyncio.wait([self._work])

    def _on_done(self, work: asyncio.Task[None]) -> None:
        if not work.cancelled():
            work.exception()  # A reply can end without the rest of its stream, and so never look at this.
        self.news.set()
        self._on_idle()

    async def _after(self, error: EngineError, server: Server | None) -> None:
        self._warm.clear()
        self._failures += not error.is_for_a_full_queue
        if error.is_for_a_full_queue:
            self._full_since = self._full_since if self._refusals else time.monotonic()
            self._refusals += 1
            if time.monotonic() - self._full_since > MOST_BUSY_SECONDS:
                raise EndedError(Failed("the engine's queue is full; try again shortly", code="queue_full"))
        elif self._failures >= MOST_FAILURES:
            logger.warning("A request was ended, since %s", error)
            raise EndedError(Failed(f"{error}; its log has the cause"))
        elif server:
            server.check_after(error)
        await asyncio.sleep(RETRY_SECONDS * min(self._failures + self._refusals - 1, MOST_FAILURES))
        self._seat.avoided = server
        self._pool.give_back(self._seat)


async def together(requests: Iterable[Coroutine[None, None, T]]) -> list[T]:
    """If one fails, the others are closed, and its own error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in requests]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
