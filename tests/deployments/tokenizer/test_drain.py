import asyncio

import httpx
from starlette.responses import PlainTextResponse

from deployments.tokenizer.drain import Drain


def test_a_running_request_finishes_and_a_new_one_is_refused():
    has_begun, may_finish = asyncio.Event(), asyncio.Event()

    async def slow(*arguments):
        has_begun.set()
        await may_finish.wait()
        await PlainTextResponse("whole")(*arguments)

    async def stop_under_load():
        drain = Drain(slow)
        client = httpx.AsyncClient(transport=httpx.ASGITransport(drain), base_url="http://test")
        running = asyncio.create_task(client.get("/generate"))
        await has_begun.wait()
        draining = asyncio.create_task(drain.wait())
        await asyncio.sleep(0)
        assert (await client.get("/health")).status_code == 503
        assert not draining.done()
        may_finish.set()
        await draining
        assert (await running).text == "whole"

    asyncio.run(stop_under_load())
