"""Gathers a job's updates between the items of its stream."""

import asyncio
from contextlib import suppress

from deployments.messages import HEARTBEAT_SECONDS, Failed, Refused, Update

# The pause between a stream's items grows with the batch, since relaying an item costs more than making a token.
LEAST_PAUSE_SECONDS, PAUSE_SECONDS_PER_REQUEST, MOST_PAUSE_SECONDS = 0.04, 0.007, 0.25


class Outbox:
    """The engine never waits for a reader: updates merge here until they are taken."""

    def __init__(self, tasks: int, streams: bool, never_waits: bool = False) -> None:
        """With `never_waits`, every update leaves at once."""
        self.unfinished = tasks
        self.failure: Failed | Refused | None = None
        self._streams, self._never_waits = streams, never_waits
        self._updates: dict[int, Update] = {}
        self._due = asyncio.Event()
        self._quiet_until = self._pause = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def put(self, update: Update, running: int, is_paced: bool = False) -> None:
        """Text that comes soon after the last item goes with a later one. The first and the last never wait.

        A task that runs ahead `is_paced` already, since it gets a decision only every so often.
        """
        if earlier := self._updates.get(update.task):
            update = update._replace(deltas=earlier.deltas + update.deltas, prompt_scores=earlier.prompt_scores)
        self._updates[update.task] = update
        self.unfinished -= update.is_last
        if not self.unfinished or self._never_waits:
            self._due.set()
        elif self._streams and update.deltas:
            self._pause = min(LEAST_PAUSE_SECONDS + PAUSE_SECONDS_PER_REQUEST * (running - 1), MOST_PAUSE_SECONDS)
            if is_paced or _now() >= self._quiet_until:
                self._due.set()
            elif not self._timer:
                self._timer = asyncio.get_running_loop().call_at(self._quiet_until, self._due.set)

    def fail(self, failure: Failed | Refused) -> None:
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
        if any(update.deltas for update in updates.values()):
            self._quiet_until = _now() + self._pause
        return list(updates.values())


def _now() -> float:
    return asyncio.get_running_loop().time()
