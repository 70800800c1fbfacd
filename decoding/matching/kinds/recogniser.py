"""What each kind provides, so that one search can find any of them in growing text."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

SPACED_LETTER = r"[A-Za-z\xc0-\xd6\xd8-\xf6\xf8-\u052f\u1e00-\u1fff]"
"""Latin, Greek and Cyrillic. In other scripts a number often touches the word beside it."""


class Verdict(NamedTuple):
    length: int
    is_by_context: bool = False  # Its form alone would not have made it a match.


class Recogniser(NamedTuple):
    """`judge` gets only the text that `extent` names, so its verdict is the same however the text arrives."""

    # Where a candidate begins that ends after the given place, or that more text could make into one.
    starts: Callable[[str, int], Iterable[int]]
    # The last character that must be read to judge the candidate at this place. Past the text, it is unsettled.
    extent: Callable[[str, int], int]
    # Takes the text before a candidate, and the text from its start to the end of its extent.
    judge: Callable[[str, str], Verdict | None]
