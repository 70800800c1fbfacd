"""How fast `Guard` reads a text on one core, with 20,000 phrases and every kind, beside Presidio's recognisers.

Presidio runs in another environment, which imports this file, so Bridle is imported only where it is used.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.kinds import TOKEN, presidio

PIECE, PRESIDIOS_SHARE = 8192, 100_000


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def presidios_speeds(text: str, phrases: list[str]) -> dict[str, float]:
    """In MB a second, without the spaCy pipeline that its analyzer would run first."""
    pieces = [text[at : at + PIECE] for at in range(0, len(text), PIECE)]
    listed = import_module("presidio_analyzer").PatternRecognizer("LISTED", deny_list=phrases)
    presidio(["Warm up"])
    listed.analyze("Warm up", ["LISTED"])
    kinds = seconds(lambda: presidio(pieces))
    both = kinds + seconds(lambda: [listed.analyze(each, ["LISTED"]) for each in pieces])
    return {"kinds": len(text) / 1e6 / kinds, "kinds and phrases": len(text) / 1e6 / both}


def main() -> None:
    from typing import get_args

    from benchmarks.workload import rare_phrases, show
    from decoding import Guard
    from decoding.rules.blocklist import Kind

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--also", type=Path, help="a list file whose entries take the place of as many made-up ones")
    parser.add_argument("--presidio", type=Path, help="the Python of an environment that has presidio-analyzer")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    text, phrases, rounds = arguments.text.read_text("utf-8"), rare_phrases(20_000), range(arguments.rounds)
    lists = {"kinds": [], "kinds and phrases": phrases}
    if arguments.also:
        lists[f"with {arguments.also.name}"] = (arguments.also.read_text("utf-8").splitlines() + phrases)[:20_000]
    for name, listed in lists.items():
        guard = Guard(blocked_phrases=listed, blocked_kinds=get_args(Kind))
        show(f"Bridle, {name}", [len(text) / 1e6 / seconds(partial(guard.check, text)) for _ in rounds], " MB/s")
        for tokens in (TOKEN.findall(text[:length]) for length in (4_000, 32_000)):
            cost = 1e6 * seconds(partial(list, guard.stream(tokens))) / len(tokens)
            show(f"  a stream of {len(tokens):,} tokens", [cost], " µs a token")
    if arguments.presidio:
        command = [str(arguments.presidio), "-m", "benchmarks.guard", "--as-presidio"]
        given = json.dumps([text[:PRESIDIOS_SHARE], phrases])
        speeds = subprocess.run(command, input=given, text=True, stdout=subprocess.PIPE, check=True).stdout
        for name, speed in json.loads(speeds).items():
            show(f"Presidio, {name}", [speed], " MB/s")


if __name__ == "__main__":
    if sys.argv[1:] == ["--as-presidio"]:
        json.dump(presidios_speeds(*json.load(sys.stdin)), sys.stdout)
    else:
        main()
