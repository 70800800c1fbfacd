import random
from functools import partial

import numpy as np
import pytest

from decoding.sampling import shortlist
from deployments.messages import Resend
from tests.scripted import END, SIZE, WORDS, id_of, rambles

WORD_IDS = [id_of(word) for word in WORDS]
MODES = [{}, {"temperature": 1, "top_k": 4, "top_p": 0.9, "n": 2}, {"num_beams": 3}, {"temperature": 2, "top_k": 6}]
EXTRAS = [
    {"logprobs": 5},
    {"repetition_penalty": 3},
    {"frequency_penalty": 2},
    {"presence_penalty": -2},
    {"logit_bias": dict.fromkeys(WORD_IDS[:6], -9)},
    {"logit_bias": {40: 12}},
    {"blocked_phrases": ["*sun*", "blue m*", "*r c*"]},
    {"blocked_token_ids": WORD_IDS[:12]},
    {"min_tokens": 9, "stop_token_ids": WORD_IDS[:3]},
]


@pytest.fixture
def shortening(stage, monkeypatch):
    """With so few to spare that some rows have enough and some do not."""
    monkeypatch.setattr(shortlist, "SPARE", 5)
    return partial(stage, hops=True)


def test_shortened_rows_give_the_replies_of_whole_ones(stage, shortening, monkeypatch):
    rng, noise = random.Random(0), rambles(1.5)

    def script(tokens):
        logits = noise(tokens).round(1)  # Rounding makes ties.
        logits[[END, *WORD_IDS]] += 6
        return logits

    requests = [
        {"prompt": ">", "max_tokens": 15, "seed": seed} | MODES[seed % 4] | rng.choice(EXTRAS) | rng.choice(EXTRAS)
        for seed in range(120)
    ]
    served, was_enough = shortening(script), []

    async def counting(call):
        outcomes = await served.sampler(call)
        short = sum(isinstance(row, shortlist.Shortlist) for task in call.tasks for row in task.steps[0].logits)
        was_enough.append((short, sum(outcome == Resend() for outcome in outcomes)))
        return outcomes

    served.sample = counting
    replies = served.together(requests)
    monkeypatch.setattr(shortlist, "SPARE", SIZE)
    assert replies == stage(script).together(requests)
    shortened, too_short = np.sum(was_enough, axis=0)
    assert shortened > 2 * too_short > 100


def test_a_row_with_nan_travels_whole_and_fails(shortening):
    response = shortening(lambda _: np.where(np.arange(SIZE) == 9, np.nan, 0)).post(prompt=">", temperature=0)
    assert "NaN" in response.json()["error"]["message"]


def test_a_temperature_that_levels_every_weight_gives_the_reply_of_whole_rows(stage, shortening, monkeypatch):
    fields = {"temperature": 1e12, "top_p": 0.001, "max_tokens": 20, "ignore_eos": True}
    reply = shortening(rambles(1.5)).generate(**fields)
    monkeypatch.setattr(shortlist, "SPARE", SIZE)
    assert reply == stage(rambles(1.5)).generate(**fields)
