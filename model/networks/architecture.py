"""A checkpoint's config.json, read into the sizes and switches that Bridle's own networks implement."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from model.errors import ModelError, UnsupportedModelError

FORMAT_VERSION = 1
"""The format of the folders that Bridle writes. config.json keeps it under `bridle.format_version`."""

LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3")
ACTIVATIONS = ("silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
LAYER_TYPES = ("full_attention", "sliding_attention")

# Settings that no back end implements, each with the only value that it may have.
DECODER_SETTINGS: dict[str, object] = {
    "quantization_config": None,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "is_causal": True,
}

# Settings that would change the result, each with the only value that Bridle's own networks implement.
FIXED_SETTINGS: dict[str, object] = {
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}

# Each kind of rope scaling, with its required and its optional settings.
ROPE_SETTINGS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor",), ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")),
}


class UnknownNetworkError(ModelError):
    """A config that Bridle's own networks do not implement. transformers may."""


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    trained_length: int
    settings: Mapping[str, float]


@dataclass(frozen=True)
class Architecture:
    """What every process knows of a model, whichever back end runs it."""

    family: Literal["llama", "gpt2", "transformers", "upstream"]
    vocab_size: int
    context_length: int  # unless the operator asks for another
    longest_context: int  # the most that the operator may ask for, which rope scaling can extend
    slides: bool  # text may outgrow the context; each token is then predicted from the last `context_length`
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int

    @property
    def approximate_parameters(self) -> int:
        """In a mixture of experts, only those that one token uses."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = (2 if self.family == "gpt2" else 3) * self.mlp_width
        return self.width * (self.layers * (attention + mlp) + self.vocab_size)


@dataclass(frozen=True)
class OwnArchitecture(Architecture):
    norm_epsilon: float
    activation: str
    tied_embeddings: bool
    attention_windows: tuple[int | None, ...]  # per layer: how many tokens a query sees, if not all
    qkv_bias: bool = True
    output_bias: bool = True
    mlp_bias: bool = True
    qk_norm: bool = False
    rope: Rope | None = None


def read_architecture(config: Mapping[str, Any]) -> OwnArchitecture:
    check_decoder(config)
    model_type = config.get("model_type")
    if model_type not in (*LLAMA_TYPES, "gpt2"):
        raise _not_implemented("model_type", model_type, ", ".join((*LLAMA_TYPES, "gpt2")))
    for name, implemented in FIXED_SETTINGS.items():
        if config.get(name) not in (None, implemented):
            raise _not_implemented(name, config[name], repr(implemented))
    try:
        return _read_gpt2(config) if model_type == "gpt2" else _read_llama(config)
    except KeyError as missing:
        raise ModelError(f"config.json lacks the setting {missing}") from None


def check_decoder(config: Mapping[str, Any]) -> None:
    """Refuses what no back end can run, as far as config.json alone shows it."""
    for name, implemented in DECODER_SETTINGS.items():
        if config.get(name) not in (None, implemented):
            error = UnsupportedModelError if name == "quantization_config" else ModelError
            raise error(_refusal(name, config[name], repr(implemented)))
    for name in config.get("architectures") or ():
        if not name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            raise ModelError(_refusal("architectures", name, "causal language models"))
    for kind in config.get("layer_types") or ():
        if kind not in (*LAYER_TYPES, "attention"):  # "attention" is the older name of "full_attention"
            raise UnsupportedModelError(
                f"this {config.get('model_type')} model has layers of the type {kind!r}, "
                f"which Bridle does not implement (it has: {', '.join(LAYER_TYPES)})"
            )


def _read_llama(config: Mapping[str, Any]) -> OwnArchitecture:
    model_type = config["model_type"]
    width, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    context_length = _size(config, "max_position_embeddings")
    attention_bias = model_type in ("llama", "qwen3") and bool(config.get("attention_bias"))
    rope = _read_rope(config, context_length)
    is_stretched = rope.kind in ("yarn", "dynamic")
    stretched_length = int(rope.trained_length * rope.settings["factor"]) if is_stretched else 0
    return OwnArchitecture(
        family="llama",
        vocab_size=_size(config, "vocab_size"),
        context_length=context_length,
        longest_context=max(context_length, stretched_length),
        layers=_size(config, "num_hidden_layers"),
        width=width,
        mlp_width=_size(config, "intermediate_size"),
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", heads),
        head_size=_size(config, "head_dim", 128 if model_type == "qwen3" else width // heads),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        activation=_activation(config, "hidden_act", "silu"),
        tied_embeddings=config.get("tie_word_embeddings", False),
        attention_windows=_attention_windows(config),
        slides=_slides(config),
        qkv_bias=attention_bias or model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=model_type == "llama" and bool(config.get("mlp_bias")),
        qk_norm=model_type == "qwen3",
        rope=rope,
    )


def _read_gpt2(config: Mapping[str, Any]) -> OwnArchitecture:
    width, heads, layers = _size(config, "n_embd"), _size(config, "n_head"), _size(config, "n_layer")
    return OwnArchitecture(
        family="gpt2",
        vocab_size=_size(config, "vocab_size"),
        context_length=_size(config, "n_positions"),
        longest_context=_size(config, "n_positions"),
        layers=layers,
        width=width,
        mlp_width=_size(config, "n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        activation=_activation(config, "activation_function", "gelu_new"),
        tied_embeddings=config.get("tie_word_embeddings", True),
        attention_windows=(None,) * layers,
        slides=_slides(config),
    )


def _read_rope(config: Mapping[str, Any], context_length: int) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {name: value for name, value in given.items() if value is not None}
    kind = settings.pop("rope_type", settings.pop("type", "default"))
    theta = settings.pop("rope_theta", config.get("rope_theta", 10_000.0))
    trained_length = settings.pop("original_max_position_embeddings", context_length)
    if kind == "dynamic":
        trained_length = context_length
    else:
        trained_length = config.get("original_max_position_embeddings") or trained_length
    settings.pop("attn_factor", None)  # Some checkpoints set it for other servers, and transformers ignores it.
    if kind not in ROPE_SETTINGS:
        raise _not_implemented("rope_type", kind, ", ".join(ROPE_SETTINGS))
    if settings.get("partial_rotary_factor") == 1:
        del settings["partial_rotary_factor"]
    required, optional = ROPE_SETTINGS[kind]
    for name in settings.keys() - {*required, *optional}:
        raise _not_implemented(f"the rope setting {name}", settings[name], f"{kind} rope without it")
    for name in required:
        if name not in settings:
            raise KeyError(name)
    return Rope(kind, theta, trained_length, settings)


def _attention_windows(config: Mapping[str, Any]) -> tuple[int | None, ...]:
    layers: int = config["num_hidden_layers"]
    window: int | None = config.get("sliding_window", 4096)
    if config["model_type"] == "mistral":
        first_sliding = 0
    else:
        first_sliding = config.get("max_window_layers", 28)
        if config["model_type"] == "llama" or not config.get("use_sliding_window"):
            window = None
    kinds = config.get("layer_types") or [
        "sliding_attention" if layer >= first_sliding else "full_attention" for layer in range(layers)
    ]
    if len(kinds) != layers:
        raise ModelError(f"config.json has {layers} layers, and {len(kinds)} entries in layer_types")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _slides(config: Mapping[str, Any]) -> bool:
    own = config.get("bridle")
    if own is None:
        return False
    if own.get("format_version") != FORMAT_VERSION:
        raise ModelError(
            f"config.json has format version {own.get('format_version')!r}, "
            f"and this release of Bridle reads version {FORMAT_VERSION}; upgrade Bridle"
        )
    return bool(own["sliding_context"])


def _size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    size = config.get(name)
    if size is None:
        if default is None:
            raise KeyError(name)
        return default
    if not isinstance(size, int) or size < 1:
        raise ModelError(f"config.json sets {name} to {size!r}, which is not a positive whole number")
    return size


def _activation(config: Mapping[str, Any], name: str, default: str) -> str:
    activation: str = config.get(name, default)
    if activation not in ACTIVATIONS:
        raise _not_implemented(name, activation, ", ".join(ACTIVATIONS))
    return activation


def _not_implemented(name: str, value: object, implemented: str) -> UnknownNetworkError:
    return UnknownNetworkError(_refusal(name, value, implemented))


def _refusal(name: str, value: object, implemented: str) -> str:
    return f"config.json sets {name} to {value!r}, which Bridle does not implement (it has: {implemented})"
