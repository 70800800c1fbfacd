"""Reads text that has one entry on each line."""

import re
from collections.abc import Iterator
from itertools import islice

from decoding.rules.files.doubts import SEPARATOR
from decoding.rules.files.entries import Entries, EntryError

_RULER = re.compile(r"[-=#*_~–—─━═ \t]{3,}|([-=#*~])\1{2,} .* \1{3,}")
_COMMENT = re.compile(r"(?:#+|//)(?:\s|$)")
_TRAILING_COMMENT = re.compile(r"\s#\s")
_BULLET = re.compile(r"(?:[-–—]\s+|[•◦▪‣●·]\s*)(?:\[[ xX]\]\s+)?(?=\S)")
# These marks can also begin an entry, as in "1. FC Köln", so they are removed only if most lines have one.
_LIST_MARK = re.compile(r"(?:[*+]|\d+[.)])\s+(?=\S)")
_QUOTED = re.compile(r"""(?:"((?:[^"]|"")+)"|'((?:[^']|\b'\b)+)'|[“„]([^“”]+)[”“]|‘([^‘]+)’|`([^`]+)`)""")
_QUOTED_LINE = re.compile(_QUOTED.pattern + r"\s*[,;]*(?:\s+#\s.*)?")
_SEVERAL_QUOTED = re.compile(_QUOTED.pattern + r"""[\s,;|]+["'“„‘`]""")
_SETTING = re.compile(r"(?:phrases|token_ids)\s*[:=]|(?i:token[_ ]?ids?)$|[\w.$][\w.$:\[\] ]*=\s*(?:\w+\()?[\[({]")
# One line such as "spam - junk" may be a title or a product. If most lines look so, the file has two columns.
_REMARKED = re.compile(r"\S(?: +(?:[-–—]|--|[-=]>|→) +|: +|:(?=[\d.]+$)| ?= ?)\S")
_NUMBERED = re.compile(r"^\d[\d.]*[ .):]\s*[^\d\s]|\S\s+\d[\d.]*$")
_FEWEST_LINES_FOR_A_SHAPE = 3
_MOST_SEPARATORS_IN_A_SENTENCE = 3
_SAMPLE_LINES = 200
_TRAILING_SEPARATORS = ",;，、；"
_SPLIT_REMEDY = (
    "put one entry on each line, name the file .csv if it is a table or a row of entries, "
    "or put double quotes around a line that is one phrase"
)


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields the lines one at a time, because `splitlines` would hold a second copy of the file."""
    for number, match in enumerate(re.finditer("(?m)^.*$", text), 1):
        yield number, match[0]


def is_ruler(line: str) -> bool:
    return _RULER.fullmatch(line) is not None


def content_lines(text: str) -> Iterator[tuple[int, str]]:
    for number, raw_line in numbered_lines(text):
        line = raw_line.strip().strip("\ufeff\u200b\x1a").strip()  # Joined files keep their byte-order marks.
        if line not in ("", '""') and not _COMMENT.match(line) and not is_ruler(line):  # "" is a blank CSV cell.
            yield number, line


def unquoted(text: str) -> str:
    match = _QUOTED.fullmatch(text)
    return _inside_quotes(match) if match else text


def read_lines(text: str, entries: Entries, after_line: int = 0) -> None:
    def body() -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in content_lines(text) if number > after_line)

    sample = [line for _, line in islice(body(), _SAMPLE_LINES)]
    is_marked = sum(bool(_LIST_MARK.match(line)) for line in sample) > max(1, len(sample) / 2)
    count, separated, cut_short = 0, [], []
    unquoted_sample: dict[int, str] = {}
    for number, line in body():
        count += 1
        if mark := _BULLET.match(line) or (_LIST_MARK.match(line) if is_marked else None):
            line = line[mark.end() :]
        elif _LIST_MARK.match(line):
            entries.warn(number, "the mark or number at the start is part of the entry; remove it if it only lists")
        if quoted := _QUOTED_LINE.fullmatch(line):
            entries.add_phrase(_inside_quotes(quoted), number)
            continue
        _refuse_code(line, number)
        line = _without_comment(line, number, entries)
        phrase = line.rstrip(_TRAILING_SEPARATORS + " \t") or line
        if phrase != line:
            cut_short.append(number)
        if count <= _SAMPLE_LINES:
            unquoted_sample[number] = phrase
        if _holds_separators(phrase, number):
            separated.append(number)
        entries.add_phrase(phrase, number)
    if len(separated) > count / 2:
        raise EntryError(separated[0], f"commas or semicolons may be dividing entries or columns; {_SPLIT_REMEDY}")
    for number in separated:
        entries.warn(number, f"the line holds a comma or semicolon and is read as one phrase; {_SPLIT_REMEDY}")
    # A list pasted from code has a comma on every line but the last. On a few lines, it may belong to the entry.
    if len(cut_short) <= count / 2 and not (count == 2 and cut_short == [next(body())[0]]):
        for number in cut_short:
            entries.warn(
                number, "the comma or semicolon at the end is dropped; remove it, or put double quotes around the entry"
            )
    _check_for_columns(unquoted_sample, len(sample), entries)


def _refuse_code(line: str, number: int) -> None:
    if _SEVERAL_QUOTED.match(line):
        raise EntryError(number, f"the line holds several quoted entries or columns; {_SPLIT_REMEDY}")
    if _SETTING.match(line):
        raise EntryError(
            number,
            "the line looks like code or a setting; leave only phrases, one a line, or write the whole file as YAML "
            "with `phrases` and `token_ids`. If the line is an entry, put double quotes around it",
        )


def _check_for_columns(phrases: dict[int, str], line_count: int, entries: Entries) -> None:
    def lines_if_most_have(shape: re.Pattern[str]) -> list[int]:
        numbers = [number for number, phrase in phrases.items() if shape.search(phrase)]
        return numbers if len(numbers) >= max(_FEWEST_LINES_FOR_A_SHAPE, 0.75 * line_count) else []

    if remarked := lines_if_most_have(_REMARKED):
        raise EntryError(
            remarked[0],
            "most lines seem to hold a phrase and then a remark or a value; leave only the phrases, "
            "or put double quotes around each line that is one phrase",
        )
    if numbered := lines_if_most_have(_NUMBERED):
        entries.warn(
            numbered[0], "most lines begin or end with a number, which is part of the entry; remove ranks and counts"
        )


def _inside_quotes(match: re.Match[str]) -> str:
    return next(filter(None, match.groups())).replace('""', '"')


def _without_comment(line: str, number: int, entries: Entries) -> str:
    """Drops a trailing comment. If it was part of the entry, the shorter entry blocks more, which is safer."""
    if comment := _TRAILING_COMMENT.search(line):
        entries.warn(number, "the text from # on is read as a comment; put double quotes around the entry to settle it")
        line = line[: comment.start()]
    elif " #" in line or "\t#" in line:
        entries.warn(number, "the text from # on is part of the entry; put a space after # if it is a comment")
    if line.count('"') % 2 and '"' in (line[0], line[-1]):
        entries.warn(number, "the lone quote is part of the entry; close it or remove it")
    return line.rstrip()


def _holds_separators(phrase: str, number: int) -> bool:
    if "\t" in phrase:
        raise EntryError(number, f"a tab may be dividing entries or columns; {_SPLIT_REMEDY}")
    separators = len(SEPARATOR.findall(phrase))
    if separators > _MOST_SEPARATORS_IN_A_SENTENCE:
        raise EntryError(number, f"the line is full of commas or semicolons; {_SPLIT_REMEDY}")
    return separators > 0
