"""vLLM, through its `/v1/completions`."""

import hashlib
import math
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any

from decoding.sampling.logprobs import LOWEST_LOGPROB
from deployments.observations import Sampling
from deployments.upstream.connection import Connection
from deployments.upstream.protocol import Cached, Description, EngineError, MisfitError, Request, Seen

COMPLETIONS = "/v1/completions"
USUAL_LOGPROBS, LEAST_LOGPROBS = 20, 5
LARGEST_BIAS = 100


class Vllm:
    name = "vLLM"
    most_ids = 1024  # Its model runner raises an error past this, which ends the whole engine.
    hottest = 2.0
    scores_prompts = separates_tenants = True

    def __init__(self, connection: Connection, card: Mapping[str, Any], letter: int) -> None:
        """`card` is the model's entry in `/v1/models`, and `letter` is any ordinary token."""
        self._connection, self._card, self._letter = connection, card, letter
        self._logprobs = USUAL_LOGPROBS
        self.unusable_fields: tuple[str, ...] = ()

    async def describe(self) -> Description:
        await self._connection.ask("/health")
        return Description(self._card["id"], int(self._card["max_model_len"]), identity=self._card.get("root"))

    async def prepare(self) -> None:
        """Its flags cannot be read, so three short requests try them."""
        place, trial = f"vLLM at {self._connection.url}", Request((self._letter,))
        try:
            greedy = await self._first(trial)
        except EngineError as error:
            if not (most := re.search(r"max allowed: (\d+)", error.detail)):
                raise
            self._logprobs = int(most[1])
            if self._logprobs < LEAST_LOGPROBS:
                raise MisfitError(
                    f"{place} has --max-logprobs {most[1]}; Bridle needs {LEAST_LOGPROBS} or more"
                ) from None
            greedy = await self._first(trial)
        if not greedy:
            raise MisfitError(f"{place} gives no token ids or no log-probabilities; Bridle needs vLLM 0.10.2 or later")
        narrowed = await self._first(trial._replace(sampling=Sampling(temperature=1, top_k=1)))
        are_logits = max(greedy.values()) > 0.01 or sum(map(math.exp, greedy.values())) > 1.05
        if are_logits or len(narrowed) == 1 < len(greedy):
            raise MisfitError(f"{place} does not give the model's own log-probabilities; leave out its --logprobs-mode")
        if not await self._obeys_a_bias(trial, min(greedy, key=greedy.__getitem__)):
            # A resumed reply needs a bias to carry its penalties over.
            self.unusable_fields = ("logit_bias", "min_p", "presence_penalty", "frequency_penalty")

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self._connection.ask("/detokenize", {"model": self._card["id"], "tokens": tokens}))["prompt"])

    async def generate(self, request: Request) -> AsyncGenerator[Seen | Cached]:
        body = self._body(request) | {"return_token_ids": True, "stream": True}
        body["stream_options"], has_ended = {"include_usage": True}, False
        async with aclosing(self._connection.events(COMPLETIONS, body)) as events:
            async for event in events:
                for choice in event.get("choices") or ():
                    listed = (choice.get("logprobs") or {}).get("top_logprobs") or ()
                    for at, token in enumerate(choice.get("token_ids") or ()):
                        yield Seen(token, _by_id(listed[at]) if at < len(listed) else {})
                    has_ended = choice.get("finish_reason") in ("stop", "length")
                if details := (event.get("usage") or {}).get("prompt_tokens_details"):
                    yield Cached(details.get("cached_tokens") or 0)
        if not has_ended:
            raise self._connection.cut_short()

    async def score(self, request: Request) -> list[dict[int, float]]:
        answer = await self._connection.ask(COMPLETIONS, self._body(request) | {"echo": True})
        return list(map(_by_id, answer["choices"][0]["logprobs"]["top_logprobs"][1 : len(request.prompt)]))

    async def wait_until_closed(self, request: Request) -> None:
        """Its requests share their cached blocks, so there is nothing to wait for."""

    async def _first(self, request: Request) -> dict[int, float]:
        seen = [each async for each in self.generate(request) if isinstance(each, Seen)]
        return {token: each for token, each in seen[0].logprobs.items() if each > LOWEST_LOGPROB} if seen else {}

    async def _obeys_a_bias(self, trial: Request, token: int) -> bool:
        """With speculative decoding on, some versions refuse `logit_bias` and `min_p`, and others ignore both."""
        try:
            biased = self.generate(trial._replace(sampling=Sampling(logit_bias=((token, LARGEST_BIAS),))))
            return [each.token async for each in biased if isinstance(each, Seen)] == [token]
        except EngineError as error:
            if error.is_a_refusal:
                return False
            raise

    def _body(self, request: Request) -> dict[str, object]:
        """It has every sampling field, since vLLM takes those that are left out from the model's generation config."""
        sampling = request.sampling
        body: dict[str, object] = {
            "model": self._card["id"],
            "prompt": request.prompt + request.reply,
            "max_tokens": max(request.most_tokens, 1),
            "seed": request.seed,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }
        if request.with_logprobs:
            body |= {"logprobs": self._logprobs, "return_tokens_as_token_ids": True}
        if not self.unusable_fields and (bias := self._bias(request)):
            body["logit_bias"] = bias
        if request.allowed:
            body["allowed_token_ids"] = request.allowed
        if request.tenant is not None:
            body["cache_salt"] = hashlib.sha256(request.tenant.encode()).hexdigest()
        return body

    def _bias(self, request: Request) -> dict[int, float]:
        """If there is too much, the request's own bias is kept first and then the bans, which override any bias."""
        banned = dict.fromkeys(request.banned, -LARGEST_BIAS)
        bias = dict(request.sampling.logit_bias) | banned | request.bias(request.reply, -1) | banned
        return dict(islice(bias.items(), self.most_ids))


def _by_id(logprobs: Mapping[str, float] | None) -> dict[int, float]:
    return {int(name.removeprefix("token_id:")): float(logprob) for name, logprob in (logprobs or {}).items()}
