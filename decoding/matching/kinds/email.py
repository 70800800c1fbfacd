"""E-mail addresses. The search finds an `@` and reads back from it, since nearly any word could begin an address."""

import re
from collections.abc import Iterator

import regex

from decoding.matching.kinds.recogniser import Recogniser, Verdict

_LONGEST_MAILBOX = 80  # 64 characters, and some Markdown
_NAME = r"[\p{L}\p{M}\d--\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_IN_MAILBOX = rf"(?:{_NAME}|\\?[._+\-]|[%'’*`~])"
_AT = r"(?:\\?[@＠]|%40|&#64;| ?[\[({][Aa][Tt][\])}] ?)"
_MARKS = r"[*`~_]{0,3}+"
_DOT = rf"{_MARKS}(?:\\?\.|%2[Ee]| ?[\[({{][Dd][Oo][Tt][\])}}] ?){_MARKS}"
_LABEL = rf"(?:{_NAME}|-){{1,63}}+"
_NOT_A_FILE = r"(?!(?:png|jpe?g|gif|svg|webp|service|socket|timer)\b)"

_SIGN = re.compile(r"[@＠%&\[({](?:(?<=[@＠])|(?<=%)40|(?<=&)#64;|(?<=[\[({])[Aa][Tt][\])}])")
_AFTER_A_SIGN = re.compile(r"(?<=\w@)|(?<=\w%40)")
_START_OF_SIGN = re.compile(r"(?: ?[\[({](?:[Aa][Tt]?)?|&(?:#(?:64?)?)?|[ \\])?\Z")
_MAILBOX_BACKWARDS = regex.compile(rf"(?V1r){_IN_MAILBOX}*+")
_WORD_START = regex.compile(rf"(?V1)(?<!{_NAME}){_NAME}")
_UP_TO_DOMAIN = rf"(?P<mailbox>(?:(?!%40){_IN_MAILBOX}){{1,{_LONGEST_MAILBOX}}}+){_AT}{_MARKS}"
_DOMAIN = regex.compile(rf"(?V1)(?:{_LABEL}{_DOT}){{1,8}}{_NOT_A_FILE}[{_NAME}--\d]{{2,24}}+")
_ADDRESS = regex.compile(rf"(?V1){_UP_TO_DOMAIN}(?P<domain>{_DOMAIN.pattern})")
# This can never match, so a partial match of it means that more text could change the address or its path.
_UNFINISHED = regex.compile(
    rf"(?V1){_UP_TO_DOMAIN}{_LABEL}(?:{_DOT}{_LABEL}){{0,8}}(?:{_DOT}|:[\w.~%/-]{{0,64}}+)?[^\s\S]"
)
_LONGEST = 900

_IN_A_URL = re.compile(r"\b(?<!mailto)://(?:[\w.~%-]*:[^\s/@?#,;\"']*)?\Z")
_LOGS_IN = re.compile(r"\b(?:ssh|sftp|mosh|ssh-copy-id)(?: +-[\w-]+(?: +[^\s-]\S*)?)* +\Z")
_COPIES = re.compile(r"\b(?:scp|rsync|sshfs|git (?:clone|remote|push|pull|fetch)) .*\Z")
_REMOTE_PATH = re.compile(r":(?:~|/[\w.]|[\w./-]+\.git\b)")
# A package's version, or a product of matrices
_NO_DOMAIN = re.compile(r"v?\d+\.\d+\.|self\.(?!info|email|example)\w{4}|(?:self|np|torch)\.[\w.]+\(")


def _starts(text: str, since: int) -> Iterator[int]:
    """A mailbox is read back in full, so that the end of one which was let out never counts as an address."""
    unfinished = _START_OF_SIGN.search(text, max(len(text) - 4, 0))
    signs = [found.start() for found in _SIGN.finditer(text, since)]
    for at in dict.fromkeys((*signs, unfinished.start() if unfinished else len(text), len(text))):
        at -= at > 0 and text.startswith(("\\@", " [", " (", " {"), at - 1)
        mailbox = _MAILBOX_BACKWARDS.match(text, max(at - _LONGEST_MAILBOX, 0), at)
        start = mailbox.start() if mailbox else at
        if (escape := text.rfind("%40", start, at)) >= 0:
            start = escape + 3
        if _AFTER_A_SIGN.match(text, start) and (domain := _DOMAIN.match(text, start, at)):
            start = domain.end()  # That much belongs to the address before.
        if word := _WORD_START.search(text, start, at):
            yield word.start()


def _extent(text: str, start: int) -> int:
    is_unfinished = len(text) - start < _LONGEST and _UNFINISHED.match(text, start, partial=True)
    return len(text) if is_unfinished else min(start + _LONGEST, len(text) - 1)


def _judge(before: str, text: str) -> Verdict | None:
    if not (_SIGN.search(text) and (found := _ADDRESS.match(text))):
        return None
    mailbox, after = found["mailbox"], text[found.end() : found.end() + 66]
    is_a_login = (
        (_IN_A_URL.search(before) and not re.match(r":[\w.~%-]*@", after))  # The user's name can be an address.
        or _LOGS_IN.search(before)
        or _REMOTE_PATH.match(after)
        or (after.startswith(":") and (mailbox == "git" or _COPIES.search(before)))
    )
    is_a_decorator = mailbox == "n" and before.endswith("\\")  # after a line feed that is written as `\n`
    is_code = is_a_decorator or _NO_DOMAIN.match(found["domain"] + after[:1])
    return None if is_a_login or is_code else Verdict(found.end())


RECOGNISER = Recogniser(_starts, _extent, _judge)
