"""All that the sampler knows of a running request. It goes out and comes back with every step."""

from collections.abc import Iterable
from math import inf
from typing import Literal, NamedTuple

from decoding.guard.findings import Finding
from decoding.guard.guard import GuardState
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
    text: str = ""  # the whole characters that it adds; until it is sent, a special token has its mark here
    pending_before: bytes = b""  # the first bytes of a character, which earlier tokens left unfinished
    is_partial: bool = False  # it ends inside a character
    is_constrained: bool = False  # a grammar allowed few tokens here
    sureness: float = 1.0  # its share of the probability; 0 if too low to count as sure, and 1 if not measured
    score: float = 0.0  # what it adds to a beam's score


def text_of(tokens: Iterable[Token]) -> str:
    return "".join([token.text for token in tokens])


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
    characters: int  # of the model's text, which leaves out the text of a stop token
    hit: Hit | None = None  # the rule that left no way on


class Probe(NamedTuple):
    """What the model would write from one position if the request let it. See `steering/probes.py`."""

    position: int
    offset: int  # the length of the row's text at that position
    is_cut: bool  # a grammar or a bias keeps the row from taking the first of `ids`
    ids: tuple[int, ...] = ()
    text: str = ""
    reaches: tuple[int, ...] = ()  # after each of `ids`, how many of the text's characters have begun
    match: Finding | None = None  # the match that the probe's first token belongs to, if any
    is_steered: bool = False  # `auto` would rewind right after these tokens, so no match can grow out of them.


class Outlet(NamedTuple):
    """A row's committed tokens, on their way through the guard."""

    waiting: tuple[Token, ...] = ()  # committed, and not yet sent
    guard: GuardState = GuardState()
    sent: int = 0  # tokens
    hidden: tuple[tuple[int, int], ...] = ()  # where the operator's rules redacted the model's text
    is_edited: bool = False
    spelling: str = ""  # under a grammar, the reader's text with its marks
    score: float = 0.0  # of the tokens that the reader has seen


class Row(NamedTuple):
    choice: int = 0
    ids: tuple[int, ...] = ()
    text: str = ""  # all that the model has written
    pending: bytes = b""  # the first bytes of a character, three at most
    held: tuple[Token, ...] = ()  # the last tokens, which a rewind may still take back; the others are committed
    outlet: Outlet = Outlet()
    rewinds: int = 0
    request_rewinds: int = 0  # those of them that the request's own rules caused
    retreats: int = 0  # from a grammar's dead ends
    bans: tuple[Ban, ...] = ()
    stepped_in: tuple[Hit, ...] = ()  # entries that have caused a rewind or a redaction; near misses are avoided
    respelt: tuple[Finding, ...] = ()  # the near misses that the model was sure of, which are to be redacted
    sure: dict[int, float] | None = None  # the next tokens that the model may be sure of, while one is being chosen
    probing: Probe | None = None  # While this is set, the last tokens are a probe's, and will be taken back.
    probes: tuple[Probe, ...] = ()  # the finished ones
    score: float = 0.0
    ending: Ending | None = None
    is_complete: bool = False  # the model or the grammar has ended the text, so nothing could follow it

    @property
    def committed(self) -> int:
        return len(self.ids) - len(self.held)

    @property
    def committed_length(self) -> int:
        return len(self.text) - len(text_of(self.held))

    @property
    def sent_length(self) -> int:
        """How many characters of the model's text have been sent."""
        return self.outlet.guard.source_length


class Delta(NamedTuple):
    """Tokens of one choice that have passed the guard."""

    choice: int
    tokens: tuple[Token, ...]
    text: str
    finish_reason: FinishReason | None = None
    score: float | None = None  # of a finished beam
    hits: tuple[Hit, ...] = ()
    interventions: int = 0
    message: str = ""  # of a `stop` rule, where it cannot stand in the text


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

    def ended(self) -> "State":
        return State((), rewinds=self.rewinds, operator_digest=self.operator_digest)


class Move(NamedTuple):
    """How the model gets a row's next tokens from one of this step's rows."""

    parent: int
    kept: int
    token: int | None  # None after a rewind: the row needs its logits at an earlier place

    @classmethod
    def to(cls, row: Row, parent: int, parents_length: int) -> "Move":
        grew = len(row.ids) > parents_length
        return cls(parent, len(row.ids) - grew, row.ids[-1] if grew else None)


class Decision(NamedTuple):
    state: State
    deltas: list[Delta]
    moves: list[Move]  # none when the request has finished
