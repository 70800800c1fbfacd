"""Text with one entry a line."""

import re
from collections.abc import Iterator
from itertools import islice

from deployments.blocklist.entries import Entries, EntryError

_RULER = re.compile(r"[-=#*_~–—─━═ \t]{3,}|([-=#*~])\1{2,} .* \1{3,}")
_COMMENT = re.compile(r"(?:#+|//)(?:\s|$)")
_TRAILING_COMMENT = re.compile(r"\s#\s")
_BULLET = re.compile(r"(?:[-–—]\s+|[•◦▪‣●·]\s*)(?:\[[ xX]\]\s+)?(?=\S)")
# These can also begin an entry, as in "1. FC Köln", so they are marks only where most lines have one.
_LIST_MARK = re.compile(r"(?:[*+]|\d+[.)])\s+(?=\S)")
_QUOTED = re.compile(r"""(?:"((?:[^"]|"")+)"|'((?:[^']|\b'\b)+)'|[“„]([^“”]+)[”“]|‘([^‘]+)’|`([^`]+)`)""")
_QUOTED_LINE = re.compile(_QUOTED.pattern + r"\s*[,;]*(?:\s+#\s.*)?")
_SEPARATOR = re.compile(r"[;，、；]|,(?!(?<=\d,)\d{3}\b| (?i:inc|ltd|llc|llp|plc|co|corp|jr|sr)\b)")
_MOST_SEPARATORS_IN_A_SENTENCE = 3
_SAMPLE_LINES = 200
_SPLIT_REMEDY = (
    "put one entry on each line, name the file .csv if it is a table or a row of entries, "
    "or put double quotes around a line that is one phrase"
)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Made one at a time: `splitlines` would hold the whole file a second time."""
    for number, match in enumerate(re.finditer("(?m)^.*$", text), 1):
        yield number, match[0]


def is_ruler(line: str) -> bool:
    return _RULER.fullmatch(line) is not None


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, raw_line in numbered_lines(text):
        line = raw_line.strip().strip("\ufeff\u200b\x1a").strip()  # joined files keep their marks
        if line and not _COMMENT.match(line) and not is_ruler(line):
            yield number, line


def unquoted(text: str) -> str:
    match = _QUOTED.fullmatch(text)
    return _inside_quotes(match) if match else text


def read_lines(text: str, entries: Entries, after_line: int = 0) -> None:
    def body() -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in content_lines(text) if number > after_line)

    sample = [line for _, line in islice(body(), _SAMPLE_LINES)]
    is_marked = sum(bool(_LIST_MARK.match(line)) for line in sample) > max(1, len(sample) / 2)
    count, separated = 0, []
    for number, line in body():
        count += 1
        if mark := _BULLET.match(line) or (_LIST_MARK.match(line) if is_marked else None):
            line = line[mark.end() :]
        elif _LIST_MARK.match(line):
            entries.warn(number, "the mark or number at the start is part of the entry; remove it if it only lists")
        if quoted := _QUOTED_LINE.fullmatch(line):
            entries.add_phrase(_inside_quotes(quoted), number)
            continue
        phrase = _without_trailers(line, number, entries)
        if _holds_separators(phrase, number):
            separated.append(number)
        entries.add_phrase(phrase, number)
    if len(separated) > count / 2:
        raise EntryError(separated[0], f"commas or semicolons may be dividing entries or columns; {_SPLIT_REMEDY}")
    for number in separated:
        entries.warn(number, f"the line holds a comma or semicolon and is read as one phrase; {_SPLIT_REMEDY}")


def _inside_quotes(match: re.Match[str]) -> str:
    return next(filter(None, match.groups())).replace('""', '"')


def _without_trailers(line: str, number: int, entries: Entries) -> str:
    """Cutting an entry short blocks more, never less, so it is the safe reading."""
    if comment := _TRAILING_COMMENT.search(line):
        entries.warn(number, "the text from # on is read as a comment; put double quotes around the entry to settle it")
        line = line[: comment.start()]
    elif " #" in line or "\t#" in line:
        entries.warn(number, "the text from # on is part of the entry; put a space after # if it is a comment")
    if line.count('"') % 2 and '"' in (line[0], line[-1]):
        entries.warn(number, "the lone quote is part of the entry; close it or remove it")
    return line.rstrip(",;，、； \t") or line


def _holds_separators(phrase: str, number: int) -> bool:
    if "\t" in phrase:
        raise EntryError(number, f"a tab may be dividing entries or columns; {_SPLIT_REMEDY}")
    separators = len(_SEPARATOR.findall(phrase))
    if separators > _MOST_SEPARATORS_IN_A_SENTENCE:
        raise EntryError(number, f"the line is full of commas or semicolons; {_SPLIT_REMEDY}")
    return separators > 0
