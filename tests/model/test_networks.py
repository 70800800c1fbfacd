import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.runner import Runner
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from tests.checkpoints import edit_config, write_checkpoint


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {},
    "llama, tied and sharded": {"tie_word_embeddings": True, "shard_size": "40KB"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "linear rope": rope("linear", factor=4.0),
    "dynamic rope": rope("dynamic", factor=4.0),
    "llama3 rope": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    "yarn rope": rope("yarn", factor=8.0, **SHORT),
    "tuned yarn rope": rope("yarn", factor=8.0, beta_fast=8.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **SHORT),
    "mistral": {"model_type": "mistral", "sliding_window": 21},
    "qwen2": {"model_type": "qwen2"},
    "qwen2, partly sliding": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "gpt2": {"model_type": "gpt2"},
    "gpt2, untied": {"model_type": "gpt2", "tie_word_embeddings": False, "n_inner": 64, "activation_function": "gelu"},
}
pytestmark = pytest.mark.usefixtures("single_threaded_torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def load(folder, precision="float32", device="cpu"):
    return Runner(Checkpoint(str(folder)), precision, device, 512, cache_bytes=2**21, threads=1)


def largest_error(runner, reference):
    """Over prompts of several lengths, read in chunks in one batch and then decoded for a few steps."""
    rng = random.Random(0)
    scheduler = Scheduler(PagePool(runner.pages), max_rows=8, prefill_tokens=37)
    for length in (1, 16, 45, 200):
        scheduler.add(rng.choices(range(300), k=length), width=1)
    errors = []
    while len(errors) < 48:
        plan = scheduler.next_plan()
        for group, logits in zip(plan.ready, runner.run(plan.batch).next_logits, strict=True):
            tokens = group.rows[0].tokens
            with torch.no_grad():
                errors.append(np.abs(reference(torch.tensor([tokens])).logits[0, -1].numpy() - logits).max())
            scheduler.advance(group, [(0, len(tokens) - group.prompt_length, rng.randrange(300))])
    assert all(len(group.rows[0].tokens) > group.prompt_length for group in scheduler.running)
    return np.max(errors)


@pytest.mark.parametrize("settings", FAMILIES.values(), ids=FAMILIES)
def test_logits_equal_transformers_with_and_without_kernels(tmp_path, monkeypatch, settings):
    reference, native = write_checkpoint(tmp_path, **settings), load(tmp_path)
    monkeypatch.setattr("model.runner.find_library", lambda: None)
    twin = load(tmp_path)
    assert native.is_native
    assert not twin.is_native
    assert largest_error(native, reference) < 2e-4
    assert largest_error(twin, reference) < 2e-4


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 0.03), ("float16", 0.03), ("bfloat16", 0.5)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_lower_precisions_differ_only_by_rounding(tmp_path, precision, tolerance, device):
    reference = write_checkpoint(tmp_path)
    assert largest_error(load(tmp_path, precision, device), reference) < (0.5 if device == "cuda" else tolerance)


@needs_gpu
@pytest.mark.parametrize("settings", FAMILIES.values(), ids=FAMILIES)
def test_logits_equal_transformers_on_a_gpu(tmp_path, settings):
    reference = write_checkpoint(tmp_path, **settings)
    assert largest_error(load(tmp_path, device="cuda"), reference) < 2e-3


def test_rope_scaling_in_the_older_spelling_is_read(tmp_path):
    reference = write_checkpoint(tmp_path, **rope("linear", factor=4.0))
    edit_config(tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling={"type": "linear", "factor": 4.0})
    assert largest_error(load(tmp_path), reference) < 2e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba"}, "model_type to 'mamba'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        (rope("longrope", short_factor=[1.0]), "longrope"),
        (rope("linear", factor=2.0, mrope_section=[1]), "mrope_section"),
        (rope("linear"), "lacks the setting 'factor'"),
        ({"hidden_size": None}, "lacks the setting 'hidden_size'"),
        ({"intermediate_size": 64}, r"gate_proj.weight is \[80, 48\], but config.json implies \[64, 48\]"),
        ({"num_hidden_layers": 1}, "holds the tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_key_value_heads": 4}, "cannot share evenly"),
        ({"head_dim": 7}, "need an even size"),
        ({"model_type": "gpt2", "n_embd": 48, "n_head": 5, "n_layer": 2, "n_positions": 512}, "do not divide"),
        ({"bridle": {"format_version": 99}}, "format version 99"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, named):
    write_checkpoint(tmp_path)
    edit_config(tmp_path, **settings)
    with pytest.raises(ModelError, match=named):
        load(tmp_path)


def test_weights_must_be_whole_safetensors(tmp_path):
    write_checkpoint(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match="damaged or cut short"):
        load(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="only as safetensors"):
        load(tmp_path)


def test_weights_beyond_float16_are_not_clipped(tmp_path):
    write_checkpoint(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] *= 1e6
    save_file(tensors, tmp_path / "model.safetensors")
    outputs = []
    for precision in ("auto", "float32"):
        runner = load(tmp_path, precision)
        scheduler = Scheduler(PagePool(runner.pages), 1, 8)
        scheduler.add([5, 6, 7], width=1)
        outputs.append(runner.run(scheduler.next_plan().batch).next_logits / 1e6)
    np.testing.assert_allclose(*outputs, atol=0.03)
