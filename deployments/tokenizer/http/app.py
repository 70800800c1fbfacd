"""The routes, the API key and the error shape, wired together."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from importlib.resources import files
from typing import TypeVar

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from deployments.cluster.status import BlocklistStatus, ReplicaStatus
from deployments.messages import Job
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.guarding import Checkers
from deployments.tokenizer.http.access import Endpoint, app_of, id_of, keyed_routes
from deployments.tokenizer.http.body import Body, F
from deployments.tokenizer.http.chat import ChatWriter, chat_job
from deployments.tokenizer.http.check import check
from deployments.tokenizer.http.completions import CompletionWriter, completion_job
from deployments.tokenizer.http.fields import Decoding, DetokenizeFields, GenerateFields, TokenizeFields
from deployments.tokenizer.http.generate import GenerateWriter, generate_job
from deployments.tokenizer.http.info import as_a_tenant_sees_it, info, model_card
from deployments.tokenizer.http.openai_fields import ChatFields, CompletionFields
from deployments.tokenizer.http.openai_responses.fields import ResponsesFields
from deployments.tokenizer.http.openai_responses.request import responses_job
from deployments.tokenizer.http.openai_responses.store import ItemStore
from deployments.tokenizer.http.openai_responses.writer import ResponsesWriter
from deployments.tokenizer.http.responses import Writer, respond
from deployments.tokenizer.http.schema import openapi
from deployments.tokenizer.http.shapes import Health
from deployments.tokenizer.http.tokens import detokenize, tokenize
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.keys import Keys
from deployments.tokenizer.relay import Relay
from deployments.tokenizer.retries import unavailable
from deployments.tokenizer.transcript import Transcript

Plan = tuple[Job, Callable[[Transcript], Writer]]
ReadStatus = Callable[[], Awaitable[tuple[BlocklistStatus | None, list[ReplicaStatus]]]]
D = TypeVar("D", bound=Decoding)

PLAYGROUND_MODULES = ("playground", "page", "request", "schema", "hints", "server", "card", "replies", "storage")
PLAYGROUND = {
    "/": ("index.html", "text/html"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in PLAYGROUND_MODULES},
    "/playground.css": ("playground.css", "text/css"),
}
PLAYGROUND_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


def build_app(translator: Translator, relay: Relay, read_status: ReadStatus, keys: Keys) -> Starlette:
    schema, store = cache(openapi), ItemStore()

    def plan_response(fields: ResponsesFields, tenant: str | None) -> Plan:
        job = responses_job(translator, store.resolved(tenant, fields), tenant)
        return job, partial(ResponsesWriter, translator, fields, partial(store.keep, tenant))

    def generating(kind: type[D], plan: Callable[[D, str | None], Plan]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            fields = await (body := await Body.of(request)).parse(kind)
            job, writer = await body.run(lambda: plan(fields, request.state.tenant), has_schemas=fields.needs_a_grammar)
            transcript = Transcript(job, id_of(request))
            return await respond(writer(transcript), relay.follow(transcript))

        return endpoint

    def answering(kind: type[F], answer: Callable[[Translator, F], object]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            fields = await (body := await Body.of(request)).parse(kind)
            return await body.run(lambda: JSONResponse(answer(translator, fields)))

        return endpoint

    async def describe(request: Request) -> Response:
        audit, tenant = relay.auditor.log.file, request.state.tenant
        whole = info(translator, *await read_status(), audit.status if audit else None)
        return JSONResponse((whole if tenant is None else as_a_tenant_sees_it(whole, translator, tenant)).model_dump())

    async def is_healthy(request: Request) -> Response:
        if outage := (await relay.condition()).outage:
            try:
                keys.tenant_of(request.headers.get("authorization", ""))
            except ApiError:  # The cause can name a file, or quote a line of it.
                outage = "no replica can start; send an API key to see the cause"
            raise unavailable(outage)
        return JSONResponse(Health(status="ok"))

    async def one_model(request: Request) -> Response:
        translator.check_model(request.path_params["name"])
        return JSONResponse(model_card(translator))

    guarded: dict[tuple[str, str], Endpoint] = {
        ("POST", "/generate"): generating(GenerateFields, partial(_plan_generate, translator)),
        ("POST", "/v1/completions"): generating(CompletionFields, partial(_plan_completion, translator)),
        ("POST", "/v1/chat/completions"): generating(ChatFields, partial(_plan_chat, translator)),
        ("POST", "/v1/responses"): generating(ResponsesFields, plan_response),
        ("POST", "/check"): partial(check, Checkers(translator.rules, relay.auditor, relay.observer)),
        ("POST", "/tokenize"): answering(TokenizeFields, tokenize),
        ("POST", "/detokenize"): answering(DetokenizeFields, detokenize),
        ("GET", "/v1/models"): _fixed(lambda: JSONResponse({"object": "list", "data": [model_card(translator)]})),
        ("GET", "/v1/models/{name:path}"): one_model,
        ("GET", "/info"): describe,
        ("GET", "/openapi.json"): _fixed(lambda: JSONResponse(schema())),
    }
    routes = keyed_routes(guarded, keys, relay.observer)
    routes.append(Route("/health", is_healthy))
    routes += [Route(path, _fixed(partial(_playground_file, *file))) for path, file in PLAYGROUND.items()]
    return app_of(routes, translator.settings.cors_origin, "is not a route; /openapi.json lists them")


def _plan_generate(translator: Translator, fields: GenerateFields, tenant: str | None) -> Plan:
    return generate_job(translator, fields, tenant), partial(GenerateWriter, translator, fields)


def _plan_completion(translator: Translator, fields: CompletionFields, tenant: str | None) -> Plan:
    return completion_job(translator, fields, tenant), partial(CompletionWriter, translator, fields)


def _plan_chat(translator: Translator, fields: ChatFields, tenant: str | None) -> Plan:
    return chat_job(translator, fields, tenant), partial(ChatWriter, translator, fields)


def _fixed(make: Callable[[], Response]) -> Endpoint:
    async def endpoint(_: Request) -> Response:
        return make()

    return endpoint


def _playground_file(name: str, media_type: str) -> Response:
    content = files("deployments.tokenizer.http").joinpath("playground", name).read_bytes()
    return Response(content, headers=PLAYGROUND_HEADERS, media_type=media_type)
