"""A rule: a blocklist, and what happens where it matches."""

from typing import Any, Literal, NamedTuple

from decoding.matching.spans import PartName
from decoding.rules.blocklist import Blocklist

Action = Literal["auto", "stop", "rewind", "mask", "redact", "report"]

Replaces = Literal["match", "sentence", "reply"]

REPLY_PARTS: tuple[PartName, ...] = ("content", "reasoning", "arguments")
DEFAULT_REPLACEMENT = "[redacted]"
LETTERLESS_REPLACEMENT = "[…]"
"""What `auto` writes where its replacement is itself blocked, as `[redacted]` is by `red*`."""

OPERATOR, REQUEST = "operator", "request"
"""The rule names of the operator's list files and of a request's own entries."""


class Rule(NamedTuple):
    name: str
    blocklist: Blocklist
    action: Action = "rewind"
    replacement: str = DEFAULT_REPLACEMENT  # Under `stop`, this is the message.
    tenants: tuple[str, ...] = ()  # With none, the rule is for everyone.
    protects_system: bool = False
    parts: tuple[PartName, ...] = REPLY_PARTS
    except_tools: tuple[str, ...] = ()
    replaces: Replaces = "match"
    keep_last: int = 0  # digits of a redacted number
    label: str | None = None  # Its entries are a request's private values, which a hit names only by this.
    message: str = ""  # The guard moves a `stop` rule's message here, for a match where it cannot stand in the text.

    def applies_to(self, part: PartName, tool: str = "") -> bool:
        return part in self.parts and not (part == "arguments" and tool in self.except_tools)

    def hit(self, action: Action, entry: str | None, part: PartName = "content") -> "Hit":
        return Hit(self.name, action, None if self.label else entry, part=part, label=self.label, message=self.message)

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
    source_length: int = 0  # of the match, where the guard found it
    part: PartName = "content"
    label: str | None = None
    message: str = ""  # of a `stop` rule, where it cannot stand in the text, as in JSON or thinking
    is_repeated: bool = False  # It is in a chat's history, which was the input of an earlier request.

    def as_json(self) -> dict[str, Any]:
        """As its reader sees it. An operator's entries may be secret, so only a request's own hit has its entry."""
        extras = {"entry": self.entry if self.rule == REQUEST else None, "label": self.label}
        extras["part"] = None if self.part == "content" else self.part
        return {"at": self.at, "rule": self.rule, "action": self.action} | {k: v for k, v in extras.items() if v}
