"""`POST /v1/chat/completions`."""

from collections.abc import Iterator, Sequence

from decoding.state import HIDDEN, Delta, Token, listed
from deployments.messages import Job
from deployments.tokenizer.http.openai_fields import ChatFields
from deployments.tokenizer.http.openai_writer import OpenAiWriter
from deployments.tokenizer.http.shapes import ChatAlternative, ChatChoice, ChatCompletion, ChatLogprobs, ChatToken
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Transcript


def chat_job(translator: Translator, fields: ChatFields) -> Job:
    translator.check_model(fields.model)
    prompt = translator.chat_prompt(
        fields.messages,
        fields.truncate_prompt_tokens,
        fields.chat_template_kwargs,
        fields.add_generation_prompt is not False,
        fields.continue_final_message,
    )
    alternatives = fields.top_logprobs if fields.logprobs else None
    return translator.job(fields, [translator.fitted(prompt, fields)], translator.settings.chat_tokens, alternatives)


class ChatWriter(OpenAiWriter):
    id_prefix, chunk_object = "chatcmpl", "chat.completion.chunk"

    def __init__(self, translator: Translator, fields: ChatFields, transcript: Transcript) -> None:
        super().__init__(translator, fields, transcript)
        self._lists_tokens = fields.logprobs
        self._begun: set[int] = set()

    def whole(self) -> ChatCompletion:
        choices: list[ChatChoice] = [
            {
                "index": index,
                "message": {"role": "assistant", "content": choice.text},
                "logprobs": self._logprobs(choice.tokens),
                "finish_reason": choice.finish_reason,
            }
            for index, choice in self.transcript.choices.items()
        ]
        return {**self._head, "object": "chat.completion", "choices": choices, **self._foot()}

    def events(self, index: int, delta: Delta) -> Iterator[object]:
        empty = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        if index not in self._begun:
            self._begun.add(index)
            yield self._chunk(empty | {"delta": {"role": "assistant", "content": ""}}, is_last=False)
        if delta.text or (self._lists_tokens and delta.tokens):
            text = {"delta": {"content": delta.text}, "logprobs": self._logprobs(delta.tokens)}
            yield self._chunk(empty | text, is_last=False)
        if delta.finish_reason:
            yield self._chunk(empty | {"finish_reason": delta.finish_reason}, is_last=True)

    def _logprobs(self, tokens: Sequence[Token]) -> ChatLogprobs | None:
        return {"content": [self._token(token) for token in listed(tokens)]} if self._lists_tokens else None

    def _token(self, token: Token) -> ChatToken:
        spelling = token.text.encode() if token.id == HIDDEN else self._translator.token_bytes[token.id]
        # A token of whole characters gives only what a stop string has left of it.
        is_whole = spelling.decode(errors="replace").encode() == spelling
        return {
            "token": token.text,
            "logprob": token.logprob,
            "bytes": list(token.text.encode() if is_whole and not token.pending_before else spelling),
            "top_logprobs": [self._alternative(*alternative) for alternative in token.alternatives],
        }

    def _alternative(self, token: int, logprob: float) -> ChatAlternative:
        spelling = self._translator.token_bytes[token]
        return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}
