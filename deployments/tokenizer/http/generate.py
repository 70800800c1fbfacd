"""`POST /generate`, the native route."""

from collections.abc import Iterable, Iterator

from decoding.state import HIDDEN, Delta, Token, listed
from deployments.messages import Job
from deployments.tokenizer.chat.fitting import ChatStyle
from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.http.fields import GenerateFields
from deployments.tokenizer.http.shapes import (
    GenerateChoice,
    GenerateReply,
    TokenDetail,
    blocklist_use_of,
    hit_detail,
    usage_of,
)
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Choice, Transcript

DEFAULT_TOKENS = 128


def generate_job(translator: Translator, fields: GenerateFields, tenant: str | None = None) -> Job:
    screen = translator.screen(tenant, fields.truncate_prompt_tokens is not None)
    if fields.messages is not None and fields.prompt is None:
        # This route does not set thinking apart, so a constrained reply has none.
        style = ChatStyle(may_think=fields.answer is None, is_split=False)
        prompt = translator.chat_prompt(screen.messages(fields.messages), fields.truncate_prompt_tokens, style)
    elif fields.prompt is not None and fields.messages is None:
        (prompt,) = translator.prompts(screen.prompts([fields.prompt]), kept_tokens=fields.truncate_prompt_tokens)
    else:
        raise bad_field("prompt", "send either a prompt, as text or token ids, or a chat's messages")
    return translator.job(fields, screen, [translator.fitted(prompt, fields)], DEFAULT_TOKENS, fields.logprobs or 0)


class GenerateWriter:
    def __init__(self, translator: Translator, fields: GenerateFields, transcript: Transcript) -> None:
        self.transcript = transcript
        self._lists_tokens = fields.logprobs is not None
        self._decode = translator.vocabulary.decode

    def whole(self) -> GenerateReply:
        choices = [self._choice(choice) for choice in self.transcript.choices.values()]
        return {
            "text": choices[0]["text"],
            "choices": choices,
            "seed": self.transcript.options.seed,
            "usage": usage_of(self.transcript),
            "blocklist": blocklist_use_of(self.transcript),
        }

    def events(self, index: int, delta: Delta) -> Iterator[object]:
        if self._lists_tokens:
            hits = [hit_detail(hit, index) for hit in delta.hits]
            yield {"index": index, "delta": delta.text, "tokens": self._details(delta.tokens), "hits": hits}
        elif delta.text:
            yield {"index": index, "delta": delta.text}

    def last_events(self) -> Iterator[object]:
        yield self.whole()

    def failure_events(self, error: ApiError) -> Iterator[object]:
        yield error.body

    def _choice(self, choice: Choice) -> GenerateChoice:
        reply: GenerateChoice = {
            "text": choice.text,
            "token_ids": [token.id for token in choice.tokens if token.id != HIDDEN],
            "finish_reason": choice.finish_reason,
            "logprob": sum((token.logprob for token in choice.tokens), 0.0),
        }
        if choice.message:
            reply["refusal"] = choice.message
        if choice.score is not None:
            reply["score"] = choice.score
        if self._lists_tokens:
            reply["tokens"] = self._details(choice.tokens)
        return reply

    def _details(self, tokens: Iterable[Token]) -> list[TokenDetail]:
        return [
            {
                "id": None if token.id == HIDDEN else token.id,
                "text": token.text,
                "logprob": token.logprob,
                "intervened": token.intervened,
                "alternatives": [
                    {"id": id_, "text": self._decode([id_]), "logprob": logprob} for id_, logprob in token.alternatives
                ],
            }
            for token in listed(tokens)
        ]
