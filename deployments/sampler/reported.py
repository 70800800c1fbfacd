"""One position of an upstream engine's work, in the shape in which steering expects logits.

Most tokens come with nothing but their ids. Whatever steering asks that is not known yet raises `UnknownError`, and
the step is taken again once the engine has answered.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from decoding.arrays import Flags, Masked
from decoding.sampling.candidates import Candidates
from decoding.sampling.logprobs import LOWEST_LOGPROB, Distribution
from decoding.sampling.nucleus import draw, nucleus
from decoding.sampling.penalties import untimely_end_tokens
from decoding.spec import Options, TaskSpec
from decoding.steering.lexicon import Lexicon
from deployments.observations import (
    GREEDY,
    Among,
    Draw,
    Likeliest,
    Position,
    Sampling,
    Stream,
    Tokens,
    Wanted,
    shortlist_of,
)

TOKENS_AT_ONCE = 4
"""Of a probe, or past a length limit. Either may be settled at any token."""

LEAST_LISTED_SHARE = 0.8
"""Bridle draws by itself only where the listed tokens have this much of the allowed tokens' probability."""

MOST_DRAWS = 4


class UnknownError(Exception):
    def __init__(self, *wanted: Wanted) -> None:
        self.wanted = wanted


class Reported(Distribution):
    def __init__(
        self, after: Tokens, position: Position, lexicon: Lexicon, needs_favourite: bool, is_probed: bool = False
    ) -> None:
        self.after, self.position, self.lexicon = after, position, lexicon
        self.needs_favourite, self._is_probed = needs_favourite or is_probed, is_probed

    @cached_property
    def favourite(self) -> int:
        if not (self.position.logprobs or self.needs_favourite) and self.position.draws:
            return self.position.draws[0].token
        return max(self.logprobs, key=self.logprobs.__getitem__)

    @property
    def raw(self) -> Candidates:
        return _Offered(self, TaskSpec(Options(0, temperature=0)))

    def logprob(self, token: int) -> float:
        if not self.position.logprobs:
            raise UnknownError(Likeliest(self.after, may_wait=True))
        if token not in self.logprobs:
            raise UnknownError(Among(self.after, np.arange(len(self.lexicon.token_bytes)) == token, GREEDY))
        return max(min(self.logprobs[token], 0.0), LOWEST_LOGPROB)

    def candidates(self, spec: TaskSpec, output: Sequence[int]) -> Candidates:
        return _Offered(self, spec)

    @property
    def logprobs(self) -> dict[int, float]:
        if not self.position.logprobs:
            # An engine can leave a token's log-probabilities out of a stream, and must then be asked for them alone.
            goes_on = self._is_probed and not self.draws(GREEDY)
            raise UnknownError(Likeliest(self.after, TOKENS_AT_ONCE if goes_on else 1))
        return self.position.logprobs

    @cached_property
    def listed(self) -> Distribution:
        return Distribution(shortlist_of(self.logprobs, len(self.lexicon.token_bytes)))

    def draws(self, sampling: Sampling) -> list[Draw]:
        return [each for each in self.position.draws if each.sampling == sampling]


class _Offered(Candidates):
    """The engine's own draw stands unless it is masked."""

    def __init__(self, model: Reported, spec: TaskSpec, masked: Sequence[Masked] = ()) -> None:
        self._model, self._spec, self._masked = model, spec, masked

    def without(self, masked: Sequence[Masked]) -> Candidates:
        masked = [each for each in masked if len(each)]
        return _Offered(self._model, self._spec, [*self._masked, *masked]) if masked else self

    def best(self, count: int) -> dict[int, float]:
        options, model = self._spec.options, self._model
        if options.has_penalties and options.num_beams == 1:
            # A repetition penalty acts on logits, which no engine reports. So only its draw shows what is best.
            return dict.fromkeys(self._usable_draws(Sampling.of(options))[:count], 0.0)
        # Only the engine can say which other tokens are best, or which of those that a bias lifts.
        least, known = min(count, options.num_beams), list(model.logprobs)
        rewarded = [token for token, bias in options.logit_bias if bias > 0]
        if rewarded:
            pool = self._allowed & np.isin(np.arange(len(self._allowed)), rewarded)
            self._require(least, pool, known, Sampling(logit_bias=options.logit_bias))
        if len(best := self._listed(count)) < least:
            self._require(least, self._allowed, known, GREEDY)
        return best

    def draw(self, options: Options, key: int) -> int | None:
        model, sampling = self._model, Sampling.of(self._spec.options)
        if usable := self._usable_draws(sampling):
            return usable[0]
        tried, is_final = len(model.draws(sampling)), model.position.is_final
        if not (tried or is_final or (sampling == GREEDY and model.position.logprobs)):
            raise UnknownError(self._stream(sampling))
        listed = self._listed(len(model.logprobs))
        if not listed and not self._allowed.any():
            return None
        if not listed or not (is_final or tried >= MOST_DRAWS or self._stands_for_all(listed)):
            raise UnknownError(Among(model.after, self._allowed, sampling, is_optional=bool(listed)))
        ids, scores = np.array(list(listed)), np.array(list(listed.values()), np.float32)
        places, weights = nucleus(scores, options.temperature, options.top_k, options.top_p, options.min_p)
        return draw(ids[places], weights, key)

    def _stream(self, sampling: Sampling) -> Stream:
        options, model = self._spec.options, self._model
        length = len(model.after)
        end = options.min_tokens if length < options.min_tokens else options.max_tokens
        most = end - length if length < end else min(TOKENS_AT_ONCE, options.longest - length)
        untimely = untimely_end_tokens(options, model.lexicon.end_token_ids, length)
        banned = tuple(token for ids in untimely for token in ids.tolist())
        return Stream(model.after, sampling, max(most, 1), model.needs_favourite or options.needs_logprobs, banned)

    def _usable_draws(self, sampling: Sampling) -> list[int]:
        """A draw under a narrower mask does not count, or a blocked token would seem never to have been chosen."""
        return [
            token
            for _, token, among in self._model.draws(sampling)
            if among is None or np.count_nonzero(self._allowed) <= among
            if not any(each[token] if each.dtype == bool else token in each for each in self._masked)
        ]

    def _listed(self, count: int) -> dict[int, float]:
        return self._model.listed.candidates(self._spec, self._model.after).without(self._masked).best(count)

    def _stands_for_all(self, listed: dict[int, float]) -> bool:
        """Whether a draw among the listed tokens is as good as one among all that are allowed."""
        options = self._spec.options
        if options.has_penalties:
            return False
        if options.is_greedy or 0 < options.top_k <= len(listed):
            return True
        unlisted = 1 - sum(map(math.exp, self._model.logprobs.values()))
        share = sum(map(math.exp, listed.values()))
        return options.temperature <= 1 and share > LEAST_LISTED_SHARE * (share + unlisted)

    def _require(self, least: int, pool: Flags, known: list[int], sampling: Sampling) -> None:
        """Asks for the best of the pool's other tokens, if fewer than `least` of them are known."""
        unknown = pool.copy()
        unknown[known] = False
        if (lacking := min(least - np.count_nonzero(pool[known]), np.count_nonzero(unknown))) > 0:
            raise UnknownError(Among(self._model.after, unknown, sampling, int(lacking)))

    @cached_property
    def _allowed(self) -> Flags:
        allowed = np.ones(len(self._model.lexicon.token_bytes), bool)
        for each in self._masked:
            allowed[each] = False
        return allowed
