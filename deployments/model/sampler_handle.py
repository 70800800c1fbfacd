"""Carries one call to a sampler replica, and makes it again if it is lost."""

import asyncio
import time
from typing import cast

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentResponse

from deployments.cluster.fingerprint import MismatchError, seal
from deployments.cluster.process import PLAIN_PICKLE, Handle, cancel
from deployments.messages import Call, Outcome
from deployments.model.deliveries import Deliveries

MOST_DIRECT_BYTES = 2**19
"""Serve's gRPC transport, where it is on, is faster for a row or two of logits. Larger calls use the object store."""

MOST_SAMPLER_DEATHS = 3
MOST_MISMATCHES = 4
SAMPLER_PATIENCE_SECONDS = 5.0
COMPILE_PATIENCE_SECONDS = 30.0
SAMPLER_DEADLINE_SECONDS = 120.0
"""Time for Ray to notice a hung replica and to start another."""


class SamplerHandle:
    """A sampler keeps no state that matters, so a call that was lost is simply made again."""

    def __init__(self, handle: Handle, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._handle = handle.options(**PLAIN_PICKLE)
        self._by_object_store = handle.options(_by_reference=True)
        self._deliveries = Deliveries()

    async def __call__(self, call: Call) -> list[Outcome]:
        """Raises `MismatchError` if the replicas that Ray picks all have another fingerprint."""
        for _attempt in range(MOST_MISMATCHES):
            if (outcomes := await self._until_answered(call)) is not None:
                return outcomes
        raise MismatchError

    async def _until_answered(self, call: Call) -> list[Outcome] | None:
        deaths, deadline = 0, time.monotonic() + SAMPLER_DEADLINE_SECONDS
        while True:
            try:
                async with asyncio.timeout(COMPILE_PATIENCE_SECONDS if call.lists else SAMPLER_PATIENCE_SECONDS):
                    return await (self._send_with_lists(call) if call.lists else self._send(call))
            except (TimeoutError, RayError, RayServeException) as error:
                deaths += not isinstance(error, TimeoutError | BackPressureError)
                if deaths == MOST_SAMPLER_DEATHS or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.1)

    async def _send(self, call: Call) -> list[Outcome] | None:
        envelope = seal(call, self._fingerprint)
        *_, whole_rows = envelope
        is_large = sum(row.nbytes for row in whole_rows) > MOST_DIRECT_BYTES
        return await _answer((self._by_object_store if is_large else self._handle).remote(envelope))

    async def _send_with_lists(self, call: Call) -> list[Outcome] | None:
        handle = self._by_object_store
        async with handle.choose_replica() as chosen:
            return await self._deliveries.send(
                call, chosen.replica_id, lambda call: _answer(handle.dispatch(chosen, seal(call, self._fingerprint)))
            )


async def _answer(sent: object) -> list[Outcome] | None:
    response = cast(DeploymentResponse[list[Outcome] | None], sent)
    try:
        return await response
    except BaseException:
        cancel(response)
        raise
