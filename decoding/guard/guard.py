"""The guard. All text leaves through it, and it lets out nothing that is blocked or could still become so.

It makes three passes over the text that it has not sent yet:

1. The operator's rules edit the text.
2. The request's rules edit the result, so they can neither probe nor cut a match that the operator hides.
3. All rules check what the reader would get, because a replacement or a cut can form a new match. That ends the text.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from decoding.guard.editing import Edited, edit
from decoding.guard.findings import Finding, settled
from decoding.guard.last_digits import with_last_digits
from decoding.guard.scanner import Scanner
from decoding.guard.units import widened
from decoding.matching.marks import unmarked
from decoding.matching.spans import Span, Status
from decoding.parts.views import NOTHING, Before
from decoding.rules.rule import Action, Hit

CONTEXT = 4000
"""Characters of sent text that are kept. Allowed phrases and look-behinds need them, and so does a new rule."""


LONG_HOLD = 1000


def is_worth_judging(held: int, added: int) -> bool:
    """A long hold is judged again only once it has grown by an eighth, so that its cost stays linear."""
    return held < LONG_HOLD or 8 * added >= held


class GuardState(NamedTuple):
    held: str = ""  # given to the guard and not yet sent
    sent: tuple[Before, Before, Before] = (NOTHING,) * 3  # the end of the sent text, as each pass read it
    source_length: int = 0  # of all the sent text, as it was given
    shown_length: int = 0  # and as the reader got it, with no marks


class End(NamedTuple):
    """Where the source ends. Text after `at` is what would have followed: it settles matches and is never shown."""

    at: int
    is_whole: bool = True  # Its writer has ended it, so nothing could follow.
    is_settled: bool = True  # If not, `at` may lie inside a match that there was no room to write out.


class Draft(NamedTuple):
    """The unsent text after the first two passes. Places are counted from the start of the unsent text."""

    source: str
    operator: Edited
    request: Edited

    @property
    def text(self) -> str:
        return self.request.text

    @property
    def stops(self) -> bool:
        return self.operator.stops or self.request.stops

    @property
    def settled(self) -> int:
        return min(self.operator.settled, self.operator.origin(self.request.settled))

    @property
    def hidden(self) -> list[tuple[int, int]]:
        """The start and the end of each redaction, in the source."""
        origin = self.operator.origin
        requested = [(origin(each.start), origin(each.end)) for each in self.request.edits]
        return [(each.start, each.end) for each in self.operator.edits] + requested

    @property
    def hits(self) -> list[Hit]:
        operator, request = self.operator, self.request
        hits = [hit._replace(at=request.place_of_start(hit.at)) for hit in operator.hits if hit.at <= request.settled]
        return hits + [
            hit._replace(source_at=min(operator.origin(hit.source_at), self.settled)) for hit in request.hits
        ]

    def place(self, at: int) -> int:
        """From a place in the source to the same place in `text`."""
        return self.request.place(self.operator.place(at))

    def splits_a_match(self, at: int) -> bool:
        return self.operator.splits_a_match(at) or self.request.splits_a_match(self.operator.place(at))


class Release(NamedTuple):
    text: str = ""
    hits: tuple[Hit, ...] = ()
    is_stopped: bool = False  # A rule has ended the text.


class Guard:
    """Guards one text. `feed` and `finish` are enough for plain text; `draft`, `send` and `close` are their steps."""

    def __init__(
        self,
        operator: Scanner,
        request: Scanner | None = None,
        state: GuardState | None = None,
        only_finds: bool = False,
    ) -> None:
        """With `only_finds`, no one reads the edited text, so the third pass is left out."""
        self._operator, self._request, self.state = operator, request or Scanner(), state or GuardState()
        self._unjudged = ""
        self._clean = ""  # A prefix of the edited, unsent text that is known to hold no match. It saves a check.
        checked = () if only_finds else (operator, self._request)
        self._checked = [each.only(lambda rule: rule.action != "report") for each in checked]

    @property
    def unsent(self) -> str:
        return self.state.held + self._unjudged

    def feed(self, text: str) -> Release:
        """Returns what is now safe to show. Feed no more once a release `is_stopped`."""
        self._unjudged += text
        if not is_worth_judging(len(self.state.held), len(self._unjudged)):
            return Release()
        self._operator.forget()
        self._request.forget()
        draft, self._unjudged = self.draft(self.unsent), ""
        sent = None if draft.stops else self.send(draft, range(draft.settled, 0, -1), len(draft.text))
        return sent or self.close(draft, End(len(draft.source)), draft.text)

    def finish(self, is_cut: bool = False) -> Release:
        """A text that `is_cut` may end inside a match, so a beginning that would give one away is withheld."""
        source, self._unjudged = self.unsent, ""
        draft = self.draft(source, end := End(len(source), is_whole=not is_cut, is_settled=not is_cut))
        return self.close(draft, end, draft.text)

    def draft(self, source: str, end: End | None = None, known: Sequence[Finding] = ()) -> Draft:
        """`source` is all the unsent text. `known` has matches in it that only the writer knows of."""
        operators = [each for each in known if each.rule.is_operators]
        findings = self._widened(source, [*self._scan(self._operator, 0, source), *operators], end)
        first = _edit(source, with_last_digits(source, findings, is_whole=bool(end and end.is_whole)), end)
        if first.stops:
            end = End(len(first.text))
        elif end:
            end = end._replace(at=first.place(end.at))
        requested = _placed_in(first, [each for each in known if not each.rule.is_operators])
        return Draft(source, first, _edit(first.text, [*self._scan(self._request, 1, first.text), *requested], end))

    def send(self, draft: Draft, breaks: Iterable[int], length: int) -> Release | None:
        """Sends the source up to the first of `breaks` that is safe, and at most `length` characters of the draft.

        The reader's text must be clean at every break, so ` cat` is never sent without `alog`. Returns None if the
        text must be closed.
        """
        findings = self._findings_in(longest := draft.text[:length])
        if (checked := edit(longest, findings)).stops:
            return None
        clean, self._clean = self._clean, "" if any(each.span.is_match for each in findings) else longest
        self.state = state = self.state._replace(held=draft.source)
        for at in breaks:
            if at > draft.settled or (shown := draft.place(at)) > checked.settled:
                continue
            text = draft.text[:shown]
            if draft.splits_a_match(at) or checked.splits_a_match(shown):
                continue
            if text not in (clean, self._clean) and self._check(text, has_ended=True).stops:
                continue
            self._clean = self._clean[shown:]
            release = Release(text, self._hits(draft, at, text))
            read = draft.source[:at], draft.operator.text[: draft.operator.place(at)], text
            first, second, third = (
                self._operator.followed(*each, CONTEXT) for each in zip(state.sent, read, strict=True)
            )
            lengths = state.source_length + at, state.shown_length + len(unmarked(text))
            self.state = GuardState(draft.source[at:], (first, second, third), *lengths)
            return release
        return Release()

    def close(self, draft: Draft, end: End, text: str) -> Release:
        """Ends the reply with `text`, a prefix of the draft's text, shortened until it shows no match."""
        checked = self._check(text, has_ended=True)
        # Cutting ` catalog` down to ` cat` makes a match too. That is dropped, but no rule has stopped the text.
        is_stopped = checked.stops and (end.is_whole or self._check(text).stops)
        is_stopped = is_stopped or any(hit.action == "stop" for hit in self._hits(draft, end.at, text))
        text = checked.text
        while not self.is_clean(text):
            text = text[:-1]
        self.state = self.state._replace(held="")
        return Release(text, self._hits(draft, end.at, text), is_stopped)

    def is_clean(self, text: str) -> bool:
        """Whether the reader's text may end with `text`, which has not been sent yet."""
        return not self._check(text, has_ended=True).stops

    def _scan(self, scanner: Scanner, pass_: int, text: str) -> list[Finding]:
        return scanner.scan_after(self.state.sent[pass_], text) if scanner else []

    def _widened(self, source: str, findings: list[Finding], end: End | None) -> list[Finding]:
        """Under `replaces`, a match takes in its sentence or the reply, and the unfinished one is held back."""
        for rule in {rule.name: rule for rule, _ in self._operator.rules if rule.replaces != "match"}.values():
            if not rule.hides:
                continue
            if rule.action == "stop" and rule.replaces == "reply":
                units = [Finding(Span(0, len(source), Status.MAY_GO_ON), rule)]
            else:
                units = self._operator.units_after(self.state.sent[0], source, rule)
            findings = [
                widened(each, units) if each.rule.name == rule.name and _may_widen(each, end) else each
                for each in findings
            ]
            unfinished = [each.span.start for each in units if not each.is_certain and not end]
            # This rule's `stop` match ends the text at its sentence's start, so that sentence need not be held back.
            own = (each for each in findings if each.rule.name == rule.name and rule.action == "stop")
            stops = [each.span.start for each in own if each.is_certain]
            findings += [Finding(Span(at, len(source), Status.OPENING), rule) for at in unfinished if at not in stops]
        return findings

    def _check(self, text: str, has_ended: bool = False) -> Edited:
        """The third pass. A match ends the text with no message."""
        findings = self._findings_in(text)
        return edit(text, settled(findings) if has_ended else findings)

    def _findings_in(self, text: str) -> list[Finding]:
        findings = []
        for scanner in self._checked if text else ():
            for finding in self._scan(scanner, 2, text):
                if not finding.is_opening:
                    action: Action = "report" if self._is_exempt(finding, text) else "stop"
                    finding = Finding(finding.span, finding.rule._replace(action=action, replacement=""))
                findings.append(finding)
        return findings

    def _is_exempt(self, finding: Finding, text: str) -> bool:
        """The operator's own message may hold what a pattern matches, as `Ask help@example.org` does."""
        span, rules = finding.span, [rule for rule, _ in self._operator.rules]
        if span.is_by_context:  # An edit has only moved a word such as `phone` nearer to a number that was let out.
            return True
        own = ((rule.replacement, len(rule.replacement), rule.keep_last) for rule in rules if rule.replacement)
        is_own = any(each in text[max(span.end - size - digits, 0) : span.start + size] for each, size, digits in own)
        return span.source == "context" or (span.source == "pattern" and is_own)

    def _hits(self, draft: Draft, end: int, text: str) -> tuple[Hit, ...]:
        state = self.state
        return tuple(
            hit._replace(
                at=state.shown_length + len(unmarked(text[: hit.at])), source_at=state.source_length + hit.source_at
            )
            for hit in sorted(draft.hits, key=lambda hit: (hit.at, hit.source_at))
            if hit.source_at < end and hit.at <= len(text)
        )


def _placed_in(edited: Edited, findings: list[Finding]) -> Iterator[Finding]:
    """From the source to its edited text. A match inside a redaction is dropped, and an unsettled one waits."""
    for span, rule in findings:
        start, end = (edited.place(min(at, edited.settled)) for at in span[:2])
        status = Status.MAY_GO_ON if span.end > edited.settled else span.status
        if start < end and not any(each.start <= span.start and span.end <= each.end for each in edited.edits):
            yield Finding(span._replace(start=start, end=end, status=status), rule)


def _may_widen(finding: Finding, end: End | None) -> bool:
    return end is None or (finding.span.is_match and finding.span.start < end.at and finding.span.source != "context")


def _edit(source: str, findings: list[Finding], end: End | None) -> Edited:
    """Where the source was cut off inside a possible match, that beginning is withheld."""
    if end is None:
        return edit(source, findings)
    matches = settled(findings)
    openings = [] if end.is_whole else [each for each in findings if each.is_opening and each.rule.action != "report"]
    withheld = (
        each.span.start
        for each in openings
        if each.span.start >= end.at or (not end.is_settled and each.is_telling(source, end.at))
    )
    kept = min(withheld, default=len(source))
    for span, rule in sorted(matches, key=lambda each: each.span.start):
        if rule.action != "report" and span.start <= kept < span.end:  # It is hidden anyway, behind a replacement.
            kept = span.end
    return edit(source[:kept], matches)
