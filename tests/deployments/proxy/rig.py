"""A real proxy on a real port, before an API that answers what it is told to."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import httpx
import openai
import uvicorn
from aiohttp import web

from deployments.proxy.app import Proxy
from deployments.proxy.instruments import Instruments
from deployments.proxy.settings import ProxySettings
from tests.servers import wait_for

POLICY = """format: 1
rules:
  - {name: rivals, phrases: [Walmart]}
  - {name: personal data, kinds: [email, card], except_tools: [pay]}
"""
HELLO = [{"role": "user", "content": "Hello"}]
DONE, DIE, HANG = b"data: [DONE]\n\n", object(), object()
USAGE = {"prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8}


class Rig:
    """`answer` is a body, an aiohttp response, or a list of events, bytes, functions to call, `DIE` and `HANG`."""

    def __init__(self):
        self.answer, self.requests, self.open_requests = None, [], 0

    async def _serve(self, request):
        self.requests.append((request, await request.json() if request.can_read_body else None))
        if not isinstance(self.answer, list):
            return web.json_response(self.answer) if isinstance(self.answer, dict) else self.answer
        self.open_requests += 1
        try:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "x-ratelimit-limit": "9"})
            for each in self.answer:
                if each is HANG:
                    await asyncio.Event().wait()
                await response.prepare(request)
                if each is DIE:
                    request.transport.close()
                elif callable(each):
                    await asyncio.to_thread(each)
                else:
                    await response.write(each if isinstance(each, bytes) else f"data: {json.dumps(each)}\n\n".encode())
            return response
        finally:
            self.open_requests -= 1

    @property
    def sent(self):
        return self.requests[-1][1]

    def post(self, answer, path="/v1/chat/completions", **fields):
        self.answer = answer
        usual = {"messages": HELLO} if "chat" in path else {}
        return self.http.post(path, json=usual | {"model": "m", "stream": isinstance(answer, list)} | fields)

    def events(self, answer, path="/v1/chat/completions", **fields):
        lines = self.post(answer, path, **fields).text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def metric(self, name, **tags):
        return self.instruments.registry.get_sample_value(f"ray_bridle_{name}", tags)


@contextmanager
def rig(folder, policy=POLICY, **settings):
    async def run():
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", made._serve)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, behind).start()
        made.proxy.start()
        await server.serve([front])
        await made.proxy.close()
        await runner.cleanup()

    made, behind, front = Rig(), socket.create_server(("127.0.0.1", 0)), socket.create_server(("127.0.0.1", 0))
    for each in (behind, front):
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    made.policy, made.instruments = folder / "policy.yaml", Instruments()
    made.policy.write_text(policy)
    settings = {"url": f"http://127.0.0.1:{behind.getsockname()[1]}/v1", "policy": made.policy} | settings
    made.proxy = Proxy(ProxySettings(**settings), made.instruments)
    server = uvicorn.Server(uvicorn.Config(made.proxy, lifespan="off", ws="none", log_config=None))
    (thread := threading.Thread(target=lambda: asyncio.run(run()), daemon=True)).start()
    wait_for(lambda: server.started, pause=0.005)
    url = f"http://127.0.0.1:{front.getsockname()[1]}"
    made.http = httpx.Client(base_url=url, timeout=60, verify=False)
    made.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="the client's", max_retries=0)
    try:
        yield made
    finally:
        made.http.close()
        made.openai.close()
        server.should_exit = True
        thread.join(30)


def chunk(delta=None, finish=None, index=0, **more):
    choice = {"index": index, "delta": delta or {}, "finish_reason": finish} | more
    return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


def said(*pieces, finish="stop"):
    return [chunk({"role": "assistant"}), *(chunk({"content": each}) for each in pieces), chunk(finish=finish), DONE]


def completion(finish="stop", more=None, **message):
    choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": finish} | (more or {})
    return {"id": "c1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": USAGE}


def call(arguments, name=None, index=0):
    head = {"id": f"call_{index}", "type": "function"} if name else {}
    return {
        "tool_calls": [
            {"index": index, **head, "function": {"arguments": arguments} | ({"name": name} if name else {})}
        ]
    }


def gathered(value, *path):
    """Joins the strings at this path of each event's first choice. A number in the path is a list's `index`."""
    if isinstance(value, list):
        items = (each for each in value if not isinstance(path[0], int) or each.get("index") == path[0])
        return "".join(gathered(each, *path[isinstance(path[0], int) :]) for each in items)
    return gathered(value.get(path[0]), *path[1:]) if path and value else value or ""


def content(events, index=0):
    return gathered(events, "choices", index, "delta", "content")


def splits(text):
    return [*([text[:at], text[at:]] for at in range(1, len(text))), list(text)]
