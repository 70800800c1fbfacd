"""From a request's bytes to validated fields, or to an error that names the field."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.http.strict import OTHER_SERVERS_FIELDS, Fields, names_of
from deployments.tokenizer.json_size import check_json_size

LARGEST_BODY = 4 * 2**20
LARGEST_BODY_READ_INLINE = 8 * 2**10
LARGEST_ORDINARY_BODY = 256 * 2**10
MOST_WAITING_BYTES = 8 * LARGEST_BODY
LEAST_SIZE_WITH_SCHEMAS = MOST_WAITING_BYTES // 512  # This bounds the number of small bodies that wait.

F = TypeVar("F", bound=Fields)
T = TypeVar("T")


class Lane:
    """A thread for bodies that would stall the event loop, with a bounded queue for each tenant."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "bodies")
        self._waiting_bytes: Counter[str | None] = Counter()
        self._turns: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, tenant: str | None, size: int, work: Callable[[], T]) -> T:
        if self._waiting_bytes[tenant] + size > MOST_WAITING_BYTES:
            raise ApiError(429, "too many large requests are being read; try again shortly", code="queue_full")
        self._waiting_bytes[tenant] += size
        try:
            async with self._turns[tenant]:  # The thread gets one body of each tenant at a time, so they alternate.
                return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._waiting_bytes[tenant] -= size
            if not self._waiting_bytes[tenant]:
                del self._turns[tenant]


# An ordinary long chat should not wait behind a queue of the largest bodies.
_ordinary, _large, _schemas = Lane(), Lane(), Lane()


class Body:
    """A request's bytes. Work on a body that is large enough to stall streams runs on a thread."""

    def __init__(self, data: bytearray, tenant: str | None) -> None:
        self._data, self._tenant = data, tenant

    @classmethod
    async def of(cls, request: Request, most: int = LARGEST_BODY) -> "Body":
        data = bytearray()
        _check_size(request.headers.get("content-length", ""), most)
        async for chunk in request.stream():
            data += chunk
            _check_size(str(len(data)), most)
        return cls(data, request.state.tenant)

    def as_object(self) -> dict[str, Any]:
        return _as_object(self._data)

    async def parse(self, kind: type[F]) -> F:
        return await self.run(lambda: validate(self._data, kind))

    async def run(self, work: Callable[[], T], has_schemas: bool = False) -> T:
        """Even a small schema can be slow to check, so work with schemas is never inline."""
        size, lane = len(self._data), _ordinary
        if has_schemas:
            size, lane = max(size, LEAST_SIZE_WITH_SCHEMAS), _schemas
        elif size <= LARGEST_BODY_READ_INLINE:
            return work()
        return await (lane if size <= LARGEST_ORDINARY_BODY else _large).run(self._tenant, size, work)


def validate(body: bytes | bytearray, kind: type[F]) -> F:
    return validated(_as_object(body), kind)


def _as_object(body: bytes | bytearray) -> dict[str, Any]:
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        check_json_size(text)
        given = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ApiError(400, "the body is nested too deeply", code="invalid_json") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object of fields", code="invalid_json")
    return given


def validated(given: object, kind: type[F]) -> F:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False)[0], kind) from None


def _check_size(size: str, most: int) -> None:
    if size.isdecimal() and int(size) > most:
        raise ApiError(413, f"the body is over {most // 2**20} MiB", code="body_too_large")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """JSON readers keep the last of two keys, which would drop a blocklist unnoticed."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise bad_field(
            Counter(name for name, _ in pairs).most_common(1)[0][0][:100], "it is given twice; send it once"
        )
    return fields


def _explain(error: ErrorDetails, kind: type[Fields]) -> ApiError:
    path = error["loc"]
    is_unknown = error["type"] == "extra_forbidden"
    steps = [*path[:1], *(step for step in path[1:] if not str(step).startswith("("))]  # without unions' tags
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps)[1:] or "the body"
    if not is_unknown:
        return bad_field(place, error["msg"][0].lower() + error["msg"][1:])
    meant = (
        get_close_matches(OTHER_SERVERS_FIELDS.get(place, place), sorted(names_of(kind)), 1) if len(path) == 1 else []
    )
    return bad_field(place, "no such field; " + (f"did you mean {meant[0]}?" if meant else "/openapi.json lists them"))
