"""HTTP to one engine. Every fault becomes an `EngineError`, and none of them holds the key."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp

from deployments.upstream.protocol import EngineError

CONNECT_SECONDS = 5.0
LONGEST_DETAIL = 300


class Connection:
    def __init__(self, url: str, key: str | None) -> None:
        self.url, self._key = url, key
        self._session: aiohttp.ClientSession | None = None

    async def ask(self, path: str, body: Mapping[str, object] | None = None, **query: str) -> Any:
        """A POST if there is a body, and otherwise a GET."""
        async with self._open(path, body, query) as response:
            return _as_json(await response.read())

    async def events(self, path: str, body: Mapping[str, object]) -> AsyncGenerator[dict[str, Any]]:
        """Closing this closes the connection, which tells the engine to stop."""
        async with self._open(path, body, {}) as response:
            unread = b""
            async for data in response.content.iter_any():
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    name, _, value = line.partition(b":")
                    if name in (b"data", b"error") and value.strip() != b"[DONE]":
                        event = json.loads(value)
                        if name == b"error" or event.get("error"):  # Older llama-servers send the first kind.
                            raise self._error(path, event)
                        yield event

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around code that takes an answer apart."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError):
            raise EngineError(f"the engine at {self.url} gave an answer that Bridle cannot read", 200) from None

    def cut_short(self) -> EngineError:
        return EngineError(f"the engine at {self.url} broke off its answer")

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        self._session = None

    @asynccontextmanager
    async def _open(
        self, path: str, body: Mapping[str, object] | None, query: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self._session = self._session or aiohttp.ClientSession(
            # llama-server closes a connection after a stream without saying so, so none is used twice.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
        )
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, self.url + path, params=query, json=body, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise self._error(path, _as_json(await response.read()), response.status)
                with self.reading():
                    yield response
        except aiohttp.ClientSSLError:
            raise EngineError(f"the engine at {self.url} has no TLS certificate that this machine trusts") from None
        except (aiohttp.ClientConnectorError, TimeoutError):
            raise EngineError(f"the engine at {self.url} cannot be reached") from None
        except aiohttp.ClientError:  # Its text can hold the request's headers.
            raise self.cut_short() from None

    def _error(self, path: str, body: Any, status: int | None = None) -> EngineError:
        error = body.get("error", body) if isinstance(body, dict) else body
        error = error if isinstance(error, dict) else {"message": error}
        status = status or (error["code"] if isinstance(error.get("code"), int) else 500)
        detail = str(error.get("message") or "")
        detail = detail.replace(self._key, "[key]") if self._key else detail
        message = f"the engine at {self.url} answered {path} with status {status}"
        return EngineError(message, status, detail[:LONGEST_DETAIL])


def _as_json(data: bytes) -> object:
    try:
        return json.loads(data)
    except ValueError:
        return None
