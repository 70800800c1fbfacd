"""The few facts about a row of logits that settle a draw. A back end works them out where the logits are.

A draw is a race, which `decoding.sampling.nucleus` defines. A token's weight is exp((logit - peak) / temperature). Its
speed is that weight divided by a random number, which is a hash of the token's id and the draw's key.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_LIKELIEST = 384
LEADERS, RANKED_LEADERS = 8, 4
RANK_GAP = 1e-4  # Tokens whose logits are this close may rank on either side of each other.


class Question(NamedTuple):
    row: int
    likeliest: int  # how many of the highest logits to list, at least
    temperature: float = 0.0  # zero if those alone settle the draw
    key: int = 0
    ranks_leaders: bool = False


class Survey(NamedTuple):
    """The listed tokens are the likeliest, and the leaders, which are the fastest of the others."""

    ids: NDArray[np.int32]  # in ascending order
    logits: NDArray[np.float32]
    favourite: int  # the first token with the peak
    peak: float
    floor: float  # no token that is left out has a higher logit
    log_total: float | None  # the log-sum-exp of the whole row; only from a GPU
    # These need a temperature, and are about the tokens that are left out.
    weight: float  # of them all
    most_speed: float
    heavier: dict[int, tuple[float, float]]  # the least and most weight that ranks above each of the first leaders
