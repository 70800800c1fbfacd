"""Stands in for vLLM's HTTP server, over any function from tokens to logits. It shares no code with the adapter.

Its fields, limits and messages follow the source of vLLM 0.36, but `speculates` is a quirk of earlier versions.
Where vLLM only logs a field that it does not know, or dies of one that is too long, this notes it in `faults`.
"""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import numpy as np
from aiohttp import web
from tokenizers import Tokenizer

from tests.servers import free_port

FIELDS = {
    *("model", "prompt", "echo", "max_tokens", "seed", "stream", "stream_options", "logprobs", "logit_bias"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("allowed_token_ids", "return_token_ids", "return_tokens_as_token_ids", "cache_salt"),
}
# As from a model's generation_config.json, so that a field which is left out changes the reply.
DEFAULTS = {"temperature": 0.6, "top_k": 2, "top_p": 0.5, "min_p": 0.3, "repetition_penalty": 1.7, "max_tokens": 16}
DEFAULTS |= {"presence_penalty": 1, "frequency_penalty": 1}
MOST_IDS, BLOCK = 1024, 16
FULL_QUEUES = {
    "requests": "The engine is currently busy and cannot accept new requests.",
    "tokens": "The engine has reached its prefill token backlog limit.",
}


class VllmDouble:
    def __init__(self, folder, script, **quirks):
        self.script, self.tokenizer = script, Tokenizer.from_file(str(folder / "tokenizer.json"))
        ends = json.loads((folder / "config.json").read_text())["eos_token_id"]
        self.end_ids = ends if isinstance(ends, list) else [ends]
        self.models, self.max_model_len, self.max_logprobs, self.key = ["served"], None, 20, None
        self.ignores_masks = self.speculates = self.has_processed_logprobs = False
        self.tokens_in_a_chunk, self.status, self.full_queue = 1, 200, None
        self.before_token = lambda tokens: asyncio.sleep(0)
        vars(self).update(quirks)
        self.port, self.requests, self.faults, self.open, self.most_open = free_port(), [], [], 0, 0
        self.url, self._runner, self._blocks = f"http://127.0.0.1:{self.port}", None, set()

    async def start(self):
        app = web.Application(middlewares=[self._authenticate], client_max_size=2**24)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_post("/v1/completions", self._complete)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.001, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def kill(self):
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    @web.middleware
    async def _authenticate(self, request, handler):
        given = request.headers.get("Authorization")
        if self.key and request.path.startswith("/v1") and given != f"Bearer {self.key}":
            return web.json_response({"error": f"Unauthorized: {given}"}, status=401)
        return await handler(request)

    async def _health(self, request):
        return web.Response()

    async def _list_models(self, request):
        card = {"object": "model", "owned_by": "vllm", "parent": None, "max_model_len": self.max_model_len}
        return web.json_response({"object": "list", "data": [card | {"id": id_, "root": id_} for id_ in self.models]})

    async def _detokenize(self, request):
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": self.tokenizer.decode(tokens, skip_special_tokens=False)})

    async def _complete(self, request):
        self.requests.append(given := await request.json())
        body = DEFAULTS | given
        if self.status != 200:
            return _error(
                self.status, f"{request.headers.get('Authorization')} {self.tokenizer.decode(body['prompt'])}"
            )
        if body["model"] not in self.models:
            return _error(404, f"The model `{body['model']}` does not exist.")
        if problem := self._problem(body):
            return _error(400, problem)
        if self.full_queue:
            return _error(503, FULL_QUEUES[self.full_queue])
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await (self._stream(request, body) if body.get("stream") else self._answer(body))
        finally:
            self.open -= 1

    def _problem(self, body):
        bias, allowed = body.get("logit_bias", {}), body.get("allowed_token_ids")
        if body.keys() - FIELDS or len(bias) > MOST_IDS or len(allowed or ()) > MOST_IDS:
            self.faults.append(body)
        checks = {
            "temperature must be in [0, 2]": 0 <= body["temperature"] <= 2,
            "top_p must be in (0, 1]": 0 < body["top_p"] <= 1,
            "top_k must be 0 (disable), or at least 1": type(body["top_k"]) is int and body["top_k"] >= -1,
            "min_p must be in [0, 1]": 0 <= body["min_p"] <= 1,
            "presence_penalty must be in [-2, 2]": abs(body["presence_penalty"]) <= 2,
            "frequency_penalty must be in [-2, 2]": abs(body["frequency_penalty"]) <= 2,
            "repetition_penalty must be greater than zero": body["repetition_penalty"] > 0,
            "max_tokens must be at least 1": body["max_tokens"] >= 1,
            "seed: Input should be less than or equal to 9223372036854775807": body.get("seed", 0) < 2**63,
            "allowed_token_ids is not None and empty!": allowed != [],
            "Stream options can only be defined when `stream=True`.": body.get("stream")
            or "stream_options" not in body,
            "Parameter 'cache_salt' must be a non-empty string": 0 < len(body.get("cache_salt", "-")) <= 128,
            f"This model's maximum context length is {self.max_model_len} tokens": (
                len(body["prompt"]) + body["max_tokens"] <= self.max_model_len
            ),
            f"Requested sample logprobs, which is greater than max allowed: {self.max_logprobs}": (
                body.get("logprobs", 0) <= self.max_logprobs
            ),
            "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding.": not (
                self.speculates and (bias or body["min_p"])
            ),
        }
        return next((problem for problem, is_met in checks.items() if not is_met), None)

    async def _answer(self, body):
        prompt, drawn = body["prompt"], [each async for each in self._tokens(body)]
        if body.get("echo"):
            scored = [
                (token, self._listed(self.script(prompt[:at]), token, body)) for at, token in enumerate(prompt) if at
            ]
            drawn = [(prompt[0], None), *scored, *drawn]
        return web.json_response({"object": "text_completion", "choices": [self._choice(body, drawn, "length")]})

    async def _stream(self, request, body):
        response, chunk, count = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), [], 0
        prompt, salt = tuple(body["prompt"]), body.get("cache_salt")
        blocks = [(salt, prompt[:end]) for end in range(BLOCK, len(prompt), BLOCK)]
        usage = {"prompt_tokens_details": {"cached_tokens": BLOCK * len(self._blocks.intersection(blocks))}}
        self._blocks.update(blocks)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                async for token, listed in self._tokens(body):
                    chunk, count = [*chunk, (token, listed)], count + 1
                    reason = "stop" if token in self.end_ids else "length" if count == body["max_tokens"] else None
                    if reason or len(chunk) == self.tokens_in_a_chunk:
                        await send({"choices": [self._choice(body, chunk, reason)]})
                        chunk = []
                if body.get("stream_options", {}).get("include_usage"):
                    await send({"choices": [], "usage": usage})
            except RuntimeError as error:
                await send({"error": {"message": str(error), "type": "InternalServerError", "code": 500}})
            await response.write(b"data: [DONE]\n\n")
        return response

    def _choice(self, body, drawn, reason):
        ids = [token for token, _ in drawn]
        logprobs = {"top_logprobs": [listed for _, listed in drawn]} if "logprobs" in body else None
        choice = {"index": 0, "text": self.tokenizer.decode(ids), "logprobs": logprobs, "finish_reason": reason}
        return choice | {"token_ids": ids if body.get("return_token_ids") else None}

    async def _tokens(self, body):
        tokens, rng = list(body["prompt"]), np.random.default_rng(body.get("seed"))
        while len(tokens) < len(body["prompt"]) + body["max_tokens"]:
            await self.before_token(tokens)
            raw = self.script(tokens)
            scores = self._processed(raw.astype(np.float64), tokens, body)
            token = int(np.argmax(scores + rng.gumbel(size=len(scores)) if body["temperature"] >= 1e-5 else scores))
            listed = scores if self.has_processed_logprobs else raw
            yield token, self._listed(listed, token, body) if "logprobs" in body else None
            if token in self.end_ids:
                return
            tokens.append(token)

    def _processed(self, scores, tokens, body):
        if not self.ignores_masks:
            if allowed := body.get("allowed_token_ids"):
                scores[~np.isin(np.arange(len(scores)), allowed)] = -np.inf
            for token, bias in body.get("logit_bias", {}).items():
                scores[int(token)] += min(max(bias, -100), 100)
        seen, penalty = list(set(tokens)), body["repetition_penalty"]
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        for token, count in Counter(tokens[len(body["prompt"]) :]).items():
            scores[token] -= body["presence_penalty"] + count * body["frequency_penalty"]
        if body["temperature"] >= 1e-5:
            scores /= max(body["temperature"], 0.01)
            weights, order = np.exp(scores - scores.max()), np.argsort(-scores, kind="stable")
            weights[weights < body["min_p"]] = 0
            weights[order[body["top_k"] if body["top_k"] > 0 else len(order) :]] = 0
            weights[order[weights[order].cumsum() - weights[order] >= body["top_p"] * weights.sum()]] = 0
            scores[weights == 0] = -np.inf
        return scores

    def _listed(self, logits, token, body):
        """The token at this position comes first, and then the likeliest."""
        logprobs = logits - logits.max() - np.log(np.exp(logits - logits.max()).sum())
        ids = [token, *np.argsort(-logits, kind="stable")[: body["logprobs"]].tolist()]
        names = (
            f"token_id:{id_}" if body.get("return_tokens_as_token_ids") else self.tokenizer.decode([id_]) for id_ in ids
        )
        return {name: max(float(logprobs[id_]), -9999.0) for name, id_ in zip(names, ids, strict=True)}


def _error(status, message):
    return web.json_response({"error": {"message": message, "param": None, "code": status}}, status=status)
