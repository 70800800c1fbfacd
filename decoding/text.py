"""A row's tokens as text: appends one, finds where the reply ends, and goes back."""

from collections.abc import Sequence

from decoding.mask import Mask, spell
from decoding.spec import Options
from decoding.state import Ending, Row, Token


def append(row: Row, token: Token, options: Options, mask: Mask) -> Row:
    """Fills in the token's text, and notes the reply's ending if it falls here."""
    lexicon = mask.lexicon
    ids, spelling = (*row.ids, token.id), lexicon.token_bytes[token.id]
    is_stop_token = token.id in options.stop_token_ids and (
        not mask.grammar or mask.grammar.is_complete(row.choice, row.ids)
    )
    if token.id in lexicon.end_token_ids or (is_stop_token and not spelling):
        held = (*row.held, token._replace(pending_before=row.pending))
        return row._replace(ids=ids, held=held, ending=row.ending or Ending("stop", len(ids)), is_complete=True)

    added, pending = spell(row.pending, spelling)
    unsent = text_of(row.held) + added if options.stop else ""
    may_begin_stop = any(_ends_in_start_of(stop, unsent) for stop in options.stop)
    token = token._replace(text=added, pending_before=row.pending, may_begin_stop=may_begin_stop)
    grown = row._replace(ids=ids, text=row.text + added, pending=pending, held=(*row.held, token))
    cut = _find_stop(unsent, len(added), options.stop) if len(ids) > options.min_tokens else None
    ending = None
    if is_stop_token:
        ending = Ending("stop", len(ids), len(row.text))
    elif cut is not None and _may_end(grown, cut, mask):
        ending = Ending("stop", len(ids), len(grown.text) - len(unsent) + cut)
    elif mask.grammar and mask.grammar.is_finished(row.choice, ids):
        ending, grown = Ending("stop", len(ids)), grown._replace(is_complete=True)
    elif len(ids) >= options.max_tokens:
        ending = Ending("length", len(ids))
    return grown._replace(ending=row.ending or ending)


def _may_end(row: Row, held_characters: int, mask: Mask) -> bool:
    """Under a grammar, a stop string counts only where the text before it is complete."""
    if not mask.grammar:
        return True
    whole = token_at(row.held, held_characters)
    rest = text_of(row.held)[len(text_of(row.held[:whole])) : held_characters].encode()
    ids = (*row.ids[: row.sent + whole], *mask.grammar.spell(rest.removeprefix(row.held[whole].pending_before)))
    return mask.grammar.is_complete(row.choice, ids)


def truncate(row: Row, kept: int) -> Row:
    """Back to the first `kept` held tokens."""
    position, dropped = row.sent + kept, row.held[kept:]
    return row._replace(
        ids=row.ids[:position],
        text=row.text[: len(row.text) - len(text_of(dropped))],
        pending=dropped[0].pending_before if dropped else row.pending,
        held=row.held[:kept],
        bans=tuple(ban for ban in row.bans if row.sent <= ban.position <= position),
        score=row.score - sum(token.score for token in dropped),
        ending=row.ending if row.ending and row.ending.tokens <= position else None,
        is_complete=False,
    )


def token_at(tokens: Sequence[Token], offset: int) -> int:
    """Which token has the first byte of the character at `offset` in their text: 0 for an earlier character."""
    index = 0
    while index < len(tokens) and offset >= len(tokens[index].text):
        offset -= len(tokens[index].text)
        index += 1
    if offset == 0 and index and (index == len(tokens) or tokens[index].pending_before):
        # Earlier tokens began the character. The last of them with any text, or with nothing pending, is the first.
        index -= 1
        while index and tokens[index].pending_before and not tokens[index].text:
            index -= 1
    return index


def kept_length(row: Row) -> int:
    """The length of the row's text without the tokens that run on past its ending."""
    return len(row.text) - len(text_of(row.held[row.ending.tokens - row.sent :])) if row.ending else len(row.text)


def before_any_stop(held: Sequence[Token], count: int) -> int:
    """The most tokens, up to `count`, whose text does not end in the start of a stop string."""
    while count and held[count - 1].may_begin_stop:
        count -= 1
    return count


def text_of(tokens: Sequence[Token]) -> str:
    return "".join(token.text for token in tokens)


def _ends_in_start_of(stop: str, text: str) -> bool:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start >= 0


def _find_stop(text: str, new: int, stops: Sequence[str]) -> int | None:
    """Where the first stop string that ends in the `new` last characters begins. No part of one has been sent."""
    starts = (text.find(stop, max(0, len(text) - new - len(stop) + 1)) for stop in stops)
    return min((start for start in starts if start >= 0), default=None)
