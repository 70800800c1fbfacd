"""What a request with many tools costs, when they are new and when they come again, and whether other streams pause.

    python -m benchmarks.tools FILE... [--count 100] [--url URL]

Each FILE is a chat's `tools`. The whole chat is rendered and tokenized, but the model reads only its end, so that the
figures leave out the prefill.
"""

import argparse
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from benchmarks.workload import one_round, show
from tests.servers import bridle

ROUNDS = 5
CHAT = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1, "truncate_prompt_tokens": 16}

Tools = list[dict[str, Any]]


def with_a_new_one(tools: Tools) -> Tools:
    """Its name and its schema are new, so all the tools are checked and compiled again."""
    name = secrets.token_hex(4)
    parameters = {"type": "object", "properties": {"id": {"const": name}}}
    return [*tools, {"type": "function", "function": {"name": name, "parameters": parameters}}]


def beside_streams(client: httpx.Client, tools: Tools) -> tuple[float, float]:
    """The request's time, and the longest pause of four streams that run meanwhile, in milliseconds."""
    with ThreadPoolExecutor() as pool:
        streams = pool.submit(one_round, str(client.base_url).rstrip("/"), 4, prompt_tokens=4, max_tokens=100)
        time.sleep(0.4)
        reply = client.post("/v1/chat/completions", json=CHAT | {"tools": tools}).raise_for_status()
        if streams.done():
            raise RuntimeError("the streams ended before the request did; make them longer")
        pause = max(pause for timing in streams.result().timings for pause, _ in timing.arrivals)
        return 1000 * reply.elapsed.total_seconds(), 1000 * pause


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=100, help="how many of the tools to send, from the first")
    parser.add_argument("--url", help="of a running server; by default the benchmark starts one at int8")
    arguments = parser.parse_args()
    by_name = {tool["function"]["name"]: tool for path in arguments.files for tool in json.loads(path.read_text())}
    tools = list(by_name.values())[: arguments.count]
    print(f"{len(tools)} tools, with {len(json.dumps(tools)):,} characters")
    results: dict[str, list[tuple[float, float]]] = {"no tools": [], "new tools": [], "the same tools again": []}
    with ExitStack() as stack:
        url = arguments.url or stack.enter_context(bridle("--precision=int8")).url
        client = stack.enter_context(httpx.Client(base_url=url, timeout=600))
        client.post("/v1/chat/completions", json=CHAT | {"tools": tools[:1]}).raise_for_status()  # starts the checker
        for _ in range(ROUNDS):
            new = with_a_new_one(tools[:-1])
            for figures, sent in zip(results.values(), ([], new, new), strict=True):
                figures.append(beside_streams(client, sent))
    for name, figures in results.items():
        show(f"{name}, the request", [seconds for seconds, _ in figures], " ms")
        show(f"{name}, the longest pause in other streams", [pause for _, pause in figures], " ms")


if __name__ == "__main__":
    main()
