"""Reads a GPT-2-style character model as nanoGPT leaves it, running no code from its files."""

import json
import pickle
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from model.errors import ModelError
from model.networks.architecture import read_architecture
from model.networks.network import Network
from model.networks.weights import DERIVED_TENSORS, stored_modules
from model.training.description import CHARACTER_MODEL_SETTINGS

# Added by torch.compile, by DistributedDataParallel and by nanoGPT itself.
NAME_PREFIXES = ("_orig_mod", "module", "transformer")


class PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def read_characters(path: Path) -> str:
    """Reads the characters, in id order, from nanoGPT's meta.pkl or a .json file."""
    with path.open("rb") as file:
        try:
            content = json.load(file) if path.suffix.lower() == ".json" else PlainDataUnpickler(file).load()
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ModelError(f"{path} is neither a plain meta.pkl nor a .json list of characters: {error}") from None
    characters = _in_id_order(content)
    if not characters:
        raise ModelError(f"{path} must hold a list of characters, or `itos` or `stoi` with ids that count up from 0")
    for token, character in enumerate(characters):
        if not isinstance(character, str) or len(character) != 1 or "\ud800" <= character <= "\udfff":
            raise ModelError(f"{path} gives token {token} as {character!r}, which is not one character")
    [(commonest, count)] = Counter(characters).most_common(1)
    if count > 1:
        raise ModelError(f"{path} lists {commonest!r} more than once")
    return "".join(characters)


def _in_id_order(content: object) -> list[Any] | None:
    if isinstance(content, dict) and "itos" in content:
        content = content["itos"]
    elif isinstance(content, dict) and isinstance(content.get("stoi"), dict):
        content = {str(token): character for character, token in content["stoi"].items()}
    if isinstance(content, dict):
        by_id = {str(token): character for token, character in content.items()}  # JSON's keys are strings
        ids = [str(token) for token in range(len(content))]
        return [by_id[token] for token in ids] if by_id.keys() == set(ids) else None
    return list(content) if isinstance(content, str | list | tuple) else None


def read_nanogpt(path: Path, heads: int | None, activation: str) -> tuple[dict[str, Any], Network]:
    """The config and the network. The tensors' shapes give every size but the number of heads."""
    tensors, saved_heads = _read_checkpoint(path)
    if saved_heads is not None and heads not in (None, saved_heads):
        raise ModelError(f"{path} was trained with {saved_heads} heads, not {heads}; leave out --heads")
    heads = saved_heads or heads
    if heads is None:
        raise ModelError(f"{path} does not say how many attention heads the model has; pass --heads")
    config = _config(tensors, heads, activation)
    network = Network(read_architecture(config))
    _fill(network, tensors)
    return config, network


def _read_checkpoint(path: Path) -> tuple[dict[str, Tensor], int | None]:
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # torch's own message suggests turning the protection off
            raise ModelError(
                f"{path} is damaged, is not a PyTorch checkpoint, or holds objects that only running its code could "
                "load; save the weights alone, with torch.save(model.state_dict(), path)"
            ) from None
    state = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise ModelError(f"{path} holds neither a state dict nor a nanoGPT checkpoint with one under 'model'")
    sizes = content.get("model_args")
    tensors = {_bare(str(name)): tensor for name, tensor in state.items() if not str(name).endswith(DERIVED_TENSORS)}
    return tensors, sizes.get("n_head") if isinstance(sizes, dict) else None


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in NAME_PREFIXES)


def _config(tensors: Mapping[str, Tensor], heads: int, activation: str) -> dict[str, Any]:
    embedding = _matrix(tensors, "wte.weight")
    vocab_size, width = embedding.shape
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise ModelError(f"the model's width, {width}, cannot be divided among {heads} heads")
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": vocab_size,
        "n_positions": len(_matrix(tensors, "wpe.weight")),
        "n_layer": len({name.split(".")[1] for name in tensors if name.startswith("h.")}),
        "n_embd": width,
        "n_inner": len(_matrix(tensors, "h.0.mlp.c_fc.weight")),
        "n_head": heads,
        "activation_function": activation,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": torch.equal(tensors.get("lm_head.weight", embedding), embedding),
        **CHARACTER_MODEL_SETTINGS,
    }


@torch.no_grad()
def _fill(network: Network, tensors: Mapping[str, Tensor]) -> None:
    """nanoGPT uses GPT-2's tensor names but, unlike GPT-2, does not store its matrices transposed."""
    unread = {"lm_head.weight": tensors["wte.weight"], **tensors}
    for module, stored in stored_modules(network.architecture).items():
        for kind, parameter in network.get_submodule(module).named_parameters():
            name = _bare(f"{stored.names[0]}.{kind}")
            # With bias=False nanoGPT stores none, which is the same as zeros.
            tensor = unread.pop(name, torch.zeros_like(parameter) if kind == "bias" else None)
            if tensor is None:
                raise _not_nanogpt(f"it lacks the tensor {name}")
            if tensor.shape != parameter.shape:
                raise _not_nanogpt(f"{name} is {list(tensor.shape)}, not {list(parameter.shape)}")
            if not tensor.is_floating_point() or not tensor.isfinite().all():
                raise ModelError(f"the tensor {name} holds values that are not finite floating-point numbers")
            parameter.copy_(tensor)
    if unread:
        raise _not_nanogpt(f"it has the extra tensor {min(unread)}")


def _matrix(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in tensors or tensors[name].ndim != 2:
        raise _not_nanogpt(f"it lacks the matrix {name}")
    return tensors[name]


def _not_nanogpt(reason: str) -> ModelError:
    return ModelError(f"the checkpoint is not laid out as nanoGPT's GPT is: {reason}")
