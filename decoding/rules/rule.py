"""A rule: a blocklist, and what happens where it matches."""

from typing import Literal, NamedTuple

from decoding.rules.blocklist import Blocklist

Action = Literal["auto", "stop", "rewind", "mask", "redact", "report"]

DEFAULT_REPLACEMENT = "[redacted]"
OPERATOR, REQUEST = "operator", "request"
"""The rule names of the operator's list files and of a request's own entries."""


class Rule(NamedTuple):
    name: str
    blocklist: Blocklist
    action: Action = "rewind"
    replacement: str = DEFAULT_REPLACEMENT  # Under `stop`, this is the message.
    tenants: tuple[str, ...] = ()  # With none, the rule is for everyone.
    protects_system: bool = False

    @property
    def is_operators(self) -> bool:
        return self.name != REQUEST

    @property
    def steers(self) -> bool:
        """Steering tries to keep the model from writing a match. The guard redacts one that it writes anyway."""
        return self.action in ("auto", "rewind", "mask")

    @property
    def rewinds(self) -> bool:
        return self.action in ("auto", "rewind")

    @property
    def hides(self) -> bool:
        """The model may write a match, and the guard keeps it from the reader."""
        return self.action in ("stop", "redact")


class Hit(NamedTuple):
    rule: str
    action: Action
    entry: str | None  # a phrase, a pattern or a kind as it was written, and never the text that matched
    at: int = 0  # in characters of the text that the reader gets
    source_at: int = 0  # in characters of the text that the guard was given
