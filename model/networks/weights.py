"""Moves weights between a checkpoint's tensors and a network's modules."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.networks.architecture import Architecture, OwnArchitecture
from model.networks.gpt2 import Gpt2
from model.networks.linear import activation_dtype, build_linear
from model.networks.llama import Llama
from model.networks.network import Network, Stored

# Constants that older checkpoints store beside the weights.
DERIVED_TENSORS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")

BuildMatrix = Callable[[str, Tensor, Tensor | None], nn.Module]
"""Builds a linear module from its name, its weight as stored, and its bias."""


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
        return torch.cat(parts).contiguous()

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
        raise ModelError(f"the tensor {name} is quantised ({tensor.dtype}), which Bridle does not implement")


class SkipInitialisers(TorchFunctionMode):
    """Skips random initialisation, which imports torch's compiler and takes seconds even on the meta device."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return None if getattr(func, "__module__", None) == nn.init.__name__ else func(*args, **kwargs or {})


def build_network(architecture: Architecture) -> Network:
    if not isinstance(architecture, OwnArchitecture):
        raise ModelError("Bridle has no network of its own for this model, so only transformers can run it")
    return Gpt2(architecture) if architecture.family == "gpt2" else Llama(architecture)


def load_network(checkpoint: Checkpoint, precision: str, device: torch.device) -> Network:
    """The network on torch's operators, with its matrices fused and packed for inference."""
    dtype = activation_dtype(precision, device)
    return read_network(
        checkpoint, dtype, device, lambda _, weight, bias: build_linear(weight.to(dtype), bias, precision)
    )


def read_network(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, build: BuildMatrix) -> Network:
    """Reads one module at a time, so that only one is ever held unpacked."""
    with torch.device("meta"), SkipInitialisers():
        network = build_network(checkpoint.architecture)
    _check_heads(network.architecture)
    tensors = StoredTensors(checkpoint.weight_files(), network.checkpoint_prefix)
    modules = network.stored_modules()
    if network.architecture.tied_embeddings:  # Either name may hold the shared matrix.
        if "lm_head.weight" not in tensors:
            modules["head"] = modules["embedding"]
        elif f"{modules['embedding'].names[0]}.weight" not in tensors:
            modules["embedding"] = modules["head"]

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
    for name, stored in network.stored_modules().items():
        if name == "head" and network.architecture.tied_embeddings:
            continue
        for kind, parameter in network.get_submodule(name).named_parameters():
            parts = parameter.detach().cpu().split(list(stored.rows) or len(parameter))
            for part_name, part in zip(stored.names, parts, strict=True):
                oriented = part.T if stored.transposed and part.ndim == 2 else part
                tensors[f"{part_name}.{kind}"] = oriented.clone(memory_format=torch.contiguous_format)
    return tensors
