"""A row's tokens as text: adds one, finds whether the reply ends with it, and goes back."""

import codecs
from collections.abc import Sequence

from decoding.matching.marks import mark_of, unmarked
from decoding.spec import Options
from decoding.state import Ending, Row, Token, text_of
from decoding.steering.grammar import Grammar
from decoding.steering.lexicon import Lexicon


def spell(pending: bytes, token: bytes) -> tuple[str, bytes]:
    """The whole characters that a token adds, and the bytes of the character that it leaves unfinished."""
    data = pending + token
    text, consumed = codecs.utf_8_decode(data, "replace", False)
    return text, data[consumed:]


def extend(row: Row, token: Token | int, lexicon: Lexicon) -> Row:
    """Adds a token and fills in its text. A bare id will do for one that is never sent."""
    token = Token(token, 0.0, False, ()) if isinstance(token, int) else token
    is_end = token.id in lexicon.end_token_ids
    added, pending = (
        (row.pending.decode(errors="replace"), b"") if is_end else spell(row.pending, lexicon.token_bytes[token.id])
    )
    if not (is_end or pending or lexicon.token_bytes[token.id]):
        added = mark_of(token.id)
    sureness = 1.0 if row.sure is None else row.sure.get(token.id, 0.0)
    token = token._replace(text=added, pending_before=row.pending, is_partial=bool(pending), sureness=sureness)
    ids, held = (*row.ids, token.id), (*row.held, token)
    return row._replace(ids=ids, text=row.text + added, pending=pending, held=held, sure=None, is_complete=is_end)


def ending_at(row: Row, options: Options, grammar: Grammar | None, is_hidden: bool) -> tuple[Ending | None, bool]:
    """The ending that the row's last token brings, and whether the text is then complete.

    Stop strings are left to the guard, since they count only where the reader sees them.
    """
    last, stop = row.held[-1], Ending("stop", len(row.ids), len(row.text))
    if row.is_complete:
        return stop, True
    is_stop_token = last.id in options.stop_token_ids and (not grammar or grammar.is_complete(row.choice, row.ids[:-1]))
    # A stop token inside a hidden match does not end the reply, unless the grammar has no other use for it.
    if is_stop_token and not (is_hidden and (not grammar or grammar.fits(row.choice, row.ids))):
        return stop._replace(characters=len(row.text) - len(last.text)), not (unmarked(last.text) or last.is_partial)
    if grammar and grammar.is_finished(row.choice, row.ids):
        return stop, True
    return stop._replace(reason="length") if len(row.ids) >= options.max_tokens else None, False


def truncate(row: Row, kept: int) -> Row:
    """Goes back to the first `kept` held tokens."""
    committed, dropped = row.committed, row.held[kept:]
    position = committed + kept
    text = row.text[: len(row.text) - len(text_of(dropped))]
    return row._replace(
        ids=row.ids[:position],
        text=text,
        pending=dropped[0].pending_before if dropped else row.pending,
        held=row.held[:kept],
        bans=tuple(ban for ban in row.bans if committed <= ban.position <= position),
        respelt=tuple(each for each in row.respelt if each.span.end <= len(text)),
        sure=None,
        probing=None,
        probes=tuple(probe for probe in row.probes if probe.position <= position),
        score=row.score - sum(token.score for token in dropped),
        ending=row.ending if row.ending and row.ending.tokens <= position else None,
        is_complete=False,
    )


def token_at(tokens: Sequence[Token], offset: int) -> int:
    """Which token has the first byte of the character at `offset` in their text. It is 0 for an earlier character."""
    index = 0
    while index < len(tokens) and offset >= len(tokens[index].text):
        offset -= len(tokens[index].text)
        index += 1
    if offset == 0 and index and tokens[index - 1].is_partial:
        # The character began in an earlier token. Tokens that only hold its middle bytes have no text.
        index -= 1
        while index and tokens[index].pending_before and not tokens[index].text:
            index -= 1
    return index
