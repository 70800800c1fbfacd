"""Chooses a row's next token, greedily or by sampling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from decoding.arrays import Masked
from decoding.guard.findings import Finding
from decoding.matching.spans import Status
from decoding.sampling.candidates import Candidates
from decoding.sampling.logprobs import Distribution
from decoding.sampling.nucleus import key_of
from decoding.spec import Options, TaskSpec
from decoding.state import Row, Token
from decoding.steering.alternatives import alternatives
from decoding.steering.known import spared_token
from decoding.steering.rewind import bans_here, step_in
from decoding.steering.steering import Steering, may_rewind

MOST_REDRAWS = 256


class Choice(NamedTuple):
    row: Row  # with any entry that has stepped in
    token: Token | None  # None if every token is blocked
    unblocked: int | None  # the token that the same draw gives with no blocklist


def guess(
    model: Distribution, spec: TaskSpec, output: Sequence[int], rewinds: int, unavailable: Sequence[Masked]
) -> int | None:
    """The token that `choose` will give unless a rule steps in. The model's replica runs ahead on it."""
    available = model.candidates(spec, output).without(unavailable)
    return available.draw(spec.options, key_of(spec.options.seed, 0, len(output), rewinds))


def choose(row: Row, model: Distribution, spec: TaskSpec, steering: Steering) -> Choice:
    """Every draw here has the same key, so the draws differ only where the blocklist makes them differ.

    The trial draw masks blocked ids and leaves phrases unmasked. If its token completes a phrase, the token is either
    held until the next ones show whether the word is innocent, as `catalog` is for `cat`, or drawn again with phrases
    masked.
    """
    options, bans = spec.options, bans_here(row)
    unavailable, key = steering.unavailable(row, options), key_of(options.seed, row.choice, len(row.ids), row.rewinds)
    available = candidates_for(row, model, spec).without(unavailable)
    banned: list[Masked] = [np.array(list(bans))] if bans else []

    unblocked = available.draw(options, key)
    tried = available.without([*steering.blocked_ids(row), *banned])
    trial = unblocked if tried is available else tried.draw(options, key)
    matches = [] if trial is None else steering.masking_matches(row, trial)
    if trial is not None and (may_try(row, matches) if matches else not whole_near_misses(row, trial, steering)):
        token: int | None = trial
    else:
        for match in matches:
            row = step_in(row, match)
        token = _masked_draw(tried, row, options, key, steering)
    if token is None and bans:  # A rewind's ban is only a preference, so it is lifted if nothing else is left.
        final = np.array([token for token, ban in bans.items() if ban.is_final], np.int64)
        token = _masked_draw(available.without([*steering.blocked_ids(row), final]), row, options, key, steering)
    if token is None and row.sure is not None:  # `auto` can still redact what it cannot steer from.
        return choose(row._replace(sure=None), model, spec, steering)
    if token is None:
        return Choice(row, None, unblocked)

    hit = next((ban.hit for ban in bans.values() if ban.hit), None)
    if not hit and unblocked is not None and token != unblocked:
        hit = steering.id_hit(unblocked, row) or (matches[0].hit if matches and token != trial else None)
    listed = alternatives(row, model, unavailable + banned, options.top_logprobs, steering)
    logprob = 0.0 if options.top_logprobs is None else model.logprob(token)
    intervened, is_constrained = bool(bans) or token != unblocked, steering.is_constrained(row)
    return Choice(row, Token(token, logprob, intervened, listed, hit, is_constrained=is_constrained), unblocked)


def candidates_for(row: Row, model: Distribution, spec: TaskSpec) -> Candidates:
    """The request's penalties and bias are suspended inside a hidden match, which they could otherwise break up."""
    if spec.options.has_penalties and spared_token(row, is_cut=True) is not None:
        plain = replace(spec.options, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=())
        spec = replace(spec, options=plain)
    return model.candidates(spec, row.ids)


def may_try(row: Row, matches: list[Finding]) -> bool:
    """Whether a token that completes these matches may be held until they are settled. If not, it is masked."""

    def can_wait(match: Finding) -> bool:
        if match.span.status in (Status.MAY_BE_EXCUSED, Status.EXCUSED_SO_FAR):
            return True
        # If the match is certain and lies in this one token, a rewind would only come back to this position.
        is_begun = max(match.span.start, row.committed_length) < len(row.text) or bool(row.pending)
        gains = not match.is_certain or (is_begun and match.rule.action == "rewind")
        return match.rule.rewinds and may_rewind(row, match.rule) and gains

    is_a_second_try = any(not ban.is_final for ban in bans_here(row).values())
    return not matches or (not is_a_second_try and all(map(can_wait, matches)))


def _masked_draw(candidates: Candidates, row: Row, options: Options, key: int, steering: Steering) -> int | None:
    # Masked first, so a blocked token never takes room in the nucleus.
    legal = candidates.without(steering.finishers(row))
    for _ in range(MOST_REDRAWS):
        if (token := legal.draw(options, key)) is None:
            break
        # A phrase has too many other forms to list for the whole vocabulary, so each drawn token is checked.
        if not steering.masking_matches(row, token) and not whole_near_misses(row, token, steering):
            return token
        legal = legal.without([np.array([token])])
    return None


def whole_near_misses(row: Row, token: int, steering: Steering) -> list[Finding]:
    """The near misses that lie wholly inside this token. Masking the token then does what a rewind would."""
    if not row.stepped_in or steering.is_constrained(row):
        return []
    return [each for each in steering.near_misses_with(row, token) if each.span.start >= len(row.text)]
