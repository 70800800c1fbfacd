"""Moves a network's weights to their device and precision, one module at a time, so that memory holds one copy."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

BuildLinear = Callable[[Tensor, Tensor | None], nn.Module]


class TiedHead(nn.Module):
    """Reads the embedding where it lies, since packing would copy it. oneDNN does that twice as fast as `F.linear`."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return outputs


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
            packed.weight = torch.empty(0)  # Some networks read its dtype.
            network.set_submodule(name, packed)
        elif torch.backends.mkldnn.is_available():
            network.set_submodule(name, TiedHead(linear))


def move_weights(network: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Only widens, because a network loaded in 16 bits keeps some tensors in float32 on purpose."""
    places = defaultdict(list)  # A tied tensor has several.
    for module in network.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            places[id(tensor)].append((module, name))
    for owners in places.values():
        tensor = getattr(*owners[0])
        moved = tensor.data.to(device, dtype if dtype == torch.float32 and tensor.is_floating_point() else None)
        moved = nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved
        for module, name in owners:
            setattr(module, name, moved)
