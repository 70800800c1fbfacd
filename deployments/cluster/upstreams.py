"""What the model replicas say of their upstream engines, for a tokenizer replica's `/health` and its context."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from deployments.cluster.condition import Condition
from deployments.cluster.status import ReplicaStatus

POLL_SECONDS, FIRST_POLL_SECONDS = 1.0, 0.2


class UpstreamWatch:
    def __init__(
        self,
        replicas: Callable[[], Sequence[ReplicaStatus]],
        condition: Callable[[], Awaitable[Condition]],
        on_context: Callable[[int], object],
    ) -> None:
        """`replicas` may block. `on_context` is told the shortest of the engines' contexts."""
        self._replicas, self._condition, self._on_context = replicas, condition, on_context
        self._outage: str | None = None
        self._has_heard = False

    async def condition(self) -> Condition:
        condition = await self._condition()
        return condition._replace(outage=condition.outage or self._outage)

    async def run(self) -> None:
        while True:
            with suppress(Exception):  # Requests go on while Ray's head is away.
                self.take(await asyncio.to_thread(self._replicas))
            await asyncio.sleep(POLL_SECONDS if self._has_heard else FIRST_POLL_SECONDS)

    def take(self, replicas: Sequence[ReplicaStatus]) -> None:
        upstreams = [each for replica in replicas for each in replica.upstreams]
        errors = [each.error for each in upstreams if each.error]
        self._outage = "; ".join(dict.fromkeys(errors)) if errors and len(errors) == len(upstreams) else None
        self._has_heard |= bool(upstreams)
        if contexts := [each.context_length for each in upstreams if each.context_length]:
            self._on_context(min(contexts))
