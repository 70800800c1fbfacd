"""The comparisons of the other files, on a real GPU. They need neither Ray nor a download."""

import numpy as np
import pytest
import torch

from model.checkpoint import Checkpoint
from model.device import choose_device
from model.errors import ModelError
from model.output import Output
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk, pages_for
from model.torch_backend.survey import survey_on_device
from tests.checkpoints import OWN_FAMILIES, TRANSFORMERS_FAMILIES, write_checkpoint
from tests.model.comparing import LIMITS, attention_error, check_surveys, largest_error, load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FAMILIES = OWN_FAMILIES | TRANSFORMERS_FAMILIES


def test_the_gpu_is_chosen():
    assert choose_device("auto", "auto", has_gpu=True) == "cuda"


@pytest.mark.parametrize("settings", FAMILIES.values(), ids=FAMILIES)
def test_logits_equal_transformers(tmp_path, settings):
    reference = write_checkpoint(tmp_path, **settings)
    assert largest_error(load(tmp_path, device="cuda"), reference, lengths=(1, 3, 16, 45, 200)) < 2e-3


@pytest.mark.parametrize("precision", ["auto", "float16", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "granite"])
def test_lower_precisions_differ_only_by_rounding(tmp_path, precision, family):
    reference = write_checkpoint(tmp_path, **FAMILIES[family])
    assert largest_error(load(tmp_path, precision, "cuda"), reference) < 0.5


@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize("is_unusual", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_paged_attention_equals_whole_attention(limits, window, is_unusual, dtype, tolerance):
    assert attention_error(limits, window, is_unusual, torch.device("cuda"), dtype) < tolerance


def test_surveys_are_true_of_their_rows():
    check_surveys(lambda logits: Output(logits.cuda(), [], survey_on_device))


def test_a_long_prompt_takes_little_memory(tmp_path):
    """Its whole score matrix would take 8 GiB."""
    length, count = 2**16, 2048
    write_checkpoint(tmp_path, hidden_size=64, num_attention_heads=32, num_key_value_heads=8, head_dim=64)
    runner, pages = Runner(Checkpoint(str(tmp_path)), "auto", "cuda", length, 2**29), range(pages_for(length))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = runner.run(Batch([Chunk([5] * count, length - count, tuple(pages), True)], fresh_pages=list(pages)))
    assert np.isfinite(output.next_logits).all()
    assert torch.cuda.max_memory_allocated() - before < 2**30


def test_a_cache_too_large_for_the_gpu_gets_one_line(tmp_path):
    write_checkpoint(tmp_path)
    with pytest.raises(ModelError, match="more than this machine will give"):
        Runner(Checkpoint(str(tmp_path)), "auto", "cuda", 512, 2**45)
