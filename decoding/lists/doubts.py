"""Valid entries that probably do not block what their author meant."""

import re

_DOUBTS = {
    "the entry holds markup or colour codes, which are matched as they stand; remove them": re.compile(
        r"\x1b\[|</\w+>|<br ?/?>|^\*\*.+\*\*$|\]\(http"
    ),
    "the entry looks like a pattern but is matched literally; list each spelling, with * only at an end": re.compile(
        r"\||.\*.|\\[\w.]|[\b]|^\^\w|\w\$$|\[.+\]|\(\?|\w\(\w+\)|\{\d+,?\d*\}|\.[*+?]|[\w)][?+][^\W\d]|^/.+/[a-z]*$"
        r"|^%.+%$|^(?:re|regexp?):"
    ),
    "the entry looks garbled by an earlier change of encoding; type it again": re.compile(
        "\ufffd|[ÃÂ][\x80-\xbf]|â€|Ð[\x80-\xbf]|&(?:#\\d+|amp|quot|apos);"
    ),
    "the entry looks changed by a spreadsheet; format the column as text and type it again": re.compile(
        r"^#(?:NAME\?|REF!|VALUE!|N/A|ERROR!)$|^\d(?:[.,]\d+)?E\+\d+$|^'[-+=@\d]"
    ),
    "the entry seems to hold a score, a remark or more entries, and is blocked only as a whole; "
    "keep one phrase to an entry": re.compile(
        r"[\t;]|\S   +\S|[^\d\s] ?[:=] ?[\d.]+$|\s\d\.\d+$|\s\(.+\)$|\s(?://?|[-=]>)\s|\D[,，、،].*\D[,，、،]"
    ),
}
SEPARATOR = re.compile(r"[;，、；،؛]|,(?!(?<=\d,)\d{3}\b| (?i:inc|ltd|llc|llp|plc|co|corp|jr|sr)\b)")
ONE_PHRASE = "the entry holds a comma or semicolon and is blocked only as a whole; give each phrase its own entry"
_MOST_USUAL_WORDS = 15


def doubt_about(phrase: str) -> str | None:
    if phrase.count(" ") >= _MOST_USUAL_WORDS:
        return "the entry is very long, and is blocked only as a whole; if it is several entries, give each a line"
    if phrase.replace(" ", "").isalnum() and phrase.isascii() and "   " not in phrase:  # most entries, and quick
        return None
    return next((doubt for doubt, sign in _DOUBTS.items() if sign.search(phrase)), None)
