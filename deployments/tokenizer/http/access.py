"""What stands before every route of the server and of the proxy: the key, the origins and the shape of errors."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.responses import as_api_error, error_response
from deployments.tokenizer.keys import Keys
from deployments.tokenizer.relay import Observer

Endpoint = Callable[[Request], Awaitable[Response]]

LONGEST_REQUEST_ID = 200  # Ray's proxy gives each request one, unless its client has.


def app_of(routes: Sequence[Route], origins: tuple[str, ...], no_route: str) -> Starlette:
    """`no_route` ends the error for a path that is none of the routes."""
    on_error = partial(_on_error, no_route)
    return Starlette(
        routes=routes, middleware=_cors(origins), exception_handlers={ApiError: on_error, HTTPException: on_error}
    )


def keyed_routes(endpoints: Mapping[tuple[str, str], Endpoint], keys: Keys, observer: Observer) -> list[Route]:
    return [Route(path, _guard(each, keys, observer), methods=[method]) for (method, path), each in endpoints.items()]


def id_of(request: Request) -> str:
    return request.headers.get("x-request-id", "")[:LONGEST_REQUEST_ID]


def _cors(origins: tuple[str, ...]) -> list[Middleware]:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After", "X-Request-Id"],
    )
    return [cors] if origins else []


def _guard(endpoint: Endpoint, keys: Keys, observer: Observer) -> Endpoint:
    async def guarded(request: Request) -> Response:
        try:
            request.state.tenant = keys.tenant_of(request.headers.get("authorization", ""))
        except ApiError:
            observer.unauthorized()
            raise
        try:
            return await endpoint(request)
        except ClientDisconnect:
            raise ApiError(400, "the client left before its body had arrived") from None
        except Exception as error:
            raise as_api_error(error) from None

    return guarded


async def _on_error(no_route: str, request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    problem = f"{request.method} {request.url.path:.200} {no_route}"
    response = error_response(ApiError(error.status_code, problem, code="unknown_route"))
    response.headers.update(error.headers or {})
    return response
