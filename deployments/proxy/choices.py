"""Guards the replies of `/chat/completions` and `/completions`. A whole choice is read as a stream of one chunk."""

import json
import re
import secrets
import time
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

from decoding.guard.scanner import message_after
from decoding.matching.spans import PartName
from deployments.proxy.api import ApiFailure, cut_short, unreadable
from deployments.proxy.reply import Reply, Sequel, Stop, Text
from deployments.proxy.strings import Json, Path, Slot, is_a_note, object_at, objects_in, slots
from deployments.tokenizer.errors import ApiError

WHOLE_ENDINGS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")
"""Any other finish reason may have cut the text short."""

CALL_KEYS = ("tool_calls", "function_call")
ORDER: dict[PartName, int] = {"reasoning": 0, "content": 1, "arguments": 2}
_REASONING = re.compile("reasoning|thinking|thought")


class Choices:
    def __init__(self, reply: Reply, is_chat: bool) -> None:
        self._reply, self._is_chat = reply, is_chat
        self._choices: dict[int, _Choice] = {}

    @property
    def is_over(self) -> bool:
        """Whether the API is still writing, though only for choices that a rule has stopped."""
        choices = self._choices.values()
        is_needless = len(choices) >= self._reply.choices and all(each.has_ended for each in choices)
        return is_needless and any(each.is_abandoned for each in choices)

    @property
    def has_tokens(self) -> bool:
        return any(each.tokens for each in self._choices.values())

    def whole(self, body: Json) -> Json:
        self._reply.note_head(body)
        given = objects_in(body.get("choices"))
        is_cut = not given or any(_is_cut(each.get("finish_reason")) for each in given)
        choices = [self._choice(each, at, "message").take(each)[0] for at, each in enumerate(given)]
        rest = self._reply.guard_rest(body | {"choices": None}, is_cut=is_cut)
        return rest | {"choices": choices, "blocklist": self._reply.blocklist}

    def events(self, chunk: Json) -> list[Json]:
        self._reply.note_head(chunk)
        given = objects_in(chunk.get("choices"))
        has_failed = bool(chunk.get("error"))
        head = self._reply.guard_rest(chunk | {"choices": None}, is_a_chunk=not has_failed, is_cut=has_failed)
        if has_failed:
            raise ApiFailure(head | {"choices": []})
        sent = [each for at, choice in enumerate(given) for each in self._choice(choice, at, "delta").take(choice)]
        usage = head.get("usage")
        chunks: list[Json] = [head | ({"usage": None} if usage else {}) | {"choices": [each]} for each in sent[:-1]]
        if sent or usage or not given:
            chunks.append(head | {"choices": sent[-1:]})
        for each in chunks:
            if any(choice.get("finish_reason") for choice in each["choices"]) or (usage and not each["choices"]):
                each["blocklist"] = self._reply.blocklist
        return chunks

    def end(self) -> None:
        if not self._choices or not all(each.has_ended for each in self._choices.values()):
            raise cut_short()

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body]

    def refused(self, message: str, is_a_stream: bool) -> list[Json]:
        reply, choices = self._reply, []
        for index in range(reply.choices):
            choice: Json = {"index": index, "logprobs": None, "finish_reason": "content_filter"}
            choices.append(choice)
            fields = {"role": "assistant", "content": ""} | {_message_key(reply, self._is_chat): message}
            choice |= {"delta" if is_a_stream else "message": fields} if self._is_chat else {"text": message}
        kind = f"chat.completion{'.chunk' * is_a_stream}" if self._is_chat else "text_completion"
        head = {"id": f"bridle-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        reply.note_head(head)
        return [
            head | {"model": reply.sent.get("model"), "choices": choices, "usage": usage, "blocklist": reply.blocklist}
        ]

    def _choice(self, choice: Json, position: int, holder: str) -> "_Choice":
        index = choice["index"] if isinstance(choice.get("index"), int) else position
        if index not in self._choices or holder == "message":
            self._choices[index] = _Choice(self._reply, index, holder if self._is_chat else None, holder == "message")
        return self._choices[index]


@dataclass
class _Call:
    number: int
    name: str = ""
    is_done: bool = False  # Some APIs give the next call the same index or id.
    _depth: int = 0
    _in_string: bool = False
    _is_escaped: bool = False

    def is_closed_by(self, piece: str) -> bool:
        """Follows the braces of the arguments, so that these are not parsed again at each piece."""
        for each in piece:
            if each == '"' and not self._is_escaped:
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (each == "{") - (each == "}")
            self._is_escaped = each == "\\" and not self._is_escaped
        return not self._depth and piece.rstrip().endswith("}")


class _Choice:
    def __init__(self, reply: Reply, index: int, holder: str | None, is_whole: bool) -> None:
        """`holder` is the key of the message. A completion has none."""
        self._reply, self._index, self._holder, self._is_whole = reply, index, holder, is_whole
        self._open: dict[Path, tuple[Text, Slot]] = {}
        self._texts: list[Text] = []
        self._before: dict[Path, str] = {}  # the end of the answer's earlier parts, where it is a list
        self._calls, self._numbers = dict[Path, _Call](), count()
        self._stop: Stop | None = None
        self._waiting: list[Json] = []  # guarded, but a `stop` rule may yet take them back
        self.tokens: Json = {}  # They wait for the end, since only then is it known that nothing was hidden.
        self.has_ended = self.is_abandoned = False

    def take(self, choice: Json) -> list[Json]:
        """Edits one chunk's choice, and returns what can be sent now."""
        found, reason = list(slots(choice)), choice.get("finish_reason")
        if reason == "error":
            raise self._error(object_at(choice, "error"))
        is_last = bool(reason) or self._is_whole
        is_cut, own = is_last and _is_cut(reason), []
        for slot in found:
            if slot.has_tokens:
                if len(slot.path) == 1:
                    self.tokens[slot.key] = _merged(self.tokens.get(slot.key), choice[slot.key])
                slot.holder[slot.key] = None
            elif self._holder in (None, slot.path[0]):
                own.append(slot)
            else:
                self._reply.guard_copy(slot, not self._is_whole, is_cut)
        if self.has_ended:
            self.tokens = {}
            if not self._stop and any(each.text.strip() and not is_a_note(each.path) for each in own):
                raise unreadable()  # The text was flushed at its finish reason, so more of it cannot be guarded.
            return []
        pieces = [*self._read(sorted(own, key=lambda each: ORDER[_part(each.path)]), is_last, is_cut), choice]
        if not (self._stop or is_last):
            return self._hold_back(pieces)
        self.has_ended, self.is_abandoned = True, not reason
        pieces = self._waiting + pieces
        if self._stop:
            return self._stopped(pieces, self._stop)
        self._reply.guard_tokens(list(slots(self.tokens)), all(text.shown == text.source for text in self._texts))
        choice |= self.tokens
        self.tokens = {}
        return pieces

    def _error(self, given: Json) -> ApiError:
        code, message = given.get("code"), self._reply.guard_rest(given, is_cut=True).get("message")
        status = code if isinstance(code, int) and 400 <= code < 600 else 502
        return ApiError(status, message, code="upstream_failed") if isinstance(message, str) else cut_short()

    def _read(self, found: list[Slot], is_last: bool, is_cut: bool) -> list[Json]:
        """Returns pieces with the ends of the texts that this chunk leaves, which go before it."""
        here = {each.path for each in found}
        latest = max((ORDER[_part(path)] for path in here if not is_a_note(path)), default=0)

        def finish(path: Path) -> str:
            """A reply does not say which text was written last, so a cut holds for each."""
            may_be_cut = is_last and not is_a_note(path)
            return self._open.pop(path)[0].finish(is_cut and may_be_cut, may_be_cut)

        ends, stopped_at, holder = [], len(ORDER), None
        for path, (text, slot) in list(self._open.items()):
            is_named = slot.key == "name" and (*path[:-1], "arguments") in here
            if path in here or not (is_last or is_named or ORDER[text.part] < latest):
                continue
            if end := finish(path) if is_last or is_named else text.pause():
                ends.append(self._piece(slot.alone(end)))
            if text.stop:
                self._stop, stopped_at = self._stop or text.stop, min(stopped_at, ORDER[text.part])
        for slot in found:
            is_in_a_call = _part(slot.path) == "arguments" and slot.key in ("name", "arguments", "input")
            if is_in_a_call and slot.holder is not holder:
                self._note_call(slot.path[:-1], (holder := slot.holder).get("name"))
            if slot.key == "name" and slot.text in self._reply.tools:
                continue
            if ORDER[_part(slot.path)] > stopped_at:
                slot.put("")
                continue
            text = self._text(slot)
            shown = text.feed(slot.text)
            if is_last or self._is_complete(slot, text):
                shown += finish(slot.path)
                if is_in_a_call and slot.key != "name":
                    self._calls[slot.path[:-1]].is_done = True
                elif slot.key == "text" and not is_a_note(slot.path):
                    self._before[slot.path] = self._before.get(slot.path, "")[-1000:] + text.shown
            slot.put(shown)
            if text.stop:
                self._stop, stopped_at = self._stop or text.stop, ORDER[text.part]
        return ends

    def _note_call(self, place: Path, name: object) -> None:
        if place not in self._calls or self._calls[place].is_done:
            self._calls[place] = _Call(next(self._numbers))
        if isinstance(name, str) and name != self._calls[place].name:
            self._calls[place].name += name

    def _text(self, slot: Slot) -> Text:
        path, part = slot.path, _part(slot.path)
        if path in self._open:
            return self._open[path][0]
        call, is_a_name = self._calls.get(path[:-1]), slot.key == "name"
        tool, owner = call.name if call and not is_a_name else "", "answer" if part == "content" else is_a_name
        if path in self._before:
            text: Text = Sequel(Text(self._reply, part, tool, self._index, len(self._texts)), self._before[path])
        else:
            text = Text(self._reply, part, tool, self._index, owner, call and call.number)
        self._open[path] = text, slot
        self._texts.append(text)
        return text

    def _is_complete(self, slot: Slot, text: Text) -> bool:
        """Whether no later chunk will go on with this string."""
        if not slot.is_a_string_field or is_a_note(slot.path):
            return True
        if slot.key == "name":
            return bool(slot.holder.get("arguments"))
        call = self._calls.get(slot.path[:-1])
        if slot.key != "arguments" or not (call and call.is_closed_by(slot.text)):
            return False
        try:
            json.loads(text.source)
        except (ValueError, RecursionError):
            return False
        return True

    def _piece(self, fields: Json) -> Json:
        empty: Json = {self._holder: {}} if self._holder else {"text": ""}
        return {"index": self._index, **empty, "logprobs": None, "finish_reason": None} | fields

    def _hold_back(self, pieces: list[Json]) -> list[Json]:
        if self._reply.holds_all:
            self._waiting += pieces
            return []
        for piece in pieces if self._reply.holds_calls else ():
            if calls := self._take_calls(piece):
                self._waiting.append(self._piece({"delta": calls}))
        return pieces

    def _take_calls(self, piece: Json) -> Json:
        message = object_at(piece, self._holder or "")
        return {key: message.pop(key) for key in CALL_KEYS if message.get(key)}

    def _stopped(self, pieces: list[Json], stop: Stop) -> list[Json]:
        self._reply.is_stopped, self.tokens = True, {}
        shown = "".join(text.shown for text in self._texts[::-1] if text.part == "content")
        if stop.takes_reply:
            shown, pieces = (
                "",
                [self._piece({self._holder: {"role": "assistant", "content": ""}} if self._holder else {})],
            )
        for piece in pieces:
            self._take_calls(piece)
        last, key = pieces[-1], _message_key(self._reply, bool(self._holder))
        last["finish_reason"] = "content_filter"
        if self._holder:
            last[self._holder] = last = object_at(last, self._holder)
        message = stop.message if key == "refusal" else message_after(shown, stop.message)
        if isinstance(last.get(key), list):
            last[key].append({"type": "text", "text": message})
        else:
            last[key] = f"{last.get(key) or ''}{message}"
        return pieces


@lru_cache(1024)
def _part(path: Path) -> PartName:
    if any(step in CALL_KEYS for step in path):
        return "arguments"
    return "reasoning" if any(_REASONING.search(str(step)) for step in path) else "content"


def _is_cut(reason: object) -> bool:
    return str(reason).lower() not in WHOLE_ENDINGS


def _message_key(reply: Reply, is_chat: bool) -> str:
    """A rule's message would break a reply that must be JSON."""
    return "refusal" if reply.is_json else "content" if is_chat else "text"


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        earlier += later
        return earlier
    return earlier if later is None else later
