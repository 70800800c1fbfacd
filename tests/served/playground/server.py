"""A scripted model behind a real port, for tests that drive a browser."""

import asyncio
import json
import re
import socket
import threading
from contextlib import contextmanager

import uvicorn

from tests.scripted import Stage, write_vocabulary
from tests.servers import wait_for


class ScriptedServer:
    """Records each request to /generate, and can hold a reply part of the way through until it is released."""

    def __init__(self, folder, **settings):
        write_vocabulary(folder, n_positions=1024)
        self._make_stage = lambda: Stage(folder, lambda tokens: self.script(tokens), threaded=True, **settings)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(self._answer, interface="asgi3", lifespan="off", ws="none", log_config=None)
        self._server = uvicorn.Server(config)
        # Playwright has the main thread's event loop.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self.reset(None)

    def reset(self, script):
        self.script, self.requests = script, []
        self.release()

    def hold(self, which=lambda request: True, after='"delta"'):
        """Holds the chosen replies once an event has contained `after`. With "", they are held from the start."""
        self._holds, self._after = which, after.encode()

    def release(self):
        self.hold(lambda request: False)

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def drop_connections(self):
        def drop():
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()

        self._loop.call_soon_threadsafe(drop)

    def stop(self):
        self.release()
        self._server.should_exit = True
        self._thread.join()

    @contextmanager
    def serving(self):
        self._thread.start()
        try:
            wait_for(lambda: self._server.started)
            yield self
        finally:
            self.stop()

    def _serve(self):
        self.stage = stage = self._make_stage()
        self._app, self._loop = stage.client._transport.app, stage.loop.get_loop()
        with stage.loop:
            stage.run(self._server.serve([self._socket]))

    async def _answer(self, scope, receive, send):
        if scope["path"] != "/generate":
            return await self._app(scope, receive, send)
        body, request = bytearray(), {}
        self.sent = sent = bytearray()  # of the latest reply

        async def recording():
            message = await receive()
            body.extend(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                request.update(json.loads(body))
                self.requests.append(request)
            return message

        async def holding(message):
            # A reply's events can come in one piece, and each must be held separately.
            *events, last = re.split(b"(?<=\n\n)", message.get("body", b""))
            parts = [message | {"body": event, "more_body": True} for event in events]
            for part in [*parts, message | {"body": last}] if events else [message]:
                while self._holds(request) and self._after in sent:
                    await asyncio.sleep(0.01)
                sent.extend(part.get("body", b""))
                await send(part)

        return await self._app(scope, recording, holding)
