"""Turns the model's held tokens into the reader's: matches are redacted, and a stop cuts the rest off."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from decoding.mask import Finding
from decoding.rules.rule import Hit
from decoding.state import HIDDEN, Row, Token
from decoding.text import token_at


class Edited(NamedTuple):
    tokens: tuple[Token, ...]  # one for each held token, up to a stop
    hits: list[tuple[int, Hit]]  # each with the index of the token at which it begins
    stops: bool = False


class _Edit(NamedTuple):
    start: int  # in the held text
    end: int
    replacement: str


def edit(row: Row, findings: Iterable[Finding], end: int | None = None) -> Edited:
    """Acts on the certain matches that begin before `end`, and leaves out the text from there on."""
    acting = [each for each in findings if each.is_certain and not each.rule.steers]
    if not acting and end is None:
        return Edited(row.held, [])
    since = row.sent_length
    text, end = row.text[since:], len(row.text) if end is None else end
    beyond = [each.span.start - since for each in acting if each.rule.hides and each.span.start >= end]
    acting = sorted((each for each in acting if each.span.start < end), key=lambda each: (each.span[0], each.rule.rank))
    edits: list[_Edit] = []
    placed: dict[tuple[int, str], Hit] = {}
    stops = False
    for finding in acting:
        span, rule = finding
        start, finish = max(span.start - since, 0), span.end - since
        overlaps = bool(edits) and start < edits[-1].end
        placed.setdefault((edits[-1].start if overlaps else start, rule.name), finding.hit)
        if rule.action == "stop":
            edits.append(_Edit(edits[-1].end if overlaps else start, len(text), rule.replacement))
            stops = True
            break
        if rule.action == "redact" and overlaps:
            edits[-1] = edits[-1]._replace(end=max(edits[-1].end, finish))
        elif rule.action == "redact":
            edits.append(_Edit(start, finish, rule.replacement))

    # What the reader gets for each of the model's characters. A stop's message may need a place after the last.
    shown = [*text[: max(end - since, 0)], *[""] * (len(text) + 1 - max(end - since, 0))]
    for start, finish, replacement in edits:
        at = min(start, len(text) - 1)
        shown[start:finish] = [""] * (finish - start)
        shown[at] += replacement
    edges = [0, *accumulate(len(token.text) for token in row.held)]
    tokens = [token._replace(text="".join(shown[edges[at] : edges[at + 1]])) for at, token in enumerate(row.held)]
    for start, finish, _ in edits:
        start = min(start, len(text) - 1)
        first = token_at(row.held, start)
        last = max(at for at in range(len(row.held)) if edges[at] < max(finish, start + 1))
        for at in range(first, last + 1):
            tokens[at] = _hidden(tokens[at], tokens[at].intervened or edges[at] <= start < edges[at + 1])
    if beyond:  # A stop string cut this match off the text, and its tokens' ids must not show it either.
        for at in range(token_at(row.held, min(beyond)), len(tokens)):
            tokens[at] = _hidden(tokens[at], tokens[at].intervened)
    if stops:
        del tokens[next(at for at, edge in enumerate(edges) if edge > min(edits[-1].start, len(text) - 1)) :]
    hits = [
        (token_at(row.held, start), hit._replace(at=len(row.shown) + len("".join(shown[:start]))))
        for (start, _), hit in placed.items()
    ]
    return Edited(tuple(tokens), hits, stops)


def without_dropped(tokens: tuple[Token, ...], row: Row, start: int) -> tuple[Token, ...]:
    """Leaves out the tokens of the text from `start` on, whose ids would give it away."""
    first = token_at(row.held, start - row.sent_length)
    return tokens[:first] + tuple(_hidden(token, False) for token in tokens[first:] if token.text.strip())


def _hidden(token: Token, intervened: bool) -> Token:
    return Token(HIDDEN, 0.0, intervened, (), token.hit, token.text)
