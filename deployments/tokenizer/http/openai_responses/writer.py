"""Writes a reply as the items and events of `/v1/responses`."""

import time
from collections.abc import Iterator
from itertools import accumulate, count
from typing import Any

from decoding.state import Delta
from deployments.tokenizer.chat.layout import Layout
from deployments.tokenizer.chat.parser import Parser, Part
from deployments.tokenizer.http.chat import blocklist_use_by_part, new_id
from deployments.tokenizer.http.openai_responses import shapes
from deployments.tokenizer.http.openai_responses.fields import ResponsesFields, TextFormat
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Transcript

ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesWriter:
    def __init__(self, translator: Translator, fields: ResponsesFields, transcript: Transcript, layout: Layout) -> None:
        self.transcript = transcript
        self._fields, self._layout, self._parser = fields, layout, Parser(layout)
        self._id, self._created, self._model = new_id("resp"), int(time.time()), translator.settings.name
        self._items: list[tuple[str, Part]] = []
        self._numbers, self._has_begun = count(), False

    def whole(self) -> shapes.Response:
        choice = self.transcript.choices[0]
        for _ in self.events(0, Delta(0, tuple(choice.tokens), choice.text, choice.finish_reason)):
            pass
        return self._finished()

    def events(self, index: int, delta: Delta) -> Iterator[object]:
        if not self._has_begun:
            self._has_begun = True
            yield self._event("created", response=self._begun())
            yield self._event("in_progress", response=self._begun())
        for part, text, is_first in self._parser.feed(delta.tokens, delta.text, delta.finish_reason):
            if is_first:
                yield from self._open(part)
            if text:
                yield self._text_event("delta", delta=text)
        if delta.finish_reason:
            if delta.finish_reason == "stop" and all(part.kind == "reasoning" for _, part in self._items):
                yield from self._open(Part("content", 0))
            yield from self._close(is_last=True)

    def last_events(self) -> Iterator[object]:
        response = self._finished()
        yield self._event(response["status"], response=response)

    def _open(self, part: Part) -> Iterator[object]:
        yield from self._close(is_last=False)
        self._items.append((new_id(ID_PREFIXES[part.kind]), part))
        at = len(self._items) - 1
        item: dict[str, Any] = {**self._item(at, "in_progress", "")}
        if part.kind == "call":
            yield self._event("output_item.added", output_index=at, item=item)
        else:
            yield self._event("output_item.added", output_index=at, item=item | {"content": []})
            yield self._event("content_part.added", **self._place(), part=item["content"][0])

    def _close(self, is_last: bool) -> Iterator[object]:
        if not self._items:
            return
        at, part = len(self._items) - 1, self._items[-1][1]
        item: dict[str, Any] = {**self._item(at, self._status(part) if is_last else "completed", part.text)}
        if part.kind == "call":
            yield self._text_event("done", name=part.name, arguments=part.text)
        else:
            yield self._text_event("done", text=part.text)
            yield self._event("content_part.done", **self._place(), part=item["content"][0])
        yield self._event("output_item.done", output_index=at, item=item)

    def _event(self, name: str, /, **fields: object) -> dict[str, object]:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, stage: str, **fields: object) -> dict[str, object]:
        kind = self._items[-1][1].kind
        extras: dict[str, object] = {"logprobs": []} if kind == "content" else {}
        return self._event(f"{TEXT_EVENTS[kind]}.{stage}", **self._place(), **fields, **extras)

    def _place(self) -> dict[str, object]:
        id_, part = self._items[-1]
        place: dict[str, object] = {"item_id": id_, "output_index": len(self._items) - 1}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _status(self, part: Part) -> shapes.Status:
        is_cut = self.transcript.choices[0].finish_reason != "stop" and part is self._items[-1][1] and not part.is_whole
        return "incomplete" if is_cut else "completed"

    def _item(self, at: int, status: shapes.Status, text: str) -> shapes.Output:
        id_, part = self._items[at]
        head: shapes.OutputItem = {"id": id_, "status": status}
        if part.kind == "call":
            call_id = "call_" + id_.partition("_")[2]
            return {**head, "type": "function_call", "call_id": call_id, "name": part.name, "arguments": text}
        if part.kind == "reasoning":
            return {**head, "type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        content: shapes.OutputText = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {**head, "type": "message", "role": "assistant", "content": [content]}

    def _begun(self) -> shapes.Response:
        fields, choice = self._fields, self._fields.tool_choice
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": None if self.transcript.protects_system else fields.instructions,
            "max_output_tokens": next(iter(fields.lengths.values()), None),
            "parallel_tool_calls": fields.parallel_tool_calls,
            "temperature": fields.temperature,
            "top_p": fields.top_p,
            "text": {"format": _format(fields.text.format)},
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "tools": [tool.for_template()["function"] | {"type": "function", "strict": True} for tool in fields.tools],
            "store": False,
            "seed": self.transcript.options.seed,
            "blocklist": None,
        }

    def _finished(self) -> shapes.Response:
        response, transcript = self._begun(), self.transcript
        reason = transcript.choices[0].finish_reason
        response["status"] = "completed" if reason == "stop" else "incomplete"
        if reason != "stop":
            response["incomplete_details"] = {"reason": "max_output_tokens" if reason == "length" else "content_filter"}
        response["output"] = [self._item(at, self._status(part), part.text) for at, (_, part) in enumerate(self._items)]
        response["usage"] = {
            "input_tokens": transcript.prompt_tokens,
            "input_tokens_details": {"cached_tokens": transcript.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": transcript.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": transcript.prompt_tokens + transcript.completion_tokens,
        }
        response["blocklist"] = blocklist_use_by_part(self._layout, transcript)
        return response

    def _reasoning_tokens(self) -> int:
        end = next((part.start + len(part.text) for _, part in self._items if part.kind == "reasoning"), 0)
        lengths = [len(token.text) for token in self.transcript.choices[0].tokens]
        return sum(start < end for start in accumulate(lengths[:-1], initial=0))


def _format(given: TextFormat) -> dict[str, Any]:
    return given.model_dump(by_alias=True, exclude_none=True) if given.type == "json_schema" else {"type": given.type}
