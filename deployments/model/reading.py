"""Turns a step's logits into what the sampler is sent: shortlists, and a guess at each token."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from decoding.arrays import Scores
from decoding.candidates import TooShortError
from decoding.choose import key_of
from decoding.logprobs import Distribution
from decoding.nucleus import LogitsError
from decoding.run_ahead import guess
from decoding.shortlist import Shortlist, of_likeliest, shorten, tokens_needed
from decoding.spec import Options, TaskSpec
from decoding.state import Row
from deployments.messages import Step

if TYPE_CHECKING:
    from model.output import Output, Shortlists

KEPT_ON_A_GPU = 512
"""The likeliest tokens of each row, which are all that is copied from a GPU unless a decision needs more."""


class Logits:
    """One step's rows. On a GPU its methods wait for the device, so call them on the step's thread."""

    def __init__(self, output: "Output", end_token_ids: Sequence[int], is_on_gpu: bool) -> None:
        self._output, self._end_token_ids = output, end_token_ids
        self._likeliest: Shortlists | None = output.shortlists(KEPT_ON_A_GPU) if is_on_gpu else None

    def whole(self, start: int, count: int) -> Scores:
        if self._likeliest is None:
            return self._output.next_logits[start : start + count]
        return self._output.rows(start, start + count)

    def step(self, start: int, count: int, spec: TaskSpec, rows: Sequence[Row]) -> Step:
        keys = [key_of(spec.options, row.choice, len(row.ids), row.rewinds) for row in rows]
        if count < len(rows):  # At the first step every choice draws from one row, and a shortlist suits one draw.
            return Step(list(self.whole(start, count)))
        return Step([self._shortened(start + at, spec.options, key) for at, key in enumerate(keys)])

    def guessed_step(self, at: int, spec: TaskSpec, output: Sequence[int], rewinds: int) -> Step:
        """For a task of one row, which has generated `output`."""
        row = self._shortened(at, spec.options, key_of(spec.options, 0, len(output), rewinds))
        with suppress(LogitsError):  # The sampler reports it.
            try:
                return Step([row], guess(Distribution(row), spec, output, rewinds, self._end_token_ids))
            except TooShortError:
                row = self.whole(at, 1)[0]
                return Step([row], guess(Distribution(row), spec, output, rewinds, self._end_token_ids))
        return Step([row])

    def _shortened(self, at: int, options: Options, key: int) -> Scores | Shortlist:
        if self._likeliest is not None and (tokens_needed(options) or np.inf) <= KEPT_ON_A_GPU:
            ids, logits, log_total = (each[at] for each in self._likeliest)
            if np.isfinite(log_total):
                return of_likeliest(ids, logits, float(log_total), self._output.on_device.shape[1], options)
        return shorten(self.whole(at, 1)[0], options, key)
