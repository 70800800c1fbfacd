"""The model's own log-probabilities, as they are reported."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from decoding.arrays import Scores
from decoding.sampling.candidates import Candidates, Shortlisted
from decoding.sampling.nucleus import check_logits
from decoding.sampling.penalties import penalise
from decoding.sampling.shortlist import Shortlist, log_total_of
from decoding.spec import TaskSpec

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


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

    @cached_property
    def favourite(self) -> int:
        """The model's likeliest token, before any penalty, bias, mask or grammar."""
        return self._shortlist.favourite if self._shortlist else int(self._logits.argmax())

    @property
    def raw(self) -> Candidates:
        short = self._shortlist
        return Shortlisted(self._logits, short.ids, short.omitted) if short else Candidates(self._logits)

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
