"""Whatever a shortlist answers is the whole row's answer."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from decoding.sampling import shortlist
from decoding.sampling.candidates import TooShortError
from decoding.sampling.logprobs import Distribution
from decoding.sampling.nucleus import highest_speeds, speeds
from decoding.sampling.shortlist import Shortlist, shorten
from decoding.spec import Options, TaskSpec
from deployments.model.engine.reading import Draw, question_for, shortlist_of
from model.kernels.machine import Machine, find_library
from model.kernels.survey import survey_natively
from model.torch_backend.survey import survey_on_device

SIZE = 8192
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "hot": {"temperature": 1.6},
    "top-p": {"top_p": 0.9},
    "cool top-p": {"top_p": 0.9, "temperature": 0.7},
    "min-p": {"min_p": 0.05},
    "top-k": {"top_k": 10, "top_p": 0.9},
    "grammar": {"top_k": 10, "top_p": 0.9, "grammar": "any"},
    "grammar alone": {"grammar": "any"},
    "grammar and top-p": {"top_p": 0.9, "grammar": "any"},
    "penalties": {"top_p": 0.8, "repetition_penalty": 1.5, "frequency_penalty": 1},
}


def on_a_gpu(logits, options, key, forbidden, surveyor=survey_on_device):
    (survey,) = surveyor(torch.from_numpy(logits)[None], [question_for(Draw(0, options, key), SIZE)])
    return shortlist_of(survey, SIZE, key, survey.log_total)


def natively(*given):
    return on_a_gpu(*given, partial(survey_natively, Machine(find_library(), 1)))


@pytest.mark.parametrize("make", [shorten, on_a_gpu, natively])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_draw_from_a_shortlist_is_the_whole_rows_and_is_seldom_refused(monkeypatch, name, make):
    monkeypatch.setattr(shortlist, "SPARE", 24)
    rng, numbers, answered = random.Random(0), np.random.default_rng(0), 0
    spec = TaskSpec(Options(9, **SETTINGS[name]))
    for _ in range(200):
        logits = (
            (rng.choice([1.2, 1.6, 3]) * -np.log(numbers.permutation(SIZE) + 1))
            .astype(np.float32)
            .round(rng.choice([1, 5]))
        )
        best, key = np.argsort(-logits), rng.getrandbits(64)
        masked = [best[rng.sample(range(40), 3)], numbers.choice(SIZE, 5)]
        forbidden = None
        if spec.options.grammar:
            forbidden = numbers.random(SIZE) < rng.choice([0.1, 0.9, 0.998])
            masked.append(forbidden)
        output, short = best[rng.sample(range(60), 4)].tolist(), make(logits, spec.options, key, forbidden)
        assert isinstance(short, Shortlist)
        whole, cut = (Distribution(row).candidates(spec, output).without(masked) for row in (logits, short))
        try:
            assert cut.draw(spec.options, key) == whole.draw(spec.options, key)
            answered += 1
            assert cut.best(5) == whole.best(5)
        except TooShortError:
            pass
    assert answered > 170 or (make is not shorten and spec.options.grammar)


def test_the_bound_on_speeds_holds():
    weights = np.random.default_rng(0).random(SIZE, np.float32)
    for key in (0, 1, 2**64 - 1):
        assert (highest_speeds(weights, key) * (1 + 1e-6) >= speeds(np.arange(SIZE), weights, key)).all()
