"""What crosses the sampler's hop in place of logits, when an upstream engine computes the tokens.

The model replica sends what it has seen of the engine's work. The sampler steers as far as that goes, and says what it
wants to know next. A position is named by the tokens of the reply that come before it.
"""

from typing import NamedTuple

import numpy as np

from decoding.arrays import Flags
from decoding.sampling.shortlist import Omitted, Shortlist
from decoding.spec import Options
from decoding.state import Decision

Tokens = tuple[int, ...]


class Sampling(NamedTuple):
    """The part of a request's options that an engine applies."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(cls, options: Options) -> "Sampling":
        given = cls(*(getattr(options, name) for name in cls._fields))
        return given.greedy if options.is_greedy else given

    @property
    def greedy(self) -> "Sampling":
        return self._replace(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)


GREEDY = Sampling()


class Draw(NamedTuple):
    sampling: Sampling
    token: int
    among: int | None = None  # how many tokens were allowed, if not all


class Position(NamedTuple):
    draws: tuple[Draw, ...] = ()  # the engine's, in the order in which they came
    logprobs: dict[int, float] = {}  # noqa: RUF012  # raw, of the likeliest and the drawn tokens; empty until asked for
    is_final: bool = False  # the engine will draw nothing more here, so Bridle draws among `logprobs`


def shortlist_of(logprobs: dict[int, float], vocab_size: int) -> Shortlist:
    """As if the vocabulary had only these tokens."""
    ids, favourite = sorted(logprobs), max(logprobs, key=logprobs.__getitem__)
    scores = np.array([logprobs[token] for token in ids], np.float32)
    return Shortlist(np.array(ids, np.int32), scores, Omitted(vocab_size, -np.inf, logprobs[favourite]), 0.0, favourite)


class Observed(NamedTuple):
    """Positions are named without their first `shared` tokens, which are the same for all."""

    shared: int
    positions: dict[Tokens, Position]
    most_steps: int


class Stream(NamedTuple):
    """Asks the engine to write on from a position."""

    after: Tokens
    sampling: Sampling
    most_tokens: int
    with_logprobs: bool
    banned: Tokens = ()


class Likeliest(NamedTuple):
    """Asks for the log-probabilities at a position, and at the next few along the likeliest tokens."""

    after: Tokens
    positions: int = 1
    may_wait: bool = False  # they are only to be reported, and decide nothing


class Among(NamedTuple):
    """Asks for draws among the allowed tokens only, since too few of them are among the likeliest."""

    after: Tokens
    allowed: Flags
    sampling: Sampling
    draws: int = 1  # each of another token
    is_optional: bool = False  # some allowed tokens are known, and Bridle can draw among those


Wanted = Stream | Likeliest | Among


class Checked(NamedTuple):
    decision: Decision
    wanted: tuple[Wanted, ...]  # empty if the task has ended, or if the call only ran out of steps
