"""What a task asks of the sampler. A task is one prompt of a request, and this part of it never changes."""

from collections.abc import Sequence
from dataclasses import dataclass

from decoding.matching.tail import folded_tail


@dataclass(frozen=True)
class Options:
    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    n: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    rewinds: bool = True
    top_logprobs: int | None = 0  # None where the reply has no log-probabilities, which are then not worked out

    @property
    def rows(self) -> int:
        return max(self.n, self.num_beams)


@dataclass(frozen=True)
class TaskSpec:
    options: Options
    list_digests: tuple[str, ...] = ()  # of the request's own lists
    lead: str = ""  # the prompt's end, folded, where the prompt can begin a phrase
    repeatable: tuple[int, ...] = ()  # the prompt's tokens, if the repetition penalty needs them

    @classmethod
    def of(
        cls, options: Options, digests: tuple[str, ...], prompt: Sequence[int], lead: str, match_accents: bool = False
    ) -> "TaskSpec":
        repeatable = tuple(set(prompt)) if options.repetition_penalty != 1 else ()
        return cls(options, digests, folded_tail(lead, match_accents), repeatable)
