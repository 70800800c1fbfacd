"""int8 quantisation in torch. It is the reference for pack.h, which rounds weights, and int8.h, which rounds inputs.

Each block of 32 values goes through a Hadamard transform, which spreads an outlier over the block and leaves dot
products as they were, and then gets its own scale.

Without VNNI, the kernel adds up a block's products in two 16-bit sums, one for values 0, 1, 4, 5... and one for values
2, 3, 6, 7... The scale keeps the Euclidean norm of each half at most NORM. Rounding 16 values adds at most 2 to a norm,
so by Cauchy-Schwarz no sum exceeds 181 * 181 = 32,761, which fits in 16 bits.

The CPU's multiply instruction also adds each two neighbouring products, and saturates at 16 bits. Weights are stored
as 1..255, so the scale also keeps the sum of two neighbouring rounded inputs within 128.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]  # torch's stubs lack it.
BLOCK = 32
NORM, LIMIT = 179, 127
LEAST_SCALE = 1e-30
FLAT_SHARE, LEAST_GAIN = 1 / 4, 2**-10


class Balance(NamedTuple):
    """Rewrites x @ W.T as (x * gains) @ ((W - centres) / gains).T + x @ centres. Both are [inputs]."""

    centres: Tensor
    gains: Tensor

    def apply(self, weight: Tensor) -> Tensor:
        return (weight - self.centres).div_(self.gains)


def find_balance(weight: Tensor) -> Balance | None:
    """Centres and rescales the columns that hardly vary. Returns None if there are none.

    Such a column tends to get huge inputs, as in GPT-2's head, and they would magnify its rounding errors.
    """
    lows, highs = weight.amin(0).float(), weight.amax(0).float()
    spreads = (highs - lows) / (highs - lows).median()
    is_flat = spreads < FLAT_SHARE
    if not is_flat.any():
        return None
    return Balance(torch.where(is_flat, (lows + highs) / 2, 0), torch.where(is_flat, spreads.clamp_min(LEAST_GAIN), 1))


def round_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns integers [outputs, blocks, BLOCK] and their scales [outputs, blocks, 1], which are exact in bfloat16."""
    blocks = _transform(weight).div_(BLOCK)
    # Round each scale up to a bfloat16 value. Rounding down could let a sum overflow.
    scales = ((_least_scales(blocks).view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)
    return blocks.div_(scales).round_(), scales


def round_inputs(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns integers [..., blocks, BLOCK] and their scales [..., blocks, 1]."""
    blocks = _transform(inputs)
    pairs = (blocks[..., ::2] + blocks[..., 1::2]).abs().amax(-1, keepdim=True)
    scales = torch.maximum(_least_scales(blocks), pairs / LIMIT)
    return blocks.div_(scales).round_(), scales


def _transform(rows: Tensor) -> Tensor:
    if missing := -rows.shape[-1] % BLOCK:
        rows = F.pad(rows, (0, missing))
    blocks: Tensor = rows.float().unflatten(-1, (-1, BLOCK))
    for gap in (1, 2, 4, 8, 16):  # in the kernel's order, so that both round alike
        low, high = blocks.unflatten(-1, (-1, 2, gap)).unbind(-2)
        blocks = torch.stack((low + high, low - high), -2).flatten(-3)
    return blocks


def _least_scales(blocks: Tensor) -> Tensor:
    squares = blocks.square()
    halves = squares @ _halves()
    norms, peaks = torch.maximum(halves[..., :1], halves[..., 1:]).sqrt_(), squares.amax(-1, keepdim=True).sqrt_()
    return torch.maximum(norms / NORM, peaks / LIMIT).clamp_min_(LEAST_SCALE)


@cache
def _halves() -> Tensor:
    return torch.tensor([[float(at // 2 % 2 == half) for half in range(2)] for at in range(BLOCK)])
