"""Times the runner alone, and compares it with the machine's limits.

python -m benchmarks.step [--model NAME] [--precisions int8 auto] [--threads N]
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from model.checkpoint import Checkpoint
from model.cores import usable_cores
from model.errors import ModelError
from model.kernels.memory import reserve
from model.networks.architecture import Architecture
from model.runner import PRECISIONS, Runner
from model.scheduling.batch import Batch, Chunk, pages_for

PROMPT = 128
PAST = 192  # tokens already cached when decoding: halfway through a request with 128 tokens in and 128 out
ROWS = 16
WEIGHT_BYTES = {"auto": 2, "float16": 2, "bfloat16": 2, "float32": 4, "int8": 34 / 32, "int4": 18 / 32}


def seconds(work: Callable[[], object], repeats: int) -> list[float]:
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


def measure_limits() -> tuple[float, float]:
    """The best that torch reaches here: bytes read per second, and float32 operations per second."""
    memory, square = reserve(2**29).view(torch.float32).fill_(1), torch.rand(1536, 1536)
    rows, weights = memory.view(-1, 1024), torch.ones(1024)
    reading = min(*seconds(memory.sum, 10), *seconds(lambda: rows @ weights, 10))
    return memory.nbytes / reading, 2 * len(square) ** 3 / min(seconds(lambda: square @ square, 10))


def operations(shape: Architecture, batch: Batch) -> float:
    head = shape.width * shape.vocab_size
    tokens = sum(len(chunk.tokens) for chunk in batch.chunks)
    keys_seen = sum(position + 1 for chunk in batch.chunks for position in chunk.positions)
    attention = 2 * keys_seen * shape.layers * shape.heads * shape.head_size
    return 2 * (tokens * (shape.approximate_parameters - head) + len(batch.chunks) * head + attention)


def bytes_read(shape: Architecture, batch: Batch, precision: str, page_bytes: int) -> float:
    pages = sum(pages_for(chunk.start) for chunk in batch.chunks)
    return shape.approximate_parameters * WEIGHT_BYTES[precision] + pages * page_bytes


def report(checkpoint: Checkpoint, precision: str, threads: int, repeats: int, limits: tuple[float, float]) -> None:
    shape, rng, row_pages = checkpoint.architecture, random.Random(0), pages_for(PAST + 1)
    runner = Runner(checkpoint, precision, "cpu", ROWS * (PAST + 16), threads=threads)

    def chunk(row: int, start: int, count: int) -> Chunk:
        pages = range(row * row_pages, row * row_pages + pages_for(start + count))
        return Chunk(rng.choices(range(shape.vocab_size), k=count), start, tuple(pages), wants_next=True)

    for row in range(ROWS):
        runner.run(Batch([chunk(row, 0, PAST)], fresh_pages=list(range(row * row_pages, (row + 1) * row_pages))))
    batches = {
        "decode, 1 row": Batch([chunk(0, PAST, 1)]),
        f"decode, {ROWS} rows": Batch([chunk(row, PAST, 1) for row in range(ROWS)]),
        f"prefill, {PROMPT} tokens": Batch([chunk(0, 0, PROMPT)]),
    }
    for name, batch in batches.items():
        times = seconds(partial(runner.run, batch), repeats)
        median, tokens = statistics.median(times), sum(len(chunk.tokens) for chunk in batch.chunks)
        bandwidth = bytes_read(shape, batch, precision, runner.page_bytes) / median / limits[0]
        print(
            f"| {precision} | {name} | {median * 1e3:.1f} | {min(times) * 1e3:.1f} | {tokens / median:,.0f} "
            f"| {bandwidth:.0%} | {operations(shape, batch) / median / limits[1]:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the runner alone, and compares it with the machine's limits.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["int8", "auto", "float32"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.repeats) < 1:
        parser.error("--threads and --repeats must be at least 1")

    try:
        checkpoint = Checkpoint(arguments.model)
        if checkpoint.architecture.context_length <= PAST:
            parser.error(f"{arguments.model} has a context of no more than {PAST} tokens")
        torch.set_num_threads(arguments.threads)
        limits = measure_limits()
        print(f"{arguments.model}, {arguments.threads} threads, decoding after {PAST} tokens.")
        print(f"torch reads {limits[0] / 1e9:.1f} GB/s and multiplies float32 at {limits[1] / 1e9:.0f} GFLOP/s.\n")
        print("| Precision | Step | Median ms | Least ms | Tokens/s | Of that bandwidth | Of that FLOP/s |")
        print("|---|---|---|---|---|---|---|")
        for precision in arguments.precisions:
            report(checkpoint, precision, arguments.threads, arguments.repeats, limits)
    except ModelError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
