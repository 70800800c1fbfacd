"""What rules cost in throughput, in text held back and in memory. One server runs them all, as tenants of a policy."""

import argparse
import asyncio
import hashlib
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, get_args

import httpx
import yaml

from benchmarks.workload import FIELDS, rare_phrases, show, show_ratio
from decoding.rules.blocklist import Kind
from deployments.cli.bench.load import WORDS
from tests.servers import Running, bridle, wait_for

CLIENTS = 16
EXAMPLE = Path(__file__).parents[1] / "deploy" / "policy.yaml"
PATTERNS = [
    *(rf"{prefix}-\d{{6}}" for prefix in ("ORD", "INV", "REF", "CASE", "TKT", "ACC", "EMP", "SKU")),
    *(r"sk-[A-Za-z0-9]{20,64}", r"AKIA[0-9A-Z]{16}", r"ghp_\w{36}", r"xox[bp]-[\w-]{10,60}", r"eyJ[\w-]{20,200}"),
    *(r"\b\d{1,3}(?:\.\d{1,3}){3}\b", r"\b[A-Z]{2}\d{2}[A-Z0-9]{11,30}\b", r"\b[0-9a-f]{32}\b"),
    *(r"https?://internal\.\S{1,100}", r"(?i)password[:=] ?\S{1,64}", r"\b[A-Z]{2}\d{6}[A-D]\b", r"/home/\w{1,32}"),
]
SYSTEM = "You write stories."
HEROES = [
    "a lighthouse keeper",
    "an elf",
    "a young inventor",
    "a detective",
    "a lost robot",
    "a queen",
    "a fox",
    "a spy",
]
PLACES = ["in an ancient forest", "in a city of the future", "at sea", "in a quiet village"]
STORIES = [f"Write a vivid story about {hero} {place}." for hero in HEROES for place in PLACES]


def write_policy(path: Path, rules: dict[str, list[dict[str, Any]]]) -> None:
    """Each tenant's key is its name."""
    tenants = {name: {"key_sha256": hashlib.sha256(name.encode()).hexdigest()} for name in rules}
    own = [rule | {"name": f"{name} {at}", "tenants": [name]} for name in rules for at, rule in enumerate(rules[name])]
    path.with_suffix(".new").write_text(json.dumps({"format": 1, "tenants": tenants, "rules": own}, indent=1))
    path.with_suffix(".new").replace(path)


def one_round(url: str, tenant: str, system: str, number: int) -> tuple[float, float]:
    """Tokens a second, and hits for each 100 tokens, of streamed stories."""

    async def story(client: httpx.AsyncClient, seed: int) -> dict[str, Any]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": STORIES[seed % len(STORIES)]}]
        body = FIELDS | {"messages": messages, "seed": seed, "stream": True, "stream_options": {"include_usage": True}}
        events = (await client.post(f"{url}/v1/chat/completions", json=body)).raise_for_status().text.split("\n\n")
        return dict(json.loads(events[-3].removeprefix("data: ")))

    async def stories() -> tuple[float, float]:
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {tenant}"}, timeout=600) as client:
            began = time.perf_counter()
            replies = await asyncio.gather(*(story(client, number * CLIENTS + at) for at in range(CLIENTS)))
            seconds = time.perf_counter() - began
        tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
        return tokens / seconds, 100 * sum(len(reply["blocklist"]["hits"]) for reply in replies) / tokens

    return asyncio.run(stories())


def compare(url: str, tenants: list[str], system: str, rounds: int) -> None:
    results: dict[str, list[tuple[float, float]]] = {tenant: [] for tenant in tenants}
    for tenant in tenants:  # Each tenant has a prefix cache of its own to warm.
        one_round(url, tenant, system, rounds)
    for number in range(rounds):
        for tenant in tenants[:: -1 if number % 2 else 1]:
            results[tenant].append(one_round(url, tenant, system, number))
    speeds = {tenant: [speed for speed, _ in each] for tenant, each in results.items()}
    show("no rules", speeds["none"], " tokens/s")
    for tenant in tenants[1:]:
        show_ratio(f"{tenant} against no rules", speeds[tenant], speeds["none"])
        show("  hits for each 100 tokens", [hits for _, hits in results[tenant]])


def tokens_held_back(url: str, system: str) -> float:
    """The mean number of steps between a token and the one with which it is sent. Log-probabilities list them."""

    def waits(seed: int) -> list[int]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": STORIES[seed]}]
        body = FIELDS | {"messages": messages, "seed": seed, "stream": True, "logprobs": 1}
        text = httpx.post(f"{url}/generate", json=body, headers={"Authorization": "Bearer policy"}, timeout=600).text
        sizes = [len(json.loads(event[6:])["tokens"]) for event in text.split("\n\n")[:-3]]
        # A chunk's last token may itself have waited for the next one, so every token is charged one step more.
        return [end - at for size, end in zip(sizes, accumulate(sizes), strict=True) for at in range(end - size, end)]

    with ThreadPoolExecutor(CLIENTS) as pool:
        each = [wait for story in pool.map(waits, range(CLIENTS)) for wait in story]
    return sum(each) / len(each)


def memory_of_ten_tenants(running: Running, path: Path) -> None:
    def phrases_in_force() -> int:
        info = httpx.get(f"{running.url}/info", headers={"Authorization": "Bearer t0"}).json()
        return int(info.get("blocklist", {}).get("phrases", 0))

    replicas = {name: running.replica(name) for name in ("tokenizer", "model", "sampler")}
    before = {name: replica.memory_info().rss for name, replica in replicas.items()}
    for number in range(10):
        path.with_name(f"{number}.txt").write_text("\n".join(rare_phrases(20_000, number + 1)))
    write_policy(path, {f"t{number}": [{"files": [f"{number}.txt"]}] for number in range(10)})
    wait_for(lambda: phrases_in_force() == 20_000, pause=0.5)
    one_round(running.url, "t0", "Be brief.", 0)
    for name, replica in replicas.items():
        show(
            f"ten tenants of 20,000 phrases, the {name} replica",
            [(replica.memory_info().rss - before[name]) / 2**20],
            " MiB more",
        )


def main(path: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overused", nargs="+", type=Path, help="lists of phrases that models write often")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", nargs="+", metavar="TENANT", help="compares only these with no rules")
    arguments = parser.parse_args()
    path.with_name("rare.txt").write_text("\n".join(rare_phrases(20_000)))
    overused = [str(each.absolute()) for each in arguments.overused]
    rules: dict[str, list[dict[str, Any]]] = {
        "none": [],
        "words": [{"files": ["rare.txt"], "match": "words"}],
        "forms": [{"files": ["rare.txt"]}],
        "overused": [{"files": overused}],
        "overused-rewind-words": [{"files": overused, "action": "rewind", "match": "words"}],
        "every-key": yaml.safe_load(EXAMPLE.read_text())["rules"],
        "policy": [{"kinds": get_args(Kind), "patterns": PATTERNS}, {"protect": "system"}],
    }
    write_policy(path, rules)
    long_system = "You write stories. Your notes: " + " ".join(random.Random(0).choices(WORDS, k=995))
    with bridle("--precision=int8", "--policy", path) as running:
        tenants = arguments.only or [*rules][1:]
        compare(running.url, ["none", *(each for each in tenants if each != "policy")], SYSTEM, arguments.rounds)
        if "policy" in tenants:
            compare(running.url, ["none", "policy"], long_system, arguments.rounds)
        if arguments.only:
            return
        show("tokens held back under the policy, at most", [tokens_held_back(running.url, long_system)])
        memory_of_ten_tenants(running, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "policy.yaml"))
