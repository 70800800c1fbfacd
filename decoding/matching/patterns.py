"""Regular expressions on growing text. They read it unfolded, since folding turns `_` and `-` into spaces."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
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
    def __init__(
        self,
        expression: str,
        name: str | None = None,
        is_real: Callable[["regex.Match[str]"], bool] = lambda found: bool(found[0]),
    ) -> None:
        """A pattern with a `name` is one of Bridle's own, whose searches are short and need no time limit."""
        self.name, self._is_real, self._is_timed = name or expression, is_real, name is None
        self._whole = regex.compile(expression)
        flags, closing = self._whole.flags, "\n)" if self._whole.flags & regex.VERBOSE else ")"
        self._begun = regex.compile(_reading_ahead(expression), flags)
        # This can never match, so a partial match of it means that the expression tried to read past the end.
        self._unfinished = regex.compile(rf"(?:{self._begun.pattern}{closing}[^\s\S]", flags)

    def find(self, text: str, start: int) -> list[Span]:
        timeout = SEARCH_SECONDS if self._is_timed else None
        try:
            # Most text holds neither a match nor the beginning of one, and one search shows that.
            begun = self._begun.search(text, start, partial=True, timeout=timeout)
            return list(self._find(text, start, timeout)) if begun and begun.start() < len(text) else []
        except TimeoutError:
            raise SlowPatternError from None

    def _find(self, text: str, start: int, timeout: float | None) -> Iterator[Span]:
        while True:
            begun = self._unfinished.search(text, start, partial=True, timeout=timeout)
            opening = begun.start() if begun else len(text)
            found = self._whole.search(text, start, timeout=timeout)
            if not found or found.start() >= opening:
                break
            is_real = self._is_real(found)
            if is_real:
                yield Span(*found.span(), Status.CERTAIN, self.name, "pattern")
            if (start := found.end() if is_real else found.start() + 1) > len(text):
                return
        if opening < len(text):
            yield Span(opening, len(text), Status.OPENING, None, "pattern")
            for each in self._whole.finditer(text, opening, timeout=timeout) if found else ():
                if self._is_real(each):
                    yield Span(*each.span(), Status.MAY_GO_ON, self.name, "pattern")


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
