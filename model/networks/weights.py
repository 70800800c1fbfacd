"""Moves weights between a checkpoint's tensors and a network's modules."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from model.checkpoint import Checkpoint
from model.errors import ModelError, UnsupportedModelError
from model.kernels.memory import reserve
from model.networks.architecture import OwnArchitecture
from model.networks.linear import activation_dtype, build_linear
from model.networks.network import Network

# Constants that older checkpoints store beside the weights.
DERIVED_TENSORS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
# What most tensor names begin with, except in a checkpoint of the decoder without its head.
PREFIXES = {"gpt2": "transformer.", "llama": "model."}

LEAST_MAPPED_BYTES = 2**20
"""A larger tensor gets pages of its own. malloc would keep much of that memory after the tensor had been packed."""

BuildMatrix = Callable[[str, Tensor, Tensor | None], nn.Module]
"""Builds a linear module from its name, its weight as stored, and its bias."""


class Stored(NamedTuple):
    """Where a checkpoint keeps one module's weight and bias."""

    names: tuple[str, ...]  # several are fused into one matrix, in this order
    rows: tuple[int, ...] = ()  # the number of rows in each part, if there are several
    transposed: bool = False


def stored_modules(shape: OwnArchitecture) -> dict[str, Stored]:
    """Every module that has parameters, by its name in `Network`."""
    if shape.family == "gpt2":
        outer, blocks = {"embedding": "wte", "position_embedding": "wpe", "norm": "ln_f"}, "h"
        matrices = {"qkv": "attn.c_attn", "output": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
        block = {"attention_norm": Stored(("ln_1",)), "mlp_norm": Stored(("ln_2",))}
        block |= {own: Stored((name,), transposed=True) for own, name in matrices.items()}
    else:
        outer, blocks = {"embedding": "embed_tokens", "norm": "norm"}, "layers"
        query_rows, kv_rows = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        block = {
            "attention_norm": Stored(("input_layernorm",)),
            "qkv": Stored(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), (query_rows, kv_rows, kv_rows)),
            "output": Stored(("self_attn.o_proj",)),
            "mlp_norm": Stored(("post_attention_layernorm",)),
            "gate_up": Stored(("mlp.gate_proj", "mlp.up_proj"), (shape.mlp_width, shape.mlp_width)),
            "down": Stored(("mlp.down_proj",)),
        }
        if shape.qk_norm:
            block |= {"query_norm": Stored(("self_attn.q_norm",)), "key_norm": Stored(("self_attn.k_norm",))}

    prefix = PREFIXES[shape.family]
    modules = {"head": Stored(("lm_head",))} | {own: Stored((prefix + name,)) for own, name in outer.items()}
    for layer in range(shape.layers):
        for own, stored in block.items():
            names = tuple(f"{prefix}{blocks}.{layer}.{name}" for name in stored.names)
            modules[f"blocks.{layer}.{own}"] = stored._replace(names=names)
    return modules


class StoredTensors:
    def __init__(self, files: list[Path], prefix: str) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        self._prefix = prefix
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.keys()
            except SafetensorError as error:
                raise ModelError(f"{file} is damaged or cut short: {error}") from None
            self._places |= {name.removeprefix(prefix): (file, name) for name in names}
        self.unread = {name for _, name in self._places.values() if not name.endswith(DERIVED_TENSORS)}

    def __contains__(self, name: str) -> bool:
        return name.removeprefix(self._prefix) in self._places

    def read(self, stored: Stored, kind: str, shape: torch.Size) -> Tensor:
        parts = [self._read_one(f"{name}.{kind}") for name in stored.names]
        parts = [part.T if stored.transposed and part.ndim == 2 else part for part in parts]
        for name, part, rows in zip(stored.names, parts, stored.rows or shape[:1], strict=True):
            if part.shape != (rows, *shape[1:]):
                raise ModelError(
                    f"the tensor {name}.{kind} is {list(part.shape)}, but config.json implies {[rows, *shape[1:]]}"
                )
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        if (size := shape.numel() * dtype.itemsize) < LEAST_MAPPED_BYTES:
            return torch.cat(parts).contiguous()
        return torch.cat(parts, out=reserve(size).view(dtype).view(shape))

    def _read_one(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        file, name = self._places[name.removeprefix(self._prefix)]
        self.unread.discard(name)
        # Opened anew each time, so that the file's pages do not stay mapped beside the packed copy.
        with safe_open(file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        check_unquantised(name, tensor)
        return tensor


def check_unquantised(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise UnsupportedModelError(f"the tensor {name} is quantised ({tensor.dtype}), which Bridle does not implement")


class SkipInitialisers(TorchFunctionMode):
    """Skips random initialisation, which imports torch's compiler and takes seconds even on the meta device."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return None if getattr(func, "__module__", None) == nn.init.__name__ else func(*args, **kwargs or {})


def load_network(checkpoint: Checkpoint, precision: str, device: torch.device) -> Network:
    """The network on torch's operators, with its matrices fused and packed for inference."""
    dtype = activation_dtype(precision, device)
    return read_network(
        checkpoint, dtype, device, lambda _, weight, bias: build_linear(weight.to(dtype), bias, precision)
    )


def read_network(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, build: BuildMatrix) -> Network:
    """Reads one module at a time, so that only one is ever held unpacked."""
    shape = checkpoint.architecture
    if not isinstance(shape, OwnArchitecture):
        raise ModelError("Bridle has no network of its own for this model, so only transformers can run it")
    with torch.device("meta"), SkipInitialisers():
        network = Network(shape)
    _check_heads(shape)
    tensors, modules = find_tensors(checkpoint, shape)
    for name, stored in modules.items():
        module = network.get_submodule(name)
        # Matrices keep their stored type to save memory. An embedding is only indexed, and `build` converts the rest.
        values = {
            kind: tensors.read(stored, kind, parameter.shape).to(device, dtype if parameter.ndim == 1 else None)
            for kind, parameter in module.named_parameters()
        }
        if isinstance(module, nn.Linear):
            network.set_submodule(name, build(name, values["weight"], values.get("bias")))
        else:
            module.load_state_dict(values, assign=True)
    if tensors.unread:
        raise ModelError(f"the checkpoint holds the tensor {min(tensors.unread)}, which Bridle does not implement")
    return network.requires_grad_(False).eval()


def find_tensors(checkpoint: Checkpoint, shape: OwnArchitecture) -> tuple[StoredTensors, dict[str, Stored]]:
    tensors = StoredTensors(checkpoint.weight_files(), PREFIXES[shape.family])
    modules = stored_modules(shape)
    if shape.tied_embeddings:  # Either name may hold the shared matrix.
        if "lm_head.weight" not in tensors:
            modules["head"] = modules["embedding"]
        elif f"{modules['embedding'].names[0]}.weight" not in tensors:
            modules["embedding"] = modules["head"]
    return tensors, modules


def _check_heads(shape: OwnArchitecture) -> None:
    """Refuses impossible head settings, which checking the tensors' shapes against config.json would miss."""
    if shape.heads % shape.kv_heads:
        raise ModelError(f"config.json has {shape.heads} heads, which {shape.kv_heads} key heads cannot share evenly")
    if shape.family == "gpt2" and shape.width % shape.heads:
        raise ModelError(f"config.json has {shape.heads} heads, which do not divide the width of {shape.width}")
    if shape.rope is not None and shape.head_size % 2:
        raise ModelError(f"config.json has heads of size {shape.head_size}, and rotary embeddings need an even size")


def checkpoint_tensors(network: Network) -> dict[str, Tensor]:
    """An unpacked network's weights, under the names that transformers and `load_network` read."""
    tensors = {}
    for name, stored in stored_modules(network.architecture).items():
        if name == "head" and network.architecture.tied_embeddings:
            continue
        for kind, parameter in network.get_submodule(name).named_parameters():
            parts = parameter.detach().cpu().split(list(stored.rows) or len(parameter))
            for part_name, part in zip(stored.names, parts, strict=True):
                oriented = part.T if stored.transposed and part.ndim == 2 else part
                tensors[f"{part_name}.{kind}"] = oriented.clone(memory_format=torch.contiguous_format)
    return tensors
