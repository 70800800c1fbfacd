"""What a large list costs: compile time, memory, and the stall that a request's own list causes."""

import asyncio
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.workload import one_round, rare_phrases, show, show_ratio, touch_the_cache
from decoding.rules.blocklist import Blocklist
from decoding.steering.compiled import CompiledList
from deployments.sampler.local import LocalSampler
from deployments.settings import DEFAULT_MODEL
from model.checkpoint import Checkpoint
from model.vocabulary import Vocabulary
from tests.servers import bridle, peak_mib, wait_for


def compile_times() -> None:
    lexicon = asyncio.run(LocalSampler(Vocabulary(Checkpoint(DEFAULT_MODEL)), False).load()).lexicon
    lists = [Blocklist.of(rare_phrases(count)) for count in (20_000, 200_000)]
    small, large = seconds = list[float](), list[float]()
    for _ in range(7):
        for blocklist, taken in zip(lists, seconds, strict=True):
            began = time.perf_counter()
            CompiledList(blocklist, lexicon)
            taken.append(time.perf_counter() - began)
    show("compiling 20,000 phrases", small, " s")
    show("compiling 200,000 phrases", large, " s")
    show_ratio("ten times the phrases", large, small)


def change_list(url: str, path: Path, count: int) -> float:
    """Returns the seconds until `/info` names the new list."""
    phrases = rare_phrases(count)
    path.with_suffix(".new").write_text("\n".join(phrases) or "phrases: []")
    path.with_suffix(".new").replace(path)
    began = time.perf_counter()
    with httpx.Client() as client:
        wait_for(lambda: client.get(f"{url}/info").json()["blocklist"]["phrases"] == count, pause=0.1)
    return time.perf_counter() - began


def longest_pause(url: str, new_list: int | None) -> float:
    """Of four streams, while another request comes with 10,000 new phrases, or with none."""
    body = {"prompt": "Hi", "max_tokens": 4, "blocked_phrases": rare_phrases(10_000, new_list) if new_list else []}
    with ThreadPoolExecutor() as pool, httpx.Client(timeout=60) as client:
        request = client.build_request("POST", f"{url}/generate", json=body)
        streams = pool.submit(one_round, url, 4, prompt_tokens=4, max_tokens=250)
        time.sleep(0.5)
        client.send(request).raise_for_status()
        if streams.done():
            raise RuntimeError("the streams ended before the request did; make them longer")
        return 1000 * max(pause for timing in streams.result().timings for pause, _ in timing.arrivals)


def main(path: Path) -> None:
    compile_times()
    path.write_text("phrases: []")
    with bridle("--precision=int8", "--kv-cache-memory=180MiB", "--removal-delay=0", "--blocklist", path) as running:
        url = running.url
        touch_the_cache(url)
        show("longest pause beside a request with no list", [longest_pause(url, None) for _ in range(5)], " ms")
        show("longest pause beside 10,000 new phrases", [longest_pause(url, seed) for seed in range(1, 6)], " ms")

        delays = [change_list(url, path, count) for count in (20_000, 0, 20_000)]
        show("slowest change to or from 20,000 phrases", [max(delays)], " s")

        replicas = {name: running.replica(name) for name in ("model", "sampler")}
        change_list(url, path, 0)
        before = {name: replica.memory_info().rss / 2**20 for name, replica in replicas.items()}
        show("a change to 200,000 phrases", [change_list(url, path, 200_000)], " s")
        one_round(url, 16)
        for name, replica in replicas.items():
            show(f"the {name} replica with 200,000 phrases, at its peak", [peak_mib(replica)], " MiB")
            show("  above what it held with none", [peak_mib(replica) - before[name]], " MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "list"))
