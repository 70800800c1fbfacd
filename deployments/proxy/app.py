"""The proxy's routes. It is one Starlette app, which uvicorn or a Ray Serve replica runs."""

import asyncio
import os
import secrets
from functools import partial
from importlib.metadata import version
from typing import Any, get_args
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from deployments.audit.changes import ChangeTrail
from deployments.policy.metrics import PolicyMetrics
from deployments.policy.sources import Recall, recall_nothing
from deployments.policy.text_policy import TextPolicy
from deployments.policy.watch import POLL_SECONDS
from deployments.proxy import request as requests
from deployments.proxy.api import Api, headers_of, too_late
from deployments.proxy.exchange import Exchange
from deployments.proxy.settings import ProxySettings
from deployments.tokenizer.auditor import Auditor
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.guarding import Checkers
from deployments.tokenizer.http.access import Endpoint, app_of, id_of, keyed_routes
from deployments.tokenizer.http.body import Body
from deployments.tokenizer.http.check import check
from deployments.tokenizer.keys import Keys, Tenants
from deployments.tokenizer.metrics import RequestMetrics
from deployments.tokenizer.upkeep import SLOW_POLL_SECONDS, repeat, upkeep

LARGEST_BODY = 32 * 2**20  # Requests may hold images.
NO_ROUTE = (
    "is not a route that Bridle can guard; it has /v1/chat/completions, /v1/completions, /v1/responses, /v1/models "
    "and /check"
)


class Proxy:
    def __init__(
        self, settings: ProxySettings, instruments: Any, recall: Recall = recall_nothing, tenants: Tenants | None = None
    ) -> None:
        """Raises if the rules cannot be loaded, unless `recall` and `tenants` have what another replica has read."""
        self.rules = TextPolicy(settings, recall=recall, trail=ChangeTrail(settings.audit_log))
        self.operator = self.rules.complete()
        self.keys = Keys(os.environ.get("BRIDLE_API_KEY"), settings.policy, last_good=tenants)
        self._api, self._timeout = (
            Api(settings.url, os.environ.get("BRIDLE_UPSTREAM_API_KEY")),
            settings.request_timeout,
        )
        self._metrics, self._policy_metrics = RequestMetrics(instruments), PolicyMetrics(instruments)
        self._checkers = Checkers(self.rules, Auditor(settings, self.rules), self._metrics)
        self._loops: list[asyncio.Task[None]] = []
        endpoints: dict[tuple[str, str], Endpoint] = {
            **{("POST", f"/v1/{route}"): partial(self._generate, route) for route in get_args(requests.Route)},
            ("GET", "/v1/models"): self._models,
            ("GET", "/v1/models/{name:path}"): self._models,
            ("POST", "/check"): partial(check, self._checkers),
            ("GET", "/info"): self._info,
        }
        routes = [*keyed_routes(endpoints, self.keys, self._metrics), Route("/health", _health)]
        self._app = app_of(routes, settings.cors_origin, NO_ROUTE)

    def start(self) -> None:
        def report() -> None:
            self._policy_metrics.report(self.rules.policy.version, self.operator.error)

        loops = upkeep(self.rules, self._checkers.auditor, self._metrics)
        loops += [repeat(self.keys.poll, POLL_SECONDS), repeat(report, SLOW_POLL_SECONDS)]
        self._loops = [asyncio.create_task(loop) for loop in loops]

    async def close(self) -> None:
        for loop in self._loops:
            loop.cancel()
        await self._api.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Names each request for the audit log, where Ray's proxy has not done so."""
        if scope["type"] != "http" or "x-request-id" in (headers := MutableHeaders(scope=scope)):
            return await self._app(scope, receive, send)
        headers["x-request-id"] = name = secrets.token_hex(16)

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", name.encode())]
            await send(message)

        return await self._app(scope, receive, send_named)

    async def _generate(self, route: requests.Route, request: Request) -> Response:
        def exchange() -> Exchange:
            reply = requests.prepare(route, body.as_object(), self._checkers, request.state.tenant, id_of(request))
            return Exchange(self._api, route, reply, request.headers, self._metrics, self._timeout)

        body = await Body.of(request, LARGEST_BODY)
        try:
            return await body.run(exchange)
        except RecursionError:
            raise ApiError(400, "the body is nested too deeply", code="invalid_json") from None

    async def _models(self, request: Request) -> Response:
        name = request.path_params.get("name", "")
        if ".." in name:  # It would lead to another of the API's routes.
            raise ApiError(404, "no model has this name", "model", "model_not_found")
        path = f"models/{quote(name, safe='/:@')}" if name else "models"
        try:
            async with asyncio.timeout(self._timeout), self._api.open(path, None, request.headers) as answer:
                return Response(await self._api.read(answer), answer.status, headers_of(answer), answer.content_type)
        except TimeoutError:
            raise too_late(self._timeout) from None

    async def _info(self, request: Request) -> Response:
        """A tenant learns nothing of the operator's files."""
        operator, file, is_operator = self.operator, self._checkers.auditor.log.file, request.state.tenant is None
        notes = {"error": operator.error, "warning": operator.warning, "waiting": operator.waiting}
        blocklist = {"version": self.rules.policy.version} | (notes if is_operator else {})
        audit = file.status.model_dump() if file and is_operator else None
        return JSONResponse({"version": version("bridle"), "blocklist": blocklist, "audit": audit})


async def _health(_: Request) -> Response:
    return JSONResponse({"status": "ok"})
