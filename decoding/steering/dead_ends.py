"""Where a grammar and a list together leave no way on, goes back to the last place where the grammar had a choice."""

from collections.abc import Iterator, Sequence

import numpy as np

from decoding.mask import Mask
from decoding.rules.rule import Hit
from decoding.state import Ban, Ending, Row, Token
from decoding.text import truncate

MOST_RETREATS = 256
MOST_HELD = 64
LEAST_WAYS_IN_A_FREE_CHOICE = 10
"""As among digits or letters, where another last character would only give a misspelling."""


def before_any_dead_end(held: Sequence[Token], mask: Mask) -> int:
    """How many tokens come before the last one that was free text, since each from there on may need taking back."""
    if not mask.grammar or not mask.steers:
        return len(held)
    last_free = max((at for at, token in enumerate(held) if not token.is_constrained), default=0)
    return max(last_free, len(held) - MOST_HELD)


def was_led_here(row: Row, mask: Mask) -> bool:
    """Whether the grammar's last choice in this text was among a few fixed ways, as in an enum."""
    if not row.held[-1].is_constrained and (len(row.held) < 2 or not row.held[-2].is_constrained):
        return False
    return next((ways for _, _, ways in _choices(row, mask)), 1) < LEAST_WAYS_IN_A_FREE_CHOICE


def retreat(row: Row, hit: Hit | None, mask: Mask) -> Row:
    """Bans the last choice that was made, in however many tokens it could be spelt. With none left, ends the reply."""
    choice = next(_choices(row, mask), None) if row.retreats < MOST_RETREATS else None
    if choice is None or not mask.grammar:
        return truncate(row, 0)._replace(ending=Ending("content_filter", row.sent, hit=hit))
    kept, dead, _ = choice
    spellings, back = mask.lexicon.token_bytes, truncate(row, kept)
    allowed = np.flatnonzero(mask.grammar.allowed(row.choice, back.ids)).tolist()
    banned = [token for token in allowed if spellings[token].startswith(dead)] if dead else [row.held[kept].id]
    bans = (Ban(len(back.ids), token, hit, is_final=True) for token in banned)
    return back._replace(retreats=row.retreats + 1, bans=(*back.bans, *bans))


def _choices(row: Row, mask: Mask) -> Iterator[tuple[int, bytes, int]]:
    """Last first: the held token, its bytes up to and with the one that was chosen, and the number of ways there."""
    for kept in reversed(range(len(row.held)) if mask.grammar else ()):
        assert mask.grammar
        before, spelling = row.ids[: row.sent + kept], mask.lexicon.token_bytes[row.held[kept].id]
        for done in reversed(range(len(spelling) or 1)):
            ways = mask.grammar.ways_on(row.choice, (*before, *mask.grammar.spell(spelling[:done])))
            if ways > 1:
                yield kept, spelling[: done + 1], ways
