"""Turns a step's logits into what the sampler is sent: shortlists, and a guess at each token."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from decoding.arrays import Flags, Masked, Scores
from decoding.sampling.candidates import TooShortError
from decoding.sampling.logprobs import Distribution
from decoding.sampling.nucleus import LogitsError, key_of
from decoding.sampling.penalties import untimely_end_tokens
from decoding.sampling.shortlist import Shortlist, of_likeliest, shorten, tokens_needed
from decoding.spec import Options, TaskSpec
from decoding.state import Row
from decoding.steering.choose import guess
from decoding.steering.grammar import GrammarError
from deployments.messages import Step
from deployments.model.engine.grammar_masks import GrammarMasks

if TYPE_CHECKING:
    from model.output import Output, Shortlists

KEPT_ON_A_GPU = 512
"""The likeliest tokens of each row, which are all that is copied from a GPU unless a decision needs more."""


class Logits:
    """One step's rows. On a GPU its methods wait for the device, so call them on the step's thread."""

    def __init__(self, output: "Output", grammars: GrammarMasks, is_on_gpu: bool) -> None:
        self._grammars = grammars
        self._rows: Output | Scores = output if is_on_gpu else output.next_logits
        self._likeliest: Shortlists | None = output.shortlists(KEPT_ON_A_GPU) if is_on_gpu else None

    def whole(self, start: int, count: int) -> Scores:
        rows = self._rows
        return rows[start : start + count] if isinstance(rows, np.ndarray) else rows.rows(start, start + count)

    def kept(self, at: int) -> "Logits | None":
        """One row, copied so that it can outlive its batch. On a GPU, computing a row again is cheaper than that."""
        if not isinstance(self._rows, np.ndarray):
            return None
        row = copy(self)
        row._rows = self._rows[at : at + 1].copy()
        return row

    def step(self, start: int, count: int, spec: TaskSpec, rows: Sequence[Row]) -> Step:
        # At the first step every choice draws from one row, and a shortlist suits one draw.
        if count == len(rows):
            with suppress(GrammarError):  # The sampler reports it.
                return Step([self._for_row(at, spec, row) for at, row in enumerate(rows, start)])
        return Step(list(self.whole(start, count)))

    def guessed_step(self, at: int, spec: TaskSpec, output: Sequence[int], decided: Row) -> Step:
        """For a task of one row, which has generated `output`. `decided` is that row at its last decision."""
        rewinds, bans = decided.rewinds, [ban.token for ban in decided.bans if ban.position == len(output)]
        with suppress(GrammarError, LogitsError):  # The sampler reports them.
            forbidden = self._grammars.forbidden(spec, 0, output)
            unavailable: list[Masked] = [*untimely_end_tokens(spec.options, self._grammars.end_token_ids, len(output))]
            unavailable += [] if forbidden is None else [forbidden]
            unavailable += [np.array(bans)] if bans else []
            row = self._shortened(at, spec.options, key_of(spec.options.seed, 0, len(output), rewinds), forbidden)
            try:
                return Step([row], guess(Distribution(row), spec, output, rewinds, unavailable))
            except TooShortError:
                row = self.whole(at, 1)[0]
                return Step([row], guess(Distribution(row), spec, output, rewinds, unavailable))
        return Step(list(self.whole(at, 1)))

    def _for_row(self, at: int, spec: TaskSpec, row: Row) -> Scores | Shortlist:
        key = key_of(spec.options.seed, row.choice, len(row.ids), row.rewinds)
        return self._shortened(at, spec.options, key, self._grammars.forbidden(spec, row.choice, row.ids))

    def _shortened(self, at: int, options: Options, key: int, forbidden: Flags | None) -> Scores | Shortlist:
        if (
            self._likeliest
            and not isinstance(self._rows, np.ndarray)
            and (tokens_needed(options) or np.inf) <= KEPT_ON_A_GPU
        ):
            ids, logits, log_total = (each[at] for each in self._likeliest)
            if np.isfinite(log_total):
                return of_likeliest(ids, logits, float(log_total), self._rows.on_device.shape[1], options)
        return shorten(self.whole(at, 1)[0], options, key, forbidden)
