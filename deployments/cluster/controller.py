"""Asks Serve's controller for the condition of this application, which wakes no replica."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client

from deployments.cluster.condition import Condition, condition_of

FRESH_SECONDS = 1.0
PATIENCE_SECONDS = 2.0


class Controller:
    """All callers share one question a second. While the controller is away, they get its last answer."""

    def __init__(self) -> None:
        self._app = serve.get_replica_context().app_name
        self._known, self._known_at = Condition(), -FRESH_SECONDS
        self._asking: asyncio.Task[None] | None = None

    async def condition(self) -> Condition:
        if (not self._asking or self._asking.done()) and time.monotonic() - self._known_at >= FRESH_SECONDS:
            self._asking = asyncio.create_task(asyncio.to_thread(self._ask))
            await asyncio.wait([self._asking], timeout=PATIENCE_SECONDS)
        return self._known

    def user_config(self) -> object:
        """The model deployment's, even while it has no replica. It blocks, and raises `LookupError` with no answer."""
        return self._deployments()["model"]["deployment_config"].get("user_config")

    def _ask(self) -> None:
        with suppress(Exception):
            self._known = condition_of(self._deployments(), time.time())
        self._known_at = time.monotonic()

    def _deployments(self) -> Any:
        with suppress(Exception):
            if client := _get_global_client():
                return client.get_serve_details()["applications"][self._app]["deployments"]
        raise LookupError
