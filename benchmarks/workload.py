"""What the benchmarks share: a large list, the standard request, and how results are printed."""

import asyncio
import random
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from deployments.cli.bench.command import DEFAULT_FIELDS
from deployments.cli.bench.load import WORDS, Round, Server, make_prompts, run_round
from tests.servers import Running

TOKENS = 128
FIELDS = {**DEFAULT_FIELDS, "max_tokens": TOKENS}
SYLLABLES = [first + vowel + last for first in "bcdfghklmnprstvwz" for vowel in "aeiou" for last in ("", *"lnrsx")]


def rare_phrases(count: int, seed: int = 0) -> list[str]:
    """Made-up names of one or two words. One in ten begins with a common word, which streams must hold back."""
    rng, phrases = random.Random(seed), dict[str, None]()
    while len(phrases) < count:
        words = ["".join(rng.choices(SYLLABLES, k=rng.randint(3, 4))) for _ in range(rng.randint(1, 2))]
        phrases[" ".join([rng.choice(WORDS)] * (rng.random() < 0.1) + words)] = None
    return list(phrases)


@contextmanager
def list_file(count: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "list.txt")
        path.write_text("\n".join(rare_phrases(count)) + "\n")
        yield path


def one_round(url: str, clients: int, requests: int = 1, prompt_tokens: int = TOKENS, **fields: object) -> Round:
    prompts = make_prompts(clients * requests, prompt_tokens, random.Random())
    return asyncio.run(run_round(Server(url, f"{url}/v1", FIELDS | fields), prompts, clients))


def touch_the_cache(url: str) -> None:
    """The KV cache takes its memory from the system at first use, which is slow once and then never again."""
    one_round(url, 16, requests=4, max_tokens=1)


def give_the_machine_to(name: str | None, servers: Mapping[str, Running]) -> None:
    """Suspends every server but `name`, because an idle Ray still uses CPU time. None resumes them all."""
    for each, running in servers.items():
        for process in running.processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT if name in (each, None) else signal.SIGSTOP)
    time.sleep(0.5)


def show(name: str, values: Sequence[float], unit: str = "") -> None:
    spread = f" ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
    print(f"{name}: {median(values):.4g}{unit}{spread}", flush=True)


def show_ratio(name: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
    """Round by round, so that a drift in the machine's speed cancels."""
    show(name, [a / b for a, b in zip(ours, theirs, strict=True)], "x")
