"""The tokens that may come next, with their scores. From a shortlist, each answer is proved to be the whole row's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from decoding.arrays import Ids, Masked, Scores, apply_mask
from decoding.sampling.nucleus import MASS_TOLERANCE, draw, likeliest, nucleus, speeds, weights_of
from decoding.sampling.shortlist import Omitted
from decoding.spec import Options

MARGIN = 1e-4  # for rounding, in any comparison with a bound
LEAST_WEIGHT = 1e-46  # float32 rounds this to nothing.
LEAST_SPEED = 1e-25  # Below this, a bound on speeds may have been rounded to nothing.


class TooShortError(Exception):
    """The decision depends on tokens that were left out of a shortlist."""


@dataclass(frozen=True)
class Candidates:
    """A whole row."""

    scores: Scores

    def without(self, masked: Sequence[Masked]) -> "Candidates":
        return Candidates(apply_mask(self.scores, masked)) if any(map(len, masked)) else self

    def best(self, count: int) -> dict[int, float]:
        """Up to `count` tokens and their scores, best first."""
        ids = likeliest(self.scores, count)
        return dict(zip(ids.tolist(), self.scores[ids].tolist(), strict=True))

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
    is_penalised: bool = False
    _draws: dict[int, int] = field(default_factory=dict)  # by key; those that no omitted token's mask can change

    def without(self, masked: Sequence[Masked]) -> "Shortlisted":
        if not any(map(len, masked)):
            return self
        count = sum(len(each) for each in masked if not (each.dtype == bool and self.omitted.follows_grammar))
        places = [found for each in masked if len(each) and len(found := self._places_of(each))]
        scores, draws = (apply_mask(self.scores, places), {}) if places else (self.scores, self._draws)
        return Shortlisted(scores, self.ids, self.omitted, self.lowered + count, self.is_penalised, draws)

    def _places_of(self, masked: Masked) -> Ids:
        if masked.dtype == bool:
            return masked[self.ids].nonzero()[0]
        if len(masked) > len(self.ids):
            flags = np.zeros(self.omitted.size, bool)
            flags[masked] = True
            return self._places_of(flags)
        places: Ids = self.ids.searchsorted(masked)
        return places.compress(self.ids.take(places, mode="clip") == masked)

    def best(self, count: int) -> dict[int, float]:
        order = (-self.scores).argsort(kind="stable")[:count]
        order = order[self.scores[order] > self.omitted.floor]
        if len(order) < count and self.omitted.floor > -np.inf:
            raise TooShortError
        return dict(zip(self.ids[order].tolist(), self.scores[order].tolist(), strict=True))

    def draw(self, options: Options, key: int) -> int:
        if key in self._draws:
            return self._draws[key]
        clear = np.count_nonzero(self.scores > self.omitted.floor)
        if not clear:
            raise TooShortError
        if not options.is_greedy and not 0 < options.top_k <= clear:
            token = self._draw_within_bounds(options, key)
            return self._draws.setdefault(key, token) if options.top_p == 1 else token
        places, weights = nucleus(self.scores, options.temperature, options.top_k, options.top_p, options.min_p)
        self._draws[key] = draw(self.ids[places], weights, key)
        return self._draws[key]

    def _draw_within_bounds(self, options: Options, key: int) -> int:
        """The fastest token that is in the nucleus wins, if it also outruns every omitted token that may be in it."""
        omitted, best = self.omitted, float(self.scores.max())
        weights = weights_of(self.scores, best, options.temperature)
        rescale = math.exp(min((omitted.peak - best) / options.temperature, 500))
        floor = math.exp((omitted.floor - best) / options.temperature)
        fastest = max(omitted.most_speed, LEAST_SPEED) * rescale if key == omitted.key else np.inf
        is_in, is_closed = self._nucleus_test(weights, floor, rescale, options)
        raced = speeds(self.ids, weights, key)
        while raced[at := int(raced.argmax())] > (0 if is_closed else fastest * (1 + 10 * MARGIN)):
            if weights[at] >= options.min_p and is_in(at):
                return int(self.ids[at])
            raced[at] = 0
        raise TooShortError

    def _nucleus_test(
        self, weights: Scores, floor: float, rescale: float, options: Options
    ) -> tuple[Callable[[int], bool], bool]:
        """Whether a listed token is in the nucleus, and whether no token at or below the floor can be."""
        omitted, share = self.omitted, options.top_p - MASS_TOLERANCE
        is_closed = floor * (1 + MARGIN) < options.min_p or floor < LEAST_WEIGHT
        least = most = lost = rest = 0.0  # the first two bound the weight that top-p takes its share of
        if options.top_p < 1:
            is_clear = self.scores > omitted.floor
            clear, listed = float(weights[is_clear].sum(dtype=np.float64)), float(weights.sum(dtype=np.float64))
            lost, rest = self.lowered * floor, min((omitted.most_weight + 1e-9) * rescale, omitted.size * floor)
            least, most = listed + max(omitted.least_weight * rescale - lost, 0), listed + rest
            if options.top_k:
                least, most = clear, min(most, clear + (options.top_k - int(is_clear.sum())) * floor)
            is_closed = is_closed or clear > share * most * (1 + MARGIN)

        def is_in(at: int) -> bool:
            is_below = self.scores[at] <= omitted.floor
            if is_below and is_closed:
                return False
            if is_below and options.top_k:
                raise TooShortError
            if options.top_p == 1:
                return True
            heavier = (
                weights[weights > weights[at]].sum(dtype=np.float64) + weights[:at][weights[:at] == weights[at]].sum()
            )
            low = high = float(heavier)
            if is_below:
                known = None if self.is_penalised else (omitted.heavier or {}).get(int(self.ids[at]))
                low, high = (
                    (low + max(known[0] * rescale - lost, 0), high + known[1] * rescale)
                    if known
                    else (low, high + rest)
                )
            if high > max(share * least * (1 - MARGIN), 0) and low <= max(share * most * (1 + MARGIN), 0):
                raise TooShortError
            return high <= max(share * least, 0)

        return is_in, is_closed
