"""A matrix packed in the order in which the kernels read it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels import layout
from model.kernels.layout import PANEL, STRIP
from model.kernels.machine import Machine
from model.kernels.memory import Arena
from model.kernels.rounding import BLOCK, find_balance

BLOCK_BYTES = BLOCK + 2  # of one output, with its scale


class PackedMatrix(nn.Module):
    """`weight` is [outputs, inputs]. A gated matrix stacks the gate rows on the value rows, and multiplies the two."""

    def __init__(
        self, machine: Machine, arena: Arena, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, is_gated: bool
    ) -> None:
        super().__init__()
        self.dtype, self._machine = dtype, machine
        outputs, inputs = len(weight) // (2 if is_gated else 1), weight.shape[1]
        balance = find_balance(weight) if dtype == torch.int8 else None
        if dtype == torch.int8:
            rows = -(-outputs // (PANEL if is_gated else STRIP)) * STRIP
            panels = arena.take(rows * -(-inputs // BLOCK) * BLOCK_BYTES)
        else:
            panels = _pack_floats(_in_strips(weight, is_gated).unflatten(0, (-1, PANEL)), dtype, arena)
        # The layout holds raw pointers, so this list keeps their tensors alive.
        self._tensors = [
            panels,
            None if bias is None else _in_strips(bias[:, None].float(), is_gated).contiguous(),
            *(balance or (None, None)),
        ]
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in self._tensors]
        self.layout = layout.Matrix(*addresses, layout.FORMATS[dtype], inputs, outputs, is_gated)
        if dtype == torch.int8:
            source = (weight if weight.dtype in layout.FORMATS else weight.float()).contiguous()
            machine.pack(self.layout, layout.Table(source.data_ptr(), layout.FORMATS[source.dtype]))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.float().reshape(inputs.shape[:-1].numel(), self.layout.inputs).contiguous()
        outputs = rows.new_empty((*inputs.shape[:-1], self.layout.outputs))
        self._machine.multiply(self.layout, rows.data_ptr(), outputs.data_ptr(), len(rows))
        return outputs


def _in_strips(rows: Tensor, is_gated: bool) -> Tensor:
    if not is_gated:
        return _padded(rows, STRIP)
    return torch.stack([_padded(half, PANEL).unflatten(0, (-1, PANEL)) for half in rows.chunk(2)], 1).flatten(0, 2)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    missing = -len(rows) % multiple
    return F.pad(rows, (0, 0, 0, missing)) if missing else rows


def _pack_floats(panels: Tensor, dtype: torch.dtype, arena: Arena) -> Tensor:
    packed = arena.take(panels.numel() * dtype.itemsize).view(dtype).view(len(panels), -1, PANEL)
    return packed.copy_(panels.transpose(1, 2))
