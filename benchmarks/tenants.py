"""What one tenant's load, and the operator's edits, do to another tenant's requests on one server."""

import argparse
import asyncio
import hashlib
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import count, pairwise
from pathlib import Path
from typing import Any, get_args

import httpx

from benchmarks.workload import rare_phrases, show
from decoding.rules.blocklist import Kind
from deployments.cli.bench.load import WORDS
from tests.servers import bridle

Fields = dict[str, Any]
SHORT = {"prompt": "The capital of France is", "max_tokens": 4}
STORY = {"prompt": "Once upon a time", "ignore_eos": True}
TRIES, PATIENCE_SECONDS = 5, 10


class Tenant:
    def __init__(self, url: str, key: str) -> None:
        self.outcomes: Counter[str] = Counter()
        self.pauses: list[float] = []  # the longest in each stream
        headers, limits = {"Authorization": f"Bearer {key}"}, httpx.Limits(max_connections=None)
        self.client = httpx.AsyncClient(base_url=url, headers=headers, limits=limits, timeout=None)

    async def send(self, fields: Fields, patience: float | None = None) -> tuple[float, str | None]:
        """Returns the seconds that the stream took, and its text unless it failed."""
        times, events, body = [time.monotonic()], [], {"seed": 1, "stream": True} | fields
        try:
            async with asyncio.timeout(patience), self.client.stream("POST", "/generate", json=body) as response:
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        times.append(time.monotonic())
                        events.append(json.loads(line.removeprefix("data: ")))
            outcome = events[-1].get("error", {}).get("message", "whole") if events else str(response.status_code)
        except TimeoutError:
            outcome = f"no answer in {patience} s"
        self.outcomes[outcome] += 1
        self.pauses.append(max((later - earlier for earlier, later in pairwise(times[1:])), default=0))
        return time.monotonic() - times[0], events[-1]["text"] if outcome == "whole" else None

    @asynccontextmanager
    async def busy(self, clients: int, make: Callable[[], Fields], lead_seconds: float = 2) -> AsyncIterator[None]:
        """Each client sends one request after another, and waits a second after a refusal."""

        async def client() -> None:
            while True:
                _, text = await self.send(make())
                await asyncio.sleep(text is None)

        running = [asyncio.create_task(client()) for _ in range(clients)]
        try:
            await asyncio.sleep(lead_seconds)
            yield
        finally:
            while left := [each for each in running if each.cancel()]:  # httpx can swallow a cancellation.
                await asyncio.wait(left, timeout=1)

    def report(self, name: str) -> None:
        print(f"  {name}: {dict(self.outcomes)}, longest pause {max(self.pauses, default=0):.2f} s", flush=True)
        self.outcomes, self.pauses = Counter(), []


class Trials:
    def __init__(self, url: str, folder: Path, is_one_tenant: bool) -> None:
        self.hog, self.other = Tenant(url, "hog"), Tenant(url, "hog" if is_one_tenant else "other")
        self._folder, self._rng = folder, random.Random(0)
        self._texts: dict[str, str] = {}

    async def idle(self) -> None:
        await self._time("4 tokens", lambda: SHORT)
        await self._time("a prompt of 300 words", self._medium_prompt)
        await self._time_streams()

    async def rows(self) -> None:
        async with self.hog.busy(32, lambda: STORY | {"max_tokens": 1000}):
            await self._time("4 tokens", lambda: SHORT)

    async def queue(self) -> None:
        async with self.hog.busy(320, lambda: STORY | {"max_tokens": 1000}, lead_seconds=5):
            await self._time("4 tokens", lambda: SHORT)

    async def prefill(self) -> None:
        async with self.hog.busy(8, self._long_prompt):
            await self._time("a prompt of 300 words", self._medium_prompt)

    async def deep(self) -> None:
        """A step that reads the end of a long prompt is the longest that a new request can find under way."""
        async with self.hog.busy(1, self._long_prompt):
            for _ in range(5):
                await asyncio.sleep(5)
                await self._time("4 tokens", lambda: SHORT, tries=1)

    async def lists(self) -> None:
        """The other tenant has a short new list in each request, so it needs the same compiler."""
        phrases, numbers = rare_phrases(10_000, seed=1), count()
        async with self.hog.busy(16, lambda: SHORT | {"blocked_phrases": [f"new{next(numbers)}", *phrases[1:]]}):
            await self._time("4 tokens", lambda: SHORT | {"blocked_phrases": [f"new{next(numbers)}"]})
            await self._time_streams()

    async def reload(self) -> None:
        """A list of 200,000 phrases comes into force, and then a rule is added beside it."""
        phrases = rare_phrases(200_000)
        async with self.other.busy(8, lambda: STORY | {"max_tokens": 32}):
            await self._change("a new list", lambda: write_list(self._folder, phrases))
            self.other.report("the other tenant")
            await self._change("a new rule", lambda: write_policy(self._folder, {"name": "new", "phrases": ["Acme"]}))

    async def _change(self, name: str, write: Callable[[], object]) -> None:
        async def version() -> object:
            return (await self.hog.client.get("/info")).json()["blocklist"]["version"]

        before = await version()
        await asyncio.to_thread(write)
        began = time.monotonic()
        while await version() == before:
            await asyncio.sleep(0.2)
        show(f"  {name} is in force after", [time.monotonic() - began], " s")
        await asyncio.sleep(3)

    async def _time_streams(self) -> None:
        async with self.other.busy(8, lambda: STORY | {"max_tokens": 16}, lead_seconds=0):
            await self._time("32 tokens beside 8 streams", lambda: STORY | {"max_tokens": 32}, tries=3, patience=30)

    async def _time(
        self, name: str, make: Callable[[], Fields], tries: int = TRIES, patience: float = PATIENCE_SECONDS
    ) -> None:
        """Stops at the first request that gets no answer. A request that repeats must get the same text."""
        seconds = []
        for _ in range(tries):
            took, text = await self.other.send(fields := make(), patience)
            if text is None:
                break
            if self._texts.setdefault(json.dumps(fields), text) != text:
                raise SystemExit("one seed gave two texts")
            seconds.append(took)
        if seconds:
            show(f"  {name}", seconds, " s")

    def _long_prompt(self) -> Fields:
        return {"prompt": self._rng.choices(range(99, 9999), k=7700), "max_tokens": 4}

    def _medium_prompt(self) -> Fields:
        return {"prompt": " ".join(self._rng.choices(WORDS, k=300)), "max_tokens": 4}


def write_list(folder: Path, phrases: list[str]) -> None:
    (folder / "new").write_text("\n".join(phrases) + "\n")
    (folder / "new").replace(folder / "list.txt")


def write_policy(folder: Path, *more_rules: Fields) -> None:
    tenants = {name: {"key_sha256": hashlib.sha256(name.encode()).hexdigest()} for name in ("hog", "other")}
    data = {"name": "data", "kinds": get_args(Kind), "patterns": [r"ORD-\d{6}"]}
    rules = [{"name": "names", "files": ["list.txt"]}, data]
    (folder / "new").write_text(json.dumps({"format": 1, "tenants": tenants, "rules": [*rules, *more_rules]}))
    (folder / "new").replace(folder / "policy.yaml")


async def run(trials: Trials, names: list[str]) -> None:
    await trials.hog.send(SHORT)
    for name in names:
        print(name, flush=True)
        trial: Callable[[], Awaitable[None]] = getattr(trials, name)
        await trial()
        trials.hog.report("the hog")
        trials.other.report("the other tenant")
        await trials.hog.send(SHORT)  # It waits until the hog's work has ended.


def main() -> None:
    names = ["idle", "rows", "queue", "prefill", "deep", "lists", "reload"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=names, default=names)
    parser.add_argument("--one-tenant", action="store_true", help="both clients use one key")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_list(folder := Path(name), rare_phrases(20_000))
        write_policy(folder)
        with bridle("--precision=int8", "--policy", folder / "policy.yaml") as running:
            asyncio.run(run(Trials(running.url, folder, arguments.one_tenant), arguments.trials))


if __name__ == "__main__":
    main()
