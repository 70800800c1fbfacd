"""The full graph against a loop that only runs the network and draws, with no scheduler, rules, text or HTTP."""

import argparse
import random
import time

from benchmarks.workload import TOKENS, give_the_machine_to, list_file, one_round, show, show_ratio, touch_the_cache
from decoding.sampling.nucleus import draw, nucleus
from deployments.settings import DEFAULT_MODEL
from model.checkpoint import Checkpoint
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk, pages_for
from tests.servers import bridle

ROW_PAGES = pages_for(2 * TOKENS)


def bare_round(runner: Runner, rows: int, rng: random.Random) -> float:
    """Tokens a second, for the same work as a round of that many clients."""

    def step(tokens: dict[int, list[int]], start: int, fresh: list[int]) -> dict[int, list[int]]:
        chunks = [
            Chunk(own, start, tuple(pages[row][: pages_for(start + len(own))]), wants_next=True)
            for row, own in tokens.items()
        ]
        logits = runner.run(Batch(chunks, fresh_pages=fresh)).next_logits
        drawn = (draw(*nucleus(each, top_k=40, top_p=0.9), rng.getrandbits(64)) for each in logits)
        return {row: [token] for row, token in zip(tokens, drawn, strict=True)}

    pages = [list(range(row * ROW_PAGES, (row + 1) * ROW_PAGES)) for row in range(rows)]
    began, last = time.perf_counter(), dict[int, list[int]]()
    for row in range(rows):
        last |= step({row: rng.choices(range(1000, 9000), k=TOKENS)}, 0, pages[row])
    for position in range(TOKENS, 2 * TOKENS - 1):
        last = step(last, position, [])
    return rows * TOKENS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, rng = parser.parse_args().rounds, random.Random(0)
    runner = Runner(Checkpoint(DEFAULT_MODEL), "int8", "cpu", 16 * 2 * TOKENS)
    bare_round(runner, 16, rng)
    # Drafts are off, since the loop has none.
    with list_file(20_000) as path, bridle("--precision=int8", "--drafts=off", "--blocklist", path) as running:
        touch_the_cache(running.url)
        for clients in (1, 16):
            bare, graph = [], []
            for _ in range(rounds):
                give_the_machine_to("the loop", {"graph": running})
                try:
                    bare.append(bare_round(runner, clients, rng))
                finally:
                    give_the_machine_to(None, {"graph": running})
                graph.append(one_round(running.url, clients).tokens_per_second)
            show(f"{clients} clients, the bare loop", bare, " tokens/s")
            show(f"{clients} clients, the graph", graph, " tokens/s")
            show_ratio("  the graph's share", graph, bare)


if __name__ == "__main__":
    main()
