"""Bridle against `llama-server` on the same cores, with 20,000 blocked phrases on Bridle's side only."""

import argparse
import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.workload import FIELDS, TOKENS, list_file, touch_the_cache
from deployments.cli.bench.comparison import Plan, compare
from deployments.cli.bench.load import Server
from deployments.cli.bench.report import plot, table
from tests.servers import Running, bridle, server

CACHE_OF_8192_TOKENS = "180MiB"
PAIRS = [("Bridle int8", "llama.cpp Q8_0"), ("Bridle auto", "llama.cpp F16"), ("Bridle int8", "Bridle int8 inline")]


def give_the_machine_to(name: str | None, servers: dict[str, Running]) -> None:
    """Suspends every server but `name`, because an idle Ray still uses CPU time. None resumes them all."""
    for each, running in servers.items():
        for process in running.processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT if name in (each, None) else signal.SIGSTOP)
    time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("llama_server", "f16_gguf", "q8_0_gguf"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    def llama(weights: Path) -> Running:
        command = [arguments.llama_server, "-m", weights, "-t", os.cpu_count(), "-np", 16, "-c", 8192, "-kvu"]
        return stack.enter_context(server(command, "listening on"))

    with ExitStack() as stack:
        common = ["--blocklist", stack.enter_context(list_file(20_000)), "--kv-cache-memory", CACHE_OF_8192_TOKENS]
        servers = {
            "Bridle int8": stack.enter_context(bridle("--precision=int8", *common)),
            "llama.cpp Q8_0": llama(arguments.q8_0_gguf),
            "Bridle auto": stack.enter_context(bridle(*common)),
            "llama.cpp F16": llama(arguments.f16_gguf),
            "Bridle int8 inline": stack.enter_context(bridle("--precision=int8", "--sampler=inline", *common)),
        }
        stack.callback(give_the_machine_to, None, servers)
        for name in filter(lambda name: name.startswith("Bridle"), servers):
            give_the_machine_to(name, servers)
            touch_the_cache(servers[name].url)
        results = compare(
            [Server(name, f"{running.url}/v1", FIELDS) for name, running in servers.items()],
            Plan([1, 16], arguments.rounds, requests=1, prompt_tokens=TOKENS),
            lambda next_up: give_the_machine_to(next_up.name, servers),
        )
    print(table(results))
    medians = {(r.server, r.clients, name): figure.median for r in results for name, figure in r.figures.items()}
    for ours, theirs in PAIRS:
        for figure in ((16, "tokens_per_second"), (1, "tokens_per_second"), (1, "first_token_ms_median")):
            print(f"{ours} / {theirs}, {figure}: {medians[ours, *figure] / medians[theirs, *figure]:.2f}x")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
