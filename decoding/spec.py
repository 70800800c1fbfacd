"""What a task asks of the sampler. A task is one prompt of a request, and this part of it never changes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from zlib import crc32

from decoding.matching.folding import fold
from decoding.parts.syntax import Syntax
from decoding.rules.blocklist import LONGEST_PHRASE
from decoding.sampling.nucleus import COLDEST

MOST_LOOKAHEAD = 24
"""Tokens that a row may run on past its end, to settle a possible match. A card number can take 23."""

CANDIDATES_FOR_STOP_STRINGS = 64
"""Kept for each beam beyond the usual, since any token may turn out to finish a stop string."""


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
    grammar: str | None = None  # in a form that llguidance reads; the model's text follows it
    required: tuple[tuple[str, ...], ...] = ()  # The grammar makes every reply hold one text from each of these.
    syntax: Syntax | None = None  # how the reply falls into thinking, content and calls, if it does
    lookahead: int = 0  # as much of MOST_LOOKAHEAD as the context and the KV cache have room for
    top_logprobs: int | None = 0  # None where the reply has no log-probabilities, which are then not worked out

    @property
    def rows(self) -> int:
        return max(self.n, self.num_beams)

    @property
    def longest(self) -> int:
        """The most tokens that a row may hold."""
        return self.max_tokens + self.lookahead

    @property
    def beam_candidates(self) -> int:
        """For each beam, enough to fill every beam with those that do not end, besides the model's end tokens."""
        return self.num_beams + len(self.stop_token_ids) + CANDIDATES_FOR_STOP_STRINGS * bool(self.stop)

    @property
    def needs_logprobs(self) -> bool:
        return self.num_beams > 1 or self.top_logprobs is not None

    @property
    def is_greedy(self) -> bool:
        return self.temperature < COLDEST or self.top_p == 0

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)


@dataclass(frozen=True)
class TaskSpec:
    options: Options
    lead: str = ""  # the prompt's end, where the prompt can begin a match
    repeatable: tuple[int, ...] = ()  # the prompt's tokens, if the repetition penalty needs them
    prompt_hash: int = 0  # tells tasks apart in the cache of grammar matchers
    prompt_words: int = 0  # a Bloom filter of the prompt's words; see `bits_of`

    @classmethod
    def of(cls, options: Options, prompt: Sequence[int], lead: str, spellings: Sequence[bytes]) -> "TaskSpec":
        repeatable = tuple(set(prompt)) if options.repetition_penalty != 1 else ()
        words = bits_of(b"".join(spellings[token] or b" " for token in prompt).decode(errors="replace"))
        return cls(options, end_of_prompt(lead), repeatable, hash(tuple(prompt)) if options.grammar else 0, words)


def bits_of(text: str) -> int:
    """One bit for each word. 2 KB then stands for a prompt of any length, which suits every sampler call."""
    words = set(re.findall(r"[^\W_]+", text.lower()))
    return sum(1 << place for place in {crc32(word.encode()) % 2**14 for word in words})


def end_of_prompt(text: str) -> str:
    """Enough for the longest phrase, however much padding it has. It travels with every step, so it is kept short."""
    size = LONGEST_PHRASE + 1
    while size < len(text) and len(fold(text[-size:])) <= LONGEST_PHRASE:
        size += size // 4
    return text[-size:]
