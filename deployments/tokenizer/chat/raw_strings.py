"""Lexemes for strings that a family writes with no quotes or escapes, where llguidance's JSON cannot serve."""

from collections.abc import Iterator

from llguidance import regex_to_lark

from deployments.tokenizer.chat.lark import ANY_TEXT, either, quoted
from deployments.tokenizer.chat.layout import Schema

_MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = f"([0-9]{{4}}-({_MONTH_AND_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[-+]{_CLOCK})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET, _HEX = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]"
_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_SPAN}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?)",
    "email": rf"[\w+%'-]+(\.[\w+%'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}", *(f"{_GROUPS % n}::{_GROUPS % (5 - n)}" for n in range(6))]
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
}


def lexeme_of(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def raw_string(schema: Schema) -> str:
    return " & ".join(_conditions(schema)) or ANY_TEXT


def _conditions(schema: Schema) -> Iterator[str]:
    if "enum" in schema:
        yield either(map(quoted, schema["enum"]))
    if schema.keys() & {"minLength", "maxLength"}:
        yield f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if schema.get("format") in FORMATS:
        yield lexeme_of(FORMATS[schema["format"]])
    if pattern := schema.get("pattern"):  # It may match anywhere, unless it has anchors.
        is_anchored = pattern.endswith("$") and (len(pattern) - len(pattern[:-1].rstrip("\\"))) % 2 == 1
        before, after = "" if pattern.startswith("^") else ANY_TEXT, "" if is_anchored else ANY_TEXT
        yield f"({before} {lexeme_of(pattern)} {after})"
