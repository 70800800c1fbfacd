"""The two hops of the graph, as plain callables that turn Ray's faults into ours."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, cast

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator

from decoding.sampler import Call, Outcome
from decoding.shortlist import Shortlist
from deployments.messages import Failed, Item, Job
from deployments.relay import QueueFullError

Handle = DeploymentHandle[Any]

PLAIN_PICKLE: dict[str, Any] = {"request_serialization": "pickle", "response_serialization": "pickle"}
MOST_DIRECT_BYTES = 2**19
"""Serve's gRPC transport, where it is on, is the faster for a row or two of logits, and copies more too often."""

MOST_SAMPLER_DEATHS = 3
SAMPLER_PATIENCE_SECONDS = 5.0
COMPILE_PATIENCE_SECONDS = 30.0
SAMPLER_DEADLINE_SECONDS = 120.0
"""Time for Ray to notice a hung replica and to start another."""


class ModelHandle:
    def __init__(self, handle: Handle) -> None:
        self._generate = handle.options(method_name="generate", stream=True, **PLAIN_PICKLE)

    async def __call__(self, job: Job) -> AsyncGenerator[Item]:
        items = cast(DeploymentResponseGenerator[Item], self._generate.remote(job))
        has_ended = False
        try:
            async for item in items:
                yield item
            has_ended = True
        except BackPressureError:
            raise QueueFullError from None
        except (RayError, RayServeException):
            yield Failed("the model replica was lost", may_resume=True)
        finally:
            if not has_ended:  # Leaving the loop does not stop the work.
                _cancel(items)


class SamplerHandle:
    """A sampler keeps no state that matters, so a call that was lost is simply made again."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle.options(**PLAIN_PICKLE)
        self._by_object_store = handle.options(_by_reference=True)

    async def __call__(self, call: Call) -> list[Outcome]:
        deaths, deadline = 0, time.monotonic() + SAMPLER_DEADLINE_SECONDS
        whole_bytes = sum(row.nbytes for row in call.logits if not isinstance(row, Shortlist))
        handle = self._by_object_store if call.lists or whole_bytes > MOST_DIRECT_BYTES else self._handle
        while True:
            response = cast(DeploymentResponse[list[Outcome]], handle.remote(call))
            try:
                async with asyncio.timeout(COMPILE_PATIENCE_SECONDS if call.lists else SAMPLER_PATIENCE_SECONDS):
                    return await response
            except (TimeoutError, RayError, RayServeException) as error:
                _cancel(response)
                deaths += not isinstance(error, TimeoutError | BackPressureError)
                if deaths == MOST_SAMPLER_DEATHS or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.1)


def _cancel(response: DeploymentResponse[Any] | DeploymentResponseGenerator[Any]) -> None:
    with suppress(RayError, RayServeException):  # It raises the call's own fault again.
        response.cancel()  # type: ignore[no-untyped-call]
