"""What `bridle proxy` adds to a chunk's delay, and what it lets through, beside LiteLLM's proxy and content filter.

This process is both the API and the clients. Each chunk carries the time at which it was due, so text that a proxy
holds back does not count as delay.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any, get_args

import aiohttp
import psutil
from aiohttp import web

from benchmarks.workload import rare_phrases, show
from decoding.rules.blocklist import Kind
from tests.servers import BIN, server

PHRASES = ["Walmart", "Project Blue Moon"]
PATTERNS = ["email", "us_phone", "credit_card", "us_ssn", "github_token"]
SECRETS = [*PHRASES, "ada.lovelace@example.org", "415-555-0132", "4111 1111 1111 1111", "219-09-9999"]
SECRETS += ["ghp_" + "a1B2c3" * 6]
PLACES = ("content", "reasoning_content", "arguments")
PEER_ENV = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "LITELLM_MASTER_KEY": "sk-benchmark"}
WORD = re.compile(r" ?\w+|\s+|.")


async def answer(request: web.Request) -> web.StreamResponse:
    """The user's message is the script: where to write, the pieces, and the seconds between them."""
    place, pieces, pause = json.loads((await request.json())["messages"][0]["content"])
    await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
    due = time.monotonic()
    for at, piece in enumerate([*pieces, None]):
        await asyncio.sleep((due := due + pause) - time.monotonic())
        delta: dict[str, Any] = {place: piece} if piece else {}
        if place == "arguments" and piece:
            head = {} if at else {"id": "call_1", "type": "function"}
            delta = {"tool_calls": [{"index": 0, **head, "function": delta | ({} if at else {"name": "send"})}]}
        choice = {"index": 0, "delta": delta, "finish_reason": None if piece else "stop"}
        chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
        await response.write(f"data: {json.dumps(chunk | {'system_fingerprint': f'{at} {due}'})}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


async def chunks(session: aiohttp.ClientSession, url: str, *script: object) -> AsyncIterator[tuple[str, str]]:
    """Each chunk's text and its stamp."""
    body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": json.dumps(script)}]}
    async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                delta = (chunk := json.loads(line[6:]))["choices"][0]["delta"]
                delta = delta["tool_calls"][0]["function"] if delta.get("tool_calls") else delta
                yield "".join(delta.get(place) or "" for place in PLACES), chunk.get("system_fingerprint") or ""


async def delays(session: aiohttp.ClientSession, url: str, words: list[str], options: Any) -> tuple[list[float], float]:
    """In ms, and the mean number of characters held back. Streams begin over one second, which is left out."""

    async def one(rng: random.Random) -> None:
        await asyncio.sleep(rng.random())
        start, shown = rng.randrange(len(words) - count), 0
        async for text, stamp in chunks(session, url, "content", pieces := words[start : start + count], 1 / rate):
            now, shown = time.monotonic(), shown + len(text)
            if stamp and rate <= (at := int(stamp.split()[0])) < count - rate:
                late.append(1000 * (now - float(stamp.split()[1])))
                held.append(sum(map(len, pieces[: at + 1])) - shown)

    rate, count, late, held = options.rate, options.rate * options.seconds, list[float](), list[int]()
    await asyncio.gather(*(one(random.Random(seed)) for seed in range(options.streams)))
    return sorted(late), mean(held)


async def leaks(session: aiohttp.ClientSession, url: str, place: str) -> str:
    """Cuts each value at every place, and also into single characters. Any five of its characters in a row count."""
    results = []
    for secret in SECRETS:
        for cuts in [*([secret[:at], secret[at:]] for at in range(1, len(secret))), list(secret)]:
            pieces = ['{"note": "So ' + cuts[0], *cuts[1:-1], cuts[-1] + ' it is"}']
            text = "".join([text async for text, _ in chunks(session, url, place, pieces, 0)])
            assert "it is" in text, text
            results.append(any(secret[at : at + 5] in text for at in range(len(secret) - 4)))
    return f"{sum(results)} of {len(results)}"


async def measure(api: socket.socket, urls: dict[str, str], processes: dict[str, int], options: Any) -> None:
    (app := web.Application()).router.add_post("/v1/chat/completions", answer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.SockSite(runner, api).start()
    words, headers = WORD.findall(options.text.read_text("utf-8")), {"Authorization": "Bearer sk-benchmark"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
        for name, url in urls.items():
            for place in PLACES if options.leaks else ():
                print(f"{name}, let through in {place}: {await leaks(session, url, place)}", flush=True)
            [each async for each in chunks(session, url, "content", words[:50], 0)]
            for _ in range(options.rounds):
                process = psutil.Process(processes.get(name))
                before = sum(process.cpu_times()[:2])
                late, held = await delays(session, url, words, options)
                each = (sum(process.cpu_times()[:2]) - before) / (options.streams * options.rate * options.seconds)
                print(
                    f"{name}: the median chunk is {median(late):.2f} ms late, the 99th percentile "
                    f"{late[len(late) * 99 // 100]:.1f} ms; {1e6 * each:.0f} µs a chunk; {held:.1f} characters held",
                    flush=True,
                )
    await runner.cleanup()


def litellm_config(url: str, phrases: list[str]) -> dict[str, Any]:
    rules = {"guardrail": "litellm_content_filter", "mode": "post_call", "default_on": True}
    words = [{"keyword": each, "action": "MASK"} for each in phrases]
    patterns = [{"pattern_type": "prebuilt", "pattern_name": each, "action": "MASK"} for each in PATTERNS]
    return {
        "model_list": [{"model_name": "m", "litellm_params": {"model": "openai/m", "api_base": url, "api_key": "-"}}],
        "guardrails": [
            {"guardrail_name": "a", "litellm_params": rules | {"blocked_words": words, "patterns": patterns}}
        ],
        "litellm_settings": {"telemetry": False},
    }


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose for the streams")
    parser.add_argument("--litellm", type=Path, help="the `litellm` command of an environment with litellm[proxy]")
    parser.add_argument("--leaks", action="store_true", help="count what gets through, too")
    for name, default in {"streams": 64, "rate": 25, "seconds": 8, "phrases": 100, "rounds": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="(default: %(default)s)")
    options, api = parser.parse_args(), socket.create_server(("127.0.0.1", 0))
    api.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url, phrases = f"http://127.0.0.1:{api.getsockname()[1]}", PHRASES + rare_phrases(options.phrases - len(PHRASES))
    rules = [{"name": "phrases", "phrases": phrases}, {"name": "kinds", "kinds": get_args(Kind)}]
    (folder / "policy.yaml").write_text(json.dumps({"format": 1, "rules": rules}, indent=1))
    (folder / "litellm.yaml").write_text(json.dumps(litellm_config(f"{url}/v1", phrases)))
    with ExitStack() as stack:
        command = [BIN / "bridle", "proxy", f"{url}/v1", "--policy=policy.yaml"]
        proxies = {"Bridle": stack.enter_context(server(command, "ready at", cwd=folder))}
        if options.litellm:
            command = [options.litellm, "--config=litellm.yaml", "--host=127.0.0.1"]
            proxies["LiteLLM"] = stack.enter_context(server(command, "Uvicorn running", PEER_ENV, folder))
        for name, each in proxies.items():
            show(f"{name} starts in", [each.seconds_to_ready], " s")
        urls = {"No proxy": url} | {name: each.url for name, each in proxies.items()}
        asyncio.run(measure(api, urls, {name: each.process.pid for name, each in proxies.items()}, options))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
