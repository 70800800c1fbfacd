"""Regular expressions on growing text. They read it unfolded, since folding turns `_` and `-` into spaces."""

import re
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress

import regex

from decoding.matching.readings import Finder, Reading
from decoding.matching.spans import Span, Status
from decoding.rules.blocklist import BlocklistError

SEARCH_SECONDS = 0.05
LOOK_BACK = 200
"""The characters of sent text and of the prompt that a pattern can see."""

_PROBE_LENGTH = 64
_ESCAPE_END_OR_LAZY = re.compile(r"\\.|\$|(?P<lazy>[*+?}]\?(?![?+]))", re.DOTALL)
_LOOKS_AT_WHAT_FOLLOWS = (r"\b", r"\B", r"\m", r"\M", r"\Z", r"\z", "$", r"\X", r"\R")
# A stream would send and forget the text before \K, and the others change where a search of growing text goes on.
_UNSTREAMABLE = re.compile(r"\\[KG]|\\.|\(\*[A-Z]+\)", re.DOTALL)
_ONLY_IN_REGEX = re.compile(r"(\\[XR])|\\[pP]\{[^}]*\}|\[:\w+:\]|\\[A-Za-z\\]")


class SlowPatternError(Exception):
    """A search ran out of time, so the text cannot be shown to be clean."""


class Pattern:
    def __init__(self, expression: str, group: str | None = None) -> None:
        """With a `group`, only that group's text matches, and the rest of the expression is its context."""
        self._expression, self._whole = expression, regex.compile(expression)
        self._group = int(group) if group and group.isdecimal() else group
        flags, closing = self._whole.flags, "\n)" if self._whole.flags & regex.VERBOSE else ")"
        self._begun = regex.compile(_reading_ahead(expression), flags)
        # This can never match, so a partial match of it means that the expression tried to read past the end.
        self._unfinished = regex.compile(rf"(?:{self._begun.pattern}{closing}[^\s\S]", flags)

    def find(self, text: str, start: int, overlapped: bool = False) -> list[Span]:
        # Most text holds neither a match nor the beginning of one, and one search shows that.
        begun = _search(self._begun, text, start, partial=True)
        return list(self._find(text, start, overlapped)) if begun and begun.start() < len(text) else []

    def _find(self, text: str, start: int, overlapped: bool) -> Iterator[Span]:
        status, opening = Status.CERTAIN, -1
        while start <= len(text):
            if status is Status.CERTAIN and opening < start:
                begun = _search(self._unfinished, text, start, partial=True)
                opening = begun.start() if begun else len(text)
            found = _search(self._whole, text, start)
            if status is Status.CERTAIN and opening < len(text) and (not found or found.start() >= opening):
                status = Status.MAY_GO_ON
                yield Span(opening, len(text), Status.OPENING, None, "pattern")
            if not found:
                return
            spans = [span for span in found.spans(self._group or 0) if span[0] < span[1]]
            yield from (Span(*span, status, self._expression, "pattern") for span in spans)
            if spans and self._group:
                ends = [end for span in (found.span(), *spans) for end in span]  # A look-around can hold the group.
                yield Span(min(ends), max(ends), status, self._expression, "context")
            start = found.start() + 1 if overlapped else found.end() + (not found[0])


def _search(pattern: "regex.Pattern[str]", text: str, start: int, partial: bool = False) -> "regex.Match[str] | None":
    """Raises `SlowPatternError` only for time that this thread has spent on this search.

    `regex` times a search with C's `clock()`, which counts the processor time of all the process's threads. So after
    a timeout the search runs again, with a longer one, while the thread's own clock is read. It keeps the GIL, since
    taking that back would make it wait for every busy thread.
    """
    timeout, began = SEARCH_SECONDS, None
    while True:
        try:
            return pattern.search(text, start, concurrent=False, partial=partial, timeout=timeout)
        except TimeoutError:
            if began is not None and time.thread_time() - began >= SEARCH_SECONDS:
                raise SlowPatternError from None
            timeout, began = 2 * timeout, time.thread_time()


def _reading_ahead(expression: str) -> str:
    """At the end of the text an assertion such as \\b decides without reading on, which would hide a partial match."""

    def rewritten(found: re.Match[str]) -> str:
        if not (found["lazy"] or found[0] in _LOOKS_AT_WHAT_FOLLOWS) or not _is_syntax(found):
            return found[0]
        if found["lazy"]:  # A lazy repeat gives up at the end without reporting a partial match.
            return rf"{found[0]}(?:(?=\Z[\s\S])|)"
        # `$` also matches before a line feed that ends the text, and what \X or \R has matched can still grow.
        last = r"\n?" if found[0] == "$" else f"{found[0]}?" if found[0] in (r"\X", r"\R") else ""
        return rf"(?:(?={last}\Z[\s\S])|{found[0]})"

    return _ESCAPE_END_OR_LAZY.sub(rewritten, expression)


def _is_syntax(found: re.Match[str]) -> bool:
    """Whether this part of an expression is outside every set and comment: only there does a group count as one."""
    marked = f"{found.string[: found.start()]}(?P<bridle_here>){found.string[found.start() :]}"
    with suppress(regex.error):
        return "bridle_here" in regex.compile(marked).groupindex
    return False


def patterns(compiled: Iterable[Pattern]) -> Finder:
    compiled = list(compiled)

    def find(reading: Reading) -> Iterator[Span]:
        # The guard sends no text that could begin a match, so only the prompt can have begun one before `since`.
        start = 0 if reading.origin < 0 and reading.place(reading.since) <= 0 else reading.since
        return (span for pattern in compiled for span in pattern.find(reading.text, start))

    return Finder(find, len, LOOK_BACK)


def allowed_patterns(expressions: Iterable[str]) -> Finder:
    """One of these may have begun in text that was sent, and its matches must not depend on where the search begins."""
    compiled = list(map(Pattern, expressions))

    def find(reading: Reading) -> Iterator[Span]:
        start = max(reading.since - LOOK_BACK, 0)
        return (span for pattern in compiled for span in pattern.find(reading.text, start, overlapped=True))

    return Finder(find, len, 2 * LOOK_BACK)


def check_pattern(expression: str) -> None:
    """Raises `BlocklistError` for one that is invalid, matches the empty text, or backtracks without bound."""
    try:
        pattern = Pattern(expression)
    except (regex.error, RecursionError, OverflowError) as error:
        raise BlocklistError(f"the pattern is not a regular expression: {getattr(error, 'msg', 'too large')}") from None
    if regex.compile(expression).flags & regex.REVERSE:
        raise BlocklistError("the pattern searches backwards, which a stream cannot; remove its (?r)")
    if re.search(r"\(\?[a-zA-Z01]*w[a-zA-Z01-]*[:)]", expression):
        raise BlocklistError("a stream cannot use (?w), whose word edges depend on later text; remove it")
    if not expression.isprintable() and "\n" not in expression:
        raise BlocklistError("the pattern holds a control character; in YAML, put single quotes around it, not double")
    parts = _UNSTREAMABLE.finditer(expression)
    if any(found[0].startswith((r"\K", r"\G", "(*")) and _is_syntax(found) for found in parts):
        raise BlocklistError(
            "a stream cannot use \\K, \\G or a verb such as (*SKIP); match that text too, or use `allow`"
        )
    if _looks_behind_any_distance(expression):  # Partial searches report falsely on these.
        raise BlocklistError("a stream cannot use a look-behind of varying length; match that text too")
    samples = [*dict.fromkeys(filter(str.isalnum, expression)), *"a1 .-", "a ", "ab"]
    for text in ("", *(sample * _PROBE_LENGTH + "\0" for sample in samples)):
        try:
            pattern.find(text, 0)
        except SlowPatternError:
            raise BlocklistError("the pattern is too slow, since it can match one text in very many ways") from None
        if any(not found[0] for found in regex.finditer(expression, text)):
            raise BlocklistError("the pattern matches the empty text; make it need at least one character")


def _looks_behind_any_distance(expression: str) -> bool:
    """`re` refuses such a look-behind. It gets each one alone, with stand-ins for the syntax that only `regex` has."""
    for opening in filter(_is_syntax, re.finditer(r"\((?=\?<[=!])", expression)):
        rest = _ONLY_IN_REGEX.sub(lambda found: "(?:a+)" if found[1] else "a", expression[opening.start() :])
        for closing in re.finditer(r"\)", rest):
            try:
                with warnings.catch_warnings(action="ignore"):
                    re.compile(rest[: closing.end()])
                break
            except re.error as error:
                if "fixed-width" in error.msg:
                    return True
    return False
