"""What happens where a list matches."""

from typing import Literal, NamedTuple

Action = Literal["stop", "rewind", "mask", "redact", "report"]

DEFAULT_REPLACEMENT = "[redacted]"
OPERATOR, REQUEST = "operator", "request"
"""The rule names of the operator's list files and of a request's own entries."""

_ORDER = ("stop", "rewind", "mask", "redact", "report")


class Rule(NamedTuple):
    name: str
    digest: str  # of its list
    action: Action = "rewind"
    replacement: str = ""  # what the reader gets for a match, under `redact` and `stop`

    @property
    def is_operators(self) -> bool:
        return self.name != REQUEST

    @property
    def steers(self) -> bool:
        """The model is kept from writing a match."""
        return self.action in ("rewind", "mask")

    @property
    def hides(self) -> bool:
        """The model may write a match, and the gate keeps it from the reader."""
        return self.action in ("stop", "redact")

    @property
    def rank(self) -> tuple[bool, int]:
        """The lower wins where matches overlap, so a request's block cannot cut a secret short and let the rest out."""
        return not (self.is_operators and self.hides), _ORDER.index(self.action)


class Hit(NamedTuple):
    rule: str
    action: Action
    entry: str | None  # a phrase, a pattern or a kind as it was written, and never the text that matched
    at: int = 0  # in characters of the choice's text, once it has passed the gate
