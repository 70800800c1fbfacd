"""`POST /check`: applies the rules to a text, and starts no model."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from decoding.guard.texts import guarded
from decoding.rules.blocklist import BlocklistError
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.guarding import Checkers, GuardedRequest
from deployments.tokenizer.http.access import id_of
from deployments.tokenizer.http.body import Body
from deployments.tokenizer.http.fields import CheckFields


async def check(checkers: Checkers, request: Request) -> Response:
    fields = await (body := await Body.of(request)).parse(CheckFields)
    if not checkers.rules.is_complete:
        try:
            await asyncio.to_thread(checkers.rules.complete)
        except BlocklistError as error:  # The cause can name a file, which is no tenant's business.
            cause = "" if request.state.tenant else f": {error}"
            raise ApiError(503, f"the operator's rules cannot be loaded{cause}", code="unavailable") from None
    own = await body.run(lambda: GuardedRequest(checkers, fields, request.state.tenant, id_of(request)))

    def answer() -> Response:
        text, hits, is_stopped = guarded(own.guard(fields.part, fields.tool), fields.text)
        for hit in hits:
            own.note(hit, lambda: text)
        reply = {"text": text, "stopped": is_stopped, "blocklist": {"version": own.policy.version, "hits": own.hits}}
        message = "".join(hit.message for hit in hits)
        return JSONResponse(reply | ({"message": message} if message else {}))

    try:
        return await body.run(answer)
    finally:
        await own.close()
