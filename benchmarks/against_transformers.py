"""Bridle, through HTTP and the full graph, against transformers' `generate`; and top-p against a full sort."""

import asyncio
import random
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workload import TOKENS, list_file, show, show_ratio
from decoding import safe_nucleus_sample
from deployments.cli.bench.load import Server, make_prompts, run_round
from deployments.settings import DEFAULT_MODEL
from tests.servers import bridle, peak_mib

ROUNDS = 3
PROSE = "Once upon a time, in a small village by the sea, there lived an old woman who kept a garden of herbs."


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def top_p_by_full_sort(logits: torch.Tensor) -> torch.Tensor:
    ordered, ids = logits.softmax(-1).sort(descending=True)
    ordered[ordered.cumsum(-1) - ordered >= 0.9] = 0
    return ids.gather(-1, torch.multinomial(ordered, 1))


@torch.no_grad()
def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer, rng = AutoTokenizer.from_pretrained(DEFAULT_MODEL), random.Random(0)

    logits = model(tokenizer(PROSE, return_tensors="pt").input_ids).logits[0, -16:].contiguous()
    samplers = [partial(top_p_by_full_sort, logits), partial(safe_nucleus_sample, logits, 0.9, torch.tensor([]))]
    sorting, ours = 1000 * np.array([list(map(seconds, samplers)) for _ in range(30)]).T
    show("top-p on 16 rows, full sort", sorting.tolist(), " ms")
    show("top-p on 16 rows, Bridle", ours.tolist(), " ms")
    show_ratio("top-p against a full sort", sorting.tolist(), ours.tolist())

    with list_file(20_000) as path, bridle("--blocklist", path) as running:
        show("ready after", [running.seconds_to_ready], " s")
        for name, clients, options in (
            ("16 clients", 16, {"top_k": 40, "top_p": 0.9}),
            ("5 beams", 1, {"num_beams": 5}),
        ):
            server = Server("", f"{running.url}/v1", {"max_tokens": TOKENS, "ignore_eos": True, **options})
            settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": clients > 1, **options}
            served, generated = [], []
            for _ in range(ROUNDS):
                prompts = make_prompts(clients, TOKENS, rng)
                served.append(asyncio.run(run_round(server, prompts, clients)).tokens_per_second)
                generate = partial(model.generate, **tokenizer(prompts, return_tensors="pt"), **settings)
                generated.append(clients * TOKENS / seconds(generate))
            show(f"{name}, Bridle", served, " tokens/s")
            show(f"{name}, transformers", generated, " tokens/s")
            show_ratio(f"{name}, against transformers", served, generated)
        show("the model replica's peak memory", [peak_mib(running.replica("model"))], " MiB")


if __name__ == "__main__":
    main()
