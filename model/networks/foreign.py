"""The little that must be known, without importing transformers, of a network that Bridle does not implement."""

import sys
from collections.abc import Mapping
from typing import Any

from model.errors import ModelError, UnsupportedModelError
from model.networks.architecture import Architecture, check_decoder

# transformers' defaults for the settings that published configs leave out.
OMITTED_SETTINGS = {
    "gemma3_text": {
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    }
}

UNSTATED_CONTEXT = 2**20
"""A recurrent network has no limit of its own."""


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal checkpoint keeps its decoder's settings under `text_config`."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def read_foreign_architecture(config: Mapping[str, Any]) -> Architecture:
    """The layers' sizes only tune the scheduler. The back end takes the real ones from the loaded network."""
    text = text_config(config)
    check_decoder(config)
    check_decoder(text)
    text = {**OMITTED_SETTINGS.get(str(text.get("model_type")), {}), **text}

    def size(*names: str, default: int | None = None) -> int:
        if (found := _first_size(text, *names) or default) is None:
            raise UnsupportedModelError(
                f"config.json sets model_type to {config.get('model_type')!r} and gives no {names[0]}, "
                "so it is not an attention decoder that Bridle can run"
            )
        return found

    width, heads = size("hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head", "n_heads")
    expert_width = size("moe_intermediate_size", "intermediate_size", default=4 * width)
    context_length, longest_context = _context_lengths(text, size("max_position_embeddings", "n_positions"))
    return Architecture(
        family="transformers",
        vocab_size=size("vocab_size"),
        context_length=context_length,
        longest_context=longest_context,
        slides=False,
        layers=size("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
        width=width,
        mlp_width=expert_width * size("num_experts_per_tok", default=1),
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_size=size("head_dim", default=width // heads),
    )


def read_outline(config: Mapping[str, Any]) -> Architecture:
    """For a network that another engine runs. That engine has the last word on the context, and no layer matters."""
    if config.get("is_encoder_decoder"):
        raise ModelError("this is an encoder-decoder model, whose reply cannot be continued from a prompt")
    text = text_config(config)
    text = {**config, **OMITTED_SETTINGS.get(str(text.get("model_type")), {}), **text}
    if not (vocab_size := _first_size(text, "vocab_size", "padded_vocab_size")):
        raise ModelError("config.json gives no vocab_size")
    no_layers = dict.fromkeys(("layers", "width", "mlp_width", "heads", "kv_heads", "head_size"), 0)
    stated = _first_size(text, "max_position_embeddings", "n_positions") or UNSTATED_CONTEXT
    return Architecture("upstream", vocab_size, stated, sys.maxsize, False, **no_layers)


def _first_size(config: Mapping[str, Any], *names: str) -> int | None:
    return next((config[name] for name in names if isinstance(config.get(name), int) and config[name] > 0), None)


def _context_lengths(config: Mapping[str, Any], stated: int) -> tuple[int, int]:
    """The default context, and the longest."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind, setting = rope.get("rope_type", rope.get("type")), "original_max_position_embeddings"
    trained = config.get(setting) or rope.get(setting) or stated
    if "long_factor" in rope:  # longrope, which has had several names
        # Past the trained length the frequencies change at every position, so the operator must ask for it.
        return min(stated, trained), stated
    if kind == "yarn":
        return stated, max(stated, int(trained * (rope.get("factor") or 1)))
    return stated, stated
