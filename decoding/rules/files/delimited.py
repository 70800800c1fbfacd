"""Reads CSV, TSV and similar tables: finds the separator, and cuts the text into rows."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from decoding.rules.files.entries import Entries, EntryError
from decoding.rules.files.lines import content_lines, is_ruler, numbered_lines, read_lines, unquoted
from decoding.rules.files.names import (
    column_number,
    is_number,
    is_only_a_header,
    names_a_detail,
    names_phrases,
    phrase_columns,
)
from decoding.rules.files.table import HEAD_ROWS, Record, find_header, read_table

_SEPARATORS = "\t;,|"  # In a tie the earlier one wins, as it is less likely to be inside a phrase.
_EXCEL_HINT = re.compile(r'"?sep=([^\w"\n])"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_COMMENT = re.compile(r"\s*#+(?:$| +[^,;|\s])")  # A lone # is no comment: it can head a column of row numbers.
_MARKDOWN_RULER = re.compile(r"[|+][-=:|+ ]+")
# Many programs write TSV with no quoting, so a cell such as `"b" word` means just what it shows.
_TSV_CELL_WITH_QUOTES = re.compile(r'(?<![^\t]) *("[^"\t]+" *[^"\s][^\t]*|"[^"\t]+" +"[^\t]*)')
_EXCEL_TEXT = re.compile(r'="(.*)"')


def read_delimited(text: str, column: str | None, entries: Entries) -> None:
    separator = _find_separator(text, column)
    if separator is None:
        _read_single_column(text, column, entries)
    else:
        entries.note(f"a table separated by {separator!r}")
        read_table(_rows(text, separator, entries), column, entries)


def is_plainly_a_table(text: str, column: str | None) -> bool:
    """Tells whether a file is a table, although its name does not end in .csv or the like."""
    if _EXCEL_HINT.match(text):
        return True
    separator = _find_separator(text, column)
    if separator is None:
        return False
    head = _head(text, separator)
    if not _is_mostly_split(head):
        return False
    if column is not None or _has_header(head, None):
        return True
    return len(head) > 1 and all(_is_scored(row) for row in head)


def _is_scored(row: Record) -> bool:
    numbers = [cell for cell in row.filled if is_number(cell)]
    # In "win $1,000", the digits after the comma are part of the phrase and not a score.
    return bool(numbers) and len(row.filled) - len(numbers) <= 1 < len(row.filled) and not _splits_a_number(row)


def _splits_a_number(row: Record) -> bool:
    return re.search(r"\d,\d{3}$", ",".join(row.filled)) is not None


def _find_separator(text: str, column: str | None) -> str | None:
    """Returns None for one column. `csv.Sniffer` would take letters for separators, and fail on a title row."""
    if hint := _EXCEL_HINT.match(text):
        return hint[1]
    heads = {separator: _head(text, separator) for separator in _SEPARATORS}
    for separator, head in heads.items():
        if _has_header(head, column):
            return separator
    split = {separator: head for separator, head in heads.items() if _is_mostly_split(head)}
    return max(split, key=lambda separator: _how_well_split(split[separator]), default=None)


def _has_header(head: list[Record], column: str | None) -> bool:
    at = find_header(head, column if column_number(column) is None else None)
    return at is not None and len(head[at].filled) > 1 and _is_mostly_split(head[at:], or_half=True)


def _is_mostly_split(head: list[Record], or_half: bool = False) -> bool:
    if head and or_half and any(map(names_a_detail, head[0].cells)):
        return True  # The header names a detail such as `Reason`, so this is a table even if rows omit that cell.
    return 2 * sum(len(row.cells) > 1 for row in head) + or_half > len(head)


def _how_well_split(head: list[Record]) -> int:
    return len(head[0].cells) if len(head) == 1 else sum(len(row.cells) > 1 for row in head)


def _head(text: str, separator: str) -> list[Record]:
    head: list[Record] = []
    with suppress(EntryError):  # The separator may be wrong. A real fault is reported when the rows are read.
        head.extend(islice((row for row in _rows(text, separator) if any(row.cells)), HEAD_ROWS))
    return head


def _rows(text: str, separator: str, entries: Entries | None = None) -> Iterator[Record]:
    # Without `strict`, one unclosed quote would swallow the rest of the file.
    reader = csv.reader(_table_lines(text, separator, entries), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if entries and reader.line_num > line and any(separator in cell.partition("\n")[2] for cell in cells):
                entries.warn(line, "a quoted cell runs over lines that look like rows; check that its quote is closed")
            yield Record(line, [_cell_text(cell.strip()) for cell in cells])
            line = reader.line_num + 1
    except csv.Error:
        raise EntryError(
            line, 'a quote is unclosed or misplaced; put the whole cell in double quotes, and write "" for one inside'
        ) from None


def _table_lines(text: str, separator: str, entries: Entries | None) -> Iterator[str]:
    """Yields the lines for the CSV parser. Comments and rulers become blank lines, so line numbers stay true."""
    padding = re.compile(f'" +(?={re.escape(separator)}|$)')
    for number, raw_line in numbered_lines(text):
        line = raw_line.strip("\ufeff\x1a")
        is_hint = number == 1 and _EXCEL_HINT.match(line)
        if is_hint or _COMMENT.match(line) or is_ruler(line) or _MARKDOWN_RULER.fullmatch(line):
            # A spreadsheet does not quote a cell such as "# 1 seller", so a real row can look like a comment.
            if entries and _COMMENT.match(line) and re.search(rf"{re.escape(separator)}\w", line):
                entries.warn(number, "the row is read as a comment; if it is an entry, put double quotes around it")
            yield "\n"
        else:
            if separator == "\t" and '"' in line:
                line = _TSV_CELL_WITH_QUOTES.sub(lambda cell: '"' + cell[1].replace('"', '""') + '"', line)
            yield (padding.sub('"', line) if '" ' in line else line) + "\n"


def _cell_text(cell: str) -> str:
    if cell.startswith(("'", "“", "‘", "„", "`")):
        return unquoted(cell)
    formula = _EXCEL_TEXT.fullmatch(cell) if cell.startswith("=") else None
    return formula[1] if formula else cell


def _read_single_column(text: str, column: str | None, entries: Entries) -> None:
    """Reads the column as lines of text, because an Excel that separates by semicolons leaves commas unquoted."""
    head = [Record(number, [unquoted(line)]) for number, line in islice(content_lines(text), HEAD_ROWS)]
    if not head:
        return
    number = column_number(column)
    name = column if number is None else None
    header = _single_header(head, name, entries)
    if (name is not None and header is None) or number not in (None, 1):
        raise EntryError(head[0].line, "there is one column, and --column names another; check it, or leave it out")
    words = re.split(r"[\s:]+", head[0].cells[0])
    if header is None and len(words) > 1 and is_only_a_header(words[0]) and all(map(names_a_detail, words[1:])):
        raise EntryError(head[0].line, "the columns have no usual separator; use commas, semicolons or tabs")
    after_line = header.line if header else 0
    for line, content in content_lines(text):
        if line > after_line and unquoted(content) == content and re.search(r"(?<!\d),+[^\s,]|,[^\s\d,]", content):
            raise EntryError(
                line, "this row has several cells and most have one; give each entry a line, or put it in double quotes"
            )
    entries.note(f"one column, below the header on line {header.line}" if header else "one column, with no header")
    read_lines(text, entries, after_line)


def _single_header(head: list[Record], name: str | None, entries: Entries) -> Record | None:
    """Finds the header of a single column. It looks like an entry, so it must be first, or follow a title or gap."""
    candidates = [at for at, row in enumerate(head[:5]) if phrase_columns(row.cells, name)]
    for at in reversed(candidates):
        row, (heading,) = head[at], head[at].cells
        is_sure = name is not None or is_only_a_header(heading)
        if at == 0 or (is_sure and (row.line > head[at - 1].line + 1 or _is_a_title(head[0].cells[0]))):
            if not is_sure:
                entries.warn(row.line, "the row is read as a header; if it is an entry, add the header Phrase above it")
            for title in head[:at]:
                entries.warn(title.line, "the row is above the header and is not blocked; move it if it is an entry")
            return row
    return None


def _is_a_title(line: str) -> bool:
    words = re.findall(r"\w+", line)
    return len(words) > 1 and any(map(names_phrases, words))
