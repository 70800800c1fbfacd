"""One round of streamed completions against one server, timed as its clients see it."""

import asyncio
import json
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from deployments.cli.errors import CommandError

# After a space, each is one token in the usual vocabularies.
WORDS = """the of and to in is was for on with as by at from it that this they we you have had not but or an all one two
new old time year day way man world life hand part child eye place work week case point number group problem fact house
water room mother area money story month book word side kind head service friend father power hour game line end member
law car city name team minute idea body back face level office door health person art war history party result change
morning reason girl moment air force food music river road table light night field north south small large""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Server:
    name: str
    url: str  # up to and including /v1
    fields: Mapping[str, object] = field(default_factory=dict)  # sent with every request
    api_key: str | None = None


@dataclass
class Timing:
    """One request's token counts and times, in seconds."""

    prompt_tokens: int = 0
    tokens: int = 0
    first_token: float = 0.0
    # For each read after the first: the seconds since the previous read, and how many characters it held.
    arrivals: list[tuple[float, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Round:
    seconds: float
    timings: list[Timing]

    @property
    def tokens_per_second(self) -> float:
        return sum(timing.tokens for timing in self.timings) / self.seconds


def make_prompts(count: int, words: int, rng: random.Random) -> list[str]:
    """The prompts are random from the first word, so that no prefix cache helps."""
    return ["".join(" " + word for word in rng.choices(WORDS, k=words)) for _ in range(count)]


async def run_round(server: Server, prompts: Sequence[str], clients: int) -> Round:
    waiting, timings = iter(prompts), []

    async def client() -> None:
        for prompt in waiting:
            timings.append(await complete(session, url, {**fields, "prompt": prompt}))

    headers = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
    url, timeout = f"{server.url}/completions", aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
    try:
        async with aiohttp.ClientSession(
            headers=headers, timeout=timeout, connector=aiohttp.TCPConnector(limit=0, force_close=True)
        ) as session:
            fields = {"model": server.fields.get("model") or await _first_model(session, server), **server.fields}
            began = time.perf_counter()
            await asyncio.gather(*(client() for _ in range(clients)))
            return Round(time.perf_counter() - began, timings)
    except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError) as error:
        raise CommandError(f"{server.url} failed: {str(error) or type(error).__name__}") from None


async def complete(session: aiohttp.ClientSession, url: str, fields: Mapping[str, object]) -> Timing:
    timing, unread, last = Timing(), b"", time.perf_counter()
    async with session.post(
        url, json={**fields, "stream": True, "stream_options": {"include_usage": True}}
    ) as response:
        await _check_status(response)
        async for data in response.content.iter_any():
            now = time.perf_counter()
            *lines, unread = (unread + data).split(b"\n")
            events = [json.loads(line[5:]) for line in lines if line.startswith(b"data:") and b"{" in line]
            if texts := sum(_read_event(event, timing, url) for event in events):
                if timing.first_token:
                    timing.arrivals.append((now - last, texts))
                else:
                    timing.first_token = now - last
                last = now
    if not timing.tokens:
        raise CommandError(f"{url} ended a stream without its usage, so its tokens cannot be counted")
    timing.first_token = timing.first_token or time.perf_counter() - last
    return timing


def _read_event(event: Mapping[str, Any], timing: Timing, url: str) -> int:
    """Records the event's usage in `timing`, and returns the length of its text."""
    if "error" in event:
        raise CommandError(f"{url} failed in mid-stream: {json.dumps(event['error']):.300}")
    if usage := event.get("usage"):
        timing.prompt_tokens, timing.tokens = usage["prompt_tokens"], usage["completion_tokens"]
    return sum(len(choice.get("text") or "") for choice in event.get("choices") or ())


async def _first_model(session: aiohttp.ClientSession, server: Server) -> str:
    async with session.get(f"{server.url}/models") as response:
        await _check_status(response)
        match await response.json(content_type=None):
            case {"data": [{"id": str(name)}, *_]}:
                return name
    raise CommandError(f"{server.url}/models lists no model; name one with --model")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise CommandError(f"{response.url} answered {response.status}: {await response.text():.300}")
