"""Tokens as the reader gets them, once the guard has edited their text."""

from collections.abc import Sequence
from itertools import accumulate

from decoding.guard.guard import Draft
from decoding.state import HIDDEN, Token


def settled_tokens(
    tokens: Sequence[Token], edges: Sequence[int], draft: Draft, whole_characters: bool, is_last: bool
) -> list[Token]:
    """Each token lies between two `edges` of the draft's source. One that holds any redacted byte loses its id."""
    shown, redacted, settled = [], draft.hidden, draft.settled
    for token, start, end in zip(tokens, edges, edges[1:], strict=False):
        reach = end + (token.is_partial and whole_characters and not (is_last and end == len(draft.source)))
        if reach > settled:
            break
        text = draft.text[draft.place(start) : draft.place(end)]
        # A broken character at the start of a token's text is made of earlier tokens' bytes.
        own = start + bool(token.pending_before and token.text.startswith("\ufffd"))
        if any(first < reach and (own < last or first == start) for first, last in redacted):
            token = hidden(token, text, is_first=any(start <= first < end for first, _ in redacted))
        shown.append(token if token.text == text else token._replace(text=text))
    return shown


def hidden(token: Token, text: str, is_first: bool = True) -> Token:
    """Only a match's first token is marked as an intervention, so that the marks say nothing of the hidden text."""
    return Token(HIDDEN, 0.0, is_first, (), token.hit if is_first else None, text)


def cut_at_a_stop(tokens: Sequence[Token], length: int) -> list[Token]:
    """The text is cut to `length`, and every token stays, since a stop string's tokens count."""
    starts = accumulate((len(token.text) for token in tokens), initial=0)
    return [token._replace(text=token.text[: max(length - at, 0)]) for token, at in zip(tokens, starts, strict=False)]


def cut_at_a_match(tokens: Sequence[Token], length: int, keeps_space: bool) -> list[Token]:
    """The text is cut to `length`, and the tokens after that go too, since their ids would give the match away."""
    kept, at = list[Token](), 0
    for token in tokens:
        if at + len(token.text) + token.is_partial > length:
            rest = token.text[: length - at]
            return [*kept, hidden(token, rest)] if rest.strip() or (rest and keeps_space) else kept
        kept.append(token)
        at += len(token.text)
    return kept
