"""All that the sampler knows of a running request. It goes out and comes back with every step."""

from typing import Literal, NamedTuple

from decoding.matching.tail import Tail
from decoding.spec import Options

FinishReason = Literal["stop", "length", "content_filter"]


class Token(NamedTuple):
    id: int
    logprob: float  # the model's own
    intervened: bool  # the model's likeliest token here was masked
    alternatives: tuple[tuple[int, float], ...]
    text: str = ""  # the whole characters that it adds, less any stop string
    folded_length: int = 0
    continues: bool = False  # it goes on with a character that an earlier token began
    may_begin_stop: bool = False  # the text up to here ends in the start of a stop string
    score: float = 0.0  # what it adds to a beam's score


class Row(NamedTuple):
    choice: int = 0
    ids: tuple[int, ...] = ()
    held: tuple[Token, ...] = ()  # the last tokens, not yet sent
    tail: Tail = Tail()
    sent_tail: Tail = Tail()
    rewinds: int = 0
    bans: tuple[tuple[int, int], ...] = ()  # (position, token): rewinds went back to these
    score: float = 0.0
    finish_reason: FinishReason | None = None

    @property
    def sent(self) -> int:
        return len(self.ids) - len(self.held)


class State(NamedTuple):
    rows: tuple[Row, ...]
    finished_beams: tuple[Row, ...] = ()  # best first
    agreed: tuple[Token, ...] = ()  # what the beams have sent, where choices after the first will need it
    interventions: int = 0
    rewinds: int = 0
    operator_digest: str = ""  # of the list that the held tokens were checked against

    @classmethod
    def start(cls, options: Options) -> "State":
        return cls(tuple(Row(choice) for choice in range(options.n if options.num_beams == 1 else 1)))


class Delta(NamedTuple):
    """Tokens of one choice that are safe to send."""

    choice: int
    tokens: tuple[Token, ...]
    text: str
    finish_reason: FinishReason | None = None
    score: float | None = None  # of a finished beam


class Move(NamedTuple):
    """How the model gets a row's next tokens from one of this step's rows."""

    parent: int
    kept: int
    token: int | None  # None after a rewind: the row needs its logits at an earlier place


class Decision(NamedTuple):
    state: State
    deltas: list[Delta]
    moves: list[Move]  # none when the request has finished
