"""Where a grammar and a list together leave no way on, goes back to the last place where the model had a choice."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from decoding.arrays import apply_mask
from decoding.guard.scanner import Scanner
from decoding.rules.rule import Hit
from decoding.spec import Options
from decoding.state import Ban, Ending, Row, Token
from decoding.steering.grammar import Grammar
from decoding.steering.known import followed_probe
from decoding.steering.steering import Steering
from decoding.steering.tokens import truncate

MOST_RETREATS = 256
MOST_HELD = 64
MOST_CAUSES_TRIED = 256
LEAST_WAYS_IN_A_FREE_CHOICE = 10
"""Where a grammar allows this many bytes, as it does for any digit, the model counts as having chosen freely."""

_WHITESPACE = b" \t\n\r"


class _Choice(NamedTuple):
    """A byte at which the grammar allowed others too."""

    token: int  # its index among the held tokens
    before: bytes  # the bytes of that token that come before it
    byte: bytes  # empty for a special token
    ways: int
    may_be_padded: bool  # the grammar allows whitespace before it, to no effect


def blocked_requirement(options: Options, steering: Steering) -> Hit | None:
    """A rule that blocks a text which the grammar forces into every reply, such as a required key."""
    rules = steering.operator.rules + steering.request.rules
    # An allowed phrase could excuse the text in its context, and then only the model's own attempt can tell.
    scanner = Scanner([(rule, search) for rule, search in rules if rule.steers and not search.has_exceptions])
    for texts in options.required if scanner else ():
        hits = (next((each.hit for each in scanner.scan(text, 0) if each.is_certain), None) for text in texts)
        if (first := next(hits)) and all(hits):
            return first
    return None


def cause_of_a_dead_end(row: Row, options: Options, steering: Steering) -> Hit | None:
    """The rule that blocks a token which the grammar would allow here.

    Inside a hidden match it is that match's rule, since naming any other would be a clue to the hidden text.
    """
    if (probe := followed_probe(row)) and probe.match:
        return probe.match.hit._replace(action="rewind", message="")
    if hit := next((ban.hit for ban in row.bans if ban.position == len(row.ids) and ban.hit), None):
        return hit
    available = apply_mask(np.zeros(len(steering.lexicon.token_bytes), np.float32), steering.unavailable(row, options))
    for token in np.flatnonzero(available == 0)[:MOST_CAUSES_TRIED].tolist():
        if hit := steering.id_hit(token) or next((each.hit for each in steering.masking_matches(row, token)), None):
            return hit
    return None


def before_any_dead_end(held: Sequence[Token], steering: Steering) -> int:
    """How many tokens come before the last one of free text. A dead end may have to take back all from there on."""
    if not steering.grammar:
        return len(held)
    last_free = max((at for at, token in enumerate(held) if not token.is_constrained), default=0)
    return max(last_free, len(held) - MOST_HELD)


def was_led_here(row: Row, first: int, steering: Steering) -> bool:
    """Whether the grammar, and not the model, chose the text from the held token `first` on, as in an enum."""
    if not steering.grammar or not any(token.is_constrained for token in row.held[-2:]):
        return False
    choice = next(_choices(row, steering), None)
    return choice is None or choice.token < first or choice.ways < LEAST_WAYS_IN_A_FREE_CHOICE


def was_chosen_freely(row: Row, grammar: Grammar) -> bool:
    """Whether the row's last token was the model's own choice, and not one of a few that the grammar spells out."""
    return bool(row.ids) and len(grammar.ways_on(row.choice, row.ids[:-1])) >= LEAST_WAYS_IN_A_FREE_CHOICE


def give_up(row: Row, hit: Hit | None) -> Row:
    row = truncate(row, 0)
    return row._replace(ending=Ending("content_filter", len(row.ids), len(row.text), hit))


def retreat(row: Row, hit: Hit | None, steering: Steering) -> Row:
    """Bans the last choice that was made, however it is spelt in tokens. With no choice left, the reply ends."""
    choice = next(_choices(row, steering), None) if row.retreats < MOST_RETREATS else None
    # A JSON string has to be closed some time, so banning its closing quote would only put the dead end off.
    if not choice or not steering.grammar or (choice.byte == b'"' and not row.held[choice.token].is_constrained):
        return give_up(row, hit)
    back, spellings = truncate(row, choice.token), steering.lexicon.token_bytes
    # Whitespace is banned too, or the model would pad and then make the same choice at the next position.
    starts = [choice.byte, *(bytes([space]) for space in _WHITESPACE if choice.may_be_padded)]
    dead = tuple(choice.before + start for start in starts if start)
    allowed = np.flatnonzero(steering.grammar.allowed(row.choice, back.ids)).tolist()
    banned = {row.held[choice.token].id, *(token for token in allowed if spellings[token].startswith(dead))}
    bans = (Ban(len(back.ids), token, hit, is_final=True) for token in sorted(banned))
    return back._replace(retreats=row.retreats + 1, bans=(*back.bans, *bans))


def _choices(row: Row, steering: Steering) -> Iterator[_Choice]:
    """The last comes first. Whitespace that changes nothing, as between JSON's tokens, is no choice."""
    if not (grammar := steering.grammar):
        return
    spaces = set(grammar.spell(_WHITESPACE))
    for token in reversed(range(len(row.held))):
        spelling = steering.lexicon.token_bytes[row.held[token].id]
        for done in reversed(range(len(spelling) or 1)):
            ids, byte = (*row.ids[: row.committed + token], *grammar.spell(spelling[:done])), spelling[done : done + 1]
            if not grammar.fits(row.choice, ids):  # A stop token's text need not follow the grammar.
                continue
            ways = grammar.ways_on(row.choice, ids)
            padding = {
                space for space in ways & spaces if grammar.ways_on(row.choice, (*ids, space)) - spaces == ways - spaces
            }
            is_free = len(ways) >= LEAST_WAYS_IN_A_FREE_CHOICE and not row.held[token].is_constrained
            if is_free or (len(ways - padding) > 1 and padding.isdisjoint(grammar.spell(byte))):
                yield _Choice(token, spelling[:done], byte, len(ways - padding), bool(padding) and not is_free)
