"""Parses YAML into nodes. They are built from the parser's events, so `no` and `007` are never converted."""

import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import yaml

from decoding.rules.files.entries import EntryError
from decoding.rules.files.nodes import Node, TreeBuilder

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_HARMLESS_TAGS = (None, *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "seq", "map")))
_WRAP_COLUMN = 70  # Programs that write YAML wrap long text near column 80.
_COMMENT = re.compile(r"(?<![^\s,\[{])#+(.?)")
# YAML reads a space such as U+00A0 as a letter. This finds one in indentation, or beside a dash, a key or a bracket.
_ODD_SPACE = "[\xa0\u2000-\u200a\u202f\u3000]"
_MISPLACED_SPACE = re.compile(
    rf"(?:^ *(?:-|[\w-]+:)?|(?:^ *- +|[{{,] *)[a-z_\d]+:){_ODD_SPACE}|^ *\w+{_ODD_SPACE}+:|: +\[.*\]{_ODD_SPACE}+$"
)
# These find an entry that a comma has cut in two, as in [earn $1,000] and [Acme, Inc.].
# They search the left half, the comma and the right half, with a line feed between each two.
_CUT_ENTRY = re.compile(r"(?<![\w.])\d+\n,\n(?!0\.\d)\d|\d\n,\n\d{3}\b|[^.]\n, ?\n(?:Inc|Ltd|Corp|Co|Jr|Sr)\.$")
_TWO_NUMBERS = re.compile(r"[\d.]+\n,\n(?!0\d\d)[\d.]+")
_QUOTE_IT = "put quotes around an entry that begins with punctuation such as * & ! @ or holds ': ' or ' #'"


def parse_yaml(text: str) -> list[Node]:
    tree, lines = TreeBuilder(), text.split("\n")
    quoted_until: dict[int, int] = {}  # Maps each line to the column at which its last quoted text ends.
    try:
        for before, event in pairwise(_events(text)):
            if isinstance(event, yaml.CollectionEndEvent):
                tree.close()
            elif isinstance(event, yaml.NodeEvent):
                tree.add(_node(event, lines))
                if getattr(event, "style", None):
                    quoted_until |= _quoted_span(event)
                elif isinstance(event, yaml.ScalarEvent) and isinstance(before, yaml.ScalarEvent) and not before.style:
                    _refuse_cut_entry(before, event, lines)
    finally:  # Such a space often breaks the YAML, and then it is the cause to report.
        _refuse_odd_spaces(lines, quoted_until)
    _refuse_entries_lost_to_comments(lines, quoted_until)
    return tree.documents


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        # The parser's message is not passed on, because it may quote the file.
        is_unfinished = "scanning" in (error.context or "")
        mark = error.context_mark if is_unfinished else error.problem_mark
        raise EntryError(
            mark.line + 1 if mark else 1, f"the YAML is broken; indent evenly with spaces, and {_QUOTE_IT}"
        ) from None
    except yaml.YAMLError:
        control = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, control.start() if control else 0) + 1
        raise EntryError(line, "YAML does not allow a control character that is here; remove it") from None


def _node(event: Any, lines: list[str]) -> Node:
    line, last_line = event.start_mark.line + 1, event.end_mark.line + 1
    if event.anchor is not None or event.tag not in _HARMLESS_TAGS:
        raise EntryError(line, f"YAML takes this for an alias, anchor or tag, which a list cannot use; {_QUOTE_IT}")
    if not isinstance(event, yaml.ScalarEvent):
        return Node([] if isinstance(event, yaml.SequenceStartEvent) else {}, line)
    spanned = lines[line - 1 : last_line] if event.style not in ("|", ">") else []
    is_wrapped = len(spanned) > 1 and len(spanned[0]) >= _WRAP_COLUMN and not spanned[1].lstrip().startswith("- ")
    if len(spanned) > 1 and not is_wrapped:
        # YAML joins a misindented entry to the one above. Put the line break back, so that the entry is refused.
        return Node("\n".join(spanned), line)
    return Node(event.value, line, is_bare=not event.style)


def _quoted_span(event: Any) -> dict[int, int]:
    first, last = event.start_mark.line + 1, event.end_mark.line + 1
    return dict.fromkeys(range(first, last), sys.maxsize) | {last: event.end_mark.column}


def _refuse_cut_entry(left: Any, right: Any, lines: list[str]) -> None:
    end, start = left.end_mark, right.start_mark
    if end.line == start.line < len(lines) and lines[end.line].startswith(",", end.column):
        pair = f"{left.value}\n{lines[end.line][end.column : start.column]}\n{right.value}"
        if _CUT_ENTRY.search(pair) and not _TWO_NUMBERS.fullmatch(pair):
            raise EntryError(
                end.line + 1,
                'a comma seems to cut an entry in two; put quotes around the entry, as in ["win $5,000", other], '
                "or around each of the two if they are separate",
            )


def _refuse_odd_spaces(lines: list[str], quoted_until: dict[int, int]) -> None:
    for number, line in enumerate(lines, 1):
        if not line.isascii() and _MISPLACED_SPACE.search(line.partition("#")[0], quoted_until.get(number, 0)):
            raise EntryError(number, "YAML does not take a no-break or wide space for a space; type an ordinary one")


def _refuse_entries_lost_to_comments(lines: list[str], quoted_until: dict[int, int]) -> None:
    """Refuses an entry that YAML would cut short: it reads `- #sale` as empty, and `- Room #5` as `Room`."""
    for number, line in enumerate(lines, 1):
        comment = "#" in line and _COMMENT.search(line, quoted_until.get(number, 0))
        if comment and comment[1].strip():
            before = line[: comment.start()].strip()
            if before and not before.endswith(("'", '"', "]", "}")):
                raise EntryError(
                    number, "YAML drops the text from # on; put quotes around the entry, or a space after a comment's #"
                )
