"""The model's own log-probabilities, as they are reported."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from decoding.arrays import Scores
from decoding.mask import Mask, Masked, spell
from decoding.sampling.candidates import Candidates, Shortlisted
from decoding.sampling.nucleus import check_logits
from decoding.sampling.penalties import penalise
from decoding.sampling.shortlist import Shortlist, log_total_of
from decoding.spec import TaskSpec
from decoding.state import Row

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
MOST_ROUNDS = 8  # of passing over blocked tokens, before a position gets fewer alternatives than were asked for


class Distribution:
    """The model's logits for one position, whole or as a shortlist."""

    def __init__(self, row: Scores | Shortlist) -> None:
        self._shortlist = row if isinstance(row, Shortlist) else None
        self._logits = row.logits if isinstance(row, Shortlist) else row
        if self._shortlist is None:
            check_logits(self._logits)

    @cached_property
    def log_total(self) -> float:
        known = self._shortlist.log_total if self._shortlist else log_total_of(self._logits)
        assert known is not None
        return known

    def logprob(self, token: int) -> float:
        at = self._shortlist.ids.searchsorted(token) if self._shortlist else token
        return max(min(float(self._logits[at]) - self.log_total, 0.0), LOWEST_LOGPROB)

    def candidates(self, spec: TaskSpec, output: Sequence[int]) -> Candidates:
        """With the request's penalties. Beams apply them to log-probabilities, as transformers does."""
        options, short = spec.options, self._shortlist
        shift = np.float32(self.log_total if options.num_beams > 1 else 0)
        scores = self._logits - shift if shift else self._logits
        if short is None:
            return Candidates(penalise(scores, spec, output))
        omitted = (
            short.omitted._replace(floor=float(np.float32(short.omitted.floor) - shift)) if shift else short.omitted
        )
        if not options.has_penalties:
            return Shortlisted(scores, short.ids, omitted)
        whole = np.zeros(omitted.size, np.float32)
        whole[short.ids] = scores
        lowered = len(spec.repeatable) + len(output) + len(options.logit_bias)
        return Shortlisted(penalise(whole, spec, output)[short.ids], short.ids, omitted, lowered, is_penalised=True)

    def alternatives(
        self, row: Row, avoided: list[Masked], count: int | None, mask: Mask
    ) -> tuple[tuple[int, float], ...]:
        if not count:
            return ()
        short = self._shortlist
        legal = Shortlisted(self._logits, short.ids, short.omitted) if short else Candidates(self._logits)
        legal = legal.without([*avoided, *mask.token_ids, *mask.finishers(row)])
        for _ in range(MOST_ROUNDS):
            best = legal.best(count)
            if not (blocked := [token for token in best if not mask.may_list(row, token)]):
                break
            legal = legal.without([np.array(blocked)])
        return tuple((token, self.logprob(token)) for token in best if token not in blocked)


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
