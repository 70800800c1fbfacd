"""Turns a row's tokens into text: appends, ends at stop strings, and releases what is safe to send."""

from collections.abc import Sequence

from decoding.mask import Mask
from decoding.matching.lexicon import Lexicon
from decoding.matching.tail import Tail, continues_a_character
from decoding.spec import Options
from decoding.state import Delta, Row, Token


def append(row: Row, token: Token, options: Options, mask: Mask) -> Row:
    """Adds a token whose text is yet to be filled in, and finishes the row if it ends here."""
    lexicon = mask.lexicon
    ids = (*row.ids, token.id)
    if token.id in lexicon.end_token_ids or token.id in options.stop_token_ids:
        return row._replace(ids=ids, held=(*row.held, token), finish_reason="stop")

    spelling = lexicon.token_bytes[token.id]
    tail, text, folded_length = row.tail.after(spelling, lexicon.match_accents)
    continues = bool(row.tail.pending) and (continues_a_character(spelling) or not spelling)
    unsent = text_of(row.held) + text if options.stop else ""
    may_begin_stop = any(_ends_in_start_of(stop, unsent) for stop in options.stop)
    token = token._replace(text=text, folded_length=folded_length, continues=continues, may_begin_stop=may_begin_stop)
    row = row._replace(ids=ids, held=(*row.held, token), tail=tail)
    if len(ids) > options.min_tokens and (cut := _find_stop(unsent, len(text), options.stop)) is not None:
        return _cut(row, cut, mask)
    return row._replace(finish_reason="length") if len(ids) >= options.max_tokens else row


def tail_after(tail: Tail, tokens: Sequence[Token], lexicon: Lexicon) -> Tail:
    for token in tokens:
        tail, _, _ = tail.after(lexicon.token_bytes[token.id], lexicon.match_accents)
    return tail


def before_any_stop(held: Sequence[Token], count: int) -> int:
    """The most tokens, up to `count`, whose text does not end in the start of a stop string."""
    while count and held[count - 1].may_begin_stop:
        count -= 1
    return count


def release(row: Row, count: int, lexicon: Lexicon) -> Row:
    sent_tail = row.tail if count == len(row.held) else tail_after(row.sent_tail, row.held[:count], lexicon)
    return row._replace(held=row.held[count:], sent_tail=sent_tail)


def final_delta(choice: int, row: Row, earlier: tuple[Token, ...] = (), score: float | None = None) -> Delta:
    tokens = earlier + row.held
    return Delta(choice, tokens, text_of(tokens) + row.tail.flush(), row.finish_reason, score)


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


def _cut(row: Row, length: int, mask: Mask) -> Row:
    held = []
    for index, token in enumerate(row.held):
        text = token.text[:length]
        length -= len(text)
        # The mask vouches only for whole tokens: half of " catalog" is " cat".
        is_split = text and text != token.text
        if is_split and mask.phrase_ends_in(tail_after(row.sent_tail, row.held[:index], mask.lexicon), text):
            text = ""
        held.append(token._replace(text=text))
    return row._replace(held=tuple(held), tail=Tail(), finish_reason="stop")
