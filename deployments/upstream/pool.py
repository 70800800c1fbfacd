"""Shares the engines' rows between tenants and jobs, and sends each prompt to an engine that has its prefix."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from cachetools import LRUCache

from deployments.observations import Tokens
from deployments.settings import Settings
from deployments.upstream.server import Server
from deployments.upstream.spellings import Spellings
from model.vocabulary import Vocabulary

BLOCK_TOKENS, BLOCKS_REMEMBERED = 16, 2**16


@dataclass(eq=False)
class Party:
    """What the seats of one job have in common."""

    tenant: bytes
    has_begun: bool  # Only a reply that has begun waits for an engine to come back.


@dataclass(eq=False)
class Seat:
    """A claim to rows on one engine. A reply keeps it between its requests, so that it stays with its cache."""

    job: Party
    rows: int
    blocks: list[int]  # names each of the prompt's prefixes
    on_loss: Callable[[], object]  # the engine is gone, or the rows were given to someone with fewer
    server: Server | None = None
    avoided: Server | None = None  # the last to fail it
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tenant(self) -> bytes:
        return self.job.tenant


class Pool:
    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        spellings = Spellings(vocabulary)
        self.servers = [Server(url, settings, spellings, self._rearrange) for url in settings.upstream]
        self.seated: list[Seat] = []
        self.waiting: list[Seat] = []
        self._prefixes = {server: LRUCache[int, bool](BLOCKS_REMEMBERED) for server in self.servers}

    @property
    def outage(self) -> str | None:
        errors = [server.error for server in self.servers if server.error]
        return "; ".join(errors) if len(errors) == len(self.servers) else None

    def blocks_of(self, tenant: bytes, prompt: Tokens) -> list[int]:
        starts = range(0, len(prompt), BLOCK_TOKENS) if len(self.servers) > 1 else ()
        blocks = (hash((tenant, prompt[start : start + BLOCK_TOKENS])) for start in starts)
        return list(accumulate(blocks, lambda before, block: hash((before, block))))

    async def check_all(self) -> None:
        await asyncio.gather(*(server.check(time.monotonic()) for server in self.servers))

    async def confirm(self, blocks: list[int], since: float) -> None:
        """Checks the engine that would get this prompt, and if that has gone, the next. `outage` is then up to date."""
        for server in sorted(self.servers, key=lambda server: (not server.adapter, self._cost(server, blocks))):
            if await server.check(since):
                return

    async def watch(self) -> None:
        try:
            await asyncio.gather(*(server.watch() for server in self.servers))
        finally:
            await self.close()

    async def close(self) -> None:
        for server in self.servers:
            await server.connection.close()

    async def take(self, seat: Seat) -> Server | None:
        """Returns None in an outage that it does not wait out."""
        while not seat.server and (seat.job.has_begun or not self.outage):
            seat.changed.clear()
            if seat not in self.waiting:
                self.waiting.append(seat)
                self._rearrange()
            await seat.changed.wait()
        return seat.server

    def give_back(self, seat: Seat) -> None:
        for seats in (self.seated, self.waiting):
            if seat in seats:
                seats.remove(seat)
        seat.server = None
        self._rearrange()

    def _rearrange(self) -> None:
        """The next rows go to the tenant that has the fewest, and within it to the job that has the fewest."""
        for seat in [seat for seat in self.seated if seat.server and not seat.server.adapter]:
            self._take_away(seat)
        for seat in self.waiting if self.outage else ():
            seat.changed.set()
        while self.waiting:
            held = Counter[object]()
            for seat in self.seated:
                held.update({seat.tenant: seat.rows, seat.job: seat.rows})
            seat = min(self.waiting, key=lambda seat: (held[seat.tenant], held[seat.job]))
            if servers := [server for server in self.servers if self._has_room(server, seat.rows)]:
                self._grant(seat, min(servers, key=lambda each: (each is seat.avoided, self._cost(each, seat.blocks))))
            elif richer := [other for other in self.seated if _must_yield(other, seat, held)]:
                self._take_away(max(reversed(richer), key=lambda other: (held[other.tenant], held[other.job])))
            else:
                return

    def _grant(self, seat: Seat, server: Server) -> None:
        self.waiting.remove(seat)
        self.seated.append(seat)
        self._prefixes[server].update(dict.fromkeys(seat.blocks, True))
        seat.server = server
        seat.changed.set()

    def _take_away(self, seat: Seat) -> None:
        self.seated.remove(seat)
        seat.server = None
        seat.on_loss()

    def _load(self, server: Server) -> int:
        return sum(seat.rows for seat in self.seated if seat.server is server)

    def _has_room(self, server: Server, rows: int) -> bool:
        return server.adapter is not None and self._load(server) + min(rows, server.capacity) <= server.capacity

    def _cost(self, server: Server, blocks: list[int]) -> tuple[bool, float, int]:
        """A suspect is last. A cached prefix outweighs load until an engine is nearly full. Equals take turns."""
        prefixes = self._prefixes[server]
        unread = sum(block not in prefixes for block in blocks) / max(len(blocks), 1)
        return server.may_have_restarted, unread + self._load(server) / server.capacity, len(prefixes)


def _must_yield(other: Seat, seat: Seat, held: Counter[object]) -> bool:
    """Whether the other's tenant, or within a tenant its job, would still have as many rows after giving these up."""
    theirs, ours = (other.job, seat.job) if other.tenant == seat.tenant else (other.tenant, seat.tenant)
    return held[theirs] - other.rows >= held[ours] + seat.rows
