"""The model's own log-probabilities, as they are reported."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from decoding.arrays import Scores
from decoding.mask import Mask, Masked, apply_mask, spell
from decoding.nucleus import check_logits, likeliest
from decoding.state import Row

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
MOST_PASSED_OVER = 32  # blocked tokens, before a position gets fewer alternatives than were asked for


class TooShortError(Exception):
    """The decision depends on tokens that were left out of a shortlist."""


class Distribution:
    def __init__(self, logits: Scores, log_total: float | None = None, spare: int | None = None) -> None:
        self.logits = logits
        self._spare = spare  # for a shortlist: how many more tokens it can lose and still be enough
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

    def lose(self, count: int) -> None:
        """Call it for tokens that turn out to be blocked only when they are looked at one by one."""
        if self._spare is not None:
            self._spare -= count
            if self._spare < 0:
                raise TooShortError

    def alternatives(
        self, row: Row, avoided: list[Masked], count: int | None, mask: Mask
    ) -> tuple[tuple[int, float], ...]:
        if not count:
            return ()
        legal = apply_mask(self.logits, [*avoided, *mask.token_ids, *mask.finishers(row)])
        listed: list[int] = []
        for token in likeliest(legal, count + MOST_PASSED_OVER).tolist():
            if mask.may_list(row, token):
                listed.append(token)
            else:
                self.lose(1)
            if len(listed) == count:
                break
        return tuple((token, self.logprob(token)) for token in listed)


class PromptScore(NamedTuple):
    logprob: float
    alternatives: tuple[tuple[int, float], ...]


class PromptScorer:
    """Scores each of a prompt's tokens after the first, as their logits come, chunk by chunk."""

    def __init__(self, prompt: Sequence[int], alternatives: int | None) -> None:
        self.scores: list[PromptScore] = []
        self._prompt, self._alternatives = prompt, alternatives
        self._row = Row()

    def read(self, start: int, logits: Iterable[Scores], mask: Mask) -> None:
        lexicon = mask.lexicon
        for position, row in enumerate(logits, start):
            # A prompt that was recomputed gives some positions twice.
            if position == len(self.scores) < len(self._prompt) - 1:
                added, pending = spell(self._row.pending, lexicon.token_bytes[self._prompt[position]])
                self._row = Row(text=self._row.text + added, pending=pending)
                distribution = Distribution(row)
                alternatives = distribution.alternatives(self._row, [lexicon.missing_ids], self._alternatives, mask)
                self.scores.append(PromptScore(distribution.logprob(self._prompt[position + 1]), alternatives))
