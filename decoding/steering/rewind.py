"""Steering: holds back what may become a match, and goes back over unsent tokens once it has."""

from decoding.gate import unsettled_at_end
from decoding.mask import Finding, Mask, settled
from decoding.spec import Options
from decoding.state import Ban, Row
from decoding.steering.dead_ends import before_any_dead_end, retreat, was_led_here
from decoding.text import before_any_stop, kept_length, token_at, truncate

FREE_REWINDS = 16
TOKENS_PER_REWIND = 4


def may_rewind(row: Row) -> bool:
    return row.rewinds < FREE_REWINDS + len(row.ids) // TOKENS_PER_REWIND


def findings_of(row: Row, mask: Mask, has_ended: bool = False) -> list[Finding]:
    """The rules' findings in the held text and, while the row may still rewind, its near misses."""
    if not mask.reads_text:
        return []
    is_free = not (row.held and row.held[-1].is_constrained)  # What a grammar spells out is no evasion.
    near = mask.near_misses(row.text, row.sent_length, row.stepped_in) if is_free and may_rewind(row) else []
    return mask.judge(row.text, row.sent_length, has_ended) + (settled(near) if has_ended else near)


def is_over(row: Row, options: Options, mask: Mask) -> bool:
    """Whether the row has reached its ending, and has no need or no room to run on."""
    if row.ending is None:
        return False
    has_room = row.ending.reason != "content_filter" and len(row.ids) < row.ending.tokens + options.lookahead
    return not (has_room and unsettled_at_end(row, findings_of(row, mask)))


def proven_match(row: Row, options: Options, mask: Mask) -> Finding | None:
    """The first match that the row must go back from."""
    end = kept_length(row)
    proven = (
        each
        for each in findings_of(row, mask, is_over(row, options, mask))
        # A pattern cannot be masked, so the gate stops the reply once the rewinds have run out.
        if each.is_certain and each.rule.steers and (each.span.source != "pattern" or may_rewind(row))
    )
    return min((each for each in proven if each.span.start < end), key=lambda each: each.span.start, default=None)


def rewind(row: Row, match: Finding, mask: Mask) -> Row:
    """Back to the match's first unsent token, or under `mask` to its last, which is then banned there."""
    if was_led_here(row, mask):
        return retreat(row, match.hit, mask)
    is_whole = match.rule.action == "rewind" and may_rewind(row)
    kept = token_at(row.held, (match.span.start if is_whole else match.span.end - 1) - row.sent_length)
    ban = Ban(row.sent + kept, row.held[kept].id, match.hit)
    row = step_in(truncate(row, kept), match)
    return row._replace(rewinds=row.rewinds + 1, bans=(*row.bans, ban))


def step_in(row: Row, match: Finding) -> Row:
    """From here on, the entry's near misses are avoided too."""
    if match.rule.action != "rewind" or match.span.source != "phrase" or match.hit in row.stepped_in:
        return row
    return row._replace(stepped_in=(*row.stepped_in, match.hit))


def bans_here(row: Row) -> dict[int, Ban]:
    return {ban.token: ban for ban in row.bans if ban.position == len(row.ids)}


def count_to_send(row: Row, mask: Mask) -> int:
    """How many held tokens neither a rewind nor a stop string could still take back."""
    if row.ending:
        return 0
    findings = findings_of(row, mask) + mask.unfinished_character(row) if may_rewind(row) else []
    starts = (each.span.start - row.sent_length for each in findings if each.rule.action == "rewind")
    counts = (token_at(row.held, start) for start in starts)
    return before_any_stop(row.held, min([before_any_dead_end(row.held, mask), *counts]))


def recheck(row: Row, mask: Mask) -> Row:
    """Under new rules: back to before any held token whose id is now blocked, and without blocked alternatives."""
    held = list(row.held)
    for index, token in enumerate(row.held):
        if mask.id_hit(token.id):
            return truncate(row._replace(held=tuple(held)), index)
        before = truncate(row, index)
        held[index] = token._replace(alternatives=tuple(a for a in token.alternatives if mask.may_list(before, a[0])))
    return row._replace(held=tuple(held))
