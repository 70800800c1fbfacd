"""Remembers which lists each sampler replica was sent, so that a list travels to each replica once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from cachetools import LRUCache

from deployments.messages import Call, Outcome, Resend

REPLICAS_REMEMBERED, LISTS_REMEMBERED = 64, 1024


class Deliveries:
    """Ray picks a replica for every call, so the call that answers one replica's `Resend` often reaches another."""

    def __init__(self) -> None:
        self._replicas: LRUCache[str, tuple[LRUCache[str, bool], asyncio.Lock]] = LRUCache(REPLICAS_REMEMBERED)

    async def send(
        self, call: Call, replica: str, dispatch: Callable[[Call], Awaitable[list[Outcome] | None]]
    ) -> list[Outcome] | None:
        """Dispatches the call without the lists that the replica has."""
        held, lock = self._replicas.setdefault(replica, (LRUCache(LISTS_REMEMBERED), asyncio.Lock()))
        policy = call.operator_digest  # A sampler keeps the operator's lists with their policy.
        # While a large list is on its way, other calls wait for it and bring no second copy.
        async with lock if call.operator_lists else nullcontext():
            operators = tuple(each for each in call.operator_lists if policy + each.digest not in held)
            requests = tuple(each for each in call.request_lists if each.digest not in held)
            outcomes = await dispatch(call._replace(operator_lists=operators, request_lists=requests))
            if outcomes is not None:
                held.update({policy + each.digest: True for each in operators} | {e.digest: True for e in requests})
                for digest in (digest for each in outcomes if isinstance(each, Resend) for digest in each.digests):
                    held.pop(digest, None)  # Its cache has dropped the list.
                    held.pop(policy + digest, None)
        return outcomes
