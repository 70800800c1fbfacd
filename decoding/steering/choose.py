"""Chooses a row's next token, greedily or by sampling."""

import numpy as np

from decoding.mask import Finding, Mask, Masked, apply_mask, spell
from decoding.matching.spans import Status
from decoding.rules.rule import Hit
from decoding.sampling.candidates import Candidates
from decoding.sampling.logprobs import Distribution
from decoding.sampling.nucleus import draw_key
from decoding.spec import Options, TaskSpec
from decoding.state import Row, Token
from decoding.steering.rewind import bans_here, may_rewind, step_in

# The likeliest tokens are checked for other forms of a phrase before the draw, as they could crowd the nucleus.
MOST_CHECKED_AHEAD, LOGITS_CHECKED_AHEAD = 8, 3.0
MOST_REDRAWS = 256


def choose(row: Row, model: Distribution, spec: TaskSpec, mask: Mask) -> tuple[Row, Token | None]:
    """Returns the row with any entry that has stepped in, and its token, or None if every token is blocked.

    Every draw here has the same key, so they differ only where the blocklist makes them differ.
    """
    options, bans = spec.options, bans_here(row)
    unavailable, key = mask.unavailable(row, options), key_of(options, row.choice, len(row.ids), row.rewinds)
    available = model.candidates(spec, row.ids).without(unavailable)
    banned: list[Masked] = [np.array(list(bans))] if bans else []

    # The unblocked draw only shows whether the blocklist made a difference. The trial draw leaves phrases unmasked.
    unblocked = available.draw(options, key)
    tried = available.without([*mask.token_ids, *banned])
    trial = unblocked if tried is available else tried.draw(options, key)
    matches = [] if trial is None else steering_matches(row, trial, mask)
    finishes = trial is not None and (bool(matches) or any(trial in ids for ids in mask.finishers(row)))
    if finishes and may_try(row, matches):
        token = trial
    elif not finishes and (not mask.steers_text or (not options.truncates and not row.stepped_in)):
        token = trial  # The masked draw would give the same.
    else:
        for match in matches:
            row = step_in(row, match)
        token = _masked_draw(tried, row, options, key, mask)
    if token is None and bans:  # A ban is only a preference, and gives way sooner than end the text.
        final = np.array([token for token, ban in bans.items() if ban.is_final], np.int64)
        token = _masked_draw(available.without([*mask.token_ids, final]), row, options, key, mask)
    if token is None:
        return row, None

    hit = next((ban.hit for ban in bans.values() if ban.hit), None)
    if not hit and unblocked is not None and token != unblocked:
        hit = mask.id_hit(unblocked) or (matches[0].hit if matches and token != trial else None)
    alternatives = model.alternatives(row, unavailable + banned, options.top_logprobs, mask)
    logprob = 0.0 if options.top_logprobs is None else model.logprob(token)
    return row, Token(
        token, logprob, bool(bans) or token != unblocked, alternatives, hit, is_constrained=mask.is_constrained(row)
    )


def steering_matches(row: Row, token: int, mask: Mask) -> list[Finding]:
    """The matches for which this token is masked. Patterns mask nothing, since that would let all but a digit out."""
    findings = mask.completed_by(row, token) if mask.steers_text else []
    return [each for each in findings if each.rule.steers and each.span.source != "pattern"]


def cause_of_a_dead_end(row: Row, options: Options, mask: Mask) -> Hit | None:
    """The rule that blocks a token which the grammar would allow here."""
    if hit := next((ban.hit for ban in bans_here(row).values() if ban.hit), None):
        return hit
    available = apply_mask(np.zeros(len(mask.lexicon.token_bytes), np.float32), mask.unavailable(row, options))
    for token in np.flatnonzero(available == 0)[:MOST_REDRAWS].tolist():
        if hit := mask.id_hit(token) or next((match.hit for match in steering_matches(row, token, mask)), None):
            return hit
    return None


def may_try(row: Row, matches: list[Finding]) -> bool:
    """Whether a token that completes these matches may be held until they are settled, and not masked outright."""

    def can_wait(match: Finding) -> bool:
        if match.span.status in (Status.MAY_BE_EXCUSED, Status.EXCUSED_SO_FAR):
            return True
        # Going back from a match that is certain and lies in this one token would only come back here.
        gains = not match.is_certain or max(match.span.start, row.sent_length) < len(row.text) or bool(row.pending)
        return match.rule.action == "rewind" and may_rewind(row) and gains

    is_a_second_try = any(not ban.is_final for ban in bans_here(row).values())
    return not matches or (not is_a_second_try and all(map(can_wait, matches)))


def _masked_draw(candidates: Candidates, row: Row, options: Options, key: int, mask: Mask) -> int | None:
    # Masked first, so a blocked token never takes room in the nucleus.
    legal = candidates.without(mask.finishers(row))
    for _ in range(MOST_REDRAWS):
        if (token := legal.draw(options, key)) is None:
            break
        # Other forms of a phrase are too many to list for the whole vocabulary, so they are found among these.
        checked = {token}
        if options.truncates and mask.takes_forms:
            likeliest = legal.best(MOST_CHECKED_AHEAD, LOGITS_CHECKED_AHEAD)
            checked |= mask.suspects(row, [each for each in likeliest if each != token])
        blocked = [each for each in checked if steering_matches(row, each, mask)]
        if not blocked and not _is_a_near_miss(row, token, mask):
            return token
        legal = legal.without([np.array(blocked or [token])])
    return None


def _is_a_near_miss(row: Row, token: int, mask: Mask) -> bool:
    """One that lies wholly in this token, so that masking the token does what a rewind would."""
    if not row.stepped_in or not may_rewind(row) or mask.is_constrained(row):
        return False
    added, _ = spell(row.pending, mask.lexicon.token_bytes[token])
    near = mask.near_misses(row.text + added, row.sent_length, row.stepped_in)
    return any(each.is_certain and each.span.start >= len(row.text) for each in near)


def key_of(options: Options, choice: int, position: int, rewinds: int) -> int:
    return draw_key(options.seed, choice, position, rewinds, "draw")
