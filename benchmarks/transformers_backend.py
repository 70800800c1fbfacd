"""The transformers back end, through HTTP and the full graph, against transformers' own `generate`.

python -m benchmarks.transformers_backend [--rounds 3] [--tokens 64] [--precision auto]
"""

import argparse
import asyncio
import random
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workload import TOKENS, show, show_ratio
from deployments.cli.bench.load import Server, make_prompts, run_round
from deployments.settings import DEFAULT_MODEL
from model.runner import FORCE_TRANSFORMERS, PRECISIONS
from tests.servers import bridle, peak_mib

CLIENTS = 16
SAMPLING = {"top_k": 40, "top_p": 0.9}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Times the transformers back end against transformers' generate.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=TOKENS // 2, help="in each prompt and in each reply")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.tokens) < 1:
        parser.error("--rounds and --tokens must be at least 1")
    tokens, rng = arguments.tokens, random.Random(0)

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)

    def generate(prompts: list[str], count: int) -> float:
        began, inputs = time.perf_counter(), tokenizer(prompts, return_tensors="pt")
        model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=True, **SAMPLING)
        return len(prompts) * count / (time.perf_counter() - began)

    with bridle("--precision", arguments.precision, env={FORCE_TRANSFORMERS: "1"}) as running:
        replica = running.replica("model")

        def serve(prompts: list[str], count: int) -> float:
            server = Server("", f"{running.url}/v1", {"max_tokens": count, "ignore_eos": True, **SAMPLING})
            return asyncio.run(run_round(server, prompts, CLIENTS)).tokens_per_second

        show("the weights in float16", [2 * model.num_parameters() / 2**20], " MiB")
        show("the model replica's peak memory while loading", [peak_mib(replica)], " MiB")
        show("the model replica's memory once loaded", [replica.memory_info().rss / 2**20], " MiB")
        for warm_up in (serve, generate):
            warm_up(make_prompts(CLIENTS, 8, rng), 2)
        served, generated = [], []
        for _ in range(arguments.rounds):
            prompts = make_prompts(CLIENTS, tokens, rng)
            served.append(serve(prompts, tokens))
            generated.append(generate(prompts, tokens))
        show(f"{CLIENTS} clients, the transformers back end", served, " tokens/s")
        show(f"{CLIENTS} clients, transformers' generate", generated, " tokens/s")
        show_ratio("against generate", served, generated)
        show("the model replica's peak memory, with its KV cache", [peak_mib(replica)], " MiB")


if __name__ == "__main__":
    main()
