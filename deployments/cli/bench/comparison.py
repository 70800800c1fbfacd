"""Runs servers in alternating rounds, and summarises each server's rounds."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deployments.cli.bench.load import Round, Server, Timing, make_prompts, run_round


@dataclass(frozen=True)
class Plan:
    clients: Sequence[int]
    rounds: int
    requests: int  # how many each client sends in a round
    prompt_tokens: int
    seed: int | None = None
    has_one_engine: bool = False  # behind all the servers, which therefore share a prefix cache


@dataclass(frozen=True)
class Figure:
    """One measurement's median and range over the rounds."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Figure":
        return cls(float(np.median(values)), float(min(values)), float(max(values)))


@dataclass(frozen=True)
class Result:
    server: str
    clients: int
    prompt_tokens: float
    completion_tokens: float
    figures: dict[str, Figure]


def compare(servers: Sequence[Server], plan: Plan, before_round: Callable[[Server], object]) -> list[Result]:
    rng, results = random.Random(plan.seed), []
    for server in servers:  # A warm-up, which also finds a wrong URL before any long round.
        before_round(server)
        brief = replace(server, fields={**server.fields, "max_tokens": 8})
        asyncio.run(run_round(brief, make_prompts(2, plan.prompt_tokens, rng), 2))
    for clients in plan.clients:
        rounds: list[list[Round]] = [[] for _ in servers]
        for number in range(plan.rounds):
            prompts = make_prompts(clients * plan.requests, plan.prompt_tokens, rng)
            # Reverse the order every round, so that a drift in the machine's speed affects all servers equally.
            for server, done in list(zip(servers, rounds, strict=True))[:: -1 if number % 2 else 1]:
                # Shuffled words keep a shared prefix cache from helping the second run.
                shares_a_cache = plan.has_one_engine or [s.url for s in servers].count(server.url) > 1
                own = _shuffled(prompts, rng) if shares_a_cache else prompts
                before_round(server)
                done.append(asyncio.run(run_round(server, own, clients)))
        results += [_summary(server, clients, done) for server, done in zip(servers, rounds, strict=True)]
    return results


def _shuffled(prompts: Sequence[str], rng: random.Random) -> list[str]:
    return [" " + " ".join(rng.sample(words, len(words))) for words in map(str.split, prompts)]


def _summary(server: Server, clients: int, rounds: Sequence[Round]) -> Result:
    each = [_figures(round_) for round_ in rounds]
    timings = [timing for round_ in rounds for timing in round_.timings]
    return Result(
        server.name,
        clients,
        float(np.mean([timing.prompt_tokens for timing in timings])),
        float(np.mean([timing.tokens for timing in timings])),
        {name: Figure.of([figures[name] for figures in each]) for name in each[0]},
    )


def _figures(round_: Round) -> dict[str, float]:
    first = [1000 * timing.first_token for timing in round_.timings]
    arrivals = [arrival for timing in round_.timings for arrival in timing.arrivals] or [(0.0, 1)]
    between = [wait for timing in round_.timings for wait in _waits(timing)] or [0.0]
    return {
        "tokens_per_second": round_.tokens_per_second,
        "first_token_ms_median": float(np.median(first)),
        "first_token_ms_p99": float(np.percentile(first, 99)),
        "between_tokens_ms_median": float(np.median(between)),
        "between_tokens_ms_p99": float(np.percentile(between, 99)),
        "between_chunks_ms_p99": 1000 * float(np.percentile([seconds for seconds, _ in arrivals], 99)),
        "longest_pause_ms": 1000 * max(seconds for seconds, _ in arrivals),
    }


def _waits(timing: Timing) -> list[float]:
    """Divides each wait among the tokens that arrive together, whose number is estimated from their text's length."""
    characters = sum(count for _, count in timing.arrivals)
    counts = [max(round(count * (timing.tokens - 1) / characters), 1) for _, count in timing.arrivals]
    return [
        1000 * seconds / count
        for (seconds, _), count in zip(timing.arrivals, counts, strict=True)
        for _ in range(count)
    ]
