import subprocess
import sys

import numpy as np
import pytest
import torch

from decoding import safe_nucleus_sample
from decoding.sampling.nucleus import draw, key_of, nucleus

NONE = torch.tensor([])


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def probabilities(logits, **options):
    ids, weights = nucleus(np.array(logits, np.float32), **options)
    return dict(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))


def by_full_sort(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order] - logits.max()) / np.float32(temperature))
    mass = weights.cumsum(dtype=np.float64) / weights.sum(dtype=np.float64)
    count = mass.searchsorted(top_p - 1e-6) + 1 if top_p < 1 else len(order)
    return {token for token, weight in zip(order[:count], weights, strict=False) if weight > 0 and weight >= min_p}


def test_a_blocked_favourite_is_never_drawn():
    logits = torch.tensor([[0.0, 0, 100, 0, 0]]).repeat(2000, 1)
    before = logits.clone()
    assert set(safe_nucleus_sample(logits, 0.9, torch.tensor([2]), seeded()).tolist()) == {0, 1, 3, 4}
    assert torch.equal(logits, before)


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [
        (1, [0.8438, 0.1142, 0.0420]),
        (0.6, [0.9593, 0.0342, 0.0065]),
        (4, [0.4810, 0.2918, 0.2272]),
        (8, [0.4055, 0.3158, 0.2787]),
    ],
)
def test_temperature(temperature, expected):
    assert list(probabilities([9, 7, 6], temperature=temperature).values()) == pytest.approx(expected, abs=6e-5)


@pytest.mark.parametrize(
    ("mass", "top_p", "kept"),
    [
        ([0.5, 0.2, 0.1, 0.1, 0.1], 0.8, 3),
        ([0.5, 0.25, 0.125, 0.125], 0.75, 2),
        ([0.5, 0.25, 0.125, 0.125], 0.76, 3),
        ([0.5, 0.25, 0.125, 0.125], 0, 1),
        ([0.5, 0.25, 0.125, 0.125], 1, 4),
    ],
)
def test_the_nucleus_is_the_smallest_set_that_reaches_p(mass, top_p, kept):
    assert sorted(probabilities(np.log(mass), top_p=top_p)) == list(range(kept))


def test_the_nucleus_is_taken_from_what_the_mask_leaves():
    logits = torch.tensor([[0.99, 0.004, 0.003, 0.002, 0.001]]).log().repeat(500, 1)
    assert set(safe_nucleus_sample(logits, 0.5, torch.tensor([0]), seeded()).tolist()) == {1, 2}


def test_extreme_settings_give_the_best_legal_token():
    logits = torch.randn(8, 1000, generator=seeded()).bfloat16()
    logits[:, 7], logits[:, 9] = 50, 20
    assert safe_nucleus_sample(logits, 0.0005, torch.tensor([7]), seeded()).tolist() == [9] * 8
    for temperature in (1e-40, 1e-29, 5e-324):
        assert probabilities([-np.inf, 3e9, 1, -3e9], temperature=temperature) == {1: 1.0}
    assert probabilities([-np.inf, 3, 1], temperature=1e300) == {1: 0.5, 2: 0.5}


@pytest.mark.parametrize("seed", range(150))
def test_the_nucleus_equals_a_full_sorts(seed):
    rng = np.random.default_rng(seed)
    logits = rng.choice([0, 1e-3, 1, 4, 20]) * rng.standard_normal(rng.choice([3, 300, 5000, 50_000]))
    logits = (logits.round(1) if seed % 3 == 0 else logits).astype(np.float32)  # Rounding makes ties.
    logits[1:][rng.random(len(logits) - 1) < rng.choice([0, 0.3, 0.99])] = -np.inf
    options = {
        "temperature": float(rng.choice([0.3, 1, 2])),
        "top_k": int(rng.choice([0, 0, 1, 40, 1000])),
        "top_p": float(rng.choice([1e-7, 0.1, 0.5, 0.9, 0.999, 1])),
        "min_p": float(rng.choice([0, 0, 0.05])),
    }
    assert set(nucleus(logits, **options)[0]) == by_full_sort(logits, **options)


def test_draws_fit_their_distribution():
    mass = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.03, 0.01], np.float32)
    tokens = [draw(np.arange(7), mass / mass.max(), key_of(0, 0, position, 0)) for position in range(20_000)]
    chi_square = ((np.bincount(tokens) - 20_000 * mass) ** 2 / (20_000 * mass)).sum()
    assert chi_square < 22.5  # the 99.9th percentile, with six degrees of freedom


def test_a_generator_makes_draws_repeatable():
    draws = [safe_nucleus_sample(torch.zeros(20, 50), 0.9, NONE, seeded(seed)).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("logits", "p", "blocked", "message"),
    [
        (torch.zeros(1, 2), 0.9, torch.tensor([0, 1]), "row 0 has no token left"),
        (torch.zeros(1, 2), 0.9, torch.tensor([2]), "2 is out of range"),
        (torch.zeros(1, 2), 0.9, torch.tensor([-1]), "-1 is out of range"),
        (torch.zeros(1, 2), 0.9, torch.tensor([0.5]), "integers"),
        (torch.zeros(1, 2), 1.5, NONE, "p must be"),
        (torch.zeros(2), 0.9, NONE, "batch, vocab"),
        (torch.tensor([[0, np.nan]]), 0.9, NONE, "NaN"),
    ],
)
def test_bad_arguments_are_named(logits, p, blocked, message):
    with pytest.raises(ValueError, match=message):
        safe_nucleus_sample(logits, p, blocked, seeded())


def test_the_public_api_imports_without_ray():
    code = "import sys, decoding; print(decoding.__all__, 'ray' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True)
        == "['BlocklistProcessor', 'Guard', 'safe_nucleus_sample'] False\n"
    )
