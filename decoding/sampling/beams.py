"""Beam search on cumulative log-probability, by transformers' rules with `early_stopping=False`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from decoding.arrays import Masked
from decoding.guard.findings import Finding
from decoding.rules.rule import Hit
from decoding.sampling.finalists import last_deltas, rank_of, send_agreed
from decoding.sampling.logprobs import Distribution
from decoding.spec import Options, TaskSpec
from decoding.state import Decision, Ending, Move, Row, State, Token
from decoding.steering.alternatives import Alternatives, alternatives
from decoding.steering.choose import candidates_for, may_try
from decoding.steering.dead_ends import cause_of_a_dead_end, retreat
from decoding.steering.probes import append, go_on_probing, probe_a_branch, probe_a_choice
from decoding.steering.rewind import bans_here, leave_to_the_guard, proven_match, recheck, rewind, step_in, sure_matches
from decoding.steering.steering import Steering, may_rewind
from decoding.steering.tokens import truncate


class Continuations(NamedTuple):
    """One beam's best next tokens."""

    row: Row
    model: Distribution
    scores: dict[int, float]
    masked_score: float  # of the best token that was masked
    hit: Hit | None  # why the beam's own first choice is not among them
    alternatives: Alternatives
    is_constrained: bool
    probing: Row | None  # the beam with a probe, if it needs one before it can go on


@dataclass
class Extension:
    live: list[Row] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    finished: list[Row] = field(default_factory=list)
    dropped: list[tuple[int, Row, Finding]] = field(default_factory=list)  # with their parents, best first
    lost_the_best: bool = False
    probing: dict[int, Row] = field(default_factory=dict)  # by parent


def step_beams(
    models: Sequence[Distribution], spec: TaskSpec, state: State, steering: Steering, rules_changed: bool
) -> Decision:
    options = spec.options
    parents, finished = dict(enumerate(state.rows)), list(state.finished_beams)
    if rules_changed:
        parents = {parent: row for parent, old in parents.items() if (row := recheck(old, steering)).ids == old.ids}
        finished = [row for old in finished if (row := recheck(old, steering)).ids == old.ids]
        finished = [row for row in finished if not proven_match(row, options, steering)]
        state = state._replace(finished_beams=tuple(finished))
        if not parents:
            first = truncate(state.rows[0], 0)
            state = state._replace(rows=(first,), finished_beams=(), lost_score=0.0)
            return Decision(state, [], [Move(0, len(first.ids), None)])

    # While any beam is probing, the search stands still, so that a probe which finds nothing changes nothing.
    probing = {at: go_on_probing(row, models[at], options, steering) for at, row in parents.items() if row.probing}
    must_wait = bool(probing)
    while not must_wait:
        beams = {at: _continuations(row, models[at], spec, steering) for at, row in parents.items()}
        probing = {at: beam.probing for at, beam in beams.items() if beam.probing}
        if not probing and not (probing := (grown := _extend(beams, options, steering)).probing):
            return _advance(beams, grown, state, options, steering)
        parents |= probing
        must_wait = any(row.probing for row in probing.values())
    parents |= probing
    moves = [Move.to(row, at, len(state.rows[at].ids)) for at, row in parents.items()]
    return Decision(state._replace(rows=tuple(parents.values())), [], moves)


def _advance(
    beams: dict[int, Continuations], grown: Extension, state: State, options: Options, steering: Steering
) -> Decision:
    worst = grown.live[-1].score if len(grown.live) == options.num_beams else -np.inf
    worst = min((row.score for row in grown.finished), default=worst) if not grown.live else worst
    lost = [score for beam in beams.values() if (score := beam.row.score + beam.masked_score) > worst]
    state = state._replace(lost_score=max([state.lost_score, *lost, *(row.score for _, row, _ in grown.dropped)]))

    live, moves, finished = grown.live, grown.moves, [*state.finished_beams, *grown.finished]
    stuck, restart = [beam.row for beam in beams.values()], None
    if grown.dropped:
        # If the best candidate held a match, the other beams are mostly its variants. So the search starts again.
        parent, row, match = grown.dropped[0]
        if (grown.lost_the_best and may_rewind(row, match.rule)) or not (live or finished):
            restart = rewind(row, match, steering)
    elif steering.grammar and not (live or finished):
        parent, row = next(iter(beams)), stuck[0]
        restart = retreat(row, cause_of_a_dead_end(row, options, steering), steering)
    if restart and restart.ending:
        stuck = [restart]
    elif restart:
        live, moves, finished = [restart], [Move(parent, len(restart.ids), None)], list(state.finished_beams)
        state = state._replace(rewinds=state.rewinds + 1)
    # After a rewind, all beams avoid the entry's near misses. After a redaction, only those that began the match do.
    met = [("", match) for _, _, match in grown.dropped]
    for row in (*live, *grown.finished):
        met += [(row.text[: match.span.start + 1], match) for match in sure_matches(row, options, steering)]
    for begun, match in met:
        live, finished = (
            [step_in(row, match) if row.text.startswith(begun) else row for row in rows] for rows in (live, finished)
        )
    if met:
        live, finished = ([leave_to_the_guard(row, options, steering) for row in rows] for rows in (live, finished))
        finished = [row for row in finished if not proven_match(row, options, steering)]
    finished = sorted(finished, key=lambda row: -rank_of(row, options))[: options.num_beams]

    if live and (len(finished) < options.num_beams or rank_of(live[0], options) > rank_of(finished[-1], options)):
        return send_agreed(state._replace(rows=tuple(live), finished_beams=tuple(finished)), moves, options, steering)
    finished = finished or [
        row._replace(ending=row.ending or Ending("content_filter", len(row.ids), len(row.text))) for row in stuck
    ]
    return Decision(state.ended(), last_deltas(finished, state, options, steering), [])


def _continuations(row: Row, model: Distribution, spec: TaskSpec, steering: Steering) -> Continuations:
    options, bans = spec.options, bans_here(row)
    row = before = steering.with_sure_tokens(row, model, options)
    unavailable = steering.unavailable(row, options)
    banned: list[Masked] = [np.array(list(bans))] if bans else []
    wanted = options.beam_candidates + len(steering.lexicon.end_token_ids)
    # Scores are not renormalised, so a beam pays for the probability that the mask took from it.
    available = candidates_for(row, model, spec).without(unavailable)
    unblocked = available.best(wanted)
    legal = available.without([*steering.blocked_ids(row), *banned, *steering.finishers(row)]).best(wanted)
    scores = unblocked | legal

    kept: dict[int, float] = {}
    causes: dict[int, Hit | None] = {}
    for token in scores:
        matches = steering.masking_matches(row, token) if token not in legal else []
        if token in bans:
            causes[token] = bans[token].hit
        elif hit := steering.id_hit(token, row) or (None if may_try(row, matches) else matches[0].hit):
            causes[token] = hit
        else:
            kept[token] = scores[token]
        if token in causes and matches:
            row = step_in(row, matches[0])
    masked_score, first = max((scores[token] for token in causes), default=-np.inf), next(iter(unblocked), None)
    hit = next((ban.hit for ban in bans.values() if ban.hit), None) or (None if first is None else causes.get(first))
    chosen = next((token for token in kept if not _masking_match(row, token, steering)), None)
    probing = probe_a_choice(before, chosen, first, model, spec, steering)
    listed = alternatives(row, model, unavailable + banned, options.top_logprobs, steering)
    return Continuations(row, model, kept, masked_score, hit, listed, steering.is_constrained(row), probing)


def _extend(beams: dict[int, Continuations], options: Options, steering: Steering) -> Extension:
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
        row = probe_a_branch(beam.row, id_, beam.model, options, steering)
        row = row or append(beam.row, token._replace(is_constrained=beam.is_constrained), options, steering)
        if row.probing or len(row.ids) == len(beam.row.ids):
            grown.probing.setdefault(parent, row)
            place += 1
            continue
        row = row._replace(score=-cost)
        if match := proven_match(row, options, steering) or _masking_match(beam.row, id_, steering):
            grown.dropped.append((parent, row, match))
            grown.lost_the_best |= place == 0
            if parent not in continued:
                hits[parent] = hit or match.hit
                # The beam was on its way to the match. Its other continuations would only be misspellings.
                is_begun = match.span.start < len(beam.row.text)
                if match.rule.action == "auto":
                    is_begun = steering.doubt(row, match) != len(beam.row.held)
                if is_begun and match.rule.rewinds and may_rewind(row, match.rule):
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


def _masking_match(row: Row, token: int, steering: Steering) -> Finding | None:
    """A match that this token completes and that may not wait to be settled."""
    matches = steering.masking_matches(row, token)
    return None if may_try(row, matches) else matches[0]
