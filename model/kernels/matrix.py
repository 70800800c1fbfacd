"""A matrix packed in the order in which the kernels read it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels import layout
from model.kernels.layout import PANEL, STRIP
from model.kernels.machine import Machine
from model.kernels.memory import Arena
from model.kernels.rounding import BLOCK, INT4, find_balance

BLOCK_BYTES = {torch.int8: BLOCK + 2, INT4: BLOCK // 2 + 2}  # of one output, with its scale


class PackedMatrix(nn.Module):
    """`weight` is [outputs, inputs]. A gated matrix stacks the gate rows on the value rows, and multiplies the two."""

    def __init__(
        self,
        machine: Machine,
        arena: Arena,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        is_gated: bool,
        is_blank: bool = False,
    ) -> None:
        """With `is_blank`, the caller fills the matrix, by `quantise` or from a saved copy of its `contents`."""
        super().__init__()
        self.dtype, self._machine = dtype, machine
        outputs, inputs = len(weight) // (2 if is_gated else 1), weight.shape[1]
        if dtype in BLOCK_BYTES:
            rows = -(-outputs // (PANEL if is_gated else STRIP)) * STRIP
            panels = arena.take(rows * -(-inputs // BLOCK) * BLOCK_BYTES[dtype])
        else:
            panels = _pack_floats(_in_strips(weight, is_gated).unflatten(0, (-1, PANEL)), dtype, arena)
        # The layout holds raw pointers, so these attributes keep their tensors alive.
        self._bias = None if bias is None else _in_strips(bias[:, None].float(), is_gated).contiguous()
        self._centres, self._gains = torch.zeros(inputs), torch.ones(inputs)
        self.contents = panels, self._centres, self._gains
        self._layout = layout.Matrix(
            panels=panels.data_ptr(),
            bias=None if self._bias is None else self._bias.data_ptr(),
            format=layout.FORMATS[dtype],
            inputs=inputs,
            outputs=outputs,
            is_gated=is_gated,
        )
        if dtype in BLOCK_BYTES and not is_blank:
            self.quantise(weight)

    def describe(self) -> layout.Matrix:
        """Call it again after `contents` have changed."""
        self._layout.centres = self._centres.data_ptr() if self._centres.any() else None
        self._layout.gains = self._gains.data_ptr() if (self._gains != 1).any() else None
        return self._layout

    def quantise(self, weight: Tensor, gains: Tensor | None = None, is_rough: bool = False) -> None:
        """`is_rough` skips int4's search for each block's best scale, which takes most of the time."""
        balance = find_balance(weight) if self.dtype == torch.int8 else None
        self._centres[:], self._gains[:] = balance or (0, 1 if gains is None else gains)
        source = (weight if weight.dtype in layout.FORMATS else weight.float()).contiguous()
        self._machine.pack(self.describe(), layout.Table(source.data_ptr(), layout.FORMATS[source.dtype]), is_rough)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.float().reshape(inputs.shape[:-1].numel(), self._layout.inputs).contiguous()
        outputs = rows.new_empty((*inputs.shape[:-1], self._layout.outputs))
        self._machine.multiply(self._layout, rows.data_ptr(), outputs.data_ptr(), len(rows))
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
