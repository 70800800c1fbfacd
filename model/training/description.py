"""A character model as the files of a Hugging Face folder."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from model.networks.architecture import FORMAT_VERSION
from model.networks.network import Network
from model.networks.weights import checkpoint_tensors
from model.training.recipe import Recipe

CONFIG = "config.json"
WEIGHTS = "model.safetensors"

CHARACTER_MODEL_SETTINGS: dict[str, Any] = {
    "bos_token_id": None,
    "eos_token_id": None,
    "dtype": "float32",
    "bridle": {"format_version": FORMAT_VERSION, "sliding_context": True},
}


def trained_config(recipe: Recipe, vocab_size: int) -> dict[str, Any]:
    """Llama's network with normalised queries and keys, which transformers knows as Qwen3."""
    return {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": vocab_size,
        "max_position_embeddings": recipe.context,
        "num_hidden_layers": recipe.layers,
        "hidden_size": recipe.width,
        "intermediate_size": recipe.mlp_width,
        "num_attention_heads": recipe.heads,
        "num_key_value_heads": recipe.heads,
        "head_dim": recipe.width // recipe.heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": False,
        **CHARACTER_MODEL_SETTINGS,
    }


def model_files(config: Mapping[str, Any], characters: str, network: Network) -> dict[str, bytes]:
    """The files in the order to write them. The weights come last, so a folder that has them is complete."""
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {
        CONFIG: _json(config),
        "tokenizer.json": _tokenizer(characters).to_str(pretty=True).encode(),
        "tokenizer_config.json": _json(tokenizer_config),
        WEIGHTS: safetensors.torch.save(checkpoint_tensors(network), {"format": "pt"}),
    }


def _tokenizer(characters: str) -> Tokenizer:
    # With no unknown token, WordLevel raises on an unseen character, where BPE would silently drop it.
    tokenizer = Tokenizer(models.WordLevel({character: token for token, character in enumerate(characters)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
