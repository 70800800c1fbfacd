"""An engine with and without Bridle in front of it, and what a rewind costs there. Start the engine first."""

import argparse
import json
import os
import time
from contextlib import ExitStack
from typing import Any
from urllib.request import urlopen

from benchmarks.workload import FIELDS, TOKENS, give_the_machine_to, list_file
from deployments.cli.bench.comparison import Plan, compare
from deployments.cli.bench.load import Server
from deployments.cli.bench.report import table
from deployments.settings import DEFAULT_MODEL, Settings
from deployments.upstream.server import KEY_VARIABLE
from tests.servers import bridle

BARE, OURS = "the engine alone", "Bridle"
STORIES = [f"Write a story about {topic}." for topic in ("a lighthouse", "two sisters", "a lost dog", "a night train")]
STORY_TOKENS, WORDS_BEFORE = 96, 20
STATUS_SECONDS = 0.7  # /info is this far behind.


def ask(url: str, body: object = None) -> Any:
    with urlopen(url, None if body is None else json.dumps(body).encode()) as response:
        return json.load(response)


def engines_work(url: str) -> tuple[int, int]:
    """How many requests the engine has had, and how many tokens came back."""
    time.sleep(STATUS_SECONDS)
    (upstream,) = ask(f"{url}/info")["replicas"][0]["upstreams"]
    return upstream["requests"], upstream["tokens"]


def time_rewinds(url: str) -> None:
    """Each story is written once as it is, and once with one of its own pairs of words blocked."""

    def write(story: str, **fields: object) -> tuple[Any, float]:
        body = {"messages": [{"role": "user", "content": story}], "temperature": 0, "ignore_eos": True}
        began = time.perf_counter()
        return ask(
            f"{url}/v1/chat/completions", body | {"max_tokens": STORY_TOKENS} | fields
        ), time.perf_counter() - began

    clean_seconds = seconds = rewinds = requests = extra_tokens = 0.0
    for story in STORIES:
        write(story, max_tokens=1)  # Both replies then find the prompt in the engine's cache.
        clean, clean_time = write(story)
        words = clean["choices"][0]["message"]["content"].split()
        pairs = (words[at : at + 2] for at in range(WORDS_BEFORE, len(words) - 1))
        phrase = " ".join(next(pair for pair in pairs if "".join(pair).isalpha()))
        before = engines_work(url)
        steered, steered_time = write(story, blocked_phrases=[phrase], on_block="rewind")
        after = engines_work(url)
        clean_seconds, seconds = clean_seconds + clean_time, seconds + steered_time
        rewinds += len(steered["blocklist"]["hits"])
        requests += after[0] - before[0] - 1
        extra_tokens += after[1] - before[1] - steered["usage"]["completion_tokens"]
    token_ms, rewind_ms = 1000 * clean_seconds / len(STORIES) / STORY_TOKENS, 1000 * (seconds - clean_seconds) / rewinds
    print(f"{rewinds:.0f} rewinds of two words; each took {rewind_ms:.0f} ms, where a token takes {token_ms:.1f} ms")
    print(f"each made {requests / rewinds:.1f} more requests, and threw {extra_tokens / rewinds:.1f} tokens away")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="of llama-server or vLLM")
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--upstream-model", metavar="NAME")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sampler", choices=["deployment", "inline"], default="deployment")
    arguments = parser.parse_args()
    (url,), name = Settings.model_validate({"upstream": arguments.url}).upstream, arguments.upstream_model

    with ExitStack() as stack:
        flags = ["--upstream", url, "--sampler", arguments.sampler, *(["--upstream-model", name] if name else [])]
        ours = stack.enter_context(
            bridle(arguments.model, *flags, "--blocklist", stack.enter_context(list_file(20_000)))
        )
        stack.callback(give_the_machine_to, None, {OURS: ours})
        bare = Server(BARE, f"{url}/v1", FIELDS | ({"model": name} if name else {}), os.environ.get(KEY_VARIABLE))
        results = compare(
            [bare, Server(OURS, f"{ours.url}/v1", FIELDS)],
            Plan(arguments.clients, arguments.rounds, requests=1, prompt_tokens=TOKENS, has_one_engine=True),
            lambda next_up: give_the_machine_to(next_up.name, {OURS: ours}),
        )
        print(table(results))
        speeds = {(each.server, each.clients): each.figures["tokens_per_second"].median for each in results}
        for clients in arguments.clients:
            print(
                f"{OURS} / {BARE}, {clients} clients: {speeds[OURS, clients] / speeds[BARE, clients]:.2f}x", flush=True
            )
        give_the_machine_to(None, {OURS: ours})
        time_rewinds(ours.url)


if __name__ == "__main__":
    main()
