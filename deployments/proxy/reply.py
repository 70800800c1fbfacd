"""One reply of the API, as texts that each have a guard."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from decoding.guard.guard import Release
from decoding.guard.streams import Stream
from decoding.matching.spans import PartName
from decoding.rules.rule import Hit
from deployments.proxy.strings import Json, Slot, slots
from deployments.tokenizer.guarding import GuardedRequest

_TEXT_KEY = re.compile(r"(?:^|_)(?:content|text|reasoning|thinking|thoughts?)$")


class Stop(NamedTuple):
    message: str
    takes_reply: bool = False


@dataclass
class Reply:
    """What the request says of its reply."""

    request: GuardedRequest
    sent: Json  # the request's fields, as the API gets them
    choices: int = 1
    leads: Sequence[str] = ()  # for each prompt, the text that the reply goes on from
    is_json: bool = False
    stops: Sequence[str] = ()
    tools: frozenset[str] = frozenset()  # The client wrote these names itself.
    refusal: str | None = None  # the message of a rule that has stopped the input
    is_stopped: bool = False
    usage: Json = field(default_factory=dict)
    _noted: set[object] = field(default_factory=set)
    _unchanged: set[str] = field(default_factory=set)  # A vendor's fields are mostly the same in every chunk.

    @cached_property
    def holds_calls(self) -> bool:
        """A rule could end the reply in the middle of a call, and half a call is of no use to a client."""
        return any(rule.action == "stop" and "arguments" in rule.parts for rule in self.request.rules)

    @cached_property
    def holds_all(self) -> bool:
        return any(rule.action == "stop" and rule.replaces == "reply" for rule in self.request.rules)

    @property
    def blocklist(self) -> Json:
        hits = self.request.hits
        changes = sum(hit["action"] != "report" and hit.get("part") != "input" for hit in hits)
        return {"version": self.request.policy.version, "interventions": changes, "hits": list(hits)}

    def note_head(self, head: Json) -> None:
        if isinstance(head.get("id"), str) and not self.request.reply_id:
            self.request.reply_id = head["id"][:200]
        if isinstance(head.get("usage"), dict):
            self.usage = head["usage"]

    def note(self, hit: Hit, text: "Text") -> None:
        """APIs repeat a text under several names and in several events. Its hits count once."""
        if (key := (text.owner, hit.part, hit.rule, hit.source_at, hit.source_length)) not in self._noted:
            self._noted.add(key)
            self.request.note(hit, lambda: text.shown, **text.place)

    def guard_rest(self, fields: Json, is_a_chunk: bool = False, is_cut: bool = False) -> Json:
        """For fields outside the choices or the output. Text that may come there in pieces cannot be held back."""
        for slot in slots(fields):
            is_text = bool(_TEXT_KEY.search(str(slot.key)))
            if slot.has_tokens and str(slot.key).startswith("prompt"):
                continue
            if slot.has_tokens or (is_text and is_a_chunk):
                slot.empty()
            elif (text := slot.text) not in self._unchanged or is_text:
                slot.put(shown := Text(self, "content").whole(text, is_cut and is_text))
                self._unchanged.update([text] * (shown == text))
        return fields

    def guard_tokens(self, slot: Slot, is_unchanged: bool) -> None:
        """Tokens pass only beside a text from which nothing was hidden, and then without alternatives that match."""
        value = slot.holder[slot.key]
        if is_unchanged and self.request.is_clean("".join(_spelt(value, slot.key))):
            _drop_alternatives(value, cache(self.request.is_clean))
        else:
            slot.empty()


class Text:
    """One text of the model's. A `stop` rule's message is taken out of it, since only the content may have that."""

    def __init__(
        self, reply: Reply, part: PartName, tool: str = "", choice: int = 0, owner: object = None, call: object = None
    ) -> None:
        self.part, self.owner = part, (choice, owner, call)
        self.place = {"choice": choice} | ({"call": call} if isinstance(call, int) else {})
        self.stop: Stop | None = None
        self._reply, self._rules = reply, reply.request.current_rules()
        at = choice * len(reply.leads) // reply.choices
        lead = reply.leads[at] if part == "content" and owner == "answer" and 0 <= at < len(reply.leads) else ""
        self._guard = partial(reply.request.guard, part, tool, reply.is_json and part == "content", lead)
        self._stream, self._source, self._shown = Stream(self._guard()), list[str](), list[str]()

    @property
    def source(self) -> str:
        return "".join(self._source)

    @property
    def shown(self) -> str:
        return "".join(self._shown)

    def feed(self, text: str) -> str:
        self._source.append(text)
        return self._show(self._current().feed(text))

    def finish(self, is_cut: bool = False, may_meet_a_stop: bool = False) -> str:
        return self._show(self._current().finish(is_cut, self._reply.stops if may_meet_a_stop else ()))

    def whole(self, text: str, is_cut: bool = False) -> str:
        return self.feed(text) + self.finish(is_cut)

    def pause(self) -> str:
        return self._show(self._stream.pause())

    def _current(self) -> Stream:
        if (rules := self._reply.request.current_rules()) is not self._rules:
            self._rules = rules
            self._stream.go_on_with(self._guard())
        return self._stream

    def _show(self, release: Release) -> str:
        text = release.text
        for hit in release.hits:
            self._reply.note(hit, self)
        if release.is_stopped:
            self.stop = Stop("")
            for hit in [hit for hit in release.hits if hit.action == "stop"][:1]:
                end = max(hit.at - len(self.shown), 0)
                takes_reply = any(rule.name == hit.rule and rule.replaces == "reply" for rule in self._rules)
                text, self.stop = text[:end], Stop(hit.message or text[end:].lstrip("\n"), takes_reply)
        self._shown.append(text)
        return text


def _spelt(value: Any, key: object) -> list[str]:
    """The drawn tokens. They may hold more than the reply's texts do, such as thinking that the API has left out."""
    if isinstance(value, dict):
        return [each for name, inner in value.items() if not name.startswith("top_") for each in _spelt(inner, name)]
    if isinstance(value, list):
        return [each for inner in value for each in _spelt(inner, key)]
    return [value] if isinstance(value, str) else []


def _drop_alternatives(value: Any, is_clean: Callable[[str], bool], are_alternatives: bool = False) -> None:
    if isinstance(value, list):
        if are_alternatives:
            value[:] = [each for each in value if not isinstance(each, dict) or is_clean(str(each.get("token", "")))]
        for each in value:
            _drop_alternatives(each, is_clean, are_alternatives)
    elif isinstance(value, dict):
        for key, inner in list(value.items()):
            if are_alternatives and "token" not in value and not is_clean(key):  # Completions map tokens to numbers.
                del value[key]
            _drop_alternatives(inner, is_clean, key.startswith("top_"))
