"""Keeps a pattern's matches, and their replacements, within the strings of JSON."""

import json
import re

from decoding.matching.spans import Search, Span, Status

_OPEN_STRING = re.compile(r'(?:^|[{\[,:])\s*"(?:[^"\\\n]|\\.)*(?P<escape>\\)?\Z')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_BEFORE_A_VALUE = re.compile(r'\s*(?=[{\[])[^"]*[:,\[]\s*\Z')  # in JSON without its whole strings
_ESCAPED = re.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')
_REST_OF_STRING = re.compile(r'(?:[^"\\\n]|\\.)*(?=")')


def scan_strings(search: Search, text: str, since: int, lead: str) -> list[Span]:
    r"""As the search, but `key=\S+` ends with its string, and the `n` of `\n` begins no match."""
    spans = search(text, since, lead)
    others = [span for span in spans if span.source != "pattern"]
    kept = []
    for span in sorted((span for span in spans if span.source == "pattern"), key=lambda span: span.start):
        string = _OPEN_STRING.search(text, 0, max(span.start, 0))
        if string and string["escape"] and _ESCAPED.match(text, span.start):
            continue
        rest = _REST_OF_STRING.match(text, span.start) if string else None
        if rest and since < rest.end() < span.end:
            inner = [each for each in search(text[: rest.end()], since, lead) if each.is_match]
            # A pattern that needs the quotes to match keeps its whole match, so that no part of it gets out.
            if any(each.start == span.start and each.source == "pattern" for each in inner):
                after = scan_strings(search, text, rest.end(), lead)
                found = [each._replace(status=Status.CERTAIN) for each in inner] + after
                return others + [each for each in found if each.source == "pattern"]
        kept.append(span)
    return others + kept


def with_whole_escape(span: Span, text: str) -> Span:
    """A backslash that was left before a replacement would break a JSON string, so the match takes it too."""
    if span.start <= 0 or text[span.start - 1] != "\\" or not text.startswith(tuple("bfnrtu"), span.start):
        return span
    backslashes = span.start - len(text[: span.start].rstrip("\\"))
    return span._replace(start=span.start - backslashes % 2)


def as_written_at(replacement: str, text: str, start: int) -> str:
    """Within a JSON string, a replacement is written as JSON. For a bare number, it is a string of its own."""
    quoted, start = json.dumps(replacement, ensure_ascii=False), max(start, 0)
    is_a_number = text[start : start + 1].isdecimal() and _BEFORE_A_VALUE.match(_STRING.sub("", text[:start]))
    if is_a_number:
        return quoted
    return quoted[1:-1] if quoted[1:-1] != replacement and _OPEN_STRING.search(text, 0, start) else replacement


def end_of(text: str, length: int) -> str:
    """About the last `length` characters of a much longer text. A JSON string that is open there stays open."""
    if len(text) < 2 * length:
        return text
    start = len(text[:-length].rstrip("\\"))  # Never inside an escape.
    line = text.rfind("\n", 0, start) + 1  # No string spans lines, so with no quote on this one, none is open.
    return '"' * bool('"' in text[line:start] and _OPEN_STRING.search(text, 0, start)) + text[start:]
