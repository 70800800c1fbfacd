"""`bridle proxy`: guards another API's text, in one process with no model and no Ray."""

import argparse
import asyncio
import gc
import logging
import signal
import sys
from contextlib import suppress

import prometheus_client
import uvicorn

from deployments.cli.flags import add_address, add_settings, check_address, read_settings, url_of
from deployments.proxy.app import Proxy
from deployments.proxy.instruments import Instruments
from deployments.proxy.settings import ProxySettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address(parser)
    parser.add_argument("--metrics-port", type=int, metavar="PORT", help="for Prometheus, on 127.0.0.1")
    add_settings(parser, ProxySettings)


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments, ProxySettings)
    check_address(arguments)
    logging.basicConfig(format="%(levelname)s %(message)s")
    proxy = Proxy(settings, instruments := Instruments())
    if any(rule.blocklist.token_ids for rule in proxy.rules.policy.rules):
        print("warning: the lists have token ids, which have no effect here, since a proxy sees only text", flush=True)
    if arguments.metrics_port is not None:
        prometheus_client.start_http_server(arguments.metrics_port, "127.0.0.1", instruments.registry)
    sys.setswitchinterval(0.0002)  # Streams would wait 5 ms at a time for a thread that compiles a list.
    gc.freeze()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again once it has stopped.
    config = uvicorn.Config(
        proxy,
        arguments.host,
        arguments.port,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=90,
    )
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner, suppress(KeyboardInterrupt):
        runner.run(_serve(proxy, uvicorn.Server(config), url_of(arguments)))
    return 0


async def _serve(proxy: Proxy, server: uvicorn.Server, url: str) -> None:
    """At a signal, uvicorn lets the running requests finish."""

    async def announce() -> None:
        while not server.started:
            await asyncio.sleep(0.01)
        print(f"ready at {url}\ngive your OpenAI client the base URL {url}/v1", flush=True)

    proxy.start()
    announcing = asyncio.create_task(announce())
    try:
        await server.serve()
    finally:
        announcing.cancel()
        await proxy.close()
