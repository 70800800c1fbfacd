"""Loads a two-node cluster while it changes the model, drops connections and kills replicas. Exits 1 on a fault."""

import argparse
import hashlib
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

from benchmarks.hog import HogTrial
from benchmarks.workload import rare_phrases
from decoding.matching.search import ListSearch
from decoding.rules.blocklist import Blocklist
from deployments.cli.bench.load import WORDS
from deployments.settings import DEFAULT_MODEL
from tests.cluster.nodes import WORKER, Cluster, two_nodes
from tests.servers import wait_for

CLIENTS = 8
API_KEY = "soak"
OPERATORS = ["and", "of the", "*ing"]
REDACTED = {"north": ["a", "the"], "south": ["in", "is"]}  # for each tenant, whose key is its name
FIRST_MODEL = "distilbert/distilgpt2"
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
    def __init__(self, cluster: Cluster, client: httpx.Client, seconds: float) -> None:
        self.cluster, self.seconds = cluster, seconds
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory: dict[tuple[str, int], list[float]] = defaultdict(list)  # MiB, every five seconds
        self.is_over = threading.Event()
        self.trial = HogTrial(client, self.faults, self.is_over)

    def client(self, seed: int) -> None:
        rng, key = random.Random(seed), [API_KEY, *REDACTED][seed % 3]
        with httpx.Client(base_url=self.cluster.url, headers={"Authorization": f"Bearer {key}"}, timeout=300) as client:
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
                    self.counts[self._request(client, key, fields, leaves=rng.random() < 0.15)] += 1
                except (httpx.HTTPError, ValueError) as error:
                    self.faults.append(f"lost: {type(error).__name__}: {error}")

    def _request(self, client: httpx.Client, key: str, fields: dict[str, Any], leaves: bool) -> str:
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
            blocked = Blocklist.of([*OPERATORS, *REDACTED.get(key, ()), *fields["blocked_phrases"]])
            if ListSearch(blocked, False).matches(choice["text"]):
                self.faults.append(f"blocked text was emitted: {choice['text']!r}")
        for rule in (hit["rule"] for hit in reply["blocklist"]["hits"] if hit["rule"] in REDACTED):
            self.counts["redactions"] += 1
            if rule != key:
                self.faults.append("a reply was redacted by another tenant's rule")
        return "answered"

    def disturb(self, args: dict[str, Any]) -> None:
        """Updates first, and then kills only on the worker, so that the head's replicas live to show a memory leak."""
        time.sleep(self.seconds / 20)
        deploy(self.cluster, args | {"model": DEFAULT_MODEL})
        self.counts["model updates"] += 1
        self.trial.is_disturbed, began = False, time.monotonic()
        while time.monotonic() - began < self.seconds - SECONDS_BETWEEN_KILLS:
            time.sleep(SECONDS_BETWEEN_KILLS)
            self.trial.is_disturbed = True
            victim = ["model", "sampler", "model", "sampler", "node"][sum(self._kills().values()) % 5]
            if victim == "node":
                self.cluster.kill_node(WORKER)
                self.cluster.start_node(WORKER)
            else:
                psutil.Process(next(r["pid"] for r in self.cluster.replicas(victim) if r["node_ip"] == WORKER)).kill()
            self.counts[f"killed {victim}"] += 1
            self.cluster.wait_until_running(model=2, sampler=2)
            self.trial.is_disturbed = False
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
        sent = self.counts["answered"] + self.counts["left early"] + self.trial.requests
        print(f"lost {sum(fault.startswith('lost') for fault in self.faults)} requests of about {sent}")
        self.trial.judge()
        if not self.counts["redactions"]:
            self.faults.append("nothing was redacted, so the policy was not tested")
        for name in ("tokenizer", "model", "sampler"):
            samples = max((each for (kind, _), each in self.memory.items() if kind == name), key=len)
            # Compare the end with the middle, because bounded caches are still filling in the first half.
            fifth = len(samples) // 5
            if not fifth:
                self.faults.append(f"the run was too short to judge the {name} replica's memory")
                continue
            middle, end = median(samples[2 * fifth : 3 * fifth]), median(samples[-fifth:])
            print(f"{name}: {samples[0]:.0f} MiB at first, {middle:.0f} in the middle and {end:.0f} at the end")
            if end > MOST_GROWTH * middle:
                self.faults.append(f"the {name} replica's memory grew")

    def _kills(self) -> dict[str, int]:
        return {name: count for name, count in list(self.counts.items()) if name.startswith("killed")}


def write_rules(folder: Path) -> dict[str, Any]:
    """Returns the args that name the files."""
    (folder / "list.txt").write_text("\n".join(OPERATORS + rare_phrases(20_000)))
    tenants = {name: {"key_sha256": hashlib.sha256(name.encode()).hexdigest()} for name in REDACTED}
    rules = [
        {"name": name, "phrases": words, "action": "redact", "tenants": [name]} for name, words in REDACTED.items()
    ]
    rules.append({"name": "personal data", "kinds": ["email", "phone", "card"]})
    (folder / "policy.yaml").write_text(json.dumps({"format": 1, "tenants": tenants, "rules": rules}))
    files = {"blocklist": "list.txt", "policy": "policy.yaml", "audit_log": "audit.jsonl"}
    return {name: str(folder / file) for name, file in files.items()}


def deploy(cluster: Cluster, args: dict[str, Any]) -> None:
    """Returns when every replica is new. With no spare node, an update replaces one at a time."""
    counts = {"min_replicas": 2, "initial_replicas": 2, "max_replicas": 2}
    options = {"autoscaling_config": counts, "max_replicas_per_node": 1, "max_surge_percent": 0}
    is_update = args["model"] != FIRST_MODEL
    old = {replica["pid"] for replica in cluster.replicas("model")} if is_update else set()
    cluster.deploy(args, model=options, sampler=options)
    if is_update:
        wait_for(lambda: len({replica["pid"] for replica in cluster.replicas("model")} - old) == 2, 600, 1)
    cluster.wait_until_running(model=2, sampler=2, tokenizer=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="after the model update")
    minutes = parser.parse_args().minutes
    with (
        tempfile.TemporaryDirectory() as folder,
        two_nodes(API_KEY) as cluster,
        httpx.Client(base_url=cluster.url, headers=cluster.headers, timeout=300) as client,
        ThreadPoolExecutor(CLIENTS + 3) as pool,
    ):
        args = write_rules(Path(folder)) | {"precision": "int8", "threads": 1, "kv_cache_memory": "256MiB"}
        deploy(cluster, args | {"model": FIRST_MODEL})

        soak = Soak(cluster, client, 60 * minutes)
        threads = [pool.submit(work) for work in (soak.watch_memory, soak.trial.hog, soak.trial.probe)]
        threads += [pool.submit(soak.client, seed) for seed in range(CLIENTS)]
        try:
            soak.disturb(args)
        except BaseException:
            print("\n".join(soak.faults))
            raise
        finally:
            soak.is_over.set()
        for thread in threads:
            thread.result()
        soak.judge()
    print("\n".join(soak.faults) or "no lost request, no blocked text, a fair share, flat memory")
    return int(bool(soak.faults))


if __name__ == "__main__":
    sys.exit(main())
