"""Takes a row's committed tokens through the guard, and ends the reply where the reader's text calls for it."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import attrgetter

from decoding.guard.guard import End, Guard, is_worth_judging
from decoding.guard.stop_strings import StopStrings
from decoding.matching.marks import MARK, has_marks, number_of, unmarked
from decoding.rules.rule import Hit
from decoding.shown_tokens import cut_at_a_match, cut_at_a_stop, hidden, settled_tokens
from decoding.spec import Options
from decoding.state import HIDDEN, Delta, FinishReason, Row, Token, text_of
from decoding.steering.known import known_matches
from decoding.steering.rewind import is_unsettled
from decoding.steering.steering import Steering

_MARKS = re.compile(f"({MARK.pattern})")


def release(row: Row, options: Options, steering: Steering, is_last: bool = False) -> tuple[Row, Delta]:
    """With `is_last`, the row is over and all the rest is sent. Without it, the reply may still end here."""
    held = len(row.outlet.guard.held)
    is_due = row.outlet.waiting and is_worth_judging(held, row.committed_length - row.sent_length - held)
    if not is_due and not is_last:
        return row, Delta(row.choice, (), "")
    return _Unsent(row, options, steering, is_last).release()


class _Unsent:
    def __init__(self, row: Row, options: Options, steering: Steering, is_last: bool) -> None:
        self._row, self._options, self._steering = row, options, steering
        self._ending = ending = row.ending if is_last else None
        since, tokens = row.sent_length, row.outlet.waiting + (row.held if ending else ())
        source, end = text_of(tokens), None
        if ending:
            end = End(ending.characters - since, row.is_complete, not is_unsettled(row, ending.characters, steering))
        known = [each.counted_from(since) for each in known_matches(row, row.text[: since + len(source)], since)]
        self._guard = Guard(steering.operator, steering.request, row.outlet.guard)
        self._stops = StopStrings(options.stop, options.syntax, row.outlet.guard.sent[-1].state)
        self._draft = self._guard.draft(source, end, known)
        self._is_edited = row.outlet.is_edited or bool(self._draft.hidden) or self._draft.stops
        # The guard has read the tokens that ran on past the ending, and from here on they are left out.
        self._tokens = tokens[: ending.tokens - row.outlet.sent] if ending else tokens
        edges = accumulate((len(token.text) for token in self._tokens), initial=0)
        self._edges = [min(at, end.at) if end else at for at in edges]
        self._settled = settled_tokens(self._tokens, self._edges, self._draft, steering.blocks_text, bool(ending))

    def release(self) -> tuple[Row, Delta]:
        draft, edges, ending, settled = self._draft, self._edges, self._ending, self._settled
        length, is_cut = len(text_of(settled)), len(settled) < len(self._tokens)
        # The next token may be settled in part. If the reply ends there, that part is shown, with any stop message.
        has_part = is_cut and draft.text[length:] and not (ending and draft.settled >= edges[-1])
        part = [hidden(self._tokens[len(settled)], draft.text[length:])] if has_part else []
        ends_with_part = draft.stops or (ending is not None and text_of(part).strip())
        tokens = settled + part if ends_with_part else settled

        # An id may have been blocked since it was committed.
        allowed = list(takewhile(lambda token: not self._steering.id_hit(token.id), tokens))
        accepted = self._fitting(allowed)
        if stop := self._first_stop(allowed[: len(accepted) + 1]):  # It may end before that token breaks the grammar.
            count, start = stop
            return self._close(cut_at_a_stop(tokens[:count], start), edges[count], "stop")
        if (count := len(accepted)) < len(tokens):
            causes = [hit for hit in draft.hits if edges[count] <= hit.source_at < edges[count + 1]]
            causes += filter(None, [self._steering.id_hit(tokens[count].id)])
            return self._close(accepted, edges[count], "content_filter", is_cut=True, causes=causes)
        if ending:
            causes = [ending.hit] if ending.hit and not is_cut else []
            return self._close(tokens, edges[-1], ending.reason, is_cut, is_all=not is_cut, causes=causes)
        if draft.stops:
            return self._close(tokens, edges[-1], "content_filter", is_cut=True)
        length = self._stops.before_any(draft.text, length)
        return self._send(settled, length) or self._close(
            cut_at_a_stop(settled + part, length), edges[-1], "content_filter", is_cut=True
        )

    def _send(self, tokens: list[Token], length: int) -> tuple[Row, Delta] | None:
        """Sends as many whole tokens as the guard lets out. Returns None if the guard ends the text."""
        row, outlet, guard = self._row, self._row.outlet, self._guard
        # A token that ends inside a character waits for the next, since that character may be hidden.
        waits = self._steering.blocks_text or self._steering.grammar
        counts = {
            self._edges[at + 1]: at + 1 for at in range(len(tokens)) if not (waits and self._tokens[at].is_partial)
        }
        if (sent := guard.send(self._draft, reversed(counts), length)) is None:
            return None
        since, until = row.sent_length, guard.state.source_length
        tokens = tokens[: counts.get(until - since, 0)]
        edits = ((since + edit.start, since + edit.end) for edit in self._draft.operator.edits)
        outlet = outlet._replace(
            waiting=outlet.waiting[len(tokens) :],
            guard=guard.state,
            hidden=(*outlet.hidden, *(span for span in edits if span[0] < until)),
            is_edited=outlet.is_edited or any(token.id == HIDDEN for token in tokens),
            spelling=outlet.spelling + text_of(tokens) if self._steering.grammar else "",
        )
        return self._sent(row._replace(outlet=outlet), tokens, sent.hits)

    def _close(
        self,
        tokens: list[Token],
        source_end: int,
        reason: FinishReason,
        is_cut: bool = False,
        is_all: bool = False,
        causes: Sequence[Hit] = (),
    ) -> tuple[Row, Delta]:
        """With `is_cut`, a rule has ended the reply early. With `is_all`, the tokens reach the row's own ending."""
        row, ending, text = self._row, self._ending, text_of(tokens)
        broken = self._broken_character() if is_all and not (tokens and tokens[-1].id == HIDDEN) else ""
        is_whole = is_all and row.is_complete and ending is not None and ending.tokens == len(row.ids)
        closed = self._guard.close(self._draft, End(source_end, is_whole), text + broken)
        if len(closed.text) < len(text):
            trimmed = cut_at_a_match(tokens, len(closed.text), keeps_space=False)
            keeps_space = not self._guard.is_clean(text_of(trimmed))  # An allowed pattern may end with a space.
            tokens, is_cut = cut_at_a_match(tokens, len(closed.text), keeps_space), True
        is_invalid = reason == "stop" and (is_cut or self._is_edited) and not self._fits(tokens, is_whole=True)
        reason = "content_filter" if closed.is_stopped or is_invalid else reason

        at = row.outlet.guard.shown_length + len(unmarked(text))
        last_hits = (hit._replace(at=at, source_at=row.sent_length + source_end) for hit in causes)
        row, delta = self._sent(row, tokens, [*closed.hits, *last_hits])
        # A cut counts as one intervention. A last token that shows only part of its text has counted it already.
        is_counted = (
            is_cut and tokens != self._settled[: len(tokens)] and tokens[-1].id == HIDDEN and tokens[-1].intervened
        )
        interventions = delta.interventions + ((is_cut or reason == "content_filter") and not is_counted)
        text = delta.text + unmarked(closed.text[len(text) :])
        return row, delta._replace(text=text, finish_reason=reason, interventions=interventions)

    def _broken_character(self) -> str:
        """What is shown for the first bytes of a character that the reply's end leaves unfinished."""
        row, ending = self._row, self._ending
        if not ending or self._edges[-1] < len(text_of(self._tokens)):  # A stop token's text is left out.
            return ""
        following = row.held[ending.tokens - row.committed :]
        return (following[0].pending_before if following else row.pending).decode(errors="replace")

    def _fitting(self, tokens: list[Token]) -> list[Token]:
        """Ends before a replacement that breaks the grammar."""
        if not self._is_edited or self._fits(tokens):
            return tokens
        return tokens[: bisect_left(range(1, len(tokens) + 1), True, key=lambda count: not self._fits(tokens[:count]))]

    def _first_stop(self, tokens: list[Token]) -> tuple[int, int] | None:
        """How many tokens it takes to complete a stop string that counts, and where that string begins."""
        options, text = self._options, ""
        for count, token in enumerate(tokens if options.stop else (), 1):
            has_ended = self._ending is not None and count == len(tokens)
            starts = self._stops.find(text + token.text, len(text), has_ended)
            text += token.text
            for start in starts if self._row.outlet.sent + count > options.min_tokens else ():
                if self._fits(cut_at_a_stop(tokens[:count], start), is_whole=True):
                    return count, start
        return None

    def _fits(self, tokens: Sequence[Token], is_whole: bool = False) -> bool:
        """Whether the reader's text, up to the end of these tokens, follows the request's grammar."""
        if not (grammar := self._steering.grammar):
            return True
        pieces = enumerate(_MARKS.split(self._row.outlet.spelling + text_of(tokens)))
        ids = [id_ for at, piece in pieces for id_ in ([number_of(piece)] if at % 2 else grammar.spell(piece.encode()))]
        return (grammar.is_complete if is_whole else grammar.fits)(("shown", self._row.choice), ids)

    def _sent(self, row: Row, tokens: Sequence[Token], guards_hits: Sequence[Hit]) -> tuple[Row, Delta]:
        """Hits at one place in the reader's text keep the order of the model's text, however that was chunked."""
        since, start = self._row.sent_length, self._row.outlet.guard.shown_length
        tokens = [each._replace(text=unmarked(each.text)) if has_marks(each.text) else each for each in tokens]
        places = zip(accumulate((len(token.text) for token in tokens), initial=start), self._edges, strict=False)
        steered = [
            token.hit._replace(at=at, source_at=since + edge)
            for token, (at, edge) in zip(tokens, places, strict=False)
            if token.hit
        ]
        end, ordered = start + len(text_of(tokens)), sorted([*steered, *guards_hits], key=attrgetter("at", "source_at"))
        hits = tuple(hit._replace(at=min(hit.at, end)) for hit in ordered)
        delta = Delta(
            row.choice, tuple(tokens), text_of(tokens), None, None, hits, sum(each.intervened for each in tokens)
        )
        score = sum((token.score for token in tokens), row.outlet.score)
        return row._replace(outlet=row.outlet._replace(sent=row.outlet.sent + len(tokens), score=score)), delta
