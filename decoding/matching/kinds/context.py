"""Reads what the text around a number says that it is: its label, its key, its column's header or its heading."""

import csv
import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache

from decoding.matching.folding import fold
from decoding.matching.kinds import vocabulary

_LETTER = "[a-zа-яα-ω]"
_CLAUSE = 120  # characters that are searched for a label
_LONGEST_ROW = 600
_NAME_REACH, _HINT_REACH = 40, 20  # letters that may stand between the number and a word that is near it
_NO_WORD = r"\\[nrt]|</[a-z]+>|<(?:[a-z]{1,2}|strong|span|code)>|\biPhone"
_HUMP_OR_ESCAPE = re.compile(rf"{_NO_WORD}|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{{2}})")
_SENTENCE_END = re.compile(r"[^\W\d]{4}[.!?] |\d[.!?] |[。！？]")
_KEY = re.compile(r"""(?:["']([^"'\n]{1,60})["']\s*:|\b([\w.-]{1,60})\s*(?:=>?))[\s\[\\"']*\Z""")
_CELL_EDGE = re.compile(r"""([|\t,;]|(?<=\S)  )[ *_`"']*\Z""")
_LIST_ITEM = re.compile(r"\s*(?:[-*+•]|\d{1,3}[.)])\s")
_WORD = re.compile(r"[^\W\d_]")
_TWO_DIGITS = re.compile(r"\d\d")
_ZEROS = str.maketrans("123456789", "0" * 9)
_LONG_NUMBER = re.compile(r"\d{6,},?")


class Says(IntEnum):
    """How strongly the context says that a number is of the kind."""

    OTHER = 0  # order 7238 1326
    NOTHING = 1
    HINTED = 2  # Call the front gate at 7238 1326
    NEAR = 3  # Call 7238 1326, or: The phone in the hall has 7238 1326
    NAMED = 4  # Phone: 7238 1326


def _plain(text: str) -> str:
    """`phoneNumber`, `PHONE_NUMBER` and `Phone number` read the same."""
    return fold(_HUMP_OR_ESCAPE.sub(" ", text))


def any_of(words: str) -> str:
    """A pattern for a list from `vocabulary`, on folded text."""
    entries = sorted((fold(word) for word in words.split()), key=len, reverse=True)

    def either(entries: list[str]) -> str:
        return "|".join(re.escape(each.strip("*")) + f"{_LETTER}*" * each.endswith("*") for each in entries) or "(?!)"

    whole, endings = ([each for each in entries if each.startswith("*") == is_open] for is_open in (False, True))
    return f"(?:(?<!{_LETTER})(?:{either(whole)})|{either(endings)})(?!{_LETTER})"


_NUMBER_WORD = re.compile(rf"{any_of(vocabulary.NUMBER)}\.?")
_LINKING_WORD = re.compile(any_of(f"{vocabulary.NUMBER} {vocabulary.LINKING}"))
_OTHER = re.compile(any_of(vocabulary.OTHER))
_BELONGING = re.compile(rf"\D*{any_of('for of on für de du pour para per voor')}[^\d,.;]*")
_LABEL_AFTER = re.compile(r"[ (*-]{0,3}(?:is (?:my|our|your|his|her|their|the) (\w+ ?\w*)|(\w+)(?![\w:]| [^\W\d]))")


class Labels:
    """`names` say what a number is, as `phone` does. `hints` only suggest it, as `call` does."""

    def __init__(self, names: str, hints: str) -> None:
        self._own = re.compile(f"(?P<name>{any_of(names)})|{any_of(hints)}")
        self._read = lru_cache(256)(self._read_words)

    def before(self, before: str, text: str) -> Says:
        """`text` begins with the number."""
        if "<td" in before:  # An HTML table is read as one of Markdown.
            before = re.sub(r"\s*(?:</t[dh]>\s*)?<t[dh]\b[^>]{0,99}>", "|", before).replace("</tr>", "\n")
        if before.rstrip(" \n[\\\"'").endswith((":", "=", ">")) and (key := _KEY.search(before[-_CLAUSE:])):
            name = key[1] or key[2]
            # A key speaks for its value, unless it is as empty as the one in `{"card": {"number": ...}}`.
            return self._clause(before if _only_links(name) else name)
        above, _, line = before.rpartition("\n")
        header = self._header(above, line, text)
        if header in (Says.OTHER, Says.NAMED) and self._clause(line) is not Says.NAMED:
            return header
        if (says := self._clause(line)) is not Says.NOTHING:
            return says
        return header if header is not Says.NOTHING else self._heading(above, line)

    def after(self, after: str) -> Says:
        """As in `7238 1326 (mobile)` and `7238 1326 is my phone`, but not in `7238 1326 mobile users`."""
        label = _LABEL_AFTER.match(after)
        found = label and self._own.search(_plain(f"my {label[1]}" if label[1] else label[2]))
        return Says.NOTHING if not found else Says.NAMED if found["name"] else Says.NEAR

    def _clause(self, text: str) -> Says:
        """What the words at the end of this text say of a number that follows them."""
        text = text[-_CLAUSE:]
        # With every digit as 0, the rows of a table or a log read alike, and no private number stays in the cache.
        return self._read(text.translate(_ZEROS)) if _WORD.search(text) else Says.NOTHING

    def _read_words(self, text: str) -> Says:
        words, says, own_end = _plain(text), Says.NOTHING, 0
        for found in self._own.finditer(words):
            between, own_end = words[found.end() :], found.end()
            reach = _NAME_REACH if found["name"] else _HINT_REACH
            if _only_links(between):
                says = max(says, Says.NAMED if found["name"] else Says.NEAR)
            elif sum(map(str.isalpha, between)) <= reach and not _SENTENCE_END.search(between):
                says = max(says, Says.NEAR if found["name"] else Says.HINTED)
        others = list(_OTHER.finditer(words, own_end))
        if not others or re.search(r"[\w.,;!?]", _NUMBER_WORD.sub("", _LONG_NUMBER.sub("", words[others[-1].end() :]))):
            return says
        # In `the phone number for your order is`, the order is not what the number is.
        is_owner = says is Says.NEAR and _BELONGING.fullmatch(words, own_end, others[-1].start())
        return says if is_owner else Says.OTHER

    def _header(self, above: str, line: str, text: str) -> Says:
        """What the header of the number's column says, in a table of Markdown, CSV or aligned text."""
        edge = _CELL_EDGE.search(line[-24:]) if line.strip() else re.search(r"([|\t,;])", text)
        if not edge or len(line) > _LONGEST_ROW:
            return Says.NOTHING
        column = len(_cells(line.rstrip('" ') + "  " * (edge[1] == "  "), edge[1])) - 1
        for row in _rows_with_words(above):
            if edge[1] not in row:
                break
            if len(row) <= _LONGEST_ROW and not _TWO_DIGITS.search(row):
                cell = "".join(_cells(row, edge[1])[column : column + 1]).strip()
                if len(cell) <= _NAME_REACH and (says := self._clause(cell)) is not Says.NOTHING:
                    return says
        return Says.NOTHING

    def _heading(self, above: str, line: str) -> Says:
        """What the line says that leads up to a number on a line of its own, or to the list that it is in."""
        is_alone = len(line) <= _NAME_REACH and _only_links(line)
        if not is_alone and not _LIST_ITEM.match(line):
            return Says.NOTHING
        for row in _rows_with_words(above):
            if _LIST_ITEM.match(row) and not row.rstrip("* ").endswith(":"):
                continue
            says = Says.NOTHING if re.search(r"\d{3}\W*(?:\w+\W*)?\Z", row[-_CLAUSE:]) else self._clause(row)
            return says if is_alone else min(max(says, Says.NOTHING), Says.NEAR)
        return Says.NOTHING


def _only_links(text: str) -> bool:
    return not _WORD.search(text) or not _WORD.search(_LINKING_WORD.sub("", _plain(text)))


def _rows_with_words(text: str) -> Iterator[str]:
    """The last comes first."""
    return filter(_WORD.search, reversed(text.split("\n")) if _WORD.search(text) else ())


def _cells(row: str, edge: str) -> list[str]:
    return re.split(r"(?<=\S)  +", row) if edge == "  " else next(csv.reader([row.replace("\r", "")], delimiter=edge))
