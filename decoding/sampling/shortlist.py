"""Cuts a row of logits down to the few tokens that are likely to matter, with bounds on all the others."""

from typing import NamedTuple

import numpy as np

from decoding.arrays import Flags, Ids, Scores
from decoding.sampling.nucleus import floor_of, highest_speeds, weights_of
from decoding.spec import Options

SPARE = 128
"""Beyond what a decision needs, for those that turn out to be masked or penalised."""

LEAST_SAVING = 8
LEADERS = 8
"""The fastest tokens of a draw. Top-p or a mask would have to rule all of them out for the whole row to be needed."""

RANKED_LEADERS = 4  # Their places in the whole row are worked out for top-p, at one pass over it each.
HOTTEST_RANKED = 100  # Far above it, unequal logits round to one weight, and top-p then takes the lowest ids.


class Omitted(NamedTuple):
    """What is known of the tokens that a shortlist leaves out. Weights are relative to the row's best logit."""

    size: int  # of the vocabulary
    floor: float  # none has a higher logit
    peak: float
    least_weight: float = 0.0  # of all of them together
    most_weight: float = np.inf
    most_speed: float = np.inf  # of any of them, in the race with this key
    key: int | None = None
    heavier: dict[int, tuple[float, float]] | None = None  # the least and most weight that ranks above each leader
    follows_grammar: bool = False  # If so, these facts leave out the tokens that the grammar forbids.


class Shortlist(NamedTuple):
    ids: Ids  # in ascending order
    logits: Scores
    omitted: Omitted
    log_total: float | None  # of the whole row, if the request needs it
    favourite: int  # the likeliest token of the whole row, which a grammar may have left out of `ids`


def log_total_of(logits: Scores) -> float:
    peak = logits.max()
    return float(peak + np.log(weights_of(logits, peak, 1).sum()))


def tokens_needed(options: Options) -> int | None:
    """None where a reward could lift any token, or where top-p could take any."""
    if options.temperature > HOTTEST_RANKED and options.top_p < 1:
        return None
    rewards = (1 - options.repetition_penalty, -options.presence_penalty, -options.frequency_penalty)
    if max(*rewards, *(bias for _, bias in options.logit_bias)) > 0:
        return None
    picked_from = options.beam_candidates if options.num_beams > 1 else 1 if options.is_greedy else options.top_k
    return max(picked_from, options.top_logprobs or 0) + SPARE


def weighs_whole_row(options: Options) -> bool:
    """Whether the draw needs the whole row's total weight. Greedy decoding, beams and top-k do not."""
    return options.num_beams == 1 and not options.is_greedy and not options.top_k


def worth_listing(options: Options, size: int) -> int | None:
    """How many of a row's likeliest tokens its shortlist needs. None where the whole row is sent."""
    count = tokens_needed(options)
    return None if count is None or LEAST_SAVING * count > size else count


def shorten(row: Scores, options: Options, key: int, forbidden: Flags | None = None) -> Scores | Shortlist:
    """`key` is that of the draw which the row is for, and `forbidden` is the mask of the request's grammar."""
    count, favourite = worth_listing(options, len(row)), int(row.argmax())
    peak = float(row[favourite])
    if count is None or not np.isfinite(peak):
        return row
    logits = row
    if forbidden is not None:
        logits = np.where(forbidden, np.float32(-np.inf), row)
        if (peak := float(logits.max())) == -np.inf:
            return row
    floor = floor_of(logits, count)
    omitted = Omitted(len(logits), floor, peak, follows_grammar=forbidden is not None)
    is_kept = logits >= floor if floor > -np.inf else logits > floor
    if weighs_whole_row(options) and floor > -np.inf:
        weights = weights_of(logits, peak, options.temperature)
        total = float(weights.sum(dtype=np.float64))
        listed = float(weights[is_kept].sum(dtype=np.float64))
        if listed <= (options.top_p + (1 - options.top_p) / 3) * total:
            speeds = highest_speeds(weights, key)
            slowest = floor_of(speeds, LEADERS + 1)
            leaders = np.flatnonzero((speeds > slowest) & ~is_kept)
            is_kept[leaders] = True
            weights[is_kept] = 0
            fastest = leaders[speeds[leaders] >= floor_of(speeds, RANKED_LEADERS)].tolist() if options.top_p < 1 else []
            heavier = {id_: _heavier(weights, logits, id_) for id_ in fastest}
            omitted = omitted._replace(most_speed=slowest, key=key, heavier=heavier)
            listed = total - float(weights.sum(dtype=np.float64))
        rest = max(total - listed, 0.0)
        omitted = omitted._replace(least_weight=rest, most_weight=rest)
    ids = np.flatnonzero(is_kept).astype(np.int32)
    return Shortlist(ids, logits[ids], omitted, log_total_of(row) if options.needs_logprobs else None, favourite)


def _heavier(omitted_weights: Scores, logits: Scores, token: int) -> tuple[float, float]:
    """Tokens of almost the same logit may rank on either side."""
    least, most = (omitted_weights * (logits > logits[token] + np.float32(gap)) for gap in (1e-4, -1e-4))
    return float(least.sum()), float(most.sum())
