"""What a step returns, on each back end."""

import numpy as np
import pytest
import torch

from model.output import Output
from model.scheduling.batch import Batch, Chunk
from model.torch_backend.survey import survey_on_device
from model.torch_backend.tiles import GPU_LIMITS
from tests.checkpoints import TRANSFORMERS_FAMILIES, write_checkpoint
from tests.model.comparing import check_surveys, largest_error, load

pytestmark = pytest.mark.usefixtures("single_threaded_torch")

FIRST, SECOND = list(range(5, 75)), [9, 8, 7]
PAGES = list(range(7))


@pytest.fixture(params=["native", "torch", "transformers"])
def loaded(request, tmp_path, monkeypatch):
    # Granite scales its logits after the head.
    reference = write_checkpoint(
        tmp_path, **TRANSFORMERS_FAMILIES["granite"] if request.param == "transformers" else {}
    )
    if request.param == "torch":
        monkeypatch.setattr("model.runner.find_library", lambda: None)
    runner = load(tmp_path)
    assert runner.description == ("cpu", "float32", request.param)
    return runner, reference


def logits_of(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0].detach().numpy()


@pytest.mark.parametrize("is_scored", [False, True])
def test_a_chunk_gets_the_logits_after_each_of_its_last_tokens(loaded, is_scored):
    runner, reference = loaded
    chunks = [Chunk(FIRST, 0, (0, 1, 2, 3, 4), 4, is_scored), Chunk([3, 4], 0, (5,), 0), Chunk(SECOND, 0, (6,), 3)]
    output, first = runner.run(Batch(chunks, fresh_pages=PAGES)), logits_of(reference, FIRST)
    np.testing.assert_allclose(output.next_logits, [*first[-4:], *logits_of(reference, SECOND)], atol=2e-4)
    np.testing.assert_allclose([list(rows) for rows in output.all_logits], [first] * is_scored, atol=2e-4)


@pytest.mark.parametrize("is_scored", [False, True])
def test_a_step_may_want_no_next_logits(loaded, is_scored):
    output = loaded[0].run(Batch([Chunk(SECOND, 0, (0,), False, is_scored)], fresh_pages=PAGES))
    assert output.next_logits.shape == (0, 300)
    assert output.surveys([]) == []


def test_a_chunk_cannot_want_more_logits_than_it_has_tokens(loaded):
    with pytest.raises(IndexError, match="wants_next"):
        loaded[0].run(Batch([Chunk([1], 0, (0,), 1), Chunk(SECOND, 0, (1,), 4)]))


@pytest.mark.parametrize("model_type", ["mistral", "mixtral"])
def test_padding_a_step_to_fixed_shapes_changes_no_logits(tmp_path, monkeypatch, model_type):
    reference = write_checkpoint(tmp_path, model_type, sliding_window=100)
    monkeypatch.setattr("model.runner.find_library", lambda: None)
    monkeypatch.setattr("model.torch_backend.stepper.CPU_LIMITS", GPU_LIMITS._replace(segment_pages=2))
    assert largest_error(load(tmp_path), reference, lengths=(1, 3, 16, 20, 200)) < 2e-4


def test_single_rows_agree_with_the_whole_rows():
    output = Output(torch.randn(5, 1000).bfloat16(), [])
    assert output.next_logits.dtype == np.float32
    assert (output.rows(1, 3) == output.next_logits[1:3]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_surveys_are_true_of_their_rows(dtype):
    check_surveys(lambda logits: Output(logits.to(dtype), [], survey_on_device))
