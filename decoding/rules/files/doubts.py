"""Recognises entries that are valid but probably do not block what their author meant."""

import re
import unicodedata

from decoding.rules.blocklist import Phrase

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
STILL_BLOCKED = "the entry is marked as allowed or switched off, but is blocked; remove it from the list to allow it"
ONLY_PUNCTUATION = (
    "the entry comes down to one character or to punctuation, which is blocked wherever it stands "
    "(hyphens and underscores count as spaces); remove the entry unless you mean that"
)
ACCENTS_IGNORED = (
    "the list looks Vietnamese or Turkish, where accents tell words apart, so its entries also match everyday words; "
    "give --match-accents"
)
_MOST_USUAL_WORDS = 15
_VIETNAMESE_OR_TURKISH = re.compile("[ăđĩũơư\u1ea0-\u1ef9ğış]|i\u0307")
_ALLOWING_VERDICT = re.compile(
    "(?:allow|white) ?list|allow(?:ed)?|whitelisted|permit(?:ted)?|exempt|exception|ignored?|skip|keep|pass|safe|ok"
    "|unblock(?:ed)?|(?:do not|don't) block|not blocked|disabled|inactive"
)
_VERDICT_COLUMN = re.compile(
    "action|stat[eu]|type|kind|list|policy|verdict|decision|mode|rule|block|ban|allow|enable|active|note|comment|reason"
)
_BLOCKING_SWITCH = re.compile("(?:is)?(?:active|enabled?|block(?:ed)?|ban(?:ned)?|deny|status|action)")
_ALLOWING_SWITCH = re.compile("(?:is)?(?:allow(?:ed)?|(?:allow|white)list(?:ed)?|exempt|ignored?|disabled|inactive)")
YES = frozenset(("true", "yes", "y", "on", "1", "x"))
NO = frozenset(("false", "no", "n", "off", "0"))


def is_a_verdict(value: str) -> bool:
    value = value.casefold()
    return value in YES | NO or bool(_ALLOWING_VERDICT.fullmatch(value) or _BLOCKING_SWITCH.fullmatch(value))


def is_marked_as_allowed(phrase: str, name: str, value: str) -> bool:
    """Tells whether a cell beside a phrase asks not to block it. `name` is the squeezed header, or "" for none."""
    value = value.casefold()
    if value in NO:
        return _BLOCKING_SWITCH.fullmatch(name) is not None if name else value == "false"
    if value in YES:
        return _ALLOWING_SWITCH.fullmatch(name) is not None
    if not _ALLOWING_VERDICT.fullmatch(value):
        return False
    # Under `Replacement`, or in the row `whitelist,allowlist`, such a word is only text.
    if not name or (name == "category" and value != "disabled"):
        return not _ALLOWING_VERDICT.fullmatch(phrase.casefold())
    return _VERDICT_COLUMN.search(name) is not None


def comes_down_to_punctuation(written: str, parsed: Phrase) -> bool:
    """For example, `_. _` blocks every full stop. A lone dash or emoji is taken to be meant."""
    if parsed.text in (".", ","):
        return True
    lost_an_end = written.strip("*") != written.strip("*").strip("-_\u2010\u2011")
    return lost_an_end and (len(parsed.text) == 1 or not any(map(str.isalnum, parsed.text)))


def looks_vietnamese_or_turkish(phrase: str) -> bool:
    return not phrase.isascii() and bool(_VIETNAMESE_OR_TURKISH.search(unicodedata.normalize("NFC", phrase).lower()))


def doubt_about(phrase: str) -> str | None:
    if phrase.count(" ") >= _MOST_USUAL_WORDS:
        return "the entry is very long, and is blocked only as a whole; if it is several entries, give each a line"
    if phrase.replace(" ", "").isalnum() and phrase.isascii() and "   " not in phrase:  # Most entries stop here.
        return None
    return next((doubt for doubt, sign in _DOUBTS.items() if sign.search(phrase)), None)
