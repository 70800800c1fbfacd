"""Bridle against `llama-server` on the same cores, with 20,000 blocked phrases on Bridle's side only."""

import argparse
import json
import os
import random
import subprocess
from contextlib import ExitStack
from pathlib import Path

from benchmarks.workload import FIELDS, TOKENS, give_the_machine_to, list_file, show, touch_the_cache
from deployments.cli.bench.comparison import Plan, compare
from deployments.cli.bench.load import Server, make_prompts
from deployments.cli.bench.report import plot, table
from tests.servers import bridle, peak_mib, server

CACHE_OF_8192_TOKENS = "180MiB"
SAMPLING: dict[str, dict[str, object]] = {
    "temperature 1": {"top_k": 0, "top_p": 1.0},
    "top-p": {"top_k": 0},
    "top-k and top-p": {},
}
OURS, THEIRS = "Bridle", "llama.cpp"
VARIANTS = {"inline": ["--sampler=inline"], "no-drafts": ["--drafts=off"], "run-ahead-1": ["--run-ahead=1"]}
COMPARED = ("tokens_per_second", "first_token_ms_median", "between_chunks_ms_p99")


def time_openvino(python: Path, gguf: Path, rounds: int) -> list[float]:
    """The first round only warms it up."""
    lines = [json.dumps(make_prompts(count, TOKENS, random.Random())) for count in (2, *[16] * rounds)]
    command = [str(part) for part in (python, Path(__file__).with_name("openvino_rounds.py"), gguf, TOKENS)]
    printed = subprocess.run(command, input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(line.split()[1]) for line in printed.splitlines() if line.startswith("tokens/s")][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("q8_0_gguf", type=Path)
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=[], help="more Bridle servers")
    parser.add_argument("--samplings", nargs="+", choices=SAMPLING, default=list(SAMPLING))
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--openvino", type=Path, metavar="PYTHON", help="one that has openvino-genai")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    with ExitStack() as stack:
        common = ["--precision=int8", "--kv-cache-memory", CACHE_OF_8192_TOKENS]
        common += ["--blocklist", str(stack.enter_context(list_file(20_000)))]
        llama = [arguments.llama_server, "-m", arguments.q8_0_gguf, "-t", os.cpu_count(), "-np", 16, "-c", 8192, "-kvu"]
        servers = {
            OURS: stack.enter_context(bridle(*common)),
            THEIRS: stack.enter_context(server(llama, "listening on")),
        }
        servers |= {name: stack.enter_context(bridle(*common, *VARIANTS[name])) for name in arguments.variants}
        stack.callback(give_the_machine_to, None, servers)
        for name in servers.keys() - {THEIRS}:
            give_the_machine_to(name, servers)
            touch_the_cache(servers[name].url)
        # The variants run only with the API's default sampling.
        runs = [
            (name, each)
            for each in arguments.samplings
            for name in servers
            if name in (OURS, THEIRS) or each == "temperature 1"
        ]
        results = compare(
            [Server(f"{name}, {each}", f"{servers[name].url}/v1", FIELDS | SAMPLING[each]) for name, each in runs],
            Plan(arguments.clients, arguments.rounds, requests=1, prompt_tokens=TOKENS),
            lambda next_up: give_the_machine_to(next_up.name.partition(",")[0], servers),
        )
        print(table(results))
        print(f"the model replica's peak memory: {peak_mib(servers[OURS].replica('model')):.0f} MiB")
        print(f"{OURS} was ready in {servers[OURS].seconds_to_ready:.1f} s")
        if arguments.openvino:
            give_the_machine_to("OpenVINO", servers)
            speeds = time_openvino(arguments.openvino, arguments.q8_0_gguf, arguments.rounds)
            show("OpenVINO GenAI, top-k and top-p, 16 prompts", speeds, " tokens/s")
    figures = {(result.server, result.clients): result.figures for result in results}
    for clients in arguments.clients:
        for name, each in (run for run in runs if run[0] != OURS):
            ours, theirs = figures[f"{OURS}, {each}", clients], figures[f"{name}, {each}", clients]
            ratios = ", ".join(f"{figure} {ours[figure].median / theirs[figure].median:.2f}x" for figure in COMPARED)
            print(f"{OURS} / {name}, {each}, {clients} clients: {ratios}")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
