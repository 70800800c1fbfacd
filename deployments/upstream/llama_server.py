"""llama.cpp's server, through its own `/completion`.

It thinks in whole characters. A stream leaves out each token that ends inside one, and a request fails if what it
writes is not valid UTF-8, as when it finishes a character that its prompt began.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from itertools import islice
from typing import Any

from decoding.sampling.logprobs import LOWEST_LOGPROB
from deployments.observations import GREEDY, Tokens
from deployments.upstream.connection import Connection
from deployments.upstream.protocol import Cached, Description, EngineError, Request, Seen
from deployments.upstream.spellings import Spellings

COMPLETION = "/completion"
LOGPROBS, LOGPROBS_TO_DRAW_FROM = 64, 256
FORCE = 10_000.0
"""A bias that no difference between two logits comes near."""

MOST_CLOSING_SECONDS, BLIND_CLOSING_SECONDS = 2.0, 0.1

# These override the server's flags. The order of the samplers is Bridle's, in which temperature comes before top-p.
FIXED_FIELDS = {
    "samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"],
    "mirostat": 0,
    "dynatemp_range": 0,
    "min_keep": 0,
    "ignore_eos": False,
    "post_sampling_probs": False,
    "cache_prompt": True,
    "return_tokens": True,
    "response_fields": ["stop", "completion_probabilities"],  # The others repeat the prompt and the settings.
}


class LlamaServer:
    name = "llama-server"
    most_ids = 2**31
    hottest = math.inf
    scores_prompts = separates_tenants = False
    unusable_fields: tuple[str, ...] = ()

    def __init__(self, connection: Connection, card: Mapping[str, Any], spellings: Spellings) -> None:
        """`card` is the model's entry in `/v1/models`."""
        self._connection, self._card, self._spellings = connection, card, spellings
        self._model = str(card["id"])

    async def describe(self) -> Description:
        props, meta = await self._connection.ask("/props", model=self._model), self._card.get("meta") or {}
        context_length = int(props["default_generation_settings"]["n_ctx"])
        identity = meta, props.get("model_path"), props.get("media_marker")  # The last is new at each start.
        return Description(self._model, context_length, meta.get("n_vocab"), props.get("total_slots"), identity)

    async def prepare(self) -> None:
        """Every version that has `return_tokens` will do, with any flags."""

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self._connection.ask("/detokenize", {"model": self._model, "tokens": tokens}))["content"])

    async def generate(self, request: Request) -> AsyncGenerator[Seen | Cached]:
        written: list[int] = []
        ways: list[Tokens] = [()]  # in which the tokens that were last left out could have been spelt
        if request.most_tokens and not self._spellings.end_inside_a_character(request.prompt[-4:] + request.reply[-4:]):
            async with aclosing(self._events(request)) as events:
                async for event in events:
                    if progress := event.get("prompt_progress"):
                        yield Cached(progress["cache"])
                    elif tokens := event.get("tokens"):
                        left_out = event["tokens_predicted"] - len(written) - len(tokens)
                        ways = self._spellings.ways_before(tokens, event["content"], left_out)
                        if len(ways) != 1:
                            break
                        for token in (*ways[0], *tokens[:-1]):
                            yield Seen(token, {})
                        yield Seen(tokens[-1], _logprobs_of(event) if len(tokens) == 1 else {})
                        written += (*ways[0], *tokens)
        if len(ways) != 1:
            await self.wait_until_closed(request)
        if len(ways) != 1 or not written:
            logprobs = await self._look(request._replace(reply=(*request.reply, *written)))
            firsts = (way[0] for way in ways if len(ways) > 1)
            yield Seen(max(firsts, key=lambda token: logprobs.get(token, -math.inf), default=None), logprobs)

    async def score(self, request: Request) -> list[dict[int, float]]:
        raise NotImplementedError

    async def wait_until_closed(self, request: Request) -> None:
        """Until then the slot with this reply's cache is busy, and another would read the whole prompt again."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MOST_CLOSING_SECONDS):
                try:
                    while await self._is_running(request):
                        await asyncio.sleep(0.002)
                except EngineError:  # as with --no-slots
                    await asyncio.sleep(BLIND_CLOSING_SECONDS)

    async def _events(self, request: Request) -> AsyncGenerator[dict[str, Any]]:
        """Ends quietly at a 500, which is the answer to invalid UTF-8. Any other cause comes up again in `_look`."""
        body, has_ended = self._body(request) | {"stream": True, "return_progress": True}, False
        try:
            async with aclosing(self._connection.events(COMPLETION, body)) as events:
                async for event in events:
                    has_ended = bool(event.get("stop"))
                    if not has_ended:
                        yield event
        except EngineError as error:
            if error.status == 500:
                return
            raise
        if not has_ended:
            raise self._connection.cut_short()

    async def _is_running(self, request: Request) -> bool:
        slots = await self._connection.ask("/slots", model=self._model)
        with self._connection.reading():
            return any(slot["is_processing"] and slot["params"]["seed"] == request.seed for slot in slots)

    async def _look(self, request: Request) -> dict[int, float]:
        """The raw log-probabilities of one position, where it is made to write a letter that it can cope with."""
        rewarded = [token for token, bias in request.sampling.logit_bias if bias > 0]
        is_whole = bool(request.allowed or len(request.banned) >= LOGPROBS or rewarded)
        body = self._body(Request(request.prompt, request.reply, GREEDY, allowed=[self._spellings.letter]))
        if request.most_tokens:
            body["n_probs"] = self._spellings.size if is_whole else LOGPROBS_TO_DRAW_FROM
        logprobs = _logprobs_of(await self._connection.ask(COMPLETION, body))
        allowed, banned = set(request.allowed or logprobs), set(request.banned)
        usable = (token for token in logprobs if token in allowed and token not in banned)
        kept = {*islice(logprobs, LOGPROBS), *islice(usable, LOGPROBS_TO_DRAW_FROM), *rewarded}
        return {token: logprob for token, logprob in logprobs.items() if token in kept}

    def _body(self, request: Request) -> dict[str, object]:
        sampling, prompt = request.sampling, request.prompt + request.reply
        bias: dict[int, float | bool] = dict(request.bias(request.prompt, +1))
        banned = request.banned
        if request.allowed and sampling.repetition_penalty != 1:  # That penalty would scale the force too.
            banned = list(set(range(self._spellings.size)).difference(request.allowed))
        else:
            bias |= {token: bias.get(token, 0) + FORCE for token in request.allowed}
        is_penalised = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        return FIXED_FIELDS | {
            "model": self._model,
            "prompt": prompt,
            "n_predict": request.most_tokens,
            "n_probs": LOGPROBS if request.with_logprobs else 0,
            "seed": request.seed,
            "temperature": min(sampling.temperature, 1e30),  # It is read as a float32.
            "top_k": sampling.top_k if sampling.temperature else 1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repeat_last_n": len(prompt) + request.most_tokens if is_penalised else 0,
            "logit_bias": list((bias | dict.fromkeys(banned, False)).items()),
        }


def _logprobs_of(answer: Mapping[str, Any]) -> dict[int, float]:
    """Best first, and then the drawn token's if it is not among those."""
    drawn = next(iter(answer.get("completion_probabilities") or ()), None)
    listed = [*drawn["top_logprobs"], drawn] if drawn and drawn["top_logprobs"] else []
    return {each["id"]: max(float(each["logprob"]), LOWEST_LOGPROB) for each in listed}
