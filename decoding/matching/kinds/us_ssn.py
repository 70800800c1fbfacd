"""United States Social Security numbers."""

import re

from decoding.matching.kinds import vocabulary
from decoding.matching.kinds.context import Labels, Says
from decoding.matching.kinds.numbers import Attached, Number, recogniser_of
from decoding.matching.kinds.recogniser import Verdict


def _judge(number: Number) -> Verdict | None:
    if not (found := re.match(r"\d(?:[-– .\t\n|/_]?\d){8}(?!\d)", number.shape)):
        return None
    written, end = found[0], number.end(found[0])
    if re.fullmatch(r"\d{3}-\d\d-\d{4}", written):
        return number.verdict(end, Says.OTHER, Attached.TO_A_WORD)
    if re.fullmatch(r"\d{3}([ .–])\d\d\1\d{4}", written) and not re.search(r"\d \Z", number.near):
        return number.verdict(end, Says.NOTHING)
    is_amount = written.endswith("000") or re.search(r"\.\d\d?\Z", written)
    return number.verdict(end, Says.NAMED if is_amount else Says.NEAR)


RECOGNISER = recogniser_of(Labels(vocabulary.US_SSN, vocabulary.US_SSN_HINTS), _judge)
