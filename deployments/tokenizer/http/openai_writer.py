"""What the replies of both `/v1` generating routes share."""

import time
import uuid
from collections.abc import Iterator
from typing import cast

from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.openai_fields import OpenAiFields
from deployments.tokenizer.http.shapes import (
    BlocklistUse,
    OpenAiFoot,
    OpenAiHead,
    OpenAiUsage,
    blocklist_use_of,
    usage_of,
)
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Transcript


class OpenAiWriter:
    id_prefix: str
    chunk_object: str

    def __init__(self, translator: Translator, fields: OpenAiFields, transcript: Transcript) -> None:
        self.transcript = transcript
        self._translator = translator
        self._includes_usage = fields.stream_options.include_usage
        self._head: OpenAiHead = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": translator.settings.name,
        }
        transcript.reply_id = self._head["id"]

    def last_events(self) -> Iterator[object]:
        if self._includes_usage:
            yield {**self._head, "object": self.chunk_object, "choices": [], **self._foot()}

    def failure_events(self, error: ApiError) -> Iterator[object]:
        yield error.body

    def _chunk(self, choice: object, is_last: bool) -> dict[str, object]:
        chunk: dict[str, object] = {**self._head, "object": self.chunk_object, "choices": [choice]}
        if self._includes_usage:
            chunk["usage"] = None
        if is_last:
            chunk |= {"seed": self.transcript.options.seed, "blocklist": self._blocklist_use()}
        return chunk

    def _foot(self) -> OpenAiFoot:
        transcript = self.transcript
        usage = cast(OpenAiUsage, usage_of(transcript))
        usage["prompt_tokens_details"] = {"cached_tokens": transcript.cached_tokens}
        return {
            "usage": usage,
            "seed": transcript.options.seed,
            "blocklist": self._blocklist_use(),
        }

    def _blocklist_use(self) -> BlocklistUse:
        return blocklist_use_of(self.transcript)
