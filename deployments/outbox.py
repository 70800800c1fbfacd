"""Gathers a job's updates between the items of its stream."""

import asyncio
import time
from contextlib import suppress

from deployments.messages import HEARTBEAT_SECONDS, Failed, Update

# Between a stream's items. Relaying one takes more processor time than making a token in a batch does.
LEAST_PAUSE_SECONDS, PAUSE_SECONDS_PER_REQUEST, MOST_PAUSE_SECONDS = 0.04, 0.007, 0.25
LONGEST_WAIT_FOR_A_CORE = 0.08


class Outbox:
    """The engine never waits for a reader: updates merge here until they are taken."""

    def __init__(self, parts: int, streams: bool) -> None:
        self.unfinished = parts
        self.failure: Failed | None = None
        self._streams = streams
        self._updates: dict[int, Update] = {}
        self._due = asyncio.Event()
        self._quiet_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def put(self, update: Update, running: int) -> None:
        """Text that comes soon after the last item goes with a later one. The first and the last never wait."""
        now = time.monotonic()
        if earlier := self._updates.get(update.part):
            update = update._replace(deltas=earlier.deltas + update.deltas, prompt_scores=earlier.prompt_scores)
        self._updates[update.part] = update
        self.unfinished -= update.is_last
        if not self.unfinished:
            self._due.set()
        elif self._streams and update.deltas and now >= self._quiet_until:
            self._send_within(LONGEST_WAIT_FOR_A_CORE if self._quiet_until else 0)
            pause = LEAST_PAUSE_SECONDS + PAUSE_SECONDS_PER_REQUEST * (running - 1)
            self._quiet_until = now + min(pause, MOST_PAUSE_SECONDS)

    def use_idle_core(self) -> None:
        """Called as the sampler is asked. Sending now, just after that call has left, takes no core from a step."""
        if self._timer:
            self._send_within(0.002)

    def _send_within(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._due.set)
        else:
            self._due.set()

    def fail(self, failure: Failed) -> None:
        self.failure = failure
        self._due.set()

    async def take(self) -> list[Update]:
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await self._due.wait()
        self._due.clear()
        if self._timer:
            self._timer.cancel()
        self._timer = None
        updates, self._updates = self._updates, {}
        return list(updates.values())
