"""The array types of this package."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]
"""One value for each token of the vocabulary, or a row of them for each sequence."""

Ids = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]

Masked = Ids | Flags
"""Tokens that may not be chosen: either their ids, or a flag for each token of the vocabulary."""


def apply_mask(logits: Scores, masked: Iterable[Masked]) -> Scores:
    legal = logits.copy()
    for ids in masked:
        legal[ids] = -np.inf
    return legal
