"""Vendors' prefixed API keys, JSON web tokens, private keys and the passwords in URLs."""

import re
from collections.abc import Iterator

import regex

from decoding.matching.kinds.recogniser import Recogniser, Verdict

# What follows each prefix. The prefixes on a line have the same body.
_KEYS = {
    "sk- xai- pplx- nvapi- csk- GOCSPX- PMAK- NRAK- sq0atp- sq0csp- xkeysib- tskey- CFPAT- pul-": r"[\w-]{20,}",
    "sk_live_ sk_test_ rk_live_ rk_test_ whsec_ gsk_ r8_ lin_api_ ntn_ sbp_ sb_secret_ pcsk_ lsv2_": r"[\w+/]{16,}=*",
    "ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ dop_v1_ doo_v1_ shpat_ shpss_ shpca_ shppa_ glsa_ rubygems_": r"\w{20,}",
    "hf_ npm_ secret_": r"[A-Za-z\d]{30,}",
    "glpat- gldt- glrt- glptt- ya29. hvs. hvb. dp.pt. dp.st. SG. sk.eyJ": r"(?=[\w.-]{20})[\w-]+(?:\.[\w-]{2,}){0,3}",
    "xoxb- xoxp- xoxa- xoxr- xoxs- xoxe- xoxc- xapp- dckr_pat_ figd_ pypi-Ag AGE-SECRET-KEY-1": r"[\w-]{16,}",
    "AIza": r"[\w-]{30,}",
    "ATATT glc_ sntrys_": r"[\w+/=-]{30,}",
    "AKIA ASIA": r"[A-Z\d]{16}(?![A-Za-z\d])",
    "dapi key- SK": r"[a-f\d]{32}(?![A-Za-z\d])",
    "eyJ": r"[\w-]{8,}={0,2}\.(?:[\w-]*\.[\w-]+\.[\w-]+\.[\w-]+|[\w-]{2,}={0,2}\.[\w-]*)",
}
_BODIES = {prefix: re.compile(body, re.ASCII) for prefixes, body in _KEYS.items() for prefix in prefixes.split()}
_BEGIN = "-----BEGIN "
_PREFIXES = sorted((*_BODIES, _BEGIN), key=len, reverse=True)
_PREFIX = re.compile("|".join(map(re.escape, _PREFIXES)))
_BEGINNINGS = {prefix[:length] for prefix in _PREFIXES for length in range(1, len(prefix))}
_AT_AN_EDGE = re.compile(r"(?<![A-Za-z\d])|(?<=%[\dA-F]{2})|(?=-)")
_EXTENT = re.compile(r"[\w.+/=-]{0,8000}", re.ASCII)
_IS_RANDOM = re.compile(r"(?![xX]{16})[A-Za-z\d]{16}|^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)")

_NAME = r"(?:[A-Z\d]{1,12} ){0,2}PRIVATE KEY(?: BLOCK)?-----"
_BREAK = r"(?:\\[nr]|<br>|[\s\"'`,;>#*|\\]|[+.] ){0,80}+"  # A key's lines may be quoted, indented or joined as strings.
_BLOCK = regex.compile(
    rf"{_BEGIN}{_NAME}(?:{_BREAK}[A-Z][A-Za-z-]{{2,12}}: [^\n\\]{{1,100}}+){{0,4}}"
    rf"(?:{_BREAK}[A-Za-z\d+/=]{{16,20000}}+){{0,400}}+"
    rf"(?:(?:{_BREAK}[\w+/=.…\[\]()]{{1,80}}+){{0,12}}{_BREAK}-----END {_NAME}|{_BREAK}[A-Za-z\d+/]{{1,14}}+==?)?"
)
_UNFINISHED_BLOCK = regex.compile(rf"(?>{_BLOCK.pattern})[^\s\S]")
_KEY_DATA = re.compile(r"[A-Za-z\d+/]{16}|\b(?:MI[IG]|MHc|MC4|b3Bl)")

# As in `postgres://ada:hunter2@db`. A password that has a template's marks is a variable, and no secret.
_LOGIN = re.compile(r"://[\w.~%+@-]{0,80}:")
_AFTER_A_LOGIN = re.compile(rf"{_LOGIN.pattern}\Z")
_REST_OF_AUTHORITY = re.compile(r"[^\s/?\"'`<>{}\[\]\\]{0,128}")
_PLACEHOLDER = re.compile(
    r"(?i)(?:my|your|the|db)?[_-]?(?:pass\w*|pwd?|secret|token|key)|guest|[*x.…]+|\$.*|%[s(].*|.{0,2}"
)

# Every key has this many such characters in a row, and prose has hardly any, so prefixes are sought only there.
_LONG_WORD = re.compile(r"(?<![\w.+/=-])[\w.+/=-]{19,}|-----BEGIN ", re.ASCII)


def _starts(text: str, since: int) -> Iterator[int]:
    last = max(len(text) - 20, since)
    stretches = [(since, since + 20), *(found.span() for found in _LONG_WORD.finditer(text, since)), (last, len(text))]
    places = {found.start() for start, end in stretches for found in _PREFIX.finditer(text, start, end + 20)}
    places.update(at for at in range(last, len(text)) if text[at:] in _BEGINNINGS)
    passwords = {found.end() for found in _LOGIN.finditer(text, max(since - 84, 0)) if since <= found.end() < len(text)}
    return iter(sorted({at for at in places if _AT_AN_EDGE.match(text, at)} | passwords))


def _extent(text: str, start: int) -> int:
    if _AFTER_A_LOGIN.search(text, max(start - 84, 0), start):
        return max(found.end() for each in (_REST_OF_AUTHORITY, _EXTENT) if (found := each.match(text, start)))
    if text[start] != "-":
        return found.end() if (found := _EXTENT.match(text, start)) else start
    if _UNFINISHED_BLOCK.match(text, start, partial=True):
        return len(text)
    return block.end() - 1 if (block := _BLOCK.match(text, start)) else start


def _judge(before: str, text: str) -> Verdict | None:
    if _AFTER_A_LOGIN.search(before) and (authority := _REST_OF_AUTHORITY.match(text)):
        password = authority[0].rpartition("@")[0]
        if not _PLACEHOLDER.fullmatch(password):
            return Verdict(len(password))
    if block := _BLOCK.match(text):
        return Verdict(block.end()) if _KEY_DATA.search(block[0]) else None
    prefix = _PREFIX.match(text)
    body = _BODIES[prefix[0]].match(text, prefix.end()) if prefix and prefix[0] != _BEGIN else None
    # A name or a placeholder is made of words, as `sk-your-api-key-goes-here` is.
    return Verdict(body.end()) if body and _IS_RANDOM.search(body[0][:100]) else None


RECOGNISER = Recogniser(_starts, _extent, _judge)
