"""Temperature, top-k, top-p and min-p on one row of masked logits, and the draw."""

import hashlib
import threading
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from decoding.arrays import Ids, Scores

MASS_TOLERANCE = 1e-6
"""Mass within this of `top_p` counts as reaching it."""

# float32 cannot divide by less or more, and the result has long stopped changing.
COLDEST, HOTTEST = 1e-30, 1e30
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = [  # SplitMix64's shifts and factors, as arrays so that no call has to convert them
    (np.array(30, "u8"), np.array(0xBF58476D1CE4E5B9, "u8")),
    (np.array(27, "u8"), np.array(0x94D049BB133111EB, "u8")),
]
_MOST_SORTED = 256
_LEAST_GROUPS = 1024
_BUCKET_SHIFT = 18  # A positive float's bits rise with it; the top 14 make 32 buckets for each doubling.


class LogitsError(ValueError):
    pass


def check_logits(logits: Scores) -> None:
    if not np.isfinite(logits.max()):
        raise LogitsError("the logits hold NaN or infinity")


def nucleus(
    legal: Scores, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> tuple[Ids, Scores]:
    """The tokens that may be drawn, and their weights, of which the largest is 1. Ties go to the lowest id."""
    if temperature < COLDEST or top_p == 0:
        return np.array([legal.argmax()]), np.ones(1, np.float32)
    ids = likeliest(legal, top_k) if 0 < top_k < len(legal) else None
    scores = legal if ids is None else legal[ids]
    weights = weights_of(scores, scores.max(), temperature)
    kept = _top_p(weights, top_p) if top_p < 1 else np.flatnonzero(weights > 0)
    if min_p:
        kept = kept[weights[kept] >= min_p]
    return kept if ids is None else ids[kept], weights[kept]


def weights_of(scores: Scores, best: float | np.float32, temperature: float) -> Scores:
    weights = scores - np.float32(best)
    if temperature != 1:
        with np.errstate(over="ignore"):
            weights /= np.float32(min(temperature, HOTTEST))
    np.exp(weights, out=weights)
    return weights


def floor_of(scores: Scores, count: int) -> float:
    """A score that at least `count` tokens reach, and few others. The best of each of many groups show it."""
    groups = max(_LEAST_GROUPS, 4 * count)
    best = scores if len(scores) < 2 * groups else scores[: len(scores) // groups * groups].reshape(-1, groups).max(0)
    return float(np.partition(best, -count)[-count]) if count < len(best) else -np.inf


def likeliest(scores: Scores, count: int) -> Ids:
    """Up to `count` unmasked tokens, best first."""
    if len(scores) <= _MOST_SORTED:
        best = (-scores).argsort(kind="stable")[:count]
        return best[scores[best] > -np.inf]
    floor = floor_of(scores, count)
    ids = np.flatnonzero(scores >= floor if floor > -np.inf else scores > floor)
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def _top_p(weights: Scores, top_p: float) -> Ids:
    """The smallest set of heaviest tokens that reaches the mass. Only those about at its border are sorted."""
    total = float(weights.sum(dtype=np.float64))
    wanted = (top_p - MASS_TOLERANCE) * total
    # All the tokens below this weight together are lighter than what the nucleus leaves out.
    border = (weights >= (1 - top_p) * total / len(weights)).nonzero()[0]
    inside = border[:0]
    if len(border) > _MOST_SORTED:
        candidates = weights[border]
        depth = (np.float32(1).view(np.int32) - candidates.view(np.int32)) >> _BUCKET_SHIFT  # 0 is the heaviest
        mass = np.bincount(depth, candidates).cumsum()
        last = min(int(mass.searchsorted(wanted)), len(mass) - 1)
        inside, border = border[depth < last], border[depth == last]
        wanted -= mass[last - 1] if last else 0
    border = border[(-weights[border]).argsort(kind="stable")]
    count = weights[border].cumsum(dtype=np.float64).searchsorted(wanted) + 1
    return np.concatenate((inside, border[:count]))


def draw(ids: Ids, weights: Scores, key: int) -> int:
    """A race of exponential clocks, one for each token id.

    A token's clock does not depend on the other tokens, so rounding in the logits seldom changes the winner.
    """
    return int(ids[0] if len(ids) == 1 else ids[speeds(ids, weights, key).argmax()])


def speeds(ids: Ids, weights: Scores, key: int) -> NDArray[np.float64]:
    """The fastest token wins the race."""
    bits = ids.astype(np.uint64) * _GOLDEN + key
    _mix(bits, np.empty_like(bits))
    uniform: NDArray[np.float64] = (((bits ^ (bits >> 31)) >> 12).view(np.int64) + 0.5) * 2.0**-52
    return weights / -np.log(uniform)


def highest_speeds(weights: Scores, key: int) -> Scores:
    """For a whole vocabulary, a bound on each token's speed that is tight for the fastest. It takes no logarithm."""
    counters, bits, spare = _buffers(len(weights), threading.get_ident())
    _mix(np.add(counters, np.uint64(key), out=bits), spare)
    bits >>= np.uint64(33)
    below_one = np.subtract(2**31 - 1, bits.view(np.int64), out=bits.view(np.int64)).astype(np.float32)
    below_one *= np.float32(2**-31)
    below_one += np.float32(1e-30)
    np.divide(weights, below_one, out=below_one)  # -log(u) is at least 1 - u.
    return below_one


def _mix(bits: NDArray[np.uint64], spare: NDArray[np.uint64]) -> None:
    """SplitMix64, with the token id as the counter, short of its last step, which leaves the top 31 bits alone."""
    for shift, factor in _ROUNDS:
        bits ^= np.right_shift(bits, shift, spare)
        bits *= factor


@lru_cache(4)
def _buffers(size: int, thread: int) -> tuple[NDArray[np.uint64], ...]:
    """Kept for each thread, since getting this much memory anew takes longer than the arithmetic."""
    return np.arange(size, dtype=np.uint64) * _GOLDEN, np.empty(size, np.uint64), np.empty(size, np.uint64)


def key_of(seed: int, choice: int, position: int, rewinds: int) -> int:
    """All the randomness of one draw."""
    facts = seed, choice, position, rewinds, "draw"
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest())
