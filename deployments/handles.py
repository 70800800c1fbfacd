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
from deployments.messages import Failed, Item, Job
from deployments.relay import QueueFullError

Handle = DeploymentHandle[Any]

MOST_SAMPLER_DEATHS = 3
SAMPLER_PATIENCE_SECONDS = 5.0
COMPILE_PATIENCE_SECONDS = 30.0
SAMPLER_DEADLINE_SECONDS = 120.0
"""Time for Ray to notice a hung replica and to start another."""


class ModelHandle:
    def __init__(self, handle: Handle) -> None:
        self._generate = handle.options(method_name="generate", stream=True)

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
        self._handle = handle

    async def __call__(self, call: Call) -> list[Outcome]:
        deaths, deadline = 0, time.monotonic() + SAMPLER_DEADLINE_SECONDS
        while True:
            response = cast(DeploymentResponse[list[Outcome]], self._handle.remote(call))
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
