"""The model's own log-probabilities, as they are reported."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from decoding.arrays import Ids, Scores
from decoding.mask import Mask, apply_mask
from decoding.matching.tail import Tail
from decoding.nucleus import check_logits, likeliest

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Distribution:
    def __init__(self, logits: Scores, log_total: float | None = None) -> None:
        self.logits = logits
        if log_total is not None:
            self.log_total = log_total
        self.likeliest = int(logits.argmax())  # NaN counts as the largest.
        check_logits(logits[self.likeliest : self.likeliest + 1])

    @cached_property
    def log_total(self) -> float:
        peak = self.logits[self.likeliest]
        weights = self.logits - peak
        return float(peak + np.log(np.exp(weights, out=weights).sum()))

    def logprob(self, token: int) -> float:
        return max(min(float(self.logits[token]) - self.log_total, 0.0), LOWEST_LOGPROB)

    def alternatives(self, masked: Iterable[Ids], count: int | None) -> tuple[tuple[int, float], ...]:
        if not count:
            return ()
        ids: list[int] = likeliest(apply_mask(self.logits, masked), count).tolist()
        return tuple((token, self.logprob(token)) for token in ids)


class PromptScore(NamedTuple):
    logprob: float
    alternatives: tuple[tuple[int, float], ...]


class PromptScorer:
    """Scores each of a prompt's tokens after the first, as their logits come, chunk by chunk."""

    def __init__(self, prompt: Sequence[int], alternatives: int | None) -> None:
        self.scores: list[PromptScore] = []
        self._prompt, self._alternatives = prompt, alternatives
        self._tail = Tail()

    def read(self, start: int, logits: Iterable[Scores], mask: Mask) -> None:
        lexicon = mask.lexicon
        for position, row in enumerate(logits, start):
            # A prompt that was recomputed gives some positions twice.
            if position == len(self.scores) < len(self._prompt) - 1:
                self._tail, _, _ = self._tail.after(lexicon.token_bytes[self._prompt[position]], lexicon.match_accents)
                masked = mask.blocked_after(self._tail).everything if self._alternatives else []
                distribution = Distribution(row)
                logprob = distribution.logprob(self._prompt[position + 1])
                self.scores.append(PromptScore(logprob, distribution.alternatives(masked, self._alternatives)))
