"""Sends one request on to the API, and its guarded answer back, whole or as events."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from copy import deepcopy
from typing import TypeVar

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deployments.proxy.api import Api, ApiFailure, as_object, event_data, headers_of, too_late
from deployments.proxy.choices import Choices
from deployments.proxy.reply import Reply
from deployments.proxy.request import Route
from deployments.proxy.responses import Responses
from deployments.proxy.strings import Json, object_at
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.body import LARGEST_BODY_READ_INLINE
from deployments.tokenizer.http.responses import Connection, as_api_error, error_response, frame
from deployments.tokenizer.metrics import RequestMetrics

T = TypeVar("T")
ENCODER = json.JSONEncoder(separators=(",", ":"))  # ASCII, since some clients end a line at U+2028


class Exchange(Response):
    def __init__(
        self, api: Api, route: Route, reply: Reply, headers: Mapping[str, str], metrics: RequestMetrics, timeout: float
    ) -> None:
        self._api, self._route, self._reply, self._given = api, route, reply, headers
        self._metrics, self._timeout, self._outcome = metrics, timeout, "cancelled"
        self._shape = Responses(reply) if route == "responses" else Choices(reply, route == "chat/completions")
        self._body = ENCODER.encode(reply.sent).encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(each) for each in (self._answer(scope, receive, send), client_leaves())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._count()
            await self._reply.request.close()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        last: Response | list[Json]
        connection = Connection(send)
        try:
            async with asyncio.timeout(self._timeout):
                last = await self._ask(connection)
            self._outcome = "stopped" if self._reply.is_stopped else "finished"
            if isinstance(last, Response) and last.status_code >= 400:
                self._outcome = "upstream_error"
        except ApiFailure as failure:
            last, self._outcome = [failure.event], "upstream_error"
        except Exception as cause:
            error = too_late(self._timeout) if isinstance(cause, TimeoutError) else as_api_error(cause)
            last = self._shape.failure(error) if connection.has_begun else error_response(error)
            self._outcome = error.code or "failed"
        if isinstance(last, Response):
            await last(scope, receive, send)
        else:
            await connection.write(self._frames(last) + b"data: [DONE]\n\n" * (self._route != "responses"))
            await send({"type": "http.response.body"})

    async def _ask(self, connection: Connection) -> Response | list[Json]:
        """Returns the whole answer, or a stream's last events."""
        began, is_a_stream = time.monotonic(), self._reply.sent.get("stream") is True
        if self._reply.refusal is not None:
            self._reply.is_stopped, events = True, self._shape.refused(self._reply.refusal, is_a_stream)
            return events if is_a_stream else Response(ENCODER.encode(events[0]), media_type="application/json")
        async with self._api.open(self._route, self._body, self._given) as answer:
            if answer.ok and answer.content_type == "text/event-stream":
                connection.headers += [(name.encode(), value.encode()) for name, value in headers_of(answer).items()]
                async with connection:
                    await self._stream(answer, connection, began)
                return []
            data = await self._api.read(answer)
        work = self._whole if answer.ok else self._error
        body = await _run(lambda: work(data), len(data) > LARGEST_BODY_READ_INLINE)
        return Response(
            body, answer.status, headers_of(answer), "application/json" if answer.ok else answer.content_type
        )

    async def _stream(self, answer: aiohttp.ClientResponse, connection: Connection, last: float) -> None:
        def guard(events: list[bytes]) -> None:
            for data in events:
                if not self._shape.is_over:
                    guarded.extend(self._shape.events(as_object(self._api.without_key(data))))

        await connection.write(b"")
        observe: Callable[[float], None] = self._metrics.first_token
        guarded = list[Json]()
        async with aclosing(event_data(answer)) as arrivals:
            async for events in arrivals:
                is_slow = self._shape.has_tokens or sum(map(len, events)) > LARGEST_BODY_READ_INLINE
                try:
                    await _run(lambda events=events: guard(events), is_slow)  # type: ignore[misc]
                except (ApiFailure, ApiError):
                    await connection.write(self._frames(guarded))
                    raise
                if guarded:
                    await connection.write(self._frames(guarded))
                    observe(((now := time.monotonic()) - last) / len(guarded))
                    observe, last = self._metrics.later_tokens, now
                    guarded.clear()
                if self._shape.is_over:
                    return
        self._shape.end()

    def _whole(self, data: bytes) -> bytes:
        return ENCODER.encode(self._shape.whole(as_object(data))).encode()

    def _error(self, data: bytes) -> bytes:
        """An error can quote the model, as one does about a call that could not be parsed."""
        try:
            body = as_object(data)
        except ApiError:
            text = data.decode(errors="replace")
            return data if (shown := self._reply.guard_rest({"": text}, is_cut=True)[""]) == text else shown.encode()
        shown = self._reply.guard_rest(deepcopy(body), is_cut=True)
        return data if shown == body else ENCODER.encode(shown).encode()

    def _frames(self, events: Iterable[Json]) -> bytes:
        return "".join(frame(event, ENCODER.encode(event)) for event in events).encode()

    def _count(self) -> None:
        usage = self._reply.usage
        details = object_at(usage, "prompt_tokens_details") or object_at(usage, "input_tokens_details")
        counts = {
            "prompt": usage.get("prompt_tokens", usage.get("input_tokens")),
            "cached": details.get("cached_tokens"),
            "completion": usage.get("completion_tokens", usage.get("output_tokens")),
        }
        self._metrics.tokens(**{kind: count for kind, count in counts.items() if isinstance(count, int)})
        self._metrics.outcome(self._outcome, self._reply.request.tenant)


async def _run(work: Callable[[], T], is_slow: bool) -> T:
    return await asyncio.to_thread(work) if is_slow else work()
