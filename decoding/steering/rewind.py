"""Holds tokens that may become a match, goes back over them once they have, and commits the others."""

from decoding.guard.findings import Finding
from decoding.rules.rule import REQUEST, Hit
from decoding.spec import Options
from decoding.state import Ban, Row, Token
from decoding.steering.dead_ends import before_any_dead_end, retreat, was_led_here
from decoding.steering.steering import Steering, is_maskable, may_rewind
from decoding.steering.sureness import is_ordinary
from decoding.steering.tokens import token_at, truncate


def is_over(row: Row, options: Options, steering: Steering) -> bool:
    """Whether the row has reached its ending, and has no need or no room to run on past a length limit."""
    if row.ending is None or row.probing:
        return False
    may_run_on = row.ending.reason == "length" and options.num_beams == 1 and len(row.ids) < options.longest
    return not (may_run_on and is_unsettled(row, row.ending.characters, steering))


def is_unsettled(row: Row, end: int, steering: Steering) -> bool:
    """Whether a reply that was cut off at `end` could show part of a match, which more tokens would settle."""
    if row.is_complete or not steering.blocks_text:
        return False
    findings = steering.findings(row) + steering.hidden(row)
    ends_inside_a_character = bool(row.pending) and end == len(row.text)
    return ends_inside_a_character or any(not each.is_certain and matters(each, row.text, end) for each in findings)


def matters(finding: Finding, text: str, end: int) -> bool:
    """Whether a cut at `end` would show too much: any part of a hidden match, or four letters of a steered one."""
    return finding.span.start < end and (not finding.is_opening or finding.rule.hides or finding.is_telling(text, end))


def proven_match(row: Row, options: Options, steering: Steering) -> Finding | None:
    """The first match that the row must go back from. One that it cannot go back from is left to the guard."""
    if not steering.steers_text:
        return None
    end, committed = row.ending.characters if row.ending else len(row.text), row.committed_length
    proven = (
        each
        for each in steering.findings(row, is_over(row, options, steering))
        if each.is_certain and each.span.start < end and each.span.end > committed
        if may_rewind(row, each.rule) or (is_maskable(each) and each.rule.action != "auto")
        if not steering.is_sure(row, each)
    )
    return min(proven, key=lambda each: each.span.start, default=None)


def rewind(row: Row, match: Finding, steering: Steering) -> Row:
    """Goes back to one of the match's tokens, and bans that token there.

    Under `rewind` it is the first, under `auto` the first that the model doubted, and under `mask` the last.
    """
    doubt = steering.doubt(row, match)
    if row.ending and row.ending.tokens > row.committed + (doubt or 0):
        row = truncate(row, row.ending.tokens - row.committed)
    first = token_at(row.held, match.span.start - row.committed_length) if doubt is None else doubt
    if was_led_here(row, first, steering):
        return retreat(row, match.hit, steering)
    is_whole = doubt is not None or (match.rule.rewinds and may_rewind(row, match.rule))
    kept = first if is_whole else token_at(row.held, match.span.end - 1 - row.committed_length)
    kept = min(kept, len(row.held) - 1)  # The match may end in tokens that ran on past the reply's end.
    token, is_out_of_rewinds = row.held[kept].id, not may_rewind(row, match.rule)
    row, requested = step_in(truncate(row, kept), match), row.request_rewinds + (not match.rule.is_operators)
    # A ban is lifted when no other token is left. Past the budget that happens only once, or the row would never end.
    ban = Ban(len(row.ids), token, match.hit, is_final=is_out_of_rewinds and token in bans_here(row))
    return row._replace(rewinds=row.rewinds + 1, request_rewinds=requested, bans=(*row.bans, ban))


def step_in(row: Row, match: Finding) -> Row:
    """From here on, the entry's near misses are avoided too."""
    entry = Hit(match.rule.name, match.rule.action, match.span.entry)
    if not match.rule.rewinds or match.span.source != "phrase" or entry in row.stepped_in:
        return row
    return row._replace(stepped_in=(*row.stepped_in, entry))


def sure_matches(row: Row, options: Options, steering: Steering) -> list[Finding]:
    """A near miss waits while it could still grow, as `Kiliman` does into `Kilimanjaro`."""
    findings = steering.findings(row, is_over(row, options, steering)) if steering.has_auto else []
    held_from = min((each.span.start for each in findings if _holds_tokens(each, row)), default=len(row.text))
    settled = (each for each in findings if each.span.source != "near miss" or each.span.start < held_from)
    return [each for each in settled if each.is_certain and steering.is_sure(row, each)]


def leave_to_the_guard(row: Row, options: Options, steering: Steering) -> Row:
    """Notes what `auto` does not steer. The guard finds a match itself, but must be told of a near miss."""
    for match in sure_matches(row, options, steering):
        row = step_in(row, match)
        if match.span.source == "near miss" and not is_ordinary(row, match):
            row = row._replace(respelt=(*row.respelt, match))
    return row


def bans_here(row: Row) -> dict[int, Ban]:
    return {ban.token: ban for ban in row.bans if ban.position == len(row.ids)}


def count_to_commit(row: Row, steering: Steering) -> int:
    """How many of the held tokens no rewind needs to reach any more."""
    if not steering.steers:
        return len(row.held)
    count = min(before_any_dead_end(row.held, steering), _before_any(steering.findings(row), row, steering))
    # The tokens that stay held may be rewound, so they settle nothing. With `Bank of America` going back to
    # `Bank of`, those two words could begin `Bank of England` again. Only the first round counts openings,
    # or a chain of them could hold the whole reply.
    with_openings = True
    while 0 < count < len(row.held):
        row = truncate(row, count)
        findings = [
            each for each in steering.findings(row, with_near_misses=False) if with_openings or not each.is_opening
        ]
        count, with_openings = _before_any(findings, row, steering), False
    return count


def _before_any(findings: list[Finding], row: Row, steering: Steering) -> int:
    """How many held tokens come before all that steering may still have to act on."""
    starts = [each.span.start for each in findings if _holds_tokens(each, row)]
    starts += [len(row.text)] * bool(row.pending and steering.steers_text)  # Any match could begin with that character.
    return token_at(row.held, min(starts) - row.committed_length) if starts else len(row.held)


def _holds_tokens(finding: Finding, row: Row) -> bool:
    can_rewind = finding.rule.rewinds and may_rewind(row, finding.rule)
    return not finding.is_certain and (not finding.is_opening or can_rewind)


def commit(row: Row, count: int) -> Row:
    """Hands the first `count` held tokens on to the guard. They are never taken back."""
    if not count:
        return row
    outlet = row.outlet._replace(waiting=row.outlet.waiting + row.held[:count])
    probes = tuple(probe for probe in row.probes if probe.offset + len(probe.text) >= row.sent_length)
    respelt = tuple(each for each in row.respelt if each.span.end > row.sent_length)
    return row._replace(held=row.held[count:], outlet=outlet, probes=probes, respelt=respelt)


def recheck(row: Row, steering: Steering) -> Row:
    """Under new rules, drops blocked alternatives, and goes back to before any held token whose id is now blocked."""
    tokens, length = list[Token](), row.sent_length
    for token in row.outlet.waiting + row.held:
        before = Row(text=row.text[:length], pending=token.pending_before, outlet=row.outlet)
        listed = tuple(each for each in token.alternatives if steering.may_list(before, each[0]))
        tokens.append(token._replace(alternatives=listed))
        length += len(token.text)
    count = len(row.outlet.waiting)
    row = row._replace(held=tuple(tokens[count:]), outlet=row.outlet._replace(waiting=tuple(tokens[:count])))
    blocked = (at for at, token in enumerate(row.held) if (hit := steering.id_hit(token.id)) and hit.rule != REQUEST)
    return row if (first := next(blocked, None)) is None else truncate(row, first)
