"""Beam search on cumulative log-probability, by transformers' rules with `early_stopping=False`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decoding.logprobs import Distribution
from decoding.mask import Mask, apply_mask
from decoding.nucleus import likeliest
from decoding.penalties import penalise, untimely_end_tokens
from decoding.rewind import recheck, truncate
from decoding.spec import Options, TaskSpec
from decoding.state import Decision, Delta, Move, Row, State, Token
from decoding.text import append, before_any_stop, final_delta, release, text_of

CANDIDATES_FOR_STOP_STRINGS = 64
"""Kept for each beam beyond the usual, since any token may turn out to finish a stop string."""


class Continuations(NamedTuple):
    """One beam's best next tokens."""

    row: Row
    model: Distribution
    scores: dict[int, float]
    intervened: bool
    alternatives: tuple[tuple[int, float], ...]


def step_beams(
    models: Sequence[Distribution], spec: TaskSpec, state: State, mask: Mask, list_changed: bool
) -> Decision:
    options = spec.options
    parents = dict(enumerate(state.rows))
    finished = list(state.finished_beams)
    if list_changed:
        parents = {parent: row for parent, old in parents.items() if (row := _if_still_clean(old, mask))}
        finished = [row for old in finished if (row := _if_still_clean(old, mask))]
        if not parents:
            restart = truncate(state.rows[0], 0, mask.lexicon)
            return Decision(state._replace(rows=(restart,), finished_beams=()), [], [Move(0, restart.sent, None)])

    beams = {parent: _continuations(row, models[parent], spec, mask) for parent, row in parents.items()}
    state = state._replace(interventions=state.interventions + any(beam.intervened for beam in beams.values()))
    live, moves, just_finished = _extend(beams, options, mask)
    finished = sorted(finished + just_finished, key=lambda row: -_rank(row, options))[: options.num_beams]

    can_improve = live and (len(finished) < options.num_beams or _rank(live[0], options) > _rank(finished[-1], options))
    if can_improve:
        return _release_agreed(state._replace(rows=tuple(live), finished_beams=tuple(finished)), moves, options, mask)
    best = finished or [row._replace(finish_reason="content_filter") for row in parents.values()]
    deltas = [
        final_delta(choice, row, state.agreed if choice else (), _rank(row, options))
        for choice, row in enumerate(best[: options.n])
    ]
    return Decision(state._replace(rows=(), finished_beams=(), agreed=()), deltas, [])


def candidates_of_a_beam(options: Options, end_tokens: int) -> int:
    """Enough to fill every beam with those that do not end."""
    return (
        options.num_beams + end_tokens + len(options.stop_token_ids) + CANDIDATES_FOR_STOP_STRINGS * bool(options.stop)
    )


def _continuations(row: Row, model: Distribution, spec: TaskSpec, mask: Mask) -> Continuations:
    options, end_token_ids = spec.options, mask.lexicon.end_token_ids
    blocked = mask.blocked_after(row.tail)
    masked = blocked.everything + untimely_end_tokens(options, end_token_ids, len(row.ids))
    # Never renormalised: a beam pays for the mass that the mask took from it.
    legal = apply_mask(penalise(model.logits - np.float32(model.log_total), spec, row.ids), masked)
    ids = likeliest(legal, candidates_of_a_beam(options, len(end_token_ids)))
    scores = dict(zip(ids.tolist(), legal[ids].tolist(), strict=True))
    alternatives = model.alternatives(masked, options.top_logprobs)
    return Continuations(row, model, scores, blocked.holds(model.likeliest), alternatives)


def _extend(beams: dict[int, Continuations], options: Options, mask: Mask) -> tuple[list[Row], list[Move], list[Row]]:
    """The best candidates that go on, and those among the very best that end here."""
    candidates = sorted(
        (-(beam.row.score + score), parent, id_) for parent, beam in beams.items() for id_, score in beam.scores.items()
    )
    live: list[Row] = []
    moves, finished = [], []
    for place, (cost, parent, id_) in enumerate(candidates):
        beam = beams[parent]
        is_among_best = place < options.num_beams
        if len(live) == options.num_beams or (not is_among_best and len(beam.row.ids) + 1 >= options.max_tokens):
            break
        token = Token(id_, beam.model.logprob(id_), beam.intervened, beam.alternatives, score=beam.scores[id_])
        row = append(beam.row._replace(score=-cost), token, options, mask)
        if not row.finish_reason:
            live.append(row)
            moves.append(Move(parent, len(beam.row.ids), id_))
        elif is_among_best:
            finished.append(row)
    return live, moves, finished


def _rank(row: Row, options: Options) -> float:
    return row.score / float(max(len(row.ids), 1) ** options.length_penalty)


def _release_agreed(state: State, moves: list[Move], options: Options, mask: Mask) -> Decision:
    """Sends the tokens that every beam shares, finished ones too, since any of them may win."""
    count = 0
    for tokens in zip(*(row.held for row in state.rows + state.finished_beams), strict=False):
        if any(token.id != tokens[0].id or token.text != tokens[0].text for token in tokens):
            break
        count += 1
    agreed = state.rows[0].held[: before_any_stop(state.rows[0].held, count)]
    if not agreed:
        return Decision(state, [], moves)
    state = state._replace(
        rows=tuple(release(row, len(agreed), mask.lexicon) for row in state.rows),
        finished_beams=tuple(release(row, len(agreed), mask.lexicon) for row in state.finished_beams),
        agreed=state.agreed + agreed if options.n > 1 else (),
    )
    return Decision(state, [Delta(0, agreed, text_of(agreed))], moves)


def _if_still_clean(row: Row, mask: Mask) -> Row | None:
    row, now_blocked = recheck(row, mask)
    return row if now_blocked is None else None
