"""Sends a job's reply, whole or as server-sent events."""

import asyncio
import json
import logging
import time
import traceback
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from functools import partial
from typing import Protocol, Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from decoding.matching.patterns import SlowPatternError
from decoding.state import Delta
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.relay import Deltas
from deployments.tokenizer.transcript import Transcript

logger = logging.getLogger("ray.serve")

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
PLAIN_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
STREAM_JSON = json.JSONEncoder(allow_nan=False, separators=(",", ":"))  # ASCII: some clients end a line at U+2028.
MOST_ENTRIES_ENCODED_INLINE = 4096
COMMENT_SECONDS = 10.0


class Writer(Protocol):
    """One route's shapes."""

    transcript: Transcript

    def whole(self) -> object: ...
    def events(self, index: int, delta: Delta) -> Iterable[object]: ...
    def last_events(self) -> Iterable[object]: ...
    def failure_events(self, error: ApiError) -> Iterable[object]: ...


async def respond(writer: Writer, stream: AsyncGenerator[Deltas]) -> Response:
    if writer.transcript.job.stream:
        return EventStream(writer, stream)
    async with aclosing(stream):
        async for _ in stream:
            pass
    body = await _encode(writer, lambda: [writer.whole()], lambda _, data: data, PLAIN_JSON)
    return Response(body, media_type="application/json")


class EventStream(Response):
    """Ray cancels this when the client leaves, which closes the job."""

    def __init__(self, writer: Writer, stream: AsyncGenerator[Deltas]) -> None:
        self._writer, self._stream = writer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._stream) as stream, Connection(send) as connection:
            try:
                await anext(stream)
                await connection.write(b"")
                async for deltas in stream:
                    if body := await self._frames(partial(self._events, deltas)):
                        await connection.write(body)
                last = await self._frames(self._writer.last_events)
            except Exception as error:
                if not connection.has_begun:  # A quick refusal can still have its own status.
                    raise
                last = await self._frames(partial(self._writer.failure_events, as_api_error(error)))
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _events(self, deltas: Deltas) -> Iterable[object]:
        return (event for index, delta in deltas for event in self._writer.events(index, delta))

    async def _frames(self, make: Callable[[], Iterable[object]]) -> bytes:
        return await _encode(self._writer, make, frame, STREAM_JSON)


class Connection:
    """Writes a comment whenever a stream has been silent for long, so that no proxy takes it for dead."""

    def __init__(self, send: Send) -> None:
        self.has_begun, self.headers = False, list(STREAM_HEADERS)
        self._send, self._lock, self._last = send, asyncio.Lock(), time.monotonic()

    async def __aenter__(self) -> Self:
        self._commenting = asyncio.create_task(self._comment())
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            async with self._lock:  # A comment that is on its way is let finish.
                pass
        finally:
            self._commenting.cancel()

    async def write(self, body: bytes) -> None:
        async with self._lock:
            self._last = time.monotonic()
            if not self.has_begun:
                self.has_begun = True
                await self._send({"type": "http.response.start", "status": 200, "headers": self.headers})
            if body:
                await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _comment(self) -> None:
        while True:
            await asyncio.sleep(self._last + COMMENT_SECONDS - time.monotonic())
            if time.monotonic() >= self._last + COMMENT_SECONDS:
                await self.write(b": waiting\n\n")


def error_response(error: ApiError) -> Response:
    headers = error.headers or ERROR_HEADERS.get(error.status)
    # Escaped, since a message may quote a field's name that is not valid Unicode.
    return Response(json.dumps(error.body), error.status, headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SlowPatternError):
        return ApiError(503, "a pattern of the operator's policy took too long on this text", code="failed")
    # Without the exception's own text, which could quote a prompt.
    logger.error(
        "A request failed with %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return ApiError(500, "the server failed on this request; its log has the cause", code="internal_error")


def frame(event: object, data: str) -> str:
    """The Responses API names each event after its type."""
    name = event.get("type") if isinstance(event, dict) else None
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"


async def _encode(
    writer: Writer, make: Callable[[], Iterable[object]], frame: Callable[[object, str], str], encoder: json.JSONEncoder
) -> bytes:
    if writer.transcript.job.reply_entries <= MOST_ENTRIES_ENCODED_INLINE:
        return "".join(frame(item, encoder.encode(item)) for item in make()).encode()
    # Piece by piece, since `encode` would keep the interpreter's lock, and every other stream, waiting.
    pieces = await asyncio.to_thread(lambda: [frame(item, "".join(encoder.iterencode(item))) for item in make()])
    return "".join(pieces).encode()
