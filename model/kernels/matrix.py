"""A matrix packed in the order in which the kernels read it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels import layout
from model.kernels.layout import PANEL, STRIP
from model.kernels.machine import Machine
from model.kernels.memory import Arena
from model.kernels.rounding import BLOCK, Balance, find_balance, round_weights

WEIGHT_BLOCK_BYTES = PANEL * (BLOCK + 2)
PACKED_AT_ONCE = 2**17  # a number of weights that fits in the CPU's cache


class PackedMatrix(nn.Module):
    """`weight` is [outputs, inputs]. A gated matrix stacks the gate rows on the value rows, and multiplies the two."""

    def __init__(
        self, machine: Machine, arena: Arena, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, is_gated: bool
    ) -> None:
        super().__init__()
        self.dtype, self._machine = dtype, machine
        outputs, inputs = len(weight) // (2 if is_gated else 1), weight.shape[1]
        panels = _in_strips(weight, is_gated).unflatten(0, (-1, PANEL))
        balance = find_balance(weight) if dtype == torch.int8 else None
        # The layout holds raw pointers, so this list keeps their tensors alive.
        self._tensors = [
            _pack_int8(panels, balance, arena) if dtype == torch.int8 else _pack_floats(panels, dtype, arena),
            None if bias is None else _in_strips(bias[:, None].float(), is_gated).contiguous(),
            *(balance or (None, None)),
        ]
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in self._tensors]
        self.layout = layout.Matrix(*addresses, layout.FORMATS[dtype], inputs, outputs, is_gated)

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


def _pack_int8(panels: Tensor, balance: Balance | None, arena: Arena) -> Tensor:
    count, _, inputs = panels.shape
    blocks = -(-inputs // BLOCK)
    packed = arena.take(count * blocks * WEIGHT_BLOCK_BYTES).view(count, blocks, WEIGHT_BLOCK_BYTES)
    at_once = max(1, PACKED_AT_ONCE // (PANEL * inputs))
    for source, target in zip(panels.split(at_once), packed.split(at_once), strict=True):
        _fill_blocks(balance.apply(source.float()) if balance else source, target)
    return packed


def _fill_blocks(panels: Tensor, packed: Tensor) -> None:
    """Quantises `panels` into `packed`, laid out as `WeightBlock` in int8.h."""
    values, scales = round_weights(panels)  # [panels, PANEL, blocks, BLOCK or 1]
    quads = values.add_(128).to(torch.int32).to(torch.uint8).view(torch.int32)
    packed[..., : PANEL * BLOCK].view(torch.int32).unflatten(-1, (-1, PANEL)).copy_(quads.permute(0, 2, 3, 1))
    paired_scales = scales[..., 0].unflatten(1, (2, -1)).permute(0, 3, 2, 1)
    packed[..., PANEL * BLOCK :].view(torch.bfloat16).unflatten(-1, (-1, 2)).copy_(paired_scales)
