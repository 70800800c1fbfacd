"""What Bridle asks of an engine. An adapter translates this to one engine's wire format, and knows no rules."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple, Protocol

from deployments.observations import GREEDY, Sampling, Tokens

FULL_QUEUE_WORDS = ("currently busy", "backlog limit")


class EngineError(Exception):
    """The engine did not do as it was asked. The message may be shown to a client, and never quotes the engine."""

    def __init__(self, message: str, status: int | None = None, detail: str = "") -> None:
        super().__init__(message)
        self.status = status  # None if no whole answer came
        self.detail = detail  # the engine's own words, which may quote text that no reader is to see

    @property
    def is_a_refusal(self) -> bool:
        return self.status in (400, 413, 422)

    @property
    def is_for_a_full_queue(self) -> bool:
        """vLLM says so with a 503, which differs only in its words from that of an engine that has failed."""
        return self.status == 429 or (self.status == 503 and any(each in self.detail for each in FULL_QUEUE_WORDS))


class MisfitError(Exception):
    """The engine answers, and is of no use until the operator changes it or Bridle's settings."""


class Request(NamedTuple):
    prompt: Tokens
    reply: Tokens = ()  # so far
    sampling: Sampling = GREEDY
    most_tokens: int = 1  # 0 asks only for the position's log-probabilities
    with_logprobs: bool = True
    seed: int = 0  # below 2**31
    # These two are only hints. The sampler checks every token, so an engine may ignore them.
    banned: Sequence[int] = ()
    allowed: Sequence[int] = ()  # With none, all are.
    tenant: str | None = None

    def bias(self, miscounted: Sequence[int], sign: float) -> dict[int, float]:
        """Its `logit_bias`, with `sign` times the presence and frequency penalties of the `miscounted` tokens.

        Those penalties count the reply's tokens only, but an engine gets the reply so far as part of its prompt.
        """
        sampling, bias = self.sampling, dict(self.sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(miscounted).most_common():
                penalty = sampling.presence_penalty + sampling.frequency_penalty * count
                # Both engines divide by the repetition penalty after they have added the bias.
                bias[token] = bias.get(token, 0) + sign * penalty * sampling.repetition_penalty
        return bias


class Seen(NamedTuple):
    """One position of a reply."""

    token: int | None  # None where the engine cannot draw. The stream then ends.
    logprobs: dict[int, float]  # raw, of the likeliest tokens and of `token`; empty if they did not come


class Cached(NamedTuple):
    """How many of the prompt's tokens the engine did not have to read again."""

    tokens: int


class Description(NamedTuple):
    model: str
    context_length: int
    vocab_size: int | None = None
    slots: int | None = None  # how many requests it runs at once
    identity: object = None  # anything else that a restart with another model may change


class Adapter(Protocol):
    name: str
    most_ids: int
    """In a request's `allowed`, and in its `banned` and its bias together."""

    hottest: float
    unusable_fields: tuple[str, ...]
    """Of `Sampling`. The engine would refuse or ignore them."""

    scores_prompts: bool
    separates_tenants: bool
    """Whether one tenant's prompts never come from another's cache."""

    async def describe(self) -> Description:
        """Raises `EngineError` unless the engine is ready."""

    async def prepare(self) -> None:
        """Raises `MisfitError` if the engine's version or settings make it unusable."""

    async def detokenize(self, tokens: Sequence[int]) -> str: ...

    def generate(self, request: Request) -> AsyncGenerator[Seen | Cached]:
        """May end early. A request for at most one token with log-probabilities always gets them."""

    async def score(self, request: Request) -> list[dict[int, float]]:
        """The log-probabilities at each of the prompt's tokens after the first, that token's included."""

    async def wait_until_closed(self, request: Request) -> None:
        """After a stream was closed early, returns once the next request can have its cache."""
