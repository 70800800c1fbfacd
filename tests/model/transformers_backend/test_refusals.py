"""What would run and be wrong is refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.olmo2 import modeling_olmo2

from model.checkpoint import Checkpoint
from model.errors import ModelError
from tests.checkpoints import edit_config, write_checkpoint
from tests.model.comparing import load

pytestmark = pytest.mark.usefixtures("single_threaded_torch")


def test_lfm2_is_refused_from_its_config(tmp_path):
    write_checkpoint(tmp_path, "lfm2", full_attn_idxs=[1])
    with pytest.raises(ModelError, match="lfm2 model has layers of the type 'conv'"):
        Checkpoint(str(tmp_path)).architecture  # noqa: B018
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layer_types"]  # The first LFM2 configs list only the attention layers.
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="lfm2 model has layers of the type 'conv'"):
        load(tmp_path)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_lfm2_would_be_refused_even_if_its_config_hid_its_layers(tmp_path, monkeypatch, precision):
    write_checkpoint(tmp_path, "lfm2", full_attn_idxs=[1])
    monkeypatch.setattr("model.networks.architecture.LAYER_TYPES", ("full_attention", "conv"))
    with pytest.raises(ModelError, match=r"model\.layers\.0\.conv.* mixes tokens outside attention"):
        load(tmp_path, precision)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"layer_types": ["full_attention", "made_up_attention"]}, "made_up_attention"),
        ({"text_config": {"layer_types": ["linear_attention"]}}, "linear_attention"),
        ({"model_type": "t5"}, "model_type to 't5'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"max_position_embeddings": None}, "gives no max_position_embeddings"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds the tensor model.layers.1"),
        ({"intermediate_size": 64}, r"down_proj.weight is \[48, 80\], but config.json implies \[48, 64\]"),
        ({"rms_norm_eps": "small"}, "failed to read config.json.*rms_norm_eps"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, settings, named):
    write_checkpoint(tmp_path, "olmo2")
    edit_config(tmp_path, **settings)
    with pytest.raises(ModelError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "neither causal nor"),
        ({"model_type": "bloom"}, "BloomForCausalLM has no attention layer that"),
        ({"model_type": "doge"}, "the layer DogeAttention makes its own mask"),
    ],
)
def test_other_attention_is_refused_by_name(tmp_path, settings, named):
    write_checkpoint(tmp_path, **settings)
    with pytest.raises(ModelError, match=named):
        load(tmp_path)


def test_damaged_or_quantised_weights_are_refused(tmp_path):
    write_checkpoint(tmp_path, "olmo2")
    weights = tmp_path / "model.safetensors"
    tensors = load_file(weights)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, weights)
    with pytest.raises(ModelError, match=r"lm_head\.weight is quantised"):
        load(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match="damaged or cut short"):
        load(tmp_path)


def test_an_unknown_layer_that_mixes_tokens_is_refused_by_name(tmp_path, monkeypatch):
    class RunningMean(modeling_olmo2.Olmo2MLP):
        def forward(self, hidden):
            return super().forward(hidden) + 1e-6 * hidden.cumsum(1)

    write_checkpoint(tmp_path, "olmo2")
    monkeypatch.setattr(modeling_olmo2, "Olmo2MLP", RunningMean)
    with pytest.raises(ModelError, match=r"model\.layers\.0\.mlp \(RunningMean\) mixes tokens"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("misplace", "stage"),
    [
        (lambda positions: torch.arange(positions.shape[1])[None], "decode step"),
        (lambda positions: positions * (2 if positions.max() > 100 else 1), "prefill"),
    ],
    ids=["ignores the positions", "depends on the longest row"],
)
def test_logits_that_differ_from_transformers_own_are_refused(tmp_path, monkeypatch, misplace, stage):
    write_checkpoint(tmp_path, "olmo2")
    rotary = modeling_olmo2.Olmo2RotaryEmbedding
    forward = rotary.forward
    monkeypatch.setattr(rotary, "forward", lambda self, x, position_ids: forward(self, x, misplace(position_ids)))
    with pytest.raises(ModelError, match=f"cannot run Olmo2ForCausalLM correctly: the logits of a {stage} differ"):
        load(tmp_path)
