"""The tokens that may come next, with their scores. From a shortlist, each answer is proved to be the whole row's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from decoding.arrays import Ids, Scores
from decoding.mask import Masked, apply_mask
from decoding.nucleus import MASS_TOLERANCE, draw, likeliest, nucleus, speeds, weights_of
from decoding.shortlist import Omitted
from decoding.spec import Options

MARGIN = 1e-4  # for rounding, in any comparison with a bound
LEAST_SPEED = 1e-25  # Below this, a bound on speeds may have been rounded to nothing.


class TooShortError(Exception):
    """The decision depends on tokens that were left out of a shortlist."""


@dataclass(frozen=True)
class Candidates:
    """A whole row."""

    scores: Scores

    def without(self, masked: Sequence[Masked]) -> "Candidates":
        return Candidates(apply_mask(self.scores, masked)) if any(map(len, masked)) else self

    def best(self, count: int, within: float = np.inf) -> dict[int, float]:
        """Up to `count` tokens and their scores, best first, that lie `within` this much of the best."""
        ids = likeliest(self.scores, count)
        return _near_the_best(ids, self.scores[ids], within)

    def draw(self, options: Options, key: int) -> int | None:
        if self.scores.max() == -np.inf:
            return None
        return draw(*nucleus(self.scores, options.temperature, options.top_k, options.top_p, options.min_p), key)


@dataclass(frozen=True)
class Shortlisted(Candidates):
    """Masks and penalties only lower scores, so the bounds on the omitted tokens still hold after them."""

    ids: Ids
    omitted: Omitted
    lowered: int = 0  # the most omitted tokens that may be masked or penalised
    _draws: dict[int, int] = field(default_factory=dict)  # top-k's, by key, while the scores stay the same

    def without(self, masked: Sequence[Masked]) -> "Shortlisted":
        count = sum(map(len, masked))
        if not count:
            return self
        flags = np.zeros(self.omitted.size, bool)
        for each in masked:
            flags[each] = True
        is_masked = flags[self.ids]
        if not is_masked.any():
            return Shortlisted(self.scores, self.ids, self.omitted, self.lowered + count, self._draws)
        scores = np.where(is_masked, np.float32(-np.inf), self.scores)
        return replace(self, scores=scores, lowered=self.lowered + count, _draws={})

    def best(self, count: int, within: float = np.inf) -> dict[int, float]:
        order = np.argsort(-self.scores, kind="stable")[:count]
        scores = self.scores[order]
        least = max(float(scores[-1]) if len(order) == count else -np.inf, float(scores[0]) - within)
        if not least > self.omitted.floor:
            raise TooShortError
        return _near_the_best(self.ids[order], scores, within)

    def draw(self, options: Options, key: int) -> int:
        if key in self._draws:
            return self._draws[key]
        is_clear = self.scores > self.omitted.floor
        clear = np.count_nonzero(is_clear)
        if not clear:
            raise TooShortError
        if not options.is_greedy and not 0 < options.top_k <= clear:
            return self._draw_within_bounds(is_clear, options, key)
        places, weights = nucleus(self.scores, options.temperature, options.top_k, options.top_p, options.min_p)
        self._draws[key] = draw(self.ids[places], weights, key)
        return self._draws[key]

    def _draw_within_bounds(self, is_clear: np.ndarray, options: Options, key: int) -> int:
        """Races every token that may be in the nucleus. The winner must surely be in it, and outrun the omitted."""
        omitted, best = self.omitted, self.scores.max()
        weights = weights_of(self.scores, best, options.temperature)
        floor = float(weights_of(np.array([omitted.floor], np.float32), best, options.temperature)[0])
        rescale = np.exp(min((omitted.peak - float(best)) / options.temperature, 500))
        surely = is_clear.copy() if options.top_k else np.ones(len(weights), bool)
        maybe = np.ones(len(weights), bool)
        is_closed = floor * (1 + MARGIN) < options.min_p  # No token at or below the floor is in the nucleus.
        if options.top_p < 1:
            order = np.argsort(-weights, kind="stable")
            heavier = np.empty(len(weights))
            heavier[order] = weights[order].cumsum(dtype=np.float64) - weights[order]
            clear, listed = weights[is_clear].sum(dtype=np.float64), weights.sum(dtype=np.float64)
            least = clear if options.top_k else listed + max(omitted.least_weight * rescale - self.lowered * floor, 0)
            most = listed + min((omitted.most_weight + 1e-9) * rescale, omitted.size * floor)
            most = min(most, clear + (options.top_k - is_clear.sum()) * floor) if options.top_k else most
            share = options.top_p - MASS_TOLERANCE
            surely = is_clear & (heavier <= max(share * least * (1 - MARGIN), 0))
            is_closed = is_closed or clear > share * most * (1 + MARGIN)
            maybe = np.where(is_clear, heavier <= max(share * most * (1 + MARGIN), 0), not is_closed)
        racing = np.flatnonzero(maybe & (weights > 0) & (weights >= options.min_p))
        raced = speeds(self.ids[racing], weights[racing], key)
        winner = racing[raced.argmax()]
        fastest = max(omitted.most_speed, LEAST_SPEED) * rescale if key == omitted.key else np.inf
        if not surely[winner] or not (is_closed or floor == 0 or raced.max() > fastest * (1 + 10 * MARGIN)):
            raise TooShortError
        return int(self.ids[winner])


def _near_the_best(ids: Ids, scores: Scores, within: float) -> dict[int, float]:
    listed = scores.tolist()
    return {id_: score for id_, score in zip(ids.tolist(), listed, strict=True) if score >= listed[0] - within}
