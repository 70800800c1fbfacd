"""All that the sampler knows of a running request. It goes out and comes back with every step."""

from collections.abc import Iterable
from math import inf
from typing import Literal, NamedTuple

from decoding.rules.rule import Hit
from decoding.spec import Options

FinishReason = Literal["stop", "length", "content_filter"]

HIDDEN = -1
"""Stands for the id of a token that held redacted text."""


class Token(NamedTuple):
    id: int
    logprob: float  # the model's own
    intervened: bool  # the reply departs here from what the model would have written
    alternatives: tuple[tuple[int, float], ...]
    hit: Hit | None = None  # the match that it stands in place of
    text: str = ""  # the whole characters that it adds
    pending_before: bytes = b""  # the first bytes of a character, which earlier tokens left unfinished
    is_constrained: bool = False  # a grammar allowed few tokens here
    may_begin_stop: bool = False  # the text up to here ends in the start of a stop string
    score: float = 0.0  # what it adds to a beam's score


def listed(tokens: Iterable[Token]) -> list[Token]:
    """Those that a reply lists. Of redacted tokens, only the one that holds the replacement is listed."""
    return [token for token in tokens if token.id != HIDDEN or token.text]


class Ban(NamedTuple):
    """A rewind went back to this position, where the token may not be chosen again."""

    position: int
    token: int
    hit: Hit | None
    is_final: bool = False  # the token leads to a dead end; otherwise the ban is a preference


class Ending(NamedTuple):
    """Where a reply ends. The row may run on past it for a few tokens, only to settle a possible match."""

    reason: FinishReason
    tokens: int
    characters: int | None = None  # if a stop string cuts the last tokens' text short
    hit: Hit | None = None  # the rule that left no way on


class Row(NamedTuple):
    choice: int = 0
    ids: tuple[int, ...] = ()
    text: str = ""  # all that the model has written
    pending: bytes = b""  # the first bytes of a character, three at most
    held: tuple[Token, ...] = ()  # the last tokens, not yet sent
    shown: str = ""  # what the reader was sent, which differs from the model's text where it was redacted
    marks: tuple[tuple[int, int], ...] = ()  # under a grammar, the special tokens sent, each after its place in `shown`
    rewinds: int = 0
    retreats: int = 0  # from a grammar's dead ends
    bans: tuple[Ban, ...] = ()
    stepped_in: tuple[Hit, ...] = ()  # the entries whose near misses are avoided
    score: float = 0.0
    ending: Ending | None = None
    is_complete: bool = False  # the model itself has ended the text

    @property
    def sent(self) -> int:
        return len(self.ids) - len(self.held)

    @property
    def sent_length(self) -> int:
        """Of the model's text."""
        return len(self.text) - sum(len(token.text) for token in self.held)


class Delta(NamedTuple):
    """Tokens of one choice that have passed the gate."""

    choice: int
    tokens: tuple[Token, ...]
    text: str
    finish_reason: FinishReason | None = None
    score: float | None = None  # of a finished beam
    hits: tuple[Hit, ...] = ()
    interventions: int = 0


class State(NamedTuple):
    rows: tuple[Row, ...]
    finished_beams: tuple[Row, ...] = ()  # best first
    agreed: Delta = Delta(0, (), "")  # what the beams have sent; its tokens only if further choices will need them
    lost_score: float = -inf  # of the best blocked candidate that would have been among the beams
    rewinds: int = 0
    operator_digest: str = ""  # of the operator's rules that the held tokens were checked against

    @classmethod
    def start(cls, options: Options) -> "State":
        return cls(tuple(Row(choice) for choice in range(options.n if options.num_beams == 1 else 1)))


class Move(NamedTuple):
    """How the model gets a row's next tokens from one of this step's rows."""

    parent: int
    kept: int
    token: int | None  # None after a rewind: the row needs its logits at an earlier place


class Decision(NamedTuple):
    state: State
    deltas: list[Delta]
    moves: list[Move]  # none when the request has finished
