"""Gathers a job's updates between the items of its stream."""

import asyncio
from contextlib import suppress

from deployments.messages import HEARTBEAT_SECONDS, Failed, Update


class Outbox:
    """The engine never waits for a reader: updates merge here until they are taken."""

    def __init__(self, parts: int, streams: bool) -> None:
        self.unfinished = parts
        self.failure: Failed | None = None
        self._streams = streams
        self._updates: dict[int, Update] = {}
        self._due = asyncio.Event()
        self._quiet_until = 0.0

    def put(self, update: Update, now: float, pause: float) -> None:
        """Text that comes within `pause` seconds of the last item goes with a later one."""
        if earlier := self._updates.get(update.part):
            update = update._replace(deltas=earlier.deltas + update.deltas, prompt_scores=earlier.prompt_scores)
        self._updates[update.part] = update
        self.unfinished -= update.is_last
        if not self.unfinished or (self._streams and update.deltas and now >= self._quiet_until):
            self._quiet_until = now + pause
            self._due.set()

    def fail(self, failure: Failed) -> None:
        self.failure = failure
        self._due.set()

    async def take(self) -> list[Update]:
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await self._due.wait()
        self._due.clear()
        updates, self._updates = self._updates, {}
        return list(updates.values())
