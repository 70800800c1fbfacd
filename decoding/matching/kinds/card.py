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
_SPELLED_OUT = re.compile(r"\d([ -])(?:\d\1)+\d|\d\d([ -])(?:\d\d\2)+\d\d?")


def _judge(number: Number) -> Verdict | None:
    ends = (found.end() for found in re.finditer(r"\d+", re.split(r"[()]", number.shape)[0]))
    candidates = [
        written for end in ends if 12 <= end <= 37 and 12 <= len(digits_of(written := number.shape[:end])) <= 19
    ]
    for written in reversed(candidates):
        if (needs := _needs(written, number)) is not None:
            may_touch = Attached.TO_A_NAME if needs is Says.OTHER else Attached.NOT
            if verdict := number.verdict(number.end(_with_further_groups(written, number.shape)), needs, may_touch):
                return verdict
    return None


def _needs(written: str, number: Number) -> Says | None:
    """What the context must say for these digits to be a card number."""
    digits, groups, gaps = digits_of(written), groups_of(written), re.sub(r"\d", "", written)
    if "." in gaps and (len(gaps) < 2 or gaps.strip(".")):
        return None
    is_printed = bool(_AS_PRINTED.fullmatch(written))
    if gaps and all(group[0] != "0" and (1800 <= int(group) <= 2100 or int(group) % 50 == 0) for group in groups):
        return Says.NAMED if is_printed else None  # years, or round amounts
    goes_on = gaps and number.shape.startswith(gaps[-1], len(written))
    is_whole = not gaps or not (goes_on or re.search(r"\d[\s|]+\Z", number.near))
    if luhn.is_valid(digits):
        is_tidy = not gaps or _IN_FOURS.fullmatch(written) or (is_whole and _SPELLED_OUT.fullmatch(written))
        if is_tidy and "," not in gaps and (is_printed or not set(gaps) & set("/_")):
            if _COMMON.fullmatch(digits):
                return Says.OTHER
            if (is_whole and _ISSUED.fullmatch(digits)) or (is_printed and not gaps.strip(" -–.") and digits[0] != "0"):
                return Says.HINTED if gaps and number.is_in_a_series else Says.NOTHING
        return Says.HINTED if is_printed else None if not is_whole else Says.NEAR if is_tidy else Says.NAMED
    # A mistyped number is still private, but only its dashes, Amex's groups or a label tell it from other numbers.
    if is_printed:
        is_distinct = digits[0] != "0" and (not gaps.strip("-.") or (len(groups) == 3 and gaps == "  "))
        return Says.NOTHING if is_distinct else Says.HINTED
    if is_whole and len(digits) > 12 and (not gaps or _IN_FOURS.fullmatch(written)):
        return Says.NEAR if _COMMON.fullmatch(digits) else Says.NAMED
    return None


def _with_further_groups(written: str, shape: str) -> str:
    """In a longer row of groups of four, the card could be any four of them."""
    row = re.match(r"\d{4}([- .–])\d{4}(?:\1\d{4}(?!\d)){2,6}(?:\1\d{3}(?!\d))?", shape)
    return max(written, row[0] if row else "", key=len)


RECOGNISER = recogniser_of(Labels(vocabulary.CARD, vocabulary.CARD_HINTS), _judge)
