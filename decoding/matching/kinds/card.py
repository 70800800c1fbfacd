"""Payment card numbers."""

import re

from stdnum import luhn

from decoding.matching.kinds import vocabulary
from decoding.matching.kinds.context import Labels, Says
from decoding.matching.kinds.numbers import Attached, Number, digits_of, groups_of, recogniser_of
from decoding.matching.kinds.recogniser import Verdict

# Visa, Mastercard, Mir, JCB, Discover and UnionPay; American Express; Diners Club
_COMMON = re.compile(r"(?:[456]\d|2[2-7]|35)\d{14}|3[47]\d{13}|3[0689]\d{12}")
# Any length of those issuers; Maestro; UATP and old JCB; national schemes. `20` begins a date, and `17` a timestamp.
_ISSUED = re.compile(r"(?!20\d\d[01]\d[0-3])[2-6]\d{12,18}|(?:5[06-9]|6\d)\d{10}|1\d{14}|[789]\d{15}")
_IN_FOURS = re.compile(r"(?:(?:\d{4})+\D)+\d+|\d{4}\D\d{6}\D\d{4,6}|\d{6}\D\d{10,13}|\d{4,}\n\d{4,}")
_AS_PRINTED = re.compile(r"\d{4}(?:\D\d{4}){3}(?:\D\d{3})?|[2-6]\d{3}\D\d{6}\D\d{4,5}")
_ROW = re.compile(r"\d{4}(?:[- .–]\d{4}(?!\d)){3,7}(?:[- .–]\d{3}(?!\d))?")
_SPELLED_OUT = re.compile(r"\d([ -])(?:\d\1)+\d|\d\d([ -])(?:\d\d\2)+\d\d?")


def _judge(number: Number) -> Verdict | None:
    shape = re.split(r"[()]", number.shape)[0]
    # In a longer row of groups of four, the card could be any four of them.
    row = found[0] if (found := _ROW.match(shape)) else ""
    for end in reversed([group.end() for group in re.finditer(r"\d+", shape[:40])]):
        written = shape[:end]
        if end < 12 or not 12 <= len(digits_of(written)) <= 19 or (needs := _needs(written, number)) is None:
            continue
        may_touch = Attached.TO_A_NAME if needs is Says.OTHER else Attached.TO_A_WORD
        for taken in (row, written) if len(row) > end else (written,):
            if verdict := number.verdict(number.end(taken), needs, may_touch):
                return verdict
    return None


def _needs(written: str, number: Number) -> Says | None:
    """What the context must say for these digits to be a card number."""
    digits, groups, gaps = digits_of(written), groups_of(written), re.sub(r"\d", "", written)
    if "." in gaps and (len(gaps) < 2 or gaps.strip(".")):  # decimals
        return None
    is_printed = bool(_AS_PRINTED.fullmatch(written))
    if gaps and all(group[0] != "0" and (1800 <= int(group) <= 2100 or int(group) % 50 == 0) for group in groups):
        return Says.NAMED if is_printed else None  # years, or round amounts
    is_whole = not gaps or not (
        number.shape.startswith(gaps[-1], len(written)) or re.search(r"\d[\s|]+\Z", number.near)
    )
    is_tidy = not gaps or _IN_FOURS.fullmatch(written) or (is_whole and _SPELLED_OUT.fullmatch(written))
    if not luhn.is_valid(digits):
        # A mistyped number is still private, but only its dashes, Amex's groups or a label tell it from others.
        if is_printed:
            return Says.NOTHING if digits[0] != "0" and (not gaps.strip("-.") or gaps == "  ") else Says.HINTED
        if is_whole and is_tidy and len(digits) > 12:
            return Says.NEAR if _COMMON.fullmatch(digits) else Says.NAMED
        return None
    if not gaps and number.is_in_code(len(written)) and not number.near.endswith(('"', "'")):
        is_a_term = re.search(r"[\d)] ?[+*] ?\Z", number.near) or re.match(r"\*[\w(]", number.text[len(written) :])
        return Says.OTHER if _COMMON.fullmatch(digits) and not is_a_term else Says.HINTED
    if is_tidy and not set(gaps) & set("," if is_printed else ",/_"):
        is_issued = _ISSUED.fullmatch(digits)
        if _COMMON.fullmatch(digits) or (is_issued and is_printed and is_whole):
            return Says.OTHER
        if (is_issued and is_whole) or (is_printed and digits[0] != "0" and not gaps.strip(" -–.")):
            return Says.HINTED if gaps and number.is_in_a_series else Says.NOTHING
    if is_printed:
        return Says.HINTED
    return (Says.NEAR if is_tidy else Says.NAMED) if is_whole else None


RECOGNISER = recogniser_of(Labels(vocabulary.CARD, vocabulary.CARD_HINTS), _judge)
