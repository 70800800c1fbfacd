"""`replaces`: a rule takes out the sentence that holds its match, or the whole reply. So it holds that much back."""

import re
from collections.abc import Iterator, Sequence

from decoding.guard.findings import Finding
from decoding.matching.spans import Span, Status

_LOOK_BACK = 40  # enough to see whether a sentence has just ended
_NO_ABBREVIATION = (
    r"(?<!\b[A-Z])(?<!\b[A-Za-z]\.[a-z])(?<!\b(?:Mr|Ms|Dr|St|vs|No))(?<!\b(?:Mrs|Inc|Ltd))(?<!^\d)(?<!^\d\d)"
)
# Atomic groups stand for possessive repeats of groups, which Python gets wrong before 3.11.5.
_CLOSERS = r"""(?>(?:[”’')\]*_]|\\?")*)"""
_SENTENCE_END = re.compile(
    rf"(?m)(?:{_NO_ABBREVIATION}\.|[!?…]){_CLOSERS}(?= +[^ a-z.])|[。！？।؟]+(?=[^。！？」』”])|\S(?=[ \t\r]*\n)"
)
_JSON_STRING = re.compile(r'"((?>(?:[^"\\]++|\\.)*)\\?)("?)', re.DOTALL)
_JSON_OUTLINE = re.compile(r'(?=[^"\[{]*["\[{])[\s\d"\[\]{},:.+Etruefalsn-]*')
_ESCAPE = re.compile(r"\\.")
_VISIBLE = re.compile(r"\S")


def find_units(text: str, since: int, in_sentences: bool, is_json: bool) -> list[Span]:
    """Those that end after `since`. In JSON a unit lies within a string, so that its replacement leaves valid JSON."""
    if not (is_json and _JSON_OUTLINE.fullmatch(_JSON_STRING.sub('"', text))):  # A grammar may also be for prose.
        return list(_units(text, since, 0, len(text), in_sentences, is_open=True))
    lines = _ESCAPE.sub(lambda escape: " \n" if escape[0] == "\\n" else escape[0], text)
    strings = (each for each in _JSON_STRING.finditer(text) if each.end(1) > since)
    return [unit for each in strings for unit in _units(lines, since, *each.span(1), in_sentences, not each[2])]


def _units(text: str, since: int, start: int, end: int, in_sentences: bool, is_open: bool) -> Iterator[Span]:
    found = _SENTENCE_END.finditer(text, max(start, since - _LOOK_BACK), end) if in_sentences else ()
    for at, status in (*((each.end(), Status.CERTAIN) for each in found), (end, None)):
        if at > since and (first := _VISIBLE.search(text, start, at)):
            yield Span(first.start(), at, status or (Status.MAY_GO_ON if is_open else Status.CERTAIN))
        start = at


def widened(finding: Finding, units: Sequence[Finding]) -> Finding:
    """`units` are those of the finding's rule."""
    span, rule = finding
    if not (around := [each.span for each in units if each.span.overlaps(span)]):
        return finding
    may_go_on = finding.is_certain and rule.action != "stop" and around[-1].status is not Status.CERTAIN
    start, end = min(span.start, *(each.start for each in around)), max(span.end, *(each.end for each in around))
    span = span._replace(start=start, end=end, status=Status.MAY_GO_ON if may_go_on else span.status)
    return Finding(span, rule)
