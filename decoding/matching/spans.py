"""What a search of growing text finds: matches, and text that more text could turn into one."""

from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Literal, NamedTuple, get_args

from decoding.matching.budget import check_budget

PartName = Literal["input", "content", "reasoning", "arguments"]
PART_NAMES: tuple[PartName, ...] = get_args(PartName)


class Status(Enum):
    OPENING = auto()  # not a match yet, as `Starb`
    MAY_GO_ON = auto()  # a match unless more text undoes it, as `cat` before `alog`
    MAY_BE_EXCUSED = auto()  # a match unless more text puts it inside an allowed phrase, as `apple` before ` pie`
    EXCUSED_SO_FAR = auto()  # inside an allowed phrase that more text could undo, as `apple pie` before `ce`
    CERTAIN = auto()


Source = Literal["phrase", "pattern", "protected", "cut", "near miss", "context"]
"""`cut` is the beginning of a match that the model would have completed if it had been allowed to.

`context` is all that a pattern needed in order to match its group. It stays in the text, and is sent in one piece.
"""


class Span(NamedTuple):
    start: int  # in characters of the output; negative in the prompt
    end: int
    status: Status
    entry: str | None = None  # as it was written; None for an opening and for protected text
    source: Source = "phrase"
    is_by_context: bool = False  # a kind's match that rests on the words around it, and not on its form alone
    part: PartName = "content"

    @property
    def is_match(self) -> bool:
        """Whether it would be a match if the text ended here."""
        return self.status not in (Status.OPENING, Status.EXCUSED_SO_FAR)

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


Search = Callable[[str, int, str], list[Span]]
"""Takes a text, a place in it and a lead, as `ListSearch.scan` does."""


def excuse(spans: Iterable[Span], allowed: list[Span], may_excuse: Callable[[Span, Span], bool]) -> list[Span]:
    """Drops each match that lies within an allowed phrase, and marks those that still might."""
    kept = []
    for span in spans:
        check_budget()
        around = (cover for cover in allowed if cover.start <= span.start and span.end <= cover.end)
        covers = {cover.status for cover in around if may_excuse(cover, span)}
        if span.status is Status.OPENING or not covers:
            kept.append(span)
        elif Status.CERTAIN not in covers:
            status = Status.EXCUSED_SO_FAR if Status.MAY_GO_ON in covers else Status.MAY_BE_EXCUSED
            kept.append(span._replace(status=status))
    return kept
