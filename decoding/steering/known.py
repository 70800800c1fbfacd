"""The matches that only steering knows of, since the text does not spell them out. The guard is told of them."""

from collections.abc import Iterable
from os.path import commonprefix

from decoding.guard.findings import Finding
from decoding.matching.spans import Span, Status
from decoding.state import Probe, Row

BLANK = "\ud800"
"""Stands for hidden text. It is half of a surrogate pair, so no request can hold it."""


def spared_token(row: Row, is_cut: bool = False) -> int | None:
    """The next token of a hidden match that a probe has found. The request may not keep the model from it.

    With `is_cut`, only the probes count that began because a grammar, a bias or a beam turned the model away.
    """
    probe = followed_probe(row, is_cut)
    return probe.ids[len(row.ids) - probe.position] if probe else None


def followed_probe(row: Row, is_cut: bool = False) -> Probe | None:
    """A probe along which the row is in the middle of a hidden match."""
    for probe in (probe for probe in row.probes if probe.is_cut or not is_cut):
        match, done = probe.match, len(row.ids) - probe.position
        if not match or len(row.text) >= match.span.end:
            continue
        is_hidden = match.rule.is_operators or match.rule.hides or (match.rule.action == "auto" and probe.is_cut)
        if is_hidden and done < len(probe.ids) and row.ids[probe.position :] == probe.ids[:done]:
            return probe
    return None


def known_matches(row: Row, text: str, since: int) -> list[Finding]:
    """The near misses that are to be redacted, and as much of each match that a probe has found as `text` holds."""
    findings = [each for each in row.respelt if since < each.span.end and each.span.start < len(text)]
    for probe in row.probes:
        is_taken = probe.is_cut or row.ids[probe.position : probe.position + 1] == probe.ids[:1]
        if probe.match and is_taken and len(text) >= probe.offset:
            span, rule = probe.match
            reached = min(probe.offset + _followed(probe, row, text), len(text))
            is_followed = reached == probe.offset + len(probe.text)
            if is_followed and span.status is Status.OPENING and reached < len(text):
                continue  # The row has gone on past a probe that settled nothing, so the text itself decides.
            is_settled = is_followed and span.status is Status.CERTAIN
            status = Status.MAY_GO_ON if reached == len(text) <= span.end and not is_settled else Status.CERTAIN
            if (end := min(reached, span.end)) > max(span.start, since):
                # Only a whole number keeps its last digits.
                source = span.source if rule.keep_last and span.is_match and end == span.end else "cut"
                findings.append(Finding(Span(span.start, end, status, span.entry, source, part=span.part), rule))
    return findings


def _followed(probe: Probe, row: Row, text: str) -> int:
    """How many of the probe's characters the row has written. One counts from its first byte on."""
    tokens = len(commonprefix((row.ids[probe.position :], probe.ids)))  # noqa: RUF071  # These are no paths.
    characters = len(commonprefix((text[probe.offset :], probe.text)))  # noqa: RUF071
    return max([characters, *probe.reaches[:tokens]])


def blanked(text: str, spans: Iterable[tuple[int, int]], padding: str = BLANK) -> str:
    """The text keeps its length, so places in it keep their meaning."""
    done = 0
    for start, end in sorted(spans):
        if (end := min(end, len(text))) > max(start, done):
            first, start = padding if 0 <= start < done else BLANK, max(start, done)
            text, done = text[:start] + first + padding * (end - start - 1) + text[end:], end
    return text
