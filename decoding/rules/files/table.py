"""Finds the phrases among rows of cells: which row is the header, and which column counts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from decoding.rules.files.doubts import NO, STILL_BLOCKED, YES, is_marked_as_allowed
from decoding.rules.files.entries import Entries, EntryError
from decoding.rules.files.names import (
    column_number,
    could_be_a_category,
    is_a_kind_of_entry,
    is_a_known_name,
    is_number,
    is_often_a_label,
    is_only_a_details_name,
    names_a_detail,
    names_no_words,
    names_phrases,
    phrase_columns,
    squeezed,
)

HEAD_ROWS = 50
_WIDEST_LONE_HEADER = 12
_SUM_LABELS = ("Total", "TOTAL", "Grand Total", "Sum")
_MISSING_VALUES = ("", "na", "nan", "none", "null", "unknown", "tbd")
_ONLY_ROW = "the only row could be a header or entries; give each entry a line below it"
_CHOOSE = "choose one with --column NAME or --column NUMBER, or head it Phrase"


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def read_table(rows: Iterable[Record], column: str | None, entries: Entries) -> None:
    rows = (row for row in rows if any(row.cells))
    head = list(islice(rows, HEAD_ROWS))
    if not head:
        return
    number = column_number(column)
    name = column if number is None else None
    header_at = find_header(head, name) if number is None else _header_for_number(head, number - 1, entries)
    if header_at is not None:
        header = head[header_at]
        if column is None:
            _refuse_doubtful_header(head, header_at)
        chosen = _named_column(header, name) if number is None else number - 1
        _report_what_is_left_out(head[:header_at], header, chosen, column is not None, entries)
        _read_column(chain(head[header_at + 1 :], rows), header, chosen, entries)
    elif name is not None:
        raise EntryError(head[0].line, "no header has the name given with --column; check it, or give a number")
    elif number is not None:
        entries.note(f"column {number}; no header was recognised, so the first row counts too")
        _read_column(chain(head, rows), None, number - 1, entries)
    elif len(head) == 1:
        if len(head[0].filled) > 1 and all(map(is_a_known_name, head[0].filled)):
            raise EntryError(head[0].line, _ONLY_ROW)
        entries.note("one row, with an entry in each cell")
        for cell in head[0].filled:
            entries.add_phrase(cell, head[0].line)
    else:
        _read_only_column_of_words(head, rows, entries)


def find_header(head: Sequence[Record], name: str | None) -> int | None:
    """Finds a row of column names with only titles above it. An entry that happens to be `word` is no header."""
    lone_header_at = None
    for at, row in enumerate(head):
        filled = row.filled
        if len(head) == 1 and len(filled) > _WIDEST_LONE_HEADER:
            break
        if not phrase_columns(row.cells, name):
            continue
        if len(filled) == 1:
            if at == 0 or (name is not None and lone_header_at is None):
                lone_header_at = at  # This may still be a title, if a row of several names follows.
            continue
        is_set_apart = at == 0 or row.line > head[at - 1].line + 1
        is_widest_yet = all(len(above.filled) < len(filled) for above in head[:at])
        is_all_names = not any(map(is_number, filled))
        if name is not None or (is_all_names and (is_set_apart or is_widest_yet or _is_plainly_a_header(row))):
            return at
    return lone_header_at


def _header_for_number(head: Sequence[Record], chosen: int, entries: Entries) -> int | None:
    """Finds the header when `--column` gives a number. A row that may be data is kept, so that no entry is lost."""
    at = find_header(head, None)
    if at is None:
        others = _other_cells(head[0], chosen)
        is_scored = len(head) > 1 and all(map(is_number, _other_cells(head[1], chosen)))
        is_header = all(map(is_a_known_name, head[0].filled)) or (is_scored and all(map(names_no_words, others)))
        return 0 if others and is_header else None
    header = head[at]
    if chosen >= len(header.cells) or not header.cells[chosen] or is_a_known_name(header.cells[chosen]):
        return at
    if _may_be_data(head, at):
        return None
    entries.warn(header.line, "the row is read as a header; give --column its name, or add a header above an entry")
    return at


def _other_cells(row: Record, chosen: int) -> list[str]:
    return [cell for at, cell in enumerate(row.cells) if cell and at != chosen]


def _column(rows: Iterable[Record], at: int) -> list[str]:
    return [row.cells[at] for row in rows if at < len(row.cells) and row.cells[at]]


def _repeats_like_categories(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and 3 * len(set(cells)) <= 2 * len(cells)


def _may_be_data(head: Sequence[Record], at: int) -> bool:
    """Tells whether a supposed header may be a row such as `damn,profanity`, or may head a column of yes and no."""
    header = head[at]
    chosen = phrase_columns(header.cells, None)[0]
    name, body = header.cells[chosen], [row for row in head[at + 1 :] if row.cells != header.cells]
    cells = _column(body, chosen)
    worded = [
        other for other in range(len(header.cells)) if other != chosen and not all(map(is_number, _column(body, other)))
    ]
    if not worded or not cells:
        return False
    if len(cells) > 1 and (all(map(names_phrases, cells)) or {cell.casefold() for cell in cells} <= YES | NO):
        return True
    is_amid_rows = at > 0 and len(head[at - 1].filled) >= len(header.filled)
    if is_amid_rows and any(header.cells[other] in _column(body, other) for other in worded):
        return True
    unknown = [other for other in worded if header.cells[other] and not names_no_words(header.cells[other])]
    if is_often_a_label(name) and (unknown or name in cells):
        return True
    numbered = [other for other in range(len(header.cells)) if other not in worded and _column(body, other)]
    if any(names_no_words(header.cells[other]) for other in numbered):
        return False  # A name such as `Id` above numbers is not data.
    if not unknown or unknown[0] > chosen:
        return False
    if 2 * sum(map(is_a_kind_of_entry, cells)) > len(cells):
        return True
    if any(is_only_a_details_name(cell) and cell not in _column(body, at) for at, cell in enumerate(header.cells)):
        return False
    return could_be_a_category(name) or name in cells or _repeats_like_categories(cells)


def _is_plainly_a_header(row: Record) -> bool:
    return any(map(names_a_detail, row.cells))


def _refuse_doubtful_header(head: Sequence[Record], at: int) -> None:
    """An entry such as `stop word` can make its row pass for a header."""
    header = head[at]
    if len(phrase_columns(header.cells, None)) == 1 and _may_be_data(head, at):
        raise EntryError(header.line, f"it is unclear which column holds phrases and which their categories; {_CHOOSE}")
    if _is_plainly_a_header(header):
        return
    if len(head) == 1:
        raise EntryError(header.line, _ONLY_ROW)
    if len(header.filled) > 1 and any(len(above.filled) >= len(header.filled) for above in head[:at]):
        raise EntryError(
            header.line, "the row could be a header or entries; remove the rows above it, or choose with --column"
        )


def _named_column(header: Record, name: str | None) -> int:
    first, *others = phrase_columns(header.cells, name)
    if others:
        numbers = " and ".join(str(at + 1) for at in (first, *others))
        raise EntryError(header.line, f"columns {numbers} could each hold the phrases; choose with --column NUMBER")
    return first


def _report_what_is_left_out(
    titles: list[Record], header: Record, chosen: int, was_asked: bool, entries: Entries
) -> None:
    if chosen >= len(header.cells):
        raise EntryError(header.line, f"there are only {len(header.cells)} columns; give --column one of them")
    entries.note(f"column {chosen + 1}, {header.cells[chosen]!r}, below the header on line {header.line}")
    for title in titles:
        entries.note(f"line {title.line} is a title, not an entry: {' '.join(title.filled)!r}")
        if not _is_plainly_a_header(header):
            entries.warn(title.line, "the row is above the header and is not blocked; move it down if it is an entry")
    unknown = [at + 1 for at, name in enumerate(header.cells) if name and at != chosen and not names_no_words(name)]
    if unknown and not was_asked:
        entries.warn(
            header.line,
            f"the row is read as a header, and only column {chosen + 1} is blocked, not column "
            f"{', '.join(map(str, unknown))}; confirm that with --column, or move all phrases into one column",
        )


def _read_column(rows: Iterable[Record], header: Record | None, chosen: int, entries: Entries) -> None:
    width = None
    names = [squeezed(name) for name in header.cells] if header else []
    for line, cells in rows:
        if header is not None:
            if cells == header.cells:  # Files that were joined repeat their header.
                continue
            width = len(header.cells) if len(header.filled) > 1 else chosen + 1
        if width is not None and any(cells[width:]):
            raise EntryError(
                line, "the row has more cells than the header; put double quotes around a cell that holds the separator"
            )
        if chosen >= len(cells):
            raise EntryError(line, f"the row has no column {chosen + 1}; give it all its cells, or remove it")
        if not cells[chosen]:
            entries.warn(line, f"column {chosen + 1} is blank, so the row blocks nothing; fill it in or remove the row")
            continue
        if header is not None and header.cells[chosen] in cells and names_a_detail(cells[chosen]):
            _report_second_header(Record(line, cells), header, entries)
        if len(cells) == 1 and "," in cells[0] and (width or 1) > 1:
            entries.warn(line, "the row has one cell and is read as one phrase; use the same separator as the header")
        if cells[chosen] in _SUM_LABELS:
            entries.warn(line, "the row looks like a sum, and its label is blocked; remove it unless it is an entry")
        if any(
            at != chosen and is_marked_as_allowed(cells[chosen], names[at] if at < len(names) else "", cell)
            for at, cell in enumerate(cells)
        ):
            entries.warn(line, STILL_BLOCKED)
        entries.add_phrase(cells[chosen], line)


def _report_second_header(row: Record, header: Record, entries: Entries) -> None:
    problem = "a second table, with its phrases in another column, seems to begin here; give it its own file"
    if set(header.filled) <= set(row.filled):
        raise EntryError(row.line, problem)
    entries.warn(row.line, problem)


def _read_only_column_of_words(head: list[Record], rest: Iterator[Record], entries: Entries) -> None:
    """Reads a table with no known header. One column must hold words, and all the others numbers."""
    first = head[0]
    worded = {at for row in head[1:] for at, cell in enumerate(row.cells) if cell and not is_number(cell)}
    worded = worded or {at for at, cell in enumerate(first.cells) if cell and not is_number(cell)}
    if len(worded) != 1:
        raise EntryError(first.line, f"it is unclear which column holds the phrases; {_CHOOSE}")
    (chosen,) = worded
    if any(first.cells[:chosen]) and _repeats_like_categories(_column(head, chosen)):
        raise EntryError(first.line, f"the words repeat like categories, so the numbers may be the entries; {_CHOOSE}")
    others = _other_cells(first, chosen)
    if others and all(map(names_no_words, others)):
        if all(map(names_a_detail, first.filled)):
            raise EntryError(first.line, f"no column of this header seems to hold phrases; {_CHOOSE}")
        entries.note(f"line {first.line} is a header")
        head = head[1:]
    elif _heads_columns_of_numbers(head, chosen):
        entries.warn(first.line, f"the row is read as a header and is not blocked; head column {chosen + 1} Phrase")
        head = head[1:]
    elif not others and all(len(row.filled) > 1 for row in head[1:]):
        entries.warn(first.line, "the row looks like a title, and is blocked; remove it unless it is an entry")
    entries.note(f"column {chosen + 1}, the only one with words")
    _read_column((_with_words_only_in(chosen, row) for row in chain(head, rest)), None, chosen, entries)


def _heads_columns_of_numbers(head: Sequence[Record], chosen: int) -> bool:
    """Tells whether the first row has a name, and not a gap such as `n/a`, above each column of numbers."""
    first, *body = head
    others = _other_cells(first, chosen)
    are_names = bool(others) and not any(is_number(cell) or squeezed(cell) in _MISSING_VALUES for cell in others)
    return are_names and len(body) > 1 and all(len(_other_cells(row, chosen)) >= len(others) for row in body[:2])


def _with_words_only_in(chosen: int, row: Record) -> Record:
    if any(cell and at != chosen and not is_number(cell) for at, cell in enumerate(row.cells)):
        raise EntryError(row.line, f"more than one column holds words; {_CHOOSE}")
    return row
