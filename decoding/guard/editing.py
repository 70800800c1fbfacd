"""Applies the rules' actions to as much of a text as is settled."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from decoding.guard.findings import Finding
from decoding.rules.rule import Hit


class Edit(NamedTuple):
    """One redaction. Overlapping matches share one."""

    start: int
    end: int
    shown_start: int  # of the replacement, in the edited text
    shown_end: int


class Edited(NamedTuple):
    text: str  # what is shown for the source up to `settled`
    settled: int  # More text cannot change the source before this place. A `stop` rule's match begins here.
    edits: Sequence[Edit] = ()
    matches: Sequence[tuple[int, int]] = ()  # the start and the end of each, reported ones too
    hits: Sequence[Hit] = ()
    stops: bool = False

    def place(self, at: int) -> int:
        """From a place in the source to the edited text. A place inside a match goes to its replacement's end."""
        if not (count := bisect_left(self.edits, at, key=lambda edit: edit.start)):
            return at
        last = self.edits[count - 1]
        return last.shown_end + max(at - last.end, 0)

    def origin(self, at: int) -> int:
        """From a place in the edited text to the source. A place inside a replacement goes to its match's start."""
        if not (count := bisect_right(self.edits, at, key=lambda edit: edit.shown_start)):
            return at
        last = self.edits[count - 1]
        return last.start if at < last.shown_end else last.end + at - last.shown_end

    def place_of_start(self, at: int) -> int:
        """As `place`, but a place inside a match goes to its replacement's start."""
        return next((edit.shown_start for edit in self.edits if edit.start < at < edit.end), self.place(at))

    def splits_a_match(self, at: int) -> bool:
        return any(start < at < end for start, end in self.matches)


def edit(source: str, findings: Sequence[Finding]) -> Edited:
    """This is where text is held back: everything from the first unsettled finding on is left out."""
    if not findings:
        return Edited(source, len(source))
    settled = min((each.span.start for each in findings if not each.is_certain), default=len(source))
    if not (matches := [each for each in findings if each.span.start < settled]):
        return Edited(source[:settled], settled)
    matches.sort(key=lambda each: (each.span.start, -each.span.end))
    stop = next((each for each in matches if each.rule.action == "stop" and each.span.source != "context"), None)
    if stop:
        settled = stop.span.start
    else:
        for span, _ in reversed(matches):  # A match that reaches into unsettled text waits with it.
            if span.start < settled < min(span.end, len(source)):
                settled = span.start
    matches = [each for each in matches if each.span.start < settled]

    text, edits, done = "", list[Edit](), 0
    for span, rule in matches:
        if rule.action == "report" or span.source == "context":
            continue
        if span.start < done:
            edits[-1] = edits[-1]._replace(end=max(done, span.end))
        else:
            text += source[done : span.start] + rule.replacement
            edits.append(Edit(span.start, span.end, len(text) - len(rule.replacement), len(text)))
        done = edits[-1].end
    edited = Edited(text + source[done:settled], settled, edits, [(span.start, span.end) for span, _ in matches])
    hits = _hits(matches, edited)
    if not stop:
        return edited._replace(hits=hits)
    hits.append(stop.hit._replace(at=len(edited.text), source_at=settled, source_length=stop.span.end - settled))
    return edited._replace(text=edited.text + stop.rule.replacement, hits=hits, stops=True)


def _hits(matches: Sequence[Finding], edited: Edited) -> list[Hit]:
    """A rule's overlapping matches give one hit. A match inside a longer hidden one gives none: it would be a clue."""
    hits, hidden = [], (0, 0)
    last_ends: dict[tuple[str, str | None], int] = {}
    for span, rule in matches:
        if span.source == "context" or (span.end <= hidden[1] and (span.start, span.end) != hidden):
            continue
        reports = rule.action == "report"
        hidden = hidden if reports else (span.start, span.end)
        key = rule.name, span.entry if reports else rule.label
        if span.start >= last_ends.get(key, 0):
            hit, at = (
                rule.hit("report" if reports else "redact", span.entry, span.part),
                edited.place_of_start(span.start),
            )
            hits.append(hit._replace(at=at, source_at=span.start, source_length=span.end - span.start))
        last_ends[key] = max(span.end, last_ends.get(key, 0))
    return hits
