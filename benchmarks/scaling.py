"""How cost grows with clients and prompts, what the prefix cache saves, and whether load changes a seed's text."""

import argparse
import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.workload import FIELDS, TOKENS, list_file, one_round, show, show_ratio
from deployments.cli.bench.load import Server, make_prompts, run_round
from tests.servers import Running, bridle, peak_mib


def growth(running: Running) -> None:
    def seconds(clients: int, prompt_tokens: int, rounds: int) -> float:
        taken = [one_round(running.url, clients, prompt_tokens=prompt_tokens).seconds for _ in range(rounds)]
        show(f"{clients} clients, {prompt_tokens} tokens in and {TOKENS} out", taken, " s")
        show("  the model replica's peak memory so far", [peak_mib(running.replica("model"))], " MiB")
        return sorted(taken)[rounds // 2]

    short, few = seconds(1, TOKENS, 3), seconds(16, TOKENS, 3)
    show("ten times the prompt, 5.5 times the tokens", [seconds(1, 10 * TOKENS, 3) / short], "x")
    show("ten times the clients", [seconds(160, TOKENS, 1) / few], "x")


def beside_a_long_prompt(url: str) -> None:
    with ThreadPoolExecutor() as pool:
        streams = pool.submit(one_round, url, 4, prompt_tokens=4, max_tokens=200)
        time.sleep(0.5)
        show("reading a prompt of 4,000 tokens", [one_round(url, 1, prompt_tokens=4000, max_tokens=1).seconds], " s")
        pauses = [1000 * pause for timing in streams.result().timings for pause, _ in timing.arrivals]
    show("  the longest pause of four streams beside it", [max(pauses)], " ms")


def second_turn(url: str) -> None:
    def first_token_ms(prompt: str) -> float:
        server = Server(url, f"{url}/v1", {**FIELDS, "max_tokens": 1})
        return 1000 * asyncio.run(run_round(server, [prompt], 1)).timings[0].first_token

    rng, cold, warm = random.Random(), [], []
    for shared, other, turn in zip(*(make_prompts(5, words, rng) for words in (1000, 1000, 24)), strict=True):
        first_token_ms(shared)
        warm.append(first_token_ms(shared + turn))
        cold.append(first_token_ms(other + turn))
    show("first token of 24 new tokens after 1,000, uncached", cold, " ms")
    show("  cached", warm, " ms")
    show_ratio("  sooner by", cold, warm)


def same_text_under_load(url: str, count: int) -> None:
    def text(seed: int) -> str:
        fields = {**FIELDS, "prompt": prompts[seed], "seed": seed}
        return str(client.post(f"{url}/generate", json=fields).raise_for_status().json()["text"])

    prompts = make_prompts(count, TOKENS, random.Random(0))
    with httpx.Client(timeout=600) as client, ThreadPoolExecutor(16) as pool:
        loaded = list(pool.map(text, range(count)))
        same = sum(text(seed) == loaded[seed] for seed in range(count))
    print(f"the same text alone and among 16 clients: {same} of {count}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--seeds", type=int, default=200, help="requests sent both alone and under load")
    arguments = parser.parse_args()
    with list_file(20_000) as path, bridle("--precision", arguments.precision, "--blocklist", path) as running:
        one_round(running.url, 1)
        growth(running)
        beside_a_long_prompt(running.url)
        second_turn(running.url)
        same_text_under_load(running.url, arguments.seeds)


if __name__ == "__main__":
    main()
