"""Runs the CUDA tests, then times random networks beside transformers and the card's bandwidth. It needs no download.

python -m benchmarks.gpu [--sizes 1B 8B] [--device cuda] [--skip-tests]
"""

import argparse
import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from model.checkpoint import Checkpoint
from model.output import Output
from model.runner import FORCE_TRANSFORMERS, Runner
from model.scheduling.batch import Batch, Chunk, pages_for
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from model.survey import Question

ROOT = Path(__file__).parents[1]
CUDA_TESTS = ("tests/model/test_cuda.py", "tests/deployments/test_character_models.py")
REQUESTS, REPEATS, DECODE_STEPS = 64, 3, 16
SHORTLIST = 168  # what the sampler is sent for top-k 40


class Size(NamedTuple):
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    vocab_size: int
    prompt: int  # tokens in the timed prefill; the other workloads are shares of it


# The shapes of Llama 3.2 1B and Llama 3.1 8B.
SIZES = {
    "1B": Size(2048, 8192, 16, 32, 8, 128_256, prompt=2048),
    "8B": Size(4096, 14_336, 32, 32, 8, 128_256, prompt=2048),
    "tiny": Size(32, 64, 2, 4, 2, 300, prompt=64),
}


class Timing(NamedTuple):
    prefill: float  # seconds, as are the others
    one_row: float
    many_rows: float
    mixed: float


class Workload:
    def __init__(self, size: Size) -> None:
        rng = random.Random(0)

        def tokens(count: int) -> list[int]:
            return rng.choices(range(size.vocab_size), k=count)

        self.prompt = tokens(size.prompt)
        self.rows = [tokens(size.prompt // 8) for _ in range(REQUESTS)]
        # Each is a prompt and a number of new tokens.
        self.mixed = [
            (tokens(rng.randint(size.prompt // 32, size.prompt // 2)), rng.randint(size.prompt // 64, size.prompt // 4))
            for _ in range(REQUESTS)
        ]


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = clock()
        work()
        times.append(clock() - began)
    return median(times[1:])


def bandwidth(device: str) -> float:
    """Bytes read each second."""
    memory = torch.ones(2**29 if device == "cuda" else 2**24, device=device)
    return memory.nbytes / seconds(memory.sum, 10)


@torch.inference_mode()
def time_transformers(model: Any, workload: Workload) -> Timing:
    def generate(prompts: Sequence[list[int]], count: int) -> list[float]:
        """Returns the time of each step after the first."""
        longest, ticks = max(map(len, prompts)), []
        padded = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)

        def tick(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            ticks.append(clock())
            return scores

        inputs = {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}
        model.generate(**inputs, max_new_tokens=count, do_sample=False, logits_processor=[tick])
        return [after - before for before, after in pairwise(ticks)]

    prefill = seconds(lambda: generate([workload.prompt], 1))
    one_row, many_rows = (median(generate(rows, DECODE_STEPS + 1)) for rows in (workload.rows[:1], workload.rows))
    prompts, counts = zip(*workload.mixed, strict=True)
    began = clock()
    generate(prompts, max(counts))  # One batch runs until its longest reply ends.
    return Timing(prefill, one_row, many_rows, clock() - began)


def favourites(output: Output) -> list[int]:
    """Found with all that the server works out on the device for the API's default sampling."""
    surveys = output.surveys([Question(row, SHORTLIST, temperature=1.0) for row in range(len(output.on_device))])
    return [survey.favourite if survey else 0 for survey in surveys]


def time_bridle(runner: Runner, workload: Workload) -> Timing:
    def generate(requests: Sequence[tuple[list[int], int]]) -> list[float]:
        """Decodes greedily, and returns the time of each step in which every row decoded."""
        scheduler = Scheduler(PagePool(runner.pages), REQUESTS, runner.prefill_tokens, None, runner.costly_depth)
        wanted, times = {scheduler.add(prompt, 1): count for prompt, count in requests}, []
        while scheduler.running or scheduler.waiting:
            began, plan = clock(), scheduler.next_plan()
            best = favourites(runner.run(plan.batch))
            for task, token in zip(plan.ready, best, strict=True):
                done = len(task.rows[0].tokens) - task.prompt_length
                if done + 1 == wanted[task]:
                    scheduler.remove(task)
                else:
                    scheduler.advance(task, [(0, done, token)])
            if [len(chunk.tokens) for chunk in plan.batch.chunks] == [1] * len(requests):
                times.append(clock() - began)
        return times

    def decode(rows: list[list[int]]) -> float:
        # The first rows must still be running when the last has been prefilled.
        steps = DECODE_STEPS + 2 * sum(map(len, rows)) // runner.prefill_tokens + 2
        return median(generate([(row, steps) for row in rows]))

    pages = range(pages_for(len(workload.prompt)))
    batch = Batch([Chunk(workload.prompt, 0, tuple(pages), True)], fresh_pages=list(pages))
    prefill = seconds(lambda: favourites(runner.run(batch)))
    one_row, many_rows = decode(workload.rows[:1]), decode(workload.rows)
    began = clock()
    generate(workload.mixed)
    return Timing(prefill, one_row, many_rows, clock() - began)


def report(name: str, device: str, bytes_each_second: float) -> None:
    size, workload = SIZES[name], Workload(SIZES[name])
    config = LlamaConfig(
        hidden_size=size.width,
        intermediate_size=size.mlp_width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        vocab_size=size.vocab_size,
        max_position_embeddings=2 * size.prompt,
        eos_token_id=None,
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.save_pretrained(folder, max_shard_size="4GB")
        weight_bytes = 2 * model.num_parameters(exclude_embeddings=True)
        timings = {"transformers' generate": time_transformers(model, workload)}
        del model
        for label, forced in (("Bridle's own network", "0"), ("Bridle's transformers back end", "1")):
            gc.collect()
            with mock.patch.dict(os.environ, {FORCE_TRANSFORMERS: forced}):
                runner = Runner(
                    Checkpoint(folder), "bfloat16", device, 2 * size.prompt, threads=torch.get_num_threads()
                )
            timings[label] = time_bridle(runner, workload)
            del runner

    new_tokens, baseline = sum(count for _, count in workload.mixed), timings["transformers' generate"].mixed
    for label, timing in timings.items():
        print(
            f"| {name} | {label} | {size.prompt / timing.prefill:,.0f} | {1 / timing.one_row:,.1f} "
            f"| {weight_bytes / timing.one_row / bytes_each_second:.1%} | {REQUESTS / timing.many_rows:,.0f} "
            f"| {new_tokens / timing.mixed:,.0f} | {baseline / timing.mixed:.2f}x |",
            flush=True,
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Runs the CUDA tests, and times random networks on a GPU.")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["1B", "8B"])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--skip-tests", action="store_true")
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch cannot use a GPU here; to try this command on the CPU, add --device cpu --sizes tiny")
    tests = [sys.executable, "-m", "pytest", "--quiet", "-k", "cuda", *CUDA_TESTS]
    if not arguments.skip_tests and subprocess.run(tests, cwd=ROOT).returncode:
        sys.exit("The CUDA tests failed, so nothing was timed. --skip-tests times the networks anyway.")

    card, speed = torch.cuda.get_device_name() if arguments.device == "cuda" else "The CPU", bandwidth(arguments.device)
    print(f"\n{card} reads {speed / 1e9:,.0f} GB/s with torch {torch.__version__}. Speeds are in tokens/s.\n")
    columns = ["Network", "Run by", "Prefill", "Decode, 1 row", "Of the bandwidth", f"Decode, {REQUESTS} rows"]
    columns += [f"{REQUESTS} mixed requests", "Against generate"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for name in arguments.sizes:
        report(name, arguments.device, speed)


if __name__ == "__main__":
    main()
