"""Going back over unsent tokens: to where a phrase began, or to what a new list blocks."""

from collections.abc import Sequence

from decoding.mask import Mask
from decoding.matching.lexicon import Lexicon
from decoding.spec import Options
from decoding.state import Row, Token
from decoding.text import tail_after

FREE_REWINDS = 16
TOKENS_PER_REWIND = 8


def may_rewind(row: Row, options: Options) -> bool:
    return options.rewinds and row.rewinds < FREE_REWINDS + len(row.ids) // TOKENS_PER_REWIND


def phrase_start(held: Sequence[Token], depth: int | None) -> int | None:
    """Which held token has the first byte of a phrase that began `depth` folded characters back, if any has."""
    if depth is None:
        return None
    index, covered = len(held), 0
    while covered < depth and index:
        index -= 1
        covered += held[index].folded_length
    if covered < depth:
        return None
    # The phrase's first character may have been begun by earlier tokens.
    begun_earlier = covered == depth and (index == len(held) or held[index].continues)
    while begun_earlier:
        if not index:
            return None
        index -= 1
        begun_earlier = held[index].continues and not held[index].text
    return index


def before_any_phrase(row: Row, mask: Mask) -> int:
    """How many held tokens can no longer become a phrase."""
    depths = mask.opening_depths(row.tail) | ({0} if row.tail.pending and mask.has_phrases else set())
    starts = (phrase_start(row.held, depth) for depth in depths)
    return min((start for start in starts if start is not None), default=len(row.held))


def rewind(row: Row, kept: int, lexicon: Lexicon) -> Row:
    """Back to the first `kept` held tokens, with the token that followed them banned there."""
    position = row.sent + kept
    bans = tuple(ban for ban in row.bans if row.sent <= ban[0] <= position)
    return truncate(row, kept, lexicon)._replace(rewinds=row.rewinds + 1, bans=(*bans, (position, row.ids[position])))


def truncate(row: Row, kept: int, lexicon: Lexicon) -> Row:
    position = row.sent + kept
    return row._replace(
        ids=row.ids[:position],
        held=row.held[:kept],
        tail=tail_after(row.sent_tail, row.held[:kept], lexicon),
        bans=tuple(ban for ban in row.bans if ban[0] <= position),
        score=row.score - sum(token.score for token in row.held[kept:]),
        finish_reason=None,
    )


def recheck(row: Row, mask: Mask) -> tuple[Row, int | None]:
    """Under a new list: the row without newly masked alternatives, and its first held token that is now blocked."""
    tail, held = row.sent_tail, list(row.held)
    for index, token in enumerate(held):
        blocked = mask.blocked_after(tail)
        # The text is checked too, since a stop string may have cut it short.
        if blocked.holds(token.id) or mask.phrase_ends_in(tail, token.text):
            return row._replace(held=tuple(held)), index
        held[index] = token._replace(alternatives=tuple(a for a in token.alternatives if not blocked.holds(a[0])))
        tail = tail_after(tail, [token], mask.lexicon)
    return row._replace(held=tuple(held)), None
