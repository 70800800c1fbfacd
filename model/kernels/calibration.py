"""Finds which inputs of each matrix are large, so that 4-bit rounding can spare the weights that they meet.

A block's rounding error falls evenly on its weights, and costs most where the inputs are largest. Dividing an input by
the root of its usual size, and multiplying its weights by the same, makes the block's total cost least.
"""

import random
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model.networks.architecture import Architecture
from model.scheduling.batch import Batch, Chunk, pages_for

ROWS, LENGTH = 8, 64
PAGES = ROWS * pages_for(LENGTH)
DAMPING, LEAST_GAIN = 1 / 4, 1 / 16


def write_sample(next_logits: Callable[[Batch, list[int]], Tensor], shape: Architecture) -> None:
    """Has the model write a few texts, which need no corpus and suit whatever languages it knows."""
    rng, rows, row_pages = random.Random(0), list(range(ROWS)), pages_for(LENGTH)
    tokens = [row * shape.vocab_size // ROWS for row in rows]
    for position in range(min(LENGTH, shape.context_length)):
        chunks = [Chunk([tokens[row]], position, tuple(range(row, ROWS * row_pages, ROWS)), True) for row in rows]
        logits = next_logits(Batch(chunks), rows).numpy().astype(np.float64)
        totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
        tokens = [int((each < rng.random() * each[-1]).sum()) for each in totals]


def gains_for(squares: NDArray[np.float32]) -> NDArray[np.float32]:
    """`squares` has the sum of each input's squares. Every step here is rounded exactly, and so alike on any CPU."""
    usual = np.median(squares)
    if not 0 < usual < np.inf:
        return np.ones_like(squares)
    # The sample is small, so an input that it left quiet is not trusted to stay so.
    shares = np.minimum(squares, usual / LEAST_GAIN**4) / usual + DAMPING
    return np.asarray(1 / np.sqrt(np.sqrt(shares)), np.float32).clip(LEAST_GAIN)
