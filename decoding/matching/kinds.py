"""The kinds of personal data that Bridle knows, each as a pattern."""

import re
from functools import cache

from regex import Match

from decoding.matching.patterns import Pattern
from decoding.rules.blocklist import Kind

_DASH = r"[\-\u2010-\u2015\u2212]"
_SPACE = r"[ \xa0\u2009\u202f]"
_GAP = rf"(?:{_SPACE}?{_DASH}{_SPACE}?|{_SPACE}|\.)"
_HYPHEN = r"[\-\u2010-\u2013\u2212]"
# A number is not part of a longer one, of a decimal, or of a price. A comma ends it, as in a row of CSV.
_BEGINS = rf"(?<![\d$€£¥]|\d\.|\d{_HYPHEN})"
_ENDS = rf"(?!\d|\.\d|{_HYPHEN}\d)"
_BEGINS_A_WORD = rf"(?<![A-Za-z]|[A-Z]{_HYPHEN}){_BEGINS}"

_AT = r"(?:[@＠]| ?[\[({](?i:at)[\])}] ?)"
_DOT = r"(?:\.| ?[\[({](?i:dot)[\])}] ?)"
_NAME = r"[\p{L}\p{M}\d--\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_IN_MAILBOX = rf"(?:{_NAME}|[._%+'’\-]|\\_)"
_EMAIL = (
    rf"(?V1)(?<!{_NAME}){_NAME}{_IN_MAILBOX}{{0,63}}+{_AT}(?:(?:{_NAME}|-){{1,63}}+{_DOT}){{1,8}}"
    rf"(?!(?:png|jpe?g|gif|svg|webp)\b)[{_NAME}--\d]{{2,24}}+"
)

_EXTENSION = r"(?:,? ?(?i:x|ext\.?|extension) ?\d{1,5})?"
# These run on over further digits, so that a number which stands beside another is not cut in two.
_PHONES = (
    rf"\(?\+{_SPACE}?[1-9]\d{{0,2}}\)?(?:{_GAP}?(?:\(\d{{1,4}}\)|\d)){{6,28}}",  # with a country code
    rf"(?:1{_GAP}?)?\(\d{{3}}\){_GAP}?\d{{3}}{_GAP}?\d{{4}}",  # North American
    rf"(?:1{_GAP})?\d{{3}}(?:{_GAP}|/)\d{{3}}{_GAP}\d{{4}}",
    r"1?[2-9]\d\d[2-9]\d{6}",
    rf"1{_DASH}8\d\d{_DASH}[A-Z\d](?:{_DASH}?[A-Z\d]){{6,9}}",  # as 1-800-FLOWERS
    rf"[2-9]\d\d{_DASH}\d{{4}}",  # local
    rf"(?:\(0[1-9]\d{{0,3}}\)|0[1-9]|00[1-9])(?:(?:{_GAP}|/)?\d){{6,28}}",  # national, as 020 7946 0958
)
_PHONE = rf"{_BEGINS_A_WORD}(?:{'|'.join(_PHONES)}){_EXTENSION}{_ENDS}"
_CARDS = (
    r"[2-6]\d{12,18}",
    rf"[2-6]\d{{3}}{_GAP}\d{{6}}{_GAP}\d{{4,5}}",
    rf"\d{{4}}(?:{_GAP}\d{{4}}){{3,8}}(?:{_GAP}\d{{3}}(?!\d))?",
)
_CARD = rf"{_BEGINS}(?:{'|'.join(_CARDS)}){_ENDS}"
_SSN_MIDDLE = rf"{_DASH}?\d\d{_DASH}?|(?<!\d \d{{3}}){_SPACE}\d\d{_SPACE}|\.\d\d\.| {_DASH} \d\d {_DASH} "
_US_SSN = rf"{_BEGINS}\d{{3}}(?:{_SSN_MIDDLE})\d{{4}}{_ENDS}"
_SSN_LABEL = re.compile(r"(?i)(?:ssn|social security(?: number| no\.?| ?#)?)[\W_]{0,6}(?:is\W{1,4})?\Z")
_SSN_LABEL_REACH = 40
_IBAN = r"(?<!\w)[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?[A-Z\d]{1,3})?(?!\w)"
_SECRET = (
    r"(?<!\w)(?:(?:sk-|[sr]k_live_|gh[pousr]_|glpat-|xox[bp]-|AIza)[\w-]{20,250}|AKIA[A-Z\d]{16}"
    r"|eyJ[\w-]{10,999}\.[\w-]{2,8000}\.[\w-]{0,999})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[\w\s+/=]{16,20000}+(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
)


@cache
def pattern_of(kind: Kind) -> Pattern:
    match kind:
        case "email":
            return Pattern(_EMAIL, kind)
        case "phone":
            return Pattern(_PHONE, kind, _is_a_phone_number)
        case "card":
            return Pattern(_CARD, kind, _is_a_card_number)
        case "us_ssn":
            return Pattern(_US_SSN, kind, _is_a_social_security_number)
        case "iban":
            return Pattern(_IBAN, kind, _is_an_iban)
        case "secret":
            return Pattern(_SECRET, kind)


def _is_an_iban(found: "Match[str]") -> bool:
    text = found[0].replace(" ", "")
    return int("".join(str(int(each, 36)) for each in text[4:] + text[:4])) % 97 == 1


def _is_a_phone_number(found: "Match[str]") -> bool:
    text = found[0]
    digits = "".join(filter(str.isdecimal, text))
    if len(digits) == 7 and text[0] != "+" and text[1] != "-":  # `500-1000` is a range.
        return not (digits[2] == "0" and digits[-1] == "0")
    is_a_date = re.match(r"0\d([./-])\d\d\1(19|20)\d\d\b", text)
    return not is_a_date and (len(digits) >= 9 or text[0] not in "(0")


def _is_a_card_number(found: "Match[str]") -> bool:
    """Four groups of four count without a right check digit, since a mistyped card number is still private."""
    groups = re.findall(r"\d+", found[0])
    digits = [int(digit) for digit in "".join(groups)][::-1]
    has_check_digit = (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
    is_a_series = all(1800 <= int(group) <= 2100 for group in groups) or all(int(group) % 50 == 0 for group in groups)
    return has_check_digit if len(groups) == 1 else not is_a_series


def _is_a_social_security_number(found: "Match[str]") -> bool:
    """Nine digits that are not grouped as three, two and four count only after a label."""
    before = found.string[max(found.start() - _SSN_LABEL_REACH, 0) : found.start()]
    return len(re.findall(r"\d+", found[0])) == 3 or bool(_SSN_LABEL.search(before))
