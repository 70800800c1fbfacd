import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.scheduling.batch import Batch, Chunk
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from tests.checkpoints import OWN_FAMILIES, SHORT, edit_config, load_reference, rope, write_checkpoint
from tests.model.comparing import largest_error, load

pytestmark = pytest.mark.usefixtures("single_threaded_torch")


@pytest.mark.parametrize("settings", OWN_FAMILIES.values(), ids=OWN_FAMILIES)
def test_logits_equal_transformers_with_and_without_kernels(tmp_path, monkeypatch, settings):
    reference, native = write_checkpoint(tmp_path, **settings), load(tmp_path)
    monkeypatch.setattr("model.runner.find_library", lambda: None)
    twin = load(tmp_path)
    assert native.description.kernels == "native"
    assert twin.description.kernels == "torch"
    assert largest_error(native, reference) < 2e-4
    assert largest_error(twin, reference) < 2e-4


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 0.03), ("float16", 0.03), ("bfloat16", 0.5)])
def test_lower_precisions_differ_only_by_rounding(tmp_path, precision, tolerance):
    reference = write_checkpoint(tmp_path)
    assert largest_error(load(tmp_path, precision), reference) < tolerance


def test_rope_scaling_in_the_older_spelling_is_read(tmp_path):
    reference = write_checkpoint(tmp_path, **rope("linear", factor=4.0))
    edit_config(tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling={"type": "linear", "factor": 4.0})
    assert largest_error(load(tmp_path), reference) < 2e-4


@pytest.fixture(params=["native", "torch"])
def kernels(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr("model.runner.find_library", lambda: None)
    return request.param


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mistral", "sliding_window": 21, "layer_types": ["full_attention", "sliding_attention"]},
        rope("yarn", factor=8.0, attn_factor=0.878, **SHORT),
        rope("yarn", factor=8.0) | SHORT,
    ],
    ids=["mistral with layer_types", "attn_factor", "the trained length outside the rope settings"],
)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, kernels, settings):
    write_checkpoint(tmp_path)
    edit_config(tmp_path, **settings)
    runner = load(tmp_path)
    assert runner.description.kernels == kernels
    assert largest_error(runner, load_reference(tmp_path)) < 2e-4


def test_yarn_reaches_past_the_stated_context(tmp_path, kernels):
    reference = write_checkpoint(tmp_path, max_position_embeddings=64, **rope("yarn", factor=8.0, **SHORT))
    architecture = Checkpoint(str(tmp_path)).architecture
    assert (architecture.context_length, architecture.longest_context) == (64, 512)
    assert largest_error(load(tmp_path), reference) < 2e-4


def test_dynamic_rope_scales_as_transformers_does_while_it_generates(tmp_path, kernels):
    reference = write_checkpoint(tmp_path, max_position_embeddings=16, **rope("dynamic", factor=4.0))
    assert Checkpoint(str(tmp_path)).architecture.longest_context == 64
    options = {"min_new_tokens": 50, "max_new_tokens": 50, "output_logits": True, "return_dict_in_generate": True}
    generated = reference.generate(torch.arange(2, 12)[None], do_sample=False, **options)
    batch = Batch([Chunk(generated.sequences[0, :-1].tolist(), 0, (0, 1, 2, 3), 50)], fresh_pages=[0, 1, 2, 3])
    logits = load(tmp_path, context_length=64).run(batch).next_logits
    np.testing.assert_allclose(logits, torch.cat(generated.logits), atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [{"hidden_act": "mish"}, {"partial_rotary_factor": 0.5}, rope("linear", factor=2.0, mrope_section=[1])],
    ids=str,
)
def test_a_setting_that_only_transformers_implements_is_left_to_it(tmp_path, settings):
    write_checkpoint(tmp_path)
    edit_config(tmp_path, **settings)
    runner = load(tmp_path)
    assert runner.description.kernels == "transformers"
    assert largest_error(runner, load_reference(tmp_path)) < 2e-4


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "olmo2"])
def test_tied_weights_may_be_stored_only_as_the_head(tmp_path, model_type):
    reference = write_checkpoint(tmp_path, model_type, tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    (embedding,) = (name for name in tensors if name.endswith(("embed_tokens.weight", "wte.weight")))
    tensors["lm_head.weight"] = tensors.pop(embedding)
    save_file(tensors, tmp_path / "model.safetensors")
    assert largest_error(load(tmp_path), reference) < 2e-4


@pytest.mark.parametrize("keeps_shards", [False, True])
def test_a_single_file_comes_before_a_stale_shard_index(tmp_path, keeps_shards):
    write_checkpoint(tmp_path, shard_size="40KB", initializer_range=0.1)
    reference = write_checkpoint(tmp_path / "newer")
    (tmp_path / "newer/model.safetensors").rename(tmp_path / "model.safetensors")
    for shard in [] if keeps_shards else tmp_path.glob("model-*"):
        shard.unlink()
    assert largest_error(load(tmp_path), reference) < 2e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mamba", "num_attention_heads": None}, "model_type to 'mamba'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "made_up"}, "made_up"),
        ({"hidden_act": "mish", "bridle": {"format_version": 1}}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"layer_types": ["full_attention"]}, "2 layers, and 1 entries in layer_types"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        (rope("longrope", short_factor=[1.0]), "longrope"),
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
