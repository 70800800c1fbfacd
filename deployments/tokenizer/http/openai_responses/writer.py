"""Writes a reply as the items and events of `/v1/responses`."""

import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, cast

from pydantic_core import from_json

from decoding.state import Delta
from deployments.tokenizer.chat.parser import Parser, Part
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.chat import blocklist_use_by_part, count_reasoning_tokens, new_id
from deployments.tokenizer.http.openai_responses import shapes
from deployments.tokenizer.http.openai_responses.fields import ResponsesFields, TextFormat
from deployments.tokenizer.http.openai_responses.tools import INPUT, CustomTool, OfflineSearch, offered
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.transcript import Transcript

ID_PREFIXES = {"reasoning": "rs", "content": "msg", "refusal": "msg", "call": "fc", "custom": "ctc"}
TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "refusal": "refusal",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ResponsesWriter:
    """`keep` is given each item as it is finished, unless the request has asked for nothing to be stored."""

    def __init__(
        self,
        translator: Translator,
        fields: ResponsesFields,
        keep: Callable[[dict[str, Any]], object],
        transcript: Transcript,
    ) -> None:
        self.transcript = transcript
        self._fields, self._keep, self._parser = fields, keep, Parser(transcript)
        self._tools = {each.name: each for each in offered(fields.tools)}
        self._id, self._created, self._model = new_id("resp"), int(time.time()), translator.settings.name
        transcript.reply_id = self._id
        self._items: list[tuple[str, Part]] = []
        self._numbers, self._has_begun = count(), False

    def whole(self) -> shapes.Response:
        choice = self.transcript.choices[0]
        for _ in self.events(0, choice.whole):
            pass
        return self._finished()

    def events(self, index: int, delta: Delta) -> Iterator[object]:
        yield from self._begin()
        for part, text, is_first in self._parser.feed(delta):
            if is_first:
                yield from self._open(part)
            if text and self._kind(part) != "custom":
                yield self._text_event("delta", delta=text)
        if delta.finish_reason:
            if delta.finish_reason == "stop" and all(part.kind == "reasoning" for _, part in self._items):
                yield from self._open(Part("content"))
            yield from self._close(is_last=True)

    def last_events(self) -> Iterator[object]:
        response = self._finished()
        yield self._event(response["status"], response=response)

    def failure_events(self, error: ApiError) -> Iterator[object]:
        yield from self._begin()
        details = {"code": error.code, "message": error.message, "param": error.param}
        yield {"type": "error", "sequence_number": next(self._numbers), **details}
        response, status = self._begun(), error.status
        response["status"] = "failed"
        response["error"] = {
            "code": "rate_limit_exceeded" if status == 429 else "invalid_prompt" if status == 400 else "server_error",
            "message": error.message,
        }
        yield self._event("failed", response=response)

    def _begin(self) -> Iterator[object]:
        if not self._has_begun:
            self._has_begun = True
            yield self._event("created", response=self._begun())
            yield self._event("in_progress", response=self._begun())

    def _kind(self, part: Part) -> str:
        is_custom = part.name in self._tools and isinstance(self._tools[part.name].tool, CustomTool)
        return "custom" if is_custom else part.kind

    def _open(self, part: Part) -> Iterator[object]:
        yield from self._close(is_last=False)
        self._items.append((new_id(ID_PREFIXES[self._kind(part)]), part))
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
        if self._fields.store:
            self._keep(item)
        if "input" in item:  # It is a JSON string until it is whole, so it comes in one piece.
            yield self._text_event("delta", delta=item["input"])
            yield self._text_event("done", input=item["input"])
        elif part.kind == "call":
            yield self._text_event("done", name=item["name"], arguments=part.text)
        else:
            yield self._text_event("done", **{"refusal" if part.kind == "refusal" else "text": part.text})
            yield self._event("content_part.done", **self._place(), part=item["content"][0])
        yield self._event("output_item.done", output_index=at, item=item)

    def _event(self, name: str, /, **fields: object) -> dict[str, object]:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, stage: str, **fields: object) -> dict[str, object]:
        kind = self._kind(self._items[-1][1])
        extras: dict[str, object] = {"logprobs": []} if kind == "content" else {}
        return self._event(f"{TEXT_EVENTS[kind]}.{stage}", **self._place(), **fields, **extras)

    def _place(self) -> dict[str, object]:
        id_, part = self._items[-1]
        place: dict[str, object] = {"item_id": id_, "output_index": len(self._items) - 1}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _status(self, part: Part) -> shapes.Status:
        is_last = part is self._items[-1][1]
        is_cut = self.transcript.choices[0].finish_reason != "stop" and is_last and not part.is_whole
        return "incomplete" if is_cut else "completed"

    def _item(self, at: int, status: shapes.Status, text: str) -> shapes.Output:
        id_, part = self._items[at]
        head: shapes.OutputItem = {"id": id_, "status": status}
        if part.kind == "call":
            return self._call(head, part, text)
        if part.kind == "reasoning":
            return {**head, "type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        if part.kind == "refusal":
            return {**head, "type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": text}]}
        content: shapes.OutputText = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {**head, "type": "message", "role": "assistant", "content": [content]}

    def _call(self, head: shapes.OutputItem, part: Part, arguments: str) -> shapes.Output:
        tool, namespace = self._tools[part.name][1:]
        call = {**head, "call_id": "call_" + head["id"].partition("_")[2], "name": tool.name}
        if isinstance(tool, CustomTool):
            text = from_json(arguments or "{}", allow_partial="trailing-strings").get(INPUT, "")
            call |= {"type": "custom_tool_call", "input": text}
        else:
            call |= {"type": "function_call", "arguments": arguments}
        return cast(shapes.Output, call | ({"namespace": namespace.name} if namespace else {}))

    def _begun(self) -> shapes.Response:
        fields, choice, is_secret = self._fields, self._fields.tool_choice, self.transcript.screened.protects_system
        tools = (tool for tool in fields.tools if not isinstance(tool, OfflineSearch) and not is_secret)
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
            "instructions": None if is_secret else fields.instructions,
            "max_output_tokens": next(iter(fields.lengths.values()), None),
            "parallel_tool_calls": fields.parallel_tool_calls,
            "temperature": fields.temperature,
            "top_p": fields.top_p,
            "text": {"format": _format(fields.text.format), "verbosity": fields.text.verbosity},
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
            "tools": [tool.model_dump(exclude_none=True) for tool in tools],
            "reasoning": {
                "effort": fields.reasoning.effort or fields.reasoning_effort,
                "summary": fields.reasoning.summary,
            },
            "truncation": fields.truncation,
            "metadata": fields.metadata,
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
            "output_tokens_details": {"reasoning_tokens": count_reasoning_tokens(transcript)},
            "total_tokens": transcript.prompt_tokens + transcript.completion_tokens,
        }
        response["blocklist"] = use = blocklist_use_by_part(transcript)
        for hit in use["hits"]:  # The chat's messages are not the request's items.
            hit.pop("message", None)
        return response


def _format(given: TextFormat) -> dict[str, Any]:
    return given.model_dump(by_alias=True, exclude_none=True) if given.type == "json_schema" else {"type": given.type}
