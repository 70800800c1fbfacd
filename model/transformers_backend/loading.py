"""Builds transformers' network from a checkpoint. transformers gets only config.json's settings and the tensors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.utils import logging as transformers_logging

from model.checkpoint import Checkpoint
from model.errors import ModelError, UnsupportedModelError
from model.networks.architecture import check_decoder
from model.networks.weights import DERIVED_TENSORS, check_unquantised

logger = logging.getLogger(__name__)

LEAST_MAPPED_BYTES = 2**24
MOST_MAPPINGS_OF_A_FILE = 64
# Given explicitly, because config.json could otherwise name kernels for transformers to download and run.
BUILT_IN_CODE = {"attn_implementation": "eager", "experts_implementation": None}


@contextmanager
def explaining_errors(doing: str) -> Iterator[None]:
    """transformers raises every kind of error for a checkpoint that does not suit it."""
    try:
        yield
    except (ModelError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ModelError(f"transformers failed {doing} ({type(error).__name__}: {cause})") from error


def load_pretrained(checkpoint: Checkpoint, dtype: torch.dtype, context_length: int) -> nn.Module:
    """On the CPU. If `dtype` is float32, the parameters keep their stored type, and the caller widens them."""
    with explaining_errors("to read config.json"):
        config = _read_config(checkpoint, context_length)
    network_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if network_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()

    tensors = dict(pair for file in checkpoint.weight_files() for pair in _map_tensors(file))
    stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    is_narrow = dtype == torch.float32 and stored in ({torch.float16}, {torch.bfloat16})
    with explaining_errors("to load the weights"), _quiet():
        network, report = network_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=stored.pop() if is_narrow else dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **BUILT_IN_CODE,
        )
        _check_report(report)
        if is_narrow:
            _restore_constants(network)
    loaded: nn.Module = network.requires_grad_(False).eval()
    return loaded


def _read_config(checkpoint: Checkpoint, context_length: int) -> Any:
    model_type = checkpoint.read_json("config.json").get("model_type")
    if model_type not in CONFIG_MAPPING or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(
            f"config.json sets model_type to {model_type!r}, which neither Bridle nor transformers implements "
            "as a causal language model; Bridle never runs code that comes with a checkpoint"
        )
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False, **BUILT_IN_CODE)
    text = config.get_text_config()
    # Older configs leave the layers' types for transformers to work out.
    check_decoder({"model_type": model_type, "layer_types": getattr(text, "layer_types", None)})
    if text.vocab_size != checkpoint.architecture.vocab_size:
        raise ModelError(f"transformers gives this model {text.vocab_size} tokens; set vocab_size in config.json")

    rope = getattr(text, "rope_parameters", None) or {}
    if "long_factor" in rope and context_length > (trained := rope["original_max_position_embeddings"]):
        # transformers would choose by the longest row in the step, so one request could change another's keys.
        logger.warning("max_model_len is over %d, so even short texts use the model's long-context rope", trained)
        rope |= {name.replace("long_", "short_"): value for name, value in rope.items() if name.startswith("long_")}
    return config


def _map_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Maps the file many times, so that each part leaves memory as soon as its tensors have been converted."""
    most_bytes = max(LEAST_MAPPED_BYTES, file.stat().st_size // MOST_MAPPINGS_OF_A_FILE)
    try:
        mapping, mapped_bytes = safe_open(file, "pt"), 0
        for name in mapping.keys():  # noqa: SIM118  # It is not a dict.
            if name.endswith(DERIVED_TENSORS):
                continue
            if mapped_bytes > most_bytes:
                mapping, mapped_bytes = safe_open(file, "pt"), 0
            tensor: Tensor = mapping.get_tensor(name)
            if name.endswith("weight"):
                check_unquantised(name, tensor)
            mapped_bytes += tensor.nbytes
            yield name, tensor if tensor.ndim > 1 else tensor.clone()  # A norm would keep its whole part mapped.
    except SafetensorError as error:
        raise ModelError(f"{file} is damaged or cut short: {error}") from None


def _check_report(report: dict[str, Any]) -> None:
    """transformers would only warn, and fill the gaps with random weights."""
    if report["missing_keys"]:
        raise ModelError(f"the checkpoint lacks the tensor {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise ModelError(f"the tensor {name} is {list(stored)}, but config.json implies {list(implied)}")
    if report["unexpected_keys"]:
        raise ModelError(f"the checkpoint holds the tensor {min(report['unexpected_keys'])}, which its network lacks")


def _restore_constants(network: Any) -> None:
    """A network built in 16 bits has rounded constants, such as Gemma's embedding scale. Takes float32's instead."""

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(without_memory):
        twin = type(network)._from_config(network.config, dtype=torch.float32)
    stored = twin.state_dict().keys()
    for path, constant in twin.named_buffers():
        if path not in stored:
            owner, _, name = path.rpartition(".")
            setattr(network.get_submodule(owner), name, constant)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the progress bar, and the warnings that `_check_report` turns into errors."""
    verbosity, had_bar = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bar:
            transformers_logging.enable_progress_bar()
