"""International bank account numbers."""

import re
from collections.abc import Iterator

from stdnum import iban

from decoding.matching.kinds import vocabulary
from decoding.matching.kinds.context import Labels, Says
from decoding.matching.kinds.numbers import GAP
from decoding.matching.kinds.recogniser import Recogniser, Verdict

_SHORTEST, _LONGEST = 15, 34
_LABELS = Labels(vocabulary.IBAN, vocabulary.IBAN_HINTS)
_CHECK_DIGIT = re.compile(r"\d(?:(?<=[A-Za-z]{2}\d)|(?<=[A-Z]{2} \d))")  # A search for a digit is the fastest.
_COUNTRY = re.compile(r"(?:(?<![A-Za-z\d])|(?<=IBAN))(?:[A-Za-z]{2}\d|[A-Z]{2} \d|[A-Za-z]{1,2}\Z|[A-Z]{2} \Z)")
_EXTENT = re.compile(rf"[A-Za-z]{{1,2}} ?\d?(?:\d(?:{GAP}{{0,12}}[A-Za-z\d]?){{0,{_LONGEST - 3}}})?")
_GROUP = re.compile(r"<[a-z/]+>|&[a-z]+;|(?P<group>[A-Za-z\d]+)|(?P<end>[,()]|\.\s)")


def _starts(text: str, since: int) -> Iterator[int]:
    digits = [found.start() for found in _CHECK_DIGIT.finditer(text, since)]
    places = {at - back for at in (*digits, len(text)) for back in (3, 2, 1)}
    return (at for at in sorted(places) if at >= since and _COUNTRY.match(text, at))


def _extent(text: str, start: int) -> int:
    return found.end() if (found := _EXTENT.match(text, start)) else start


def _judge(before: str, text: str) -> Verdict | None:
    if not re.match(r"[A-Za-z]{2} ?\d\d", text):
        return None
    value, likeliest, has_met_a_word = "", 0, False
    for found in _GROUP.finditer(text):
        if found["end"] or len(value := value + (group := found["group"] or "")) > _LONGEST:
            break
        # Only a bank's code, which follows the check digits, is all letters.
        has_met_a_word |= group.isalpha() and len(value) > 8
        if group and len(value) >= _SHORTEST:
            if iban.is_valid(value, check_country=False):
                return Verdict(found.end())
            likeliest = likeliest if has_met_a_word else found.end()
    # A mistyped number is still private, but only a label tells it from other codes.
    is_labelled = likeliest and sum(map(str.isdecimal, value)) >= 10 and _LABELS.before(before, text) >= Says.NEAR
    return Verdict(likeliest, is_by_context=True) if is_labelled else None


RECOGNISER = Recogniser(_starts, _extent, _judge)
