"""Packs a network's linear layers, one at a time, so that memory holds one copy of the weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from model.networks.linear import OneDnnLinear

BuildLinear = Callable[[Tensor, Tensor | None], nn.Module]


def drop_unused_parts(network: nn.Module, used: set[str]) -> None:
    """Such as the vision tower of a multimodal checkpoint."""
    parts = [name for name, module in network.named_modules() if isinstance(module, PreTrainedModel)]
    for part in reversed(parts):
        if part and not any(f"{name}.".startswith(f"{part}.") for name in used):
            network.set_submodule(part, nn.Identity())


def pack_linears(network: nn.Module, used: set[str], build: BuildLinear) -> None:
    """Leaves a linear module that is never called, since its parent reads its weight directly."""
    embedded = {id(module.weight) for module in network.modules() if isinstance(module, nn.Embedding)}
    for name in [name for name, module in network.named_modules() if type(module) is nn.Linear and name in used]:
        linear = network.get_submodule(name)
        assert isinstance(linear, nn.Linear)
        if id(linear.weight) not in embedded:
            packed = build(linear.weight.data, None if linear.bias is None else linear.bias.data.float())
            if not hasattr(packed, "weight"):
                packed.weight = torch.empty(0)  # Some networks read its dtype.
            network.set_submodule(name, packed)
        elif torch.backends.mkldnn.is_available():
            # Packing a tied head would copy the embedding. oneDNN reads it in place, twice as fast as `F.linear`.
            network.set_submodule(name, OneDnnLinear(linear.weight, linear.bias))
