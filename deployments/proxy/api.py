"""HTTP to the API behind the proxy. It gets the operator's key, and never a client's."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from deployments.proxy.strings import Json
from deployments.tokenizer.errors import ApiError

CONNECT_SECONDS = 10.0
LARGEST_REPLY = 64 * 2**20
"""In bytes, of a whole reply or of one event."""

REQUEST_HEADERS = ("openai-beta", "anthropic-beta", "idempotency-key", "x-request-id", "http-referer", "x-title")
_REPLY_HEADER = re.compile(r"retry-after(?:-ms)?|x-should-retry|(?:x-|anthropic-)?ratelimit.*|openai-processing-ms")
_ERROR = re.compile(rb'"error"(?!\s*:\s*null)')
_LINE_END = re.compile(rb"\r\n|\n|\r(?!\Z)")


class ApiFailure(Exception):
    """The API has sent an error inside its stream. The client gets that event, and nothing after it."""

    def __init__(self, event: Json) -> None:
        self.event = event


def cut_short() -> ApiError:
    return ApiError(502, "the API behind the proxy broke off its answer", code="upstream_failed")


def too_late(seconds: float) -> ApiError:
    return ApiError(503, f"the request passed the proxy's limit of {seconds:g} s", code="timeout")


def unreadable() -> ApiError:
    return ApiError(502, "the API behind the proxy gave an answer that Bridle cannot guard", code="upstream_failed")


class Api:
    def __init__(self, url: str, key: str | None) -> None:
        self._url, self._key, parts = url, key and key.strip(), urlsplit(url)
        self._proxy = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def open(
        self, path: str, body: bytes | None, given: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST if there is a body. Leaving before the answer's end closes the connection, which stops the API."""
        self._session = self._session or aiohttp.ClientSession(
            # llama-server closes a connection after a stream without saying so, so only TLS is worth keeping one for.
            connector=aiohttp.TCPConnector(limit=0, force_close=self._url.startswith("http:")),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy,
        )
        headers = {name: given[name] for name in REQUEST_HEADERS if name in given}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        headers |= {"Content-Type": "application/json"} if body else {}
        try:
            async with self._session.request(
                "POST" if body else "GET", f"{self._url}/{path}", data=body, headers=headers, allow_redirects=False
            ) as answer:
                if 300 <= answer.status < 400:  # A client that followed it would go round the proxy.
                    raise ApiError(502, "the API redirects; give the proxy its final URL", code="upstream_failed")
                yield answer
        except aiohttp.ClientSSLError:
            raise ApiError(502, "the API has no TLS certificate that the proxy trusts", code="unavailable") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise ApiError(502, "the API behind the proxy cannot be reached", code="unavailable") from None
        except aiohttp.ClientError:  # Its text can hold the request's headers.
            raise cut_short() from None

    async def read(self, answer: aiohttp.ClientResponse) -> bytes:
        data = bytearray()
        async for piece in answer.content.iter_any():
            data += piece
            if len(data) > LARGEST_REPLY:
                raise unreadable()
        return self.without_key(bytes(data), not answer.ok)

    def without_key(self, data: bytes, is_an_error: bool = False) -> bytes:
        """Only errors are changed, since a local API's key may be a word that the model writes too."""
        if self._key and (is_an_error or _ERROR.search(data)):
            return data.replace(self._key.encode(), b"[key]")
        return data

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def headers_of(answer: aiohttp.ClientResponse) -> dict[str, str]:
    own = {"x-request-id": "x-upstream-request-id"}
    named = ((name.lower(), value) for name, value in answer.headers.items() if value.isascii())
    return {own.get(name, name): value for name, value in named if name in own or _REPLY_HEADER.fullmatch(name)}


def as_object(data: bytes) -> Json:
    try:
        if isinstance(value := json.loads(data.decode(errors="replace").removeprefix("\ufeff")), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise unreadable()


async def event_data(answer: aiohttp.ClientResponse) -> AsyncGenerator[list[bytes]]:
    """The data of the server-sent events that have arrived together. It ends at `[DONE]`."""
    unread, lines, size = bytearray(), list[bytes](), 0
    async for piece in _with_an_ending(answer):
        unread += piece
        if (size := size + len(piece)) > LARGEST_REPLY:
            raise unreadable()
        if b"\n" not in piece and b"\r" not in piece:
            continue
        *whole, rest = _LINE_END.split(unread)
        unread, events = bytearray(rest), list[bytes]()
        for line in whole:
            name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if name == b"data" and value.strip() == b"[DONE]":
                yield events
                return
            if name in (b"data", b"error"):  # Older llama-servers send the second kind.
                lines.append(value if name == b"data" else b'{"error":%b}' % value)
            elif not line:
                events += filter(bytes.strip, [b"\n".join(lines)])
                lines, size = [], len(unread)
        yield events


async def _with_an_ending(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async for piece in answer.content.iter_any():
        yield piece
    yield b"\n\n"
