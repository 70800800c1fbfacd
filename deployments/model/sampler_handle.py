"""Carries one call to a sampler replica, and makes it again if it is lost."""

import asyncio
import time
from typing import cast

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentResponse

from deployments.fingerprint import Envelope, MismatchError, seal
from deployments.messages import Call, Outcome
from deployments.process import PLAIN_PICKLE, Handle, cancel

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

    async def __call__(self, call: Call) -> list[Outcome]:
        """Raises `MismatchError` if the replicas that Ray picks all have another fingerprint."""
        envelope = seal(call, self._fingerprint)
        *_, whole_rows = envelope
        is_large = call.lists or sum(row.nbytes for row in whole_rows) > MOST_DIRECT_BYTES
        handle = self._by_object_store if is_large else self._handle
        patience = COMPILE_PATIENCE_SECONDS if call.lists else SAMPLER_PATIENCE_SECONDS
        for _attempt in range(MOST_MISMATCHES):
            if (outcomes := await self._send(handle, envelope, patience)) is not None:
                return outcomes
        raise MismatchError

    async def _send(self, handle: Handle, envelope: Envelope, patience: float) -> list[Outcome] | None:
        deaths, deadline = 0, time.monotonic() + SAMPLER_DEADLINE_SECONDS
        while True:
            response = cast(DeploymentResponse[list[Outcome] | None], handle.remote(envelope))
            try:
                async with asyncio.timeout(patience):
                    return await response
            except (TimeoutError, RayError, RayServeException) as error:
                cancel(response)
                deaths += not isinstance(error, TimeoutError | BackPressureError)
                if deaths == MOST_SAMPLER_DEATHS or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.1)
