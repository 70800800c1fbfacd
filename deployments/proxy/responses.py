"""Guards the replies of `/responses`, whose streams send each text in pieces and then several times whole."""

import secrets
import time
from collections.abc import Iterator
from copy import deepcopy
from itertools import count, takewhile

from decoding.guard.scanner import message_after
from decoding.matching.spans import PartName
from deployments.proxy.api import ApiFailure, cut_short
from deployments.proxy.reply import Reply, Sequel, Stop, Text
from deployments.proxy.strings import Json, object_at, objects_in, slots
from deployments.tokenizer.errors import ApiError

ENDINGS = ("response.completed", "response.incomplete", "response.failed")
ECHOED = frozenset(
    """instructions tools tool_choice text reasoning truncation metadata user prompt conversation safety_identifier
    prompt_cache_key prompt_cache_retention incomplete_details top_logprobs billing""".split()  # noqa: SIM905
)
_PART_KEYS = ("content_index", "summary_index")
_TEXT_KEYS = ("text", "refusal", "arguments", "input", "code", "encrypted_content")

Numbered = tuple[int, Json]
"""An event, with the place of its item in the output."""


class Responses:
    has_tokens = False

    def __init__(self, reply: Reply) -> None:
        self._reply, self._client = reply, _Client(reply)
        self._items: dict[int, Json] = {}  # as the API began them
        self._open: dict[tuple[object, ...], tuple[Text, Numbered]] = {}  # each with its last piece's event
        self._latest: Text | None = None
        self._shown: dict[tuple[int, str], str] = {}  # by the item and the API's text
        self._undecided: list[Json] = []  # They begin by closing a text, and nothing has shown yet whether it was cut.
        self._before = ""  # the end of the answer's finished parts
        self._waiting: list[Numbered] = []  # guarded, but a `stop` rule may yet take them back
        self._stop: Stop | None = None
        self.is_over = self._has_ended = False

    def whole(self, response: Json) -> Json:
        self._has_ended = True
        response = self._response(response, self._is_cut(response))
        return self._stopped(response) if self._stop else response | {"blocklist": self._reply.blocklist}

    def events(self, event: Json) -> list[Json]:
        kind = str(event.get("type"))
        # Pieces that are no strings cannot be held back. A later event repeats them whole.
        if self._has_ended or (kind.endswith(".delta") and not isinstance(event.get("delta"), str)):
            return []
        if kind == "error" or event.get("error"):
            raise ApiFailure(self._reply.guard_rest(event, is_cut=True))
        is_a_call = kind.endswith("item.added") and _part_for(object_at(event, "item")) == "arguments"
        decides = kind in ENDINGS or is_a_call or str(event.get("delta") or "").strip()
        if not decides and (self._undecided or kind.endswith(".done")):
            self._undecided.append(event)
            return []
        earlier, self._undecided = [] if kind == "response.failed" else self._undecided, []
        ending = object_at(event, "response") if kind in ENDINGS else {}
        is_cut = self._is_cut(ending)
        events = takewhile(lambda _: not self._has_ended, [*earlier, event])
        return [sent for each in events for sent in self._event(each, is_cut, ending.get("usage"))]

    def _event(self, event: Json, is_cut: bool, usage: object) -> list[Json]:
        kind, at = str(event.get("type")), self._place(event)
        response, self._has_ended = object_at(event, "response"), kind in ENDINGS
        guarded = [] if kind == "response.failed" else list(self._close(at, event, is_cut))
        if self._stop:
            pass
        elif response:
            response = self._response(response, is_cut or not self._has_ended)
            if not (self._stop or self._has_ended):
                return [*self._send(guarded), self._client.send(-1, event | {"response": response})]
            if not self._stop:
                guarded.append((-1, event | {"response": response | {"blocklist": self._reply.blocklist}}))
        elif isinstance(event.get("delta"), str):
            guarded += self._piece(at, event)
        else:
            if kind == "response.output_item.added" or (kind.endswith(".done") and at not in self._items):
                self._items[at] = dict(object_at(event, "item"))
            event = self._value(at, event, is_cut or kind.endswith(("item.added", "part.added")))
            guarded += [] if self._stop else [(at, event)]
        if not self._stop:
            return self._send(guarded)
        self.is_over = self._has_ended = True
        kept = takewhile(lambda each: self._part(each[0]) != "arguments", self._waiting + guarded)
        sent = [] if self._stop.takes_reply else [self._client.send(*each) for each in kept]
        return sent + self._client.stop(self._stop.message, usage)

    def end(self) -> None:
        if not self._has_ended:
            raise cut_short()

    def failure(self, error: ApiError) -> list[Json]:
        # The openai package raises only at the key `error`, and other clients read the rest.
        event = {"type": "error", "code": error.code, "message": error.message, "param": error.param} | error.body
        return [self._client.send(-1, event)]

    def refused(self, message: str, is_a_stream: bool) -> list[Json]:
        response = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        response |= {"model": self._reply.sent.get("model"), "status": "in_progress", "output": [], "tools": []}
        response |= {"tool_choice": "auto", "parallel_tool_calls": True}
        self._reply.note_head(response)
        events = [self._client.send(-1, {"type": "response.created", "response": response})]
        events += self._client.stop(message, None)
        return events if is_a_stream else [events[-1]["response"]]

    def _is_cut(self, response: Json) -> bool:
        """llama-server calls a reply completed though it has run into its limit."""
        most, used = self._reply.sent.get("max_output_tokens"), object_at(response, "usage").get("output_tokens")
        is_at_limit = isinstance(most, int) and isinstance(used, int) and used >= most
        return is_at_limit or response.get("status") not in ("completed", None)

    def _place(self, event: Json) -> int:
        """Some APIs leave `output_index` out."""
        if isinstance(at := event.get("output_index"), int):
            return at
        if event.get("type") == "response.output_item.added":
            return len(self._items)
        item = object_at(event, "item")
        names = {event.get("item_id"), item.get("id"), item.get("call_id")} - {None}
        places = (at for at, each in self._items.items() if names & {each.get("id"), each.get("call_id")})
        return next(places, max(self._items, default=0))

    def _part(self, at: int) -> PartName:
        return _part_for(self._items.get(at, {}))

    def _text(self, at: int, is_a_name: bool = False, is_answer: bool = False) -> Text:
        part, tool = self._part(at), "" if is_a_name else str(self._items.get(at, {}).get("name", ""))
        call = sum(self._part(each) == "arguments" for each in self._items if each < at)
        before = self._before if is_answer else ""
        text = Text(self._reply, part, tool, owner=(at, before), call=call if part == "arguments" else None)
        return Sequel(text, before) if before else text

    def _piece(self, at: int, event: Json) -> list[Numbered]:
        key = at, event["type"], *(event.get(each) for each in _PART_KEYS)
        text = self._open[key][0] if key in self._open else self._text(at, is_answer="output_text" in event["type"])
        self._latest = text if event["delta"].strip() else self._latest
        rest = self._reply.guard_rest(event | {"delta": ""}, is_a_chunk=True)
        self._open[key], shown = (text, (at, rest)), text.feed(event["delta"])
        self._stop = text.stop
        return [(at, rest | {"delta": shown})] if shown else []

    def _close(self, place: int, event: Json, is_cut: bool) -> Iterator[Numbered]:
        """Gives the ends of the texts that this event calls done, or leaves for another item."""
        is_done, pauses = (str(event.get("type")).endswith(each) for each in (".done", "output_item.added"))
        for key, (text, (at, last)) in list(self._open.items()) if is_done or pauses or self._has_ended else ():
            shown, self._stop = text.pause() if pauses and not is_cut else "", text.stop
            is_own = is_done and at == place and all(event.get(name) in (None, last.get(name)) for name in _PART_KEYS)
            if self._has_ended or is_own:
                shown += text.finish(is_cut and text is self._latest, text is self._latest)
                self._shown[at, text.source], self._stop = text.shown, text.stop
                self._before = (self._before + text.shown * ("output_text" in last["type"]))[-1000:]
                del self._open[key]
            if shown:
                yield at, last | {"delta": shown}
            if self._stop:
                return

    def _value(self, at: int, value: Json, is_cut: bool) -> Json:
        """Guards an item, or an event about one. A text that came in pieces is shown as those were."""
        found, is_unchanged = list(slots(value)), True
        for slot in (each for each in found if not each.has_tokens):
            source, is_a_name = slot.text, slot.key in ("name", "namespace")
            if is_a_name and source in self._reply.tools:
                continue
            if (shown := "" if self._stop else self._shown.get((at, source))) is None:
                is_answer = slot.key == "text" and self._part(at) == "content"
                text, may_be_cut = self._text(at, is_a_name, is_answer), slot.key in _TEXT_KEYS
                shown, self._stop = text.feed(source) + text.finish(is_cut and may_be_cut, may_be_cut), text.stop
                if not is_cut or self._has_ended:
                    self._before = (self._before + shown * is_answer)[-1000:]
                if not is_cut:
                    self._shown[at, source] = shown
            slot.put(shown)
            is_unchanged &= shown == source
        self._reply.guard_tokens([each for each in found if each.has_tokens], is_unchanged)
        return value

    def _response(self, response: Json, is_cut: bool) -> Json:
        self._reply.note_head(response)
        items, output = objects_in(response.get("output")), []
        written = (at for at, item in enumerate(items) for it in slots(item) if not it.has_tokens and it.text.strip())
        last = max(written, default=0)
        for at, item in takewhile(lambda _: not self._stop, enumerate(items)):
            self._items[at] = dict(item)
            output.append(self._value(at, item, is_cut and at >= last))
        rest = {key: value for key, value in response.items() if key not in (*ECHOED, "output", "output_text")}
        response = response | self._reply.guard_rest(rest, is_cut=is_cut) | {"output": output}
        if "output_text" in response:
            response["output_text"] = _answer(output)
        if any(rule.protects_system for rule in self._reply.request.policy.of_tenant(self._reply.request.tenant)):
            response |= {"instructions": None, "tools": []}
        return response

    def _stopped(self, response: Json) -> Json:
        assert self._stop
        self._client.response = response
        kept = [] if self._stop.takes_reply else response["output"]
        self._client.items = dict(enumerate(each for at, each in enumerate(kept) if self._part(at) != "arguments"))
        return dict(self._client.stop(self._stop.message, response.get("usage"))[-1]["response"])

    def _send(self, events: list[Numbered]) -> list[Json]:
        self._waiting += events
        if not (self._has_ended or self._waiting):
            return []
        reply = self._reply
        waits = (reply.holds_all or (reply.holds_calls and self._part(at) == "arguments") for at, _ in self._waiting)
        free = len(self._waiting) if self._has_ended else next((at for at, each in enumerate(waits) if each), None)
        sent = self._waiting[:free]
        del self._waiting[: len(sent)]
        return [self._client.send(*each) for each in sent]


class _Client:
    """Follows what the client has been sent, so that a stream which a rule stops can be closed in good order."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._numbers = reply, count()
        self.response: Json = {}
        self.items: dict[int, Json] = {}
        self._pieces: dict[int, dict[tuple[str, int], list[str]]] = {}  # of the open items, by the kind of text

    def send(self, at: int, event: Json) -> Json:
        kind = str(event.get("type")).removeprefix("response.")
        if kind in ("created", "in_progress"):
            self.response = object_at(event, "response")
        elif kind == "output_item.added":
            self.items[at], self._pieces[at] = deepcopy(object_at(event, "item")), {}
        elif kind == "output_item.done":
            self.items[at] = object_at(event, "item")
            self._pieces.pop(at, None)
        elif kind.endswith(".delta") and at in self._pieces:
            number = event.get("content_index") or event.get("summary_index") or 0
            self._pieces[at].setdefault((kind.removesuffix(".delta"), number), []).append(event["delta"])
        return event | {"sequence_number": next(self._numbers)}

    def stop(self, message: str, usage: object) -> list[Json]:
        self._reply.is_stopped = True
        events = [event for at in list(self._pieces) for event in self._close(at, "incomplete")]
        if message:
            at, kind = max(self.items, default=-1) + 1, "refusal" if self._reply.is_json else "output_text"
            item = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "content": []}
            place = {"item_id": item["id"], "output_index": at, "content_index": 0}
            text = message if self._reply.is_json else message_after(_answer(list(self.items.values())), message)
            begun: list[Json] = [
                {"type": "response.output_item.added", "output_index": at, "item": item | {"status": "in_progress"}},
                {"type": "response.content_part.added", **place, "part": _part_of(kind, "")},
                {"type": f"response.{kind}.delta", **place, "delta": text, "logprobs": []},
            ]
            events += [*(self.send(at, event) for event in begun), *self._close(at, "completed")]
        output = list(self.items.values())
        response = self.response | {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}
        response |= {"output": output, "usage": usage, "blocklist": self._reply.blocklist}
        if "output_text" in response:
            response["output_text"] = _answer(output)
        return [*events, self.send(-1, {"type": "response.incomplete", "response": response})]

    def _close(self, at: int, status: str) -> Iterator[Json]:
        item: Json = self.items[at] | {"status": status}
        item |= {"content": [], "summary": []} if item.get("type") == "reasoning" else {"content": []}
        for (kind, number), pieces in self._pieces[at].items():
            text, is_a_summary = "".join(pieces), "summary" in kind
            place = {"item_id": item.get("id"), "output_index": at, _PART_KEYS[is_a_summary]: number}
            part = _part_of("summary_text" if is_a_summary else kind, text)
            item["summary" if is_a_summary and "summary" in item else "content"].append(part)
            yield self.send(at, part | place | {"type": f"response.{kind}.done"})
            name = "reasoning_summary_part" if is_a_summary else "content_part"
            yield self.send(at, {"type": f"response.{name}.done", **place, "part": part})
        yield self.send(at, {"type": "response.output_item.done", "output_index": at, "item": item})


def _part_for(item: Json) -> PartName:
    kind = item.get("type", "message")
    return "content" if kind == "message" else "reasoning" if kind == "reasoning" else "arguments"


def _part_of(kind: str, text: str) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if kind == "output_text" else {}
    return {"type": kind, "refusal" if kind == "refusal" else "text": text} | extras


def _answer(output: list[Json]) -> str:
    parts = (part for item in output for part in objects_in(item.get("content")))
    return "".join(str(part.get("text", "")) for part in parts if part.get("type") == "output_text")
