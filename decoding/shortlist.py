"""Sends a sampler only a row's likeliest logits, where those provably give the decision that all of them would."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decoding.arrays import Ids, Scores
from decoding.beams import candidates_of_a_beam
from decoding.logprobs import Distribution, TooShortError
from decoding.mask import Mask, Masked, apply_mask
from decoding.nucleus import likeliest
from decoding.spec import Options, TaskSpec
from decoding.state import Row

SPARE = 128
"""Beyond what a decision needs, for those that turn out to be masked or penalised."""

LEAST_SAVING = 8
ROUNDING = 1e-3  # Beams subtract from logits, which can make a tie of two that are closer than this.


class Shortlist(NamedTuple):
    ids: Ids  # best first
    logits: Scores
    log_total: float | None  # of the whole row, if the request needs it

    def distribution(self, row: Row, spec: TaskSpec, mask: Mask) -> Distribution:
        """Raises `TooShortError`, now or during the decision, if a token outside the shortlist could matter."""
        logits = np.full(len(mask.lexicon.token_bytes), -np.inf, np.float32)
        logits[self.ids] = self.logits
        if (spare := _spare(self, row, spec, mask)) < 0:
            raise TooShortError
        return Distribution(logits, self.log_total, spare)


def shorten(logits: Scores, options: Options, end_tokens: int) -> Scores | Shortlist:
    needed = _tokens_needed(options, end_tokens)
    if needed is None or LEAST_SAVING * (needed + SPARE) > len(logits) or not np.isfinite(logits.max()):
        return logits
    ids = likeliest(logits, needed + SPARE).astype(np.int32)
    needs_total = options.num_beams > 1 or options.top_logprobs is not None
    return Shortlist(ids, logits[ids], Distribution(logits).log_total if needs_total else None)


def _spare(shortlist: Shortlist, row: Row, spec: TaskSpec, mask: Mask) -> int:
    """How many of its tokens are neither masked nor penalised, beyond those that the decision needs."""
    options, end_token_ids = spec.options, mask.lexicon.end_token_ids
    touched = [*end_token_ids, *options.stop_token_ids, *(ban.token for ban in row.bans), *dict(options.logit_bias)]
    if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
        touched += [*spec.repeatable, *row.ids]
    masked: Sequence[Masked] = [
        *mask.unavailable(row, options),
        *mask.token_ids,
        *mask.finishers(row),
        np.array(touched, np.int64),
    ]
    is_untouched = apply_mask(np.zeros(len(mask.lexicon.token_bytes), np.float32), masked)[shortlist.ids] == 0
    floor = shortlist.logits[-1]
    clear = np.count_nonzero(is_untouched & (shortlist.logits > floor + ROUNDING * (1 + abs(floor))))
    needed = _tokens_needed(options, len(end_token_ids))
    return -1 if needed is None else int(clear) - needed


def _tokens_needed(options: Options, end_tokens: int) -> int | None:
    """None where any token may count: top-p alone weighs them all, and a reward can lift any."""
    rewards = (1 - options.repetition_penalty, -options.presence_penalty, -options.frequency_penalty)
    if max(*rewards, *(bias for _, bias in options.logit_bias)) > 0:
        return None
    if options.grammar and (options.temperature or options.num_beams > 1 or options.top_logprobs):
        return None  # Often the grammar allows fewer tokens than are needed.
    if options.num_beams > 1:
        picked_from = candidates_of_a_beam(options, end_tokens)
    else:
        picked_from = 1 if options.temperature == 0 else options.top_k
    return max(picked_from, options.top_logprobs or 0) if picked_from else None
