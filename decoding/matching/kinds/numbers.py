"""A run of digit groups as people write it, and how it is attached to the text around it."""

import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cached_property, lru_cache

from decoding.matching.kinds.context import Labels, Says
from decoding.matching.kinds.recogniser import SPACED_LETTER, Recogniser, Verdict

FEWEST_DIGITS = 7

_DASHES, _SPACES = "\u2010\u2011\u2012\u2013\u2212\uff0d\u30fc", "\xa0\u2002\u2003\u2007\u2009\u200a\u202f\u3000"
_PLAIN = str.maketrans(
    _DASHES + _SPACES + "（）＋．／\u2015", "-" * len(_DASHES) + " " * len(_SPACES) + "()+./—"
)  # Keeps the length.
GAP = rf"(?:[-—\u2015 \t\r\n./()（）．／|*_`~>·•{_DASHES}{_SPACES}]|</?[a-z]{{0,6}}|&[a-z]{{0,4}};?|,(?<=\d{{4}},))"

# Every part of an extent is optional, so it ends at the first character that cannot be part of it.
_OPENING, _DIGIT = r"[(（]?[+＋]? ?\(?\*{0,3}", rf"(?>\d{GAP}{{0,24}})"
_RUN = re.compile(rf"{_OPENING}{_DIGIT}{{0,36}}")
_TAIL = re.compile(
    r"(?<!\. )(?<!\n)(?:(?<=[\d./_-])[\w./@-]{0,40})?[ ,(*+×=]{0,3}"  # the rest of a name, or an operator
    r"\w{0,14}(?:(?<= is)(?: \w{0,12}){0,3})?(?:(?<=[Ee][Xx][Tt])\.)? ?\d{0,6}"  # a label, a unit or an extension
)
_LONG = re.compile(rf"{_OPENING}{_DIGIT}{{{FEWEST_DIGITS}}}|1\W8\d\d\W")  # The second begins 1-800-FLOWERS.
_OPENING_AND_RUN = re.compile(r"\A(\D*)(.*\d)", re.DOTALL)
_ODD_GAP = re.compile(r"(?<=\d)(?![- .\n_,]\d)\D+")
_MARKUP = re.compile(r"[*_`~]|</?(?:b|i|u|em|strong|span|code|mark|wbr)>")
_GAP_SHAPES = {
    re.compile(expression): shape
    for expression, shape in {
        r"[-—](?: ?\r?\n *)?": "-",
        r" ?[-—·•] ?": "–",
        r" |&nbsp;": " ",
        r"[ \t]+": "\t",
        r"[ \t]*(?:\r?\n|<br ?/?>)[\s>]*(?:- )?": "\n",
        r"(?:\s*(?:\||</?t[dr]>))+\s*": "|",
        r"\.": ".",
        r" ?/ ?": "/",
        r", ?": ",",
        r"[ -]?\(": "(",
        r"\)(?:\s{0,2}| ?[-./—] ?)": ")",
        r"\) ?\(": "(",
        "": "",
    }.items()
}
_NO_GAPS = str.maketrans("", "", "".join(_GAP_SHAPES.values()) + "+_")


class Attached(IntEnum):
    NOT = 0
    TO_A_WORD = 1  # or to a path, or it is a term of a sum
    TO_A_NAME = 2  # It is part of an identifier or of a file's name.
    TO_A_NUMBER = 3  # It is part of a longer number, a price or a hash.


_LEFT = {
    Attached.TO_A_NUMBER: re.compile(r"(?:\d[.-]?|\d[eE][+-]|[$€£¥₹])\Z"),
    Attached.TO_A_NAME: re.compile(r"(?:[A-Z]-|[^\W_]_+|\d[A-Za-z]+)\Z"),
    Attached.TO_A_WORD: re.compile(rf"(?:{SPACED_LETTER}[-./]?|\d[/:]|[\d)] [+*×÷^%] |\d[+*×÷^]|[ (=]\.)\Z"),
}
_RIGHT = {
    Attached.TO_A_NUMBER: re.compile(r"[.-]?\d"),
    Attached.TO_A_NAME: re.compile(
        r"_+[^\W_]|\.(?:[a-z][a-z\d]{0,2}|[a-z]{3}[lx]|json|jpeg|webp|java|parquet)\b|-[A-Z]+\b|-?[A-Za-z]+\d"
    ),
    Attached.TO_A_WORD: re.compile(rf"-?{SPACED_LETTER}|[:%]\d|%| [+*×=] [\d-]|[+*×=]\d"),
}
_GLUED_LABEL = re.compile(rf"(?<![\w.-])(?:{SPACED_LETTER}+[-_.]?|wa\.me/)\Z")
_HASH = re.compile(r"(?=.*[a-f])[\da-f-]{32,}", re.IGNORECASE)
_CODE_BEFORE = re.compile(
    r"""(?:=|["']:|\w[(\[]|[\d\])'"],\s|return|[\n"']    """  # a value, an argument or an item
    r"""|[\w)] [<>&%^*+/]+ |[\d)] - |(?:\)|\b\d+)[<>&|*/]+)[\s\[({\\]*-?["']?\Z"""  # an operand
)
_CODE_AFTER = re.compile(r", ?[-\d]|,\r?\n|\)?;|\)[),]|\*[\w(]|/(?:\d{3}|\()| [+*] ")
_IN_A_SERIES = re.compile(r"(?:\d +\d+|\b[A-Z]{2}\d\d(?: [A-Z]{4})?) +\Z")
_SMALL_ITEM, _AFTER_SMALL_ITEMS = re.compile(r"\d{1,3}\s"), re.compile(r"(?:\s\d{1,3}){2}\s\Z")


class Number:
    """`shape` has its digits and one character for each gap, as `(415)555-0132` for `(415) **555**-0132`."""

    def __init__(self, labels: Labels, before: str, text: str) -> None:
        self._labels, self._before = labels, before
        self.text, self.near = _plain(text), _plain(before[-40:])
        opening, run = _OPENING_AND_RUN.findall(self.text[: _end(_RUN, text, 0) + 1])[0]
        self.shape = opening.replace("*", "") + _ODD_GAP.sub(lambda gap: _shape_of(gap[0]), run).partition("?")[0]

    def end(self, written: str) -> int:
        """Where a start of `shape` ends in `text`."""
        if self.text.startswith(written):
            return len(written)
        return _end(re.compile(rf"(?:\D*\d){{{len(digits_of(written))}}}"), self.text, 0)

    @cached_property
    def label(self) -> Says:
        return self._labels.before(self._before, self.text)

    @property
    def is_in_a_series(self) -> bool:
        return bool(_IN_A_SERIES.search(self.near))

    def is_in_code(self, end: int) -> bool:
        return bool(_CODE_BEFORE.search(self.near) or _CODE_AFTER.match(self.text, end))

    def verdict(self, end: int, needs: Says, may_touch: Attached = Attached.NOT) -> Verdict | None:
        """A match that ends here, if the context says at least `needs` and the number stands free enough."""
        label_after = self._labels.after(self.text[end:])
        if needs > Says.NOTHING and max(label_after, self.label) < needs:
            return None
        if needs <= Says.NOTHING and re.search(r"[\d)] \d", self.text[:end]):  # No identifier has a space in it.
            may_touch = max(may_touch, Attached.TO_A_NAME if needs is Says.OTHER else Attached.TO_A_WORD)
        left = next((how for how, edge in _LEFT.items() if edge.search(self.near[-8:])), Attached.NOT)
        right = next((how for how, edge in _RIGHT.items() if edge.match(self.text, end)), Attached.NOT)
        if Attached.TO_A_NUMBER in (left, right) or ((left or right) and self._is_in_a_hash()):
            return None
        if max(left, right) <= may_touch and needs is Says.OTHER:
            return Verdict(end)
        # A label may touch its number, as in `Fax415-555-0132`.
        if left > may_touch and not (_GLUED_LABEL.search(self.near) and self.label >= Says.NEAR):
            return None
        if right > may_touch and label_after is Says.NOTHING:
            return None
        is_labelled_after = label_after >= max(needs, Says.NEAR) and self.label is not Says.OTHER
        return Verdict(end, is_by_context=True) if self.label >= needs or is_labelled_after else None

    def _is_in_a_hash(self) -> bool:
        word = re.split(r"[^A-Za-z\d-]", self.near)[-1] + re.split(r"[^A-Za-z\d-]", self.text)[0]
        return bool(_HASH.fullmatch(word))


def digits_of(shape: str) -> str:
    return shape.translate(_NO_GAPS)


def groups_of(shape: str) -> list[str]:
    return re.findall(r"\d+", shape)


@lru_cache(1024)
def _shape_of(gap: str) -> str:
    """`?` for one that ends a number."""
    plain = gap if gap in ("*", " * ", " ** ") else _MARKUP.sub("", gap)
    return next((shape for written, shape in _GAP_SHAPES.items() if written.fullmatch(plain)), "?")


def _plain(text: str) -> str:
    """With ASCII's digits, dashes and spaces. Its length stays the same."""
    return text if text.isascii() else re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text.translate(_PLAIN))


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


def _extent(text: str, start: int) -> int:
    """Only a long number waits for the words after it. Its digits' values play no part, so a delay is no clue."""
    end = _end(_RUN, text, start)
    return _end(_TAIL, text, end) if _LONG.match(text, start) else end


def recogniser_of(labels: Labels, judge: Callable[[Number], Verdict | None], first: str = "") -> Recogniser:
    """`first` has the characters besides digits that can begin such a number."""
    # It begins with a set of characters, which `re` searches for fastest, and then looks at the number from its start.
    is_long_or_last = rf"(?={_LONG.pattern}|(?>{_OPENING}{_DIGIT}{{0,{FEWEST_DIGITS}}})\Z)"
    opening = re.compile(rf"[\d{first}](?<!\d.)(?<!\d[.-].)(?<={is_long_or_last}.)")

    def starts(text: str, since: int) -> Iterator[int]:
        return (found.start() for found in opening.finditer(text, since))

    def judge_text(before: str, text: str) -> Verdict | None:
        is_a_small_item = _SMALL_ITEM.match(text) and _AFTER_SMALL_ITEMS.search(before[-10:])
        return judge(Number(labels, before, text)) if _LONG.match(text) and not is_a_small_item else None

    return Recogniser(starts, _extent, judge_text)
