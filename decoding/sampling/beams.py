"""Beam search on cumulative log-probability, by transformers' rules with `early_stopping=False`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from decoding.gate import releasable, release, release_last
from decoding.mask import Finding, Mask, Masked
from decoding.rules.rule import Hit
from decoding.sampling.logprobs import Distribution
from decoding.spec import Options, TaskSpec
from decoding.state import Decision, Delta, Ending, Move, Row, State, Token
from decoding.steering.choose import cause_of_a_dead_end, may_try, steering_matches
from decoding.steering.dead_ends import retreat
from decoding.steering.rewind import bans_here, count_to_send, may_rewind, proven_match, recheck, rewind, step_in
from decoding.text import append, truncate


class Continuations(NamedTuple):
    """One beam's best next tokens."""

    row: Row
    model: Distribution
    scores: dict[int, float]
    masked_score: float  # of the best token that was masked
    hit: Hit | None  # why the beam's own first choice is not among them
    alternatives: tuple[tuple[int, float], ...]
    is_constrained: bool


@dataclass
class Extension:
    live: list[Row] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    finished: list[Row] = field(default_factory=list)
    dropped: list[tuple[int, Row, Finding]] = field(default_factory=list)  # with their parents, best first
    lost_the_best: bool = False


def step_beams(
    models: Sequence[Distribution], spec: TaskSpec, state: State, mask: Mask, rules_changed: bool
) -> Decision:
    options = spec.options
    parents, finished = dict(enumerate(state.rows)), list(state.finished_beams)
    if rules_changed:
        parents = {parent: row for parent, old in parents.items() if (row := recheck(old, mask)).ids == old.ids}
        finished = [row for old in finished if (row := recheck(old, mask)).ids == old.ids]
        if not parents:
            first = truncate(state.rows[0], 0)
            state = state._replace(rows=(first,), finished_beams=(), lost_score=0.0)
            return Decision(state, [], [Move(0, first.sent, None)])

    beams = {parent: _continuations(row, models[parent], spec, mask) for parent, row in parents.items()}
    grown = _extend(beams, options, mask)
    worst = grown.live[-1].score if len(grown.live) == options.num_beams else -np.inf
    worst = min((row.score for row in grown.finished), default=worst) if not grown.live else worst
    lost = [score for beam in beams.values() if (score := beam.row.score + beam.masked_score) > worst]
    state = state._replace(lost_score=max([state.lost_score, *lost, *(row.score for _, row, _ in grown.dropped)]))

    live, moves, finished = grown.live, grown.moves, finished + grown.finished
    restart = None
    if grown.dropped and ((grown.lost_the_best and may_rewind(grown.dropped[0][1])) or not (live or finished)):
        # The other beams are mostly the leftovers of this one, so the search starts again from before its match.
        parent, row, match = grown.dropped[0]
        restart = rewind(row, match, mask)
    elif mask.grammar and not (live or finished):
        parent, row = next(iter(parents.items()))
        restart = retreat(row, cause_of_a_dead_end(row, options, mask), mask)
    if restart and restart.ending:
        parents = {parent: restart}
    elif restart:
        finished = finished[: len(finished) - len(grown.finished)]
        live, moves, state = (
            [restart],
            [Move(parent, len(restart.ids), None)],
            state._replace(rewinds=state.rewinds + 1),
        )
    for _, _, match in grown.dropped:
        live, finished = ([step_in(row, match) for row in rows] for rows in (live, finished))
    if rules_changed or grown.dropped:
        finished = [row for row in finished if not proven_match(row, options, mask)]
    finished = sorted(finished, key=lambda row: -_rank(row, options))[: options.num_beams]

    can_improve = live and (len(finished) < options.num_beams or _rank(live[0], options) > _rank(finished[-1], options))
    if can_improve:
        return _release_agreed(state._replace(rows=tuple(live), finished_beams=tuple(finished)), moves, options, mask)
    best = finished or [
        row._replace(ending=row.ending or Ending("content_filter", len(row.ids))) for row in parents.values()
    ]
    deltas = [_last_delta(choice, row, state, options, mask) for choice, row in enumerate(best[: options.n])]
    return Decision(state._replace(rows=(), finished_beams=(), agreed=Delta(0, (), "")), deltas, [])


def _continuations(row: Row, model: Distribution, spec: TaskSpec, mask: Mask) -> Continuations:
    options, lexicon, bans = spec.options, mask.lexicon, bans_here(row)
    unavailable = mask.unavailable(row, options)
    banned: list[Masked] = [np.array(list(bans))] if bans else []
    wanted = options.beam_candidates + len(lexicon.end_token_ids)
    # Never renormalised: a beam pays for the mass that the mask took from it.
    available = model.candidates(spec, row.ids).without(unavailable)
    unblocked = available.best(wanted)
    legal = available.without([*mask.token_ids, *banned, *mask.finishers(row)]).best(wanted)
    scores = unblocked | legal

    kept: dict[int, float] = {}
    causes: dict[int, Hit | None] = {}
    for token in scores:
        matches = steering_matches(row, token, mask) if token not in legal else []
        if token in bans:
            causes[token] = bans[token].hit
        elif hit := mask.id_hit(token) or (None if may_try(row, matches) else matches[0].hit):
            causes[token] = hit
        else:
            kept[token] = scores[token]
        if token in causes and matches:
            row = step_in(row, matches[0])
    masked_score = max((scores[token] for token in causes), default=-np.inf)
    hit = next((ban.hit for ban in bans.values() if ban.hit), None) or causes.get(next(iter(unblocked), -1))
    alternatives = model.alternatives(row, unavailable + banned, options.top_logprobs, mask)
    return Continuations(row, model, kept, masked_score, hit, alternatives, mask.is_constrained(row))


def _extend(beams: dict[int, Continuations], options: Options, mask: Mask) -> Extension:
    """The best candidates that go on, and those among the very best that end here."""
    candidates = sorted(
        (-(beam.row.score + score), parent, id_) for parent, beam in beams.items() for id_, score in beam.scores.items()
    )
    grown, place = Extension(), 0
    hits = {parent: beam.hit for parent, beam in beams.items()}
    continued, doomed = set(), set()
    for cost, parent, id_ in candidates:
        beam = beams[parent]
        is_among_best = place < options.num_beams
        if len(grown.live) == options.num_beams or (not is_among_best and len(beam.row.ids) + 1 >= options.max_tokens):
            break
        if parent in doomed:
            continue
        hit = hits[parent]
        token = Token(id_, beam.model.logprob(id_), bool(hit), beam.alternatives, hit, score=beam.scores[id_])
        row = append(beam.row._replace(score=-cost), token._replace(is_constrained=beam.is_constrained), options, mask)
        match = proven_match(row, options, mask) or _unaffordable(beam.row, id_, mask)
        if match:
            grown.dropped.append((parent, row, match))
            grown.lost_the_best |= place == 0
            if parent not in continued:
                hits[parent] = hit or match.hit
                # The beam was on its way to the match. Its other continuations would only force a misspelling.
                if match.span.start < len(beam.row.text) and match.rule.action == "rewind" and may_rewind(row):
                    doomed.add(parent)
            continue
        continued.add(parent)
        place += 1
        if not row.ending:
            grown.live.append(row)
            grown.moves.append(Move(parent, len(beam.row.ids), id_))
        elif is_among_best:
            grown.finished.append(row)
    return grown


def _unaffordable(row: Row, token: int, mask: Mask) -> Finding | None:
    """A match that this token completes and that may not wait to be settled."""
    matches = steering_matches(row, token, mask)
    return None if may_try(row, matches) else matches[0]


def _rank(row: Row, options: Options) -> float:
    return row.score / float(max(len(row.ids), 1) ** options.length_penalty)


def _release_agreed(state: State, moves: list[Move], options: Options, mask: Mask) -> Decision:
    """Sends the tokens that every beam shares, finished ones too, since any of them may win."""
    rows, count = state.rows + state.finished_beams, 0
    for tokens in zip(*(row.held for row in rows), strict=False):
        if any(token.id != tokens[0].id for token in tokens):
            break
        count += 1
    limit = None
    while count and count != limit:
        limit = count
        for row in rows:
            count = releasable(row, min(count, count_to_send(row._replace(ending=None), mask)), mask) if count else 0
    # Beams that share tokens can still differ in what is redacted there, so each one's release must be the same.
    released = [release(row, count, mask) for row in rows] if count else []
    if not released or any(
        (each.text, each.hits) != (released[0][1].text, released[0][1].hits) for _, each in released
    ):
        return Decision(state, [], moves)
    rows, delta = tuple(row for row, _ in released), released[0][1]
    agreed = (
        _joined(state.agreed, delta)
        if options.n > 1
        else state.agreed._replace(interventions=state.agreed.interventions + delta.interventions)
    )
    state = state._replace(rows=rows[: len(state.rows)], finished_beams=rows[len(state.rows) :], agreed=agreed)
    return Decision(state, [delta], moves)


def _last_delta(choice: int, row: Row, state: State, options: Options, mask: Mask) -> Delta:
    delta = release_last(row, mask)._replace(choice=choice, score=_rank(row, options))
    # If a lost candidate could have won, the count must not claim that nothing changed.
    best_rank = state.lost_score / options.max_tokens ** max(options.length_penalty, 0)
    could_have_won = state.lost_score >= row.score or best_rank >= _rank(row, options)
    if could_have_won and not delta.interventions + state.agreed.interventions:
        delta = delta._replace(interventions=1)
    return _joined(state.agreed, delta) if choice else delta


def _joined(first: Delta, second: Delta) -> Delta:
    return second._replace(
        tokens=first.tokens + second.tokens,
        text=first.text + second.text,
        hits=first.hits + second.hits,
        interventions=first.interventions + second.interventions,
    )
