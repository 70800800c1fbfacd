"""`POST /v1/completions`."""

import codecs
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from decoding.state import Delta, listed
from deployments.messages import Job
from deployments.tokenizer.http.openai_fields import CompletionFields
from deployments.tokenizer.http.openai_writer import OpenAiWriter
from deployments.tokenizer.http.shapes import Completion, CompletionChoice, CompletionLogprobs
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Transcript

DEFAULT_TOKENS = 16


class Entry(NamedTuple):
    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
    alternatives: Sequence[tuple[int, float]]


def completion_job(translator: Translator, fields: CompletionFields, tenant: str | None = None) -> Job:
    screen = translator.screen(tenant, fields.truncate_prompt_tokens is not None)
    translator.check_model(fields.model)
    given = translator.prompts(screen.prompts(fields.prompts), fields.add_special_tokens, fields.truncate_prompt_tokens)
    prompts = [translator.fitted(prompt, fields) for prompt in given]
    return translator.job(fields, screen, prompts, DEFAULT_TOKENS, fields.logprobs, fields.echo)


class CompletionWriter(OpenAiWriter):
    id_prefix, chunk_object = "cmpl", "text_completion"

    def __init__(self, translator: Translator, fields: CompletionFields, transcript: Transcript) -> None:
        super().__init__(translator, fields, transcript)
        self._echoes, self._lists_tokens = fields.echo, fields.logprobs is not None
        self._offsets: dict[int, int] = {}  # of each begun choice's next text

    def whole(self) -> Completion:
        choices = [self._choice(index, choice.whole) for index, choice in self.transcript.choices.items()]
        return {**self._head, "object": "text_completion", "choices": choices, **self._foot()}

    def events(self, index: int, delta: Delta) -> Iterator[object]:
        choice = self._choice(index, delta)
        if choice["text"] or choice["logprobs"] or delta.finish_reason:
            yield self._chunk(choice, is_last=delta.finish_reason is not None)

    def _choice(self, index: int, delta: Delta) -> CompletionChoice:
        task, (_, tokens, text, reason, *_) = index // self.transcript.options.n, delta
        echoes = self._echoes and index not in self._offsets and task not in self.transcript.screened.stopped
        echo = self.transcript.job.echoes[task] if echoes else ""
        offset = self._offsets.get(index, 0)
        self._offsets[index] = offset + len(echo + text)
        logprobs: CompletionLogprobs | None = None
        if self._lists_tokens:
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            self._list(self._prompt_entries(task) if echoes else [], offset, logprobs)
            entries = [Entry(token.id, token.text, token.logprob, token.alternatives) for token in listed(tokens)]
            self._list(entries, offset + len(echo), logprobs)
        seed = self.transcript.seeds[task]
        choice = CompletionChoice(index=index, text=echo + text, logprobs=logprobs, finish_reason=reason, seed=seed)
        if delta.message:
            choice["refusal"] = delta.message
        return choice

    def _prompt_entries(self, task: int) -> list[Entry]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        scores = [(None, ()), *self.transcript.prompt_scores[task]]
        return [
            Entry(token, decoder.decode(self._translator.token_bytes[token]), *score)
            for token, score in zip(self.transcript.prompts[task], scores, strict=True)
        ]

    def _list(self, entries: Sequence[Entry], offset: int, logprobs: CompletionLogprobs) -> None:
        for entry in entries:
            logprobs["tokens"].append(entry.text)
            logprobs["token_logprobs"].append(entry.logprob)
            logprobs["top_logprobs"].append(self._top(entry))
            logprobs["text_offset"].append(offset)
            offset += len(entry.text)

    def _top(self, entry: Entry) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        # Best first, so of two tokens that read alike the likelier stays.
        for token, logprob in (*entry.alternatives, (entry.id, entry.logprob)):
            top.setdefault(entry.text if token == entry.id else self._translator.vocabulary.decode([token]), logprob)
        return top
