"""Phone numbers. The looser a number's form, the more its context must say."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import phonenumbers

from decoding.matching.folding import fold
from decoding.matching.kinds import vocabulary
from decoding.matching.kinds.context import Labels, Says, any_of
from decoding.matching.kinds.numbers import FEWEST_DIGITS, Attached, Number, digits_of, groups_of, recogniser_of
from decoding.matching.kinds.recogniser import Verdict

_MOST_DIGITS = 15
_RUN = re.compile(r"[(+ ]*\d+(?:[-– ./()]\d+)*")
_WRAPPED_RUN = re.compile(r"[(+ ]*\d+(?:[-– ./()\t\n]\d+){1,3}")
_NORTH_AMERICAN = re.compile(
    r"(?:1?\(\d{3}\)\d{3}[-– .]?|(?:(?:00)?1[-. ])?(?:\d{3}[-. ]|[2-9]\d\d/)\d{3}[-.])\d{4}(?!\d)"
)
_SPACED = re.compile(r"(?:1[-– ])?[2-9]\d\d[-– ./]\d{3}[– ]\d{4}(?!\d)")
_NATIONAL = re.compile(
    # After a trunk prefix, after an area code in brackets, in Russia and in China
    r"\(?0[1-9]\d{0,4}(?:[-– /()]\d{2,8}){1,5}(?:-\d)?|0[1-9]\d{0,2}(?:(?:\.\d\d){3,4}|(?:\.\d{3,4}){2})"
    r"|(?:[08]?\()(?!19\d\d|20\d\d)\d{2,5}\)(?:9 )?\d{2,5}(?:[- ]\d{2,5}){1,3}"
    r"|8[- ]\d{3}[- ]\d{3}[- ]\d\d[- ]\d\d|1[3-9]\d([- ])\d{4}\1\d{4}"
)
_BESIDE_OTHERS = re.compile(r"(?: ?0[1-9](?:\d? \d{3,4} \d{4}|\d\d \d{3} \d{3,4}|\d{3} \d{6})(?!\d))+")
_VANITY = re.compile(r"1-8\d\d-[A-Z\d](?:-?[A-Z\d]){6,9}(?![a-z\d])")
_EXTENSION = re.compile(r",? ?(?:x|ext\.?|extension) ?\d{1,5}(?!\d)", re.IGNORECASE)
_DATE = r"(?:19|20)\d\d([-./])[01]?\d\1[0-3]?\d(?!\d)|[0-3]?\d([-./])[0-3]?\d\2(?:19|20)\d\d(?![-./]?\d)"
# A date, an IP address, a price, or padding
_NEVER = re.compile(rf"{_DATE}|(?:[12]?\d?\d\.){{3}}[12]?\d?\d\Z|[\d ]+\.\d\d?\Z|00 ?00")
_UNLIKELY = re.compile(
    r".*000|\d+\.\d+|\d{1,3}(?:\.\d{3})+|\d(?: \d{3})+|\d{5}-\d{4}|\d{3}-\d\d-\d{4}"  # amounts, a ZIP code, an SSN
    r"|(?:(?:19|20)\d\d[-– /]?)+|(?:19|20)\d\d\.[\d.]+|.*\((?:19|20)\d\d\).*"  # years, a version, a citation
    r"|20\d\d[01]\d[0-3]\d+|1[4-9]\d{8}(?:\d{3})?"  # a date, a timestamp
)
_IN_A_SENTENCE = re.compile(r"(?<![\w'])(?!(?:at|on|or|it's) )(?<!\bit )[^\W\d][\w']* \Z", re.IGNORECASE)
_PLURAL = r"[a-z]{3,}s\b"
_UNIT = re.compile(rf" ?{any_of(vocabulary.UNIT)}")


def _judge(number: Number) -> Verdict | None:
    if vanity := _VANITY.match(number.text):
        return number.verdict(_with_extension(number, vanity.end()), Says.OTHER, Attached.TO_A_WORD)
    for written, needs in _readings(number):
        end = _with_extension(number, number.end(written))
        if needs is not Says.OTHER and _UNIT.match(fold(number.text[end:])):
            needs = Says.NAMED
        if verdict := number.verdict(end, needs, Attached.TO_A_WORD if needs is Says.OTHER else Attached.NOT):
            return verdict
    return None


def _readings(number: Number) -> Iterator[tuple[str, Says]]:
    """Each start of the number that could be a phone number, with what the context must say for it to be one."""
    if not (found := _RUN.match(number.shape)):
        return
    run = found[0] if "(" in found[0].partition(")")[0] else found[0].partition(")")[0]
    digits = digits_of(run)
    if "+" in run:
        if "+ " in run and re.search(r"[\d)] ?\Z", number.near):  # a sum
            return
        yield from _international(run)
    elif american := _NORTH_AMERICAN.match(number.shape):
        # No area code begins with 0 or 1, and `sqrt(210)-1278438` lacks its last gap.
        is_odd = re.fullmatch(r"\(?[01]\d\d\D\d{3}\D\d{4}|.*\d{7}", american[0])
        yield american[0], Says.NOTHING if is_odd else Says.OTHER
    if run.startswith("(") and ")" not in run and "+" not in run:  # The bracket is the sentence's.
        return
    if len(digits) < FEWEST_DIGITS:
        if (wrapped := _WRAPPED_RUN.match(number.shape)) and FEWEST_DIGITS <= len(digits_of(wrapped[0])) <= 12:
            yield wrapped[0], Says.NAMED
        return
    if _NEVER.match(run) or number.is_in_a_series:
        return
    if (local := re.match(r"[2-9]\d\d-\d{4}(?=[ /]|\Z)", run)) and not _is_a_range(local[0], number):
        yield local[0], Says.NOTHING
    if (spaced := _SPACED.match(run)) and not re.fullmatch(r"(?:\d+0\D?)+", spaced[0]):
        yield spaced[0], Says.NOTHING
    if len(digits) <= _MOST_DIGITS:
        yield run, _needs(run, number)
    elif " " in run or "/" in run:  # numbers side by side
        yield run, Says.NAMED
    if national := _BESIDE_OTHERS.match(run):
        yield national[0], Says.NOTHING


def _international(run: str) -> Iterator[tuple[str, Says]]:
    """The longest start of the run that has a length which its country uses."""
    for end in reversed([found.start() for found in re.finditer(r"[ /–]|\Z", run)]):
        written = run[:end]
        if not (parsed := _parsed(digits_of(written.replace("(0)", "")))) or re.fullmatch(
            r"\+ ?\d+\.\d+|\+ \d+", written
        ):
            continue
        # A signed amount has few groups or round ones, as `+45 000 000` and `+4523456789` do.
        is_plain = len(digits_of(written)) < 11 and len(groups_of(written)) == 1
        if "+ " in written or is_plain or written.endswith("000"):
            yield written, Says.NOTHING if phonenumbers.is_valid_number(parsed) and "–" not in written else Says.NEAR
        else:
            yield written, Says.OTHER
        return
    if re.fullmatch(r"\(?\+[1-9]\d{0,2}(?:[- ()]\d+){2,}", run) and 9 <= len(digits_of(run)) <= _MOST_DIGITS:
        yield run, Says.NEAR if run.endswith("000") else Says.NOTHING


def _needs(run: str, number: Number) -> Says:
    digits, groups = digits_of(run), groups_of(run)
    if re.fullmatch(r"00[1-9][^.]{8,}", run) and _parsed(digits[2:]):
        return Says.NOTHING
    if _UNLIKELY.fullmatch(run) and not re.match(r"\((?!19|20)|0\d{1,3}\D", run):
        return Says.NEAR if re.fullmatch(r"\d{5}-\d{4}|\d{3}\.\d{3}\.\d{3}|0.*", run) else Says.NAMED
    if len(groups) == 1:
        return _needs_with_no_groups(digits, number)
    if len(groups) > 3 and _is_a_count(groups):
        return Says.NAMED
    is_hex_dump = len(digits) > 10 and all(len(group) == 2 for group in groups)
    if _NATIONAL.fullmatch(run) and 9 - (run[0] == "(") <= len(digits) <= 13 and not is_hex_dump:
        return Says.HINTED if re.fullmatch(r"\d{3}\D\d\d\D\d{4}", run) else Says.NOTHING
    return Says.HINTED


def _needs_with_no_groups(digits: str, number: Number) -> Says:
    if number.is_in_code(number.end(digits)):
        return Says.NAMED if len(digits) < 10 or _is_a_count(digits) else Says.NEAR
    if _is_a_count(digits) or _is_round(int(digits), 1000):
        return Says.NEAR
    if re.fullmatch(r"0[1-9]\d{8,9}", digits):
        return Says.NOTHING
    american = _parsed("1" + digits[-10:]) if re.fullmatch(r"1?[2-9]\d{9}", digits) else None
    if american and phonenumbers.is_valid_number(american):
        # The sentence says what its number is, as in `The population reached 8045311447`.
        return Says.HINTED if _IN_A_SENTENCE.search(number.near) else Says.NOTHING
    return Says.NEAR


def _is_a_count(items: Sequence[str]) -> bool:
    """As `01 02 03 04 05` and `9876543210`."""
    steps = {int(second) - int(first) for first, second in pairwise(items)}
    return steps <= {1, -9} or steps <= {-1, 9}


def _is_a_range(written: str, number: Number) -> bool:
    """As `256-1024` or `350-4725 steps`, and unlike `867-5309`."""
    low, high = map(int, written.split("-"))
    counts = re.search(rf"{_PLURAL} \Z", number.near) or re.match(f" {_PLURAL}", number.text[number.end(written) :])
    return low != 555 and high >= 1000 and bool(high < 2100 or _is_round(low, 50) or _is_round(high, 50) or counts)


def _is_round(value: int, step: int) -> bool:
    return value % step == 0 or 1 in (value.bit_count(), (value + 1).bit_count())


def _with_extension(number: Number, end: int) -> int:
    return extension.end() if (extension := _EXTENSION.match(number.text, end)) else end


def _parsed(digits: str) -> phonenumbers.PhoneNumber | None:
    """The number that these digits are after a plus sign, if its country has numbers of that length."""
    with suppress(phonenumbers.NumberParseException):
        parsed = phonenumbers.parse(f"+{digits}")
        reason = phonenumbers.is_possible_number_with_reason(parsed)
        if reason == phonenumbers.ValidationResult.IS_POSSIBLE and len(digits) > FEWEST_DIGITS:
            return parsed
    return None


def ways_to_dial(digits: str, has_country: bool) -> Iterator[str]:
    """The digits of the same number with and without its country code. One that has none may be North American."""
    if not has_country and len(digits) == 10:
        digits = f"1{digits}"
    if (has_country or (len(digits) == 11 and digits[0] == "1")) and (parsed := _parsed(digits)):
        national = digits_of(phonenumbers.format_number(parsed, phonenumbers.PhoneNumberFormat.NATIONAL))
        yield from (digits, f"00{digits}", national)


RECOGNISER = recogniser_of(Labels(vocabulary.PHONE, vocabulary.PHONE_HINTS), _judge, first="(（+＋")
