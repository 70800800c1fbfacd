"""Lets the running requests finish before the server stops."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.tokenizer.http.responses import error_response
from deployments.tokenizer.retries import unavailable

RELAY_SECONDS = 0.5
"""Ray's proxy is still passing a reply's last bytes on when the replica has finished it."""


class Drain:
    """Middleware. Once `wait` has been called, every new request gets a 503, and so does `/health`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._running, self._is_closed = app, 0, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if self._is_closed:
            return await error_response(unavailable("the server is stopping"))(scope, receive, send)
        self._running += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._running -= 1

    async def wait(self) -> None:
        self._is_closed = True
        while self._running:
            await asyncio.sleep(0.1)
        await asyncio.sleep(RELAY_SECONDS)
