import numpy as np
import pytest
import torch

from model.training.batches import TrainingBatches, validation_windows
from model.training.recipe import Recipe

PLACES = np.arange(1000, dtype=np.uint16)  # each token is its own place in the text
RECIPE = Recipe(context=8, batch_characters=32)


def test_pass_predicts_nearly_every_character_once():
    batches = TrainingBatches(PLACES, RECIPE)
    targets = torch.cat([batches.at(step, 8)[:, 1:].flatten() for step in range(batches.steps_per_pass)]).tolist()
    assert len(targets) == len(set(targets)) == len(PLACES) - 8
    assert targets != sorted(targets)


def test_batch_depends_only_on_seed_and_step():
    walked = TrainingBatches(PLACES, RECIPE)
    batches = [walked.at(step, 8) for step in range(100)]
    assert torch.equal(batches[77], TrainingBatches(PLACES, RECIPE).at(77, 8))
    assert not torch.equal(
        batches[77], TrainingBatches(PLACES, Recipe(context=8, batch_characters=32, seed=1)).at(77, 8)
    )
    assert not torch.equal(batches[0], batches[walked.steps_per_pass])


def test_short_windows_predict_the_same_characters():
    batches = TrainingBatches(PLACES, RECIPE)
    short, whole = batches.at(5, 2), batches.at(5, 8)
    assert short.shape == (16, 3)
    assert torch.equal(short[:, 1:].flatten(), whole[:, 1:].flatten())
    assert (short.diff() == 1).all()


@pytest.mark.parametrize(("length", "targets"), [(9, 8), (16, 8), (17, 16), (1000, 992)])
def test_validation_covers_every_whole_window(length, targets):
    assert validation_windows(PLACES[:length], 8, 10_000)[:, 1:].flatten().tolist() == list(range(1, targets + 1))


def test_limited_validation_is_spread_through_the_text():
    assert validation_windows(PLACES, 8, 32)[:, 0].tolist() == [0, 248, 496, 744]
