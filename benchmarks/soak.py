"""Sends mixed requests to a two-node cluster while it drops connections and kills replicas. Exits with 1 on a fault."""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

from benchmarks.workload import rare_phrases
from decoding.blocklist import Blocklist
from decoding.matching.search import ListSearch
from deployments.cli.bench.load import WORDS
from tests.cluster.nodes import WORKER, Cluster, two_nodes
from tests.servers import wait_for

CLIENTS = 8
OPERATORS = ["and", "of the", "*ing"]
MODES: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"n": 3, "top_p": 0.9},
    {"num_beams": 3},
    {"on_block": "mask"},
    {"logprobs": 2},
]
SECONDS_BETWEEN_KILLS = 45
MOST_GROWTH = 1.05


class Soak:
    def __init__(self, cluster: Cluster, seconds: float) -> None:
        self.cluster, self.seconds = cluster, seconds
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory: dict[tuple[str, int], list[float]] = defaultdict(list)  # MiB, every five seconds
        self.is_over = threading.Event()

    def client(self, seed: int) -> None:
        rng = random.Random(seed)
        with httpx.Client(base_url=self.cluster.url, headers=self.cluster.headers, timeout=300) as client:
            while not self.is_over.is_set():
                fields = {
                    "prompt": "A story about " + " ".join(rng.choices(WORDS, k=rng.choice([2, 20, 150]))) + ":",
                    "max_tokens": rng.randint(1, 60),
                    "blocked_phrases": [*rng.sample(WORDS, 8), *rare_phrases(rng.choice([0, 20]), rng.getrandbits(30))],
                    "stop": rng.choice([None, "\n\n"]),
                    "stream": rng.random() < 0.7,
                    **rng.choice(MODES),
                }
                try:
                    self.counts[self._request(client, fields, leaves=rng.random() < 0.15)] += 1
                except (httpx.HTTPError, ValueError) as error:
                    self.faults.append(f"{type(error).__name__}: {error}")

    def _request(self, client: httpx.Client, fields: dict[str, Any], leaves: bool) -> str:
        if leaves:
            with suppress(httpx.ReadTimeout), client.stream("POST", "/generate", json=fields, timeout=0.3) as response:
                next(response.iter_bytes())
            return "left early"
        body = client.post("/generate", json=fields).raise_for_status().text
        *events, reply = (json.loads(frame.removeprefix("data: ")) for frame in body.split("\n\n") if "{" in frame)
        if "error" in reply:
            raise ValueError(reply["error"]["message"])
        for index, choice in enumerate(reply["choices"]):
            if fields["stream"] and choice["text"] != "".join(e["delta"] for e in events if e["index"] == index):
                raise ValueError("a stream's text was lost or repeated")
            if ListSearch(Blocklist.of(OPERATORS + fields["blocked_phrases"]), False).matches(choice["text"]):
                raise ValueError(f"blocked text was emitted: {choice['text']!r}")
        return "answered"

    def disturb(self) -> None:
        """Kills only what is on the worker, so that the head's replicas live long enough to show a memory leak."""
        began = time.monotonic()
        while time.monotonic() - began < self.seconds - SECONDS_BETWEEN_KILLS:
            time.sleep(SECONDS_BETWEEN_KILLS)
            victim = ["model", "sampler", "model", "sampler", "node"][sum(self._kills().values()) % 5]
            if victim == "node":
                self.cluster.kill_node(WORKER)
                self.cluster.start_node(WORKER)
            else:
                psutil.Process(next(r["pid"] for r in self.cluster.replicas(victim) if r["node_ip"] == WORKER)).kill()
            self.counts[f"killed {victim}"] += 1
            self.cluster.wait_until_running(model=2, sampler=2)
        time.sleep(max(0, self.seconds - (time.monotonic() - began)))

    def watch_memory(self) -> None:
        while not self.is_over.wait(5):
            for name in ("tokenizer", "model", "sampler"):
                for replica in self.cluster.replicas(name):
                    with suppress(psutil.NoSuchProcess):
                        memory = psutil.Process(replica["pid"]).memory_info()
                        self.memory[name, replica["pid"]].append((memory.rss - memory.shared) / 2**20)

    def judge(self) -> None:
        wait_for(lambda: all(r["free_pages"] == r["pages"] for r in self.cluster.info()["replicas"]), 30, 1)
        print(f"{dict(self.counts)}; every page is free")
        for name in ("tokenizer", "model", "sampler"):
            samples = max((each for (kind, _), each in self.memory.items() if kind == name), key=len)
            # Compare the end with the middle, because bounded caches are still filling in the first half.
            fifth = len(samples) // 5
            middle, end = median(samples[2 * fifth : 3 * fifth]), median(samples[-fifth:])
            print(f"{name}: {samples[0]:.0f} MiB at first, {middle:.0f} in the middle and {end:.0f} at the end")
            if end > MOST_GROWTH * middle:
                self.faults.append(f"the {name} replica's memory grew")

    def _kills(self) -> dict[str, int]:
        return {name: count for name, count in list(self.counts.items()) if name.startswith("killed")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder, two_nodes("soak") as cluster, ThreadPoolExecutor(CLIENTS + 1) as pool:
        path = Path(folder, "list.txt")
        path.write_text("\n".join(OPERATORS + rare_phrases(20_000)))
        one_on_each = {"autoscaling_config": {"min_replicas": 2, "initial_replicas": 2, "max_replicas": 2}}
        args = {"precision": "int8", "blocklist": [str(path)], "threads": 1, "kv_cache_memory": "128MiB"}
        options = one_on_each | {"max_replicas_per_node": 1}
        cluster.deploy(args, model=options, sampler=options)
        cluster.wait_until_running(model=2, sampler=2, tokenizer=1)

        soak = Soak(cluster, 60 * minutes)
        threads = [pool.submit(soak.watch_memory), *(pool.submit(soak.client, seed) for seed in range(CLIENTS))]
        try:
            soak.disturb()
        finally:
            soak.is_over.set()
        for thread in threads:
            thread.result()
        soak.judge()
    print("\n".join(soak.faults) or "no lost request, no blocked text, flat memory")
    return int(bool(soak.faults))


if __name__ == "__main__":
    sys.exit(main())
