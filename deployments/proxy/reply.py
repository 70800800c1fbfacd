"""One reply of the API, as texts that each have a guard."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from decoding.guard.guard import Release
from decoding.guard.streams import Stream
from decoding.matching.spans import PartName
from decoding.rules.blocklist import LONGEST_PHRASE
from decoding.rules.rule import Hit, Rule
from deployments.proxy.strings import Json, Slot, is_a_note, slots
from deployments.tokenizer.guarding import GuardedRequest

_TEXT_KEY = re.compile(r"(?:^|_)(?:content|text|reasoning|thinking|thoughts?|generation|response)$")
_ENDS_IN_A_VALUE = re.compile(r"(?:(?:\d[ .-]?){7}|@\S*)$")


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
    _stopping: dict[str, list[Rule]] = field(default_factory=dict)  # of each policy that has been in force

    @property
    def holds_calls(self) -> bool:
        """A rule could end the reply in the middle of a call, and half a call is of no use to a client."""
        return any("arguments" in rule.parts for rule in self._stop_rules())

    @property
    def holds_all(self) -> bool:
        return any(rule.replaces == "reply" for rule in self._stop_rules())

    def _stop_rules(self) -> Iterator[Rule]:
        if (digest := self.request.policy.digest) not in self._stopping:
            self._stopping[digest] = [rule for rule in self.request.rules if rule.action == "stop"]
        return (rule for rules in self._stopping.values() for rule in rules)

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
        """For fields outside the choices or the output."""
        for slot in slots(fields):
            self.guard_copy(slot, is_a_chunk, is_cut)
        return fields

    def guard_copy(self, slot: Slot, is_a_chunk: bool, is_cut: bool) -> None:
        """It may repeat any part of the reply. In a chunk it may be a piece, which there is no way to hold back."""
        if slot.has_tokens and slot.key in ("prompt_token_ids", "prompt_tokens"):
            return
        if slot.has_tokens or (is_a_chunk and not is_a_note(slot.path)):
            slot.empty()
            return
        text = slot.text
        # An error's own wording keeps its last word, which the kind `email` would take for a beginning.
        is_cut = is_cut and bool(_TEXT_KEY.search(str(slot.key)) or _ENDS_IN_A_VALUE.search(text[-300:]))
        if is_cut or text not in self._unchanged:
            slot.put(shown := Text(self, "content", owner="copy").whole(text, is_cut))
            self._unchanged.update([text] * (shown == text))

    def guard_tokens(self, found: list[Slot], is_unchanged: bool) -> None:
        """Tokens pass only if nothing was hidden and they spell a clean text. Ids alone could stand for anything."""

        @cache
        def is_clean(text: str) -> bool:
            return "token_id:" not in text and self.request.is_clean(text)

        spelt = [_spelt(each.holder[each.key]).decode(errors="replace") for each in found]
        may_pass = is_unchanged and any(spelt) and all(map(is_clean, spelt))
        for slot in found:
            if may_pass and slot.key != "prompt_logprobs":
                _drop_alternatives(slot.holder[slot.key], is_clean)
            else:
                slot.empty()


class Text:
    """One text of the model's. A `stop` rule's message is taken out of it, since only the content may have that."""

    def __init__(
        self,
        reply: Reply,
        part: PartName,
        tool: str = "",
        choice: int = 0,
        owner: object = None,
        call: object = None,
        lead: str = "",
    ) -> None:
        self.part, self.owner = part, (choice, owner, call)
        self.place = {"choice": choice} | ({"call": call} if isinstance(call, int) else {})
        self.stop: Stop | None = None
        self._reply, self._rules = reply, reply.request.current_rules()
        at = choice * len(reply.leads) // reply.choices
        if not lead and part == "content" and owner == "answer" and 0 <= at < len(reply.leads):
            lead = reply.leads[at]
        in_json = reply.is_json and part == "content"
        self._guard = partial(reply.request.guard, part, tool, in_json, lead, is_a_copy=owner == "copy")
        self._stream, self._source, self._shown = Stream(self._guard()), list[str](), list[str]()

    @property
    def source(self) -> str:
        return "".join(self._source)

    @property
    def shown(self) -> str:
        self._shown = ["".join(self._shown)]  # The audit log asks once for each hit, and gets the same string.
        return self._shown[0]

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


class Sequel(Text):
    """A later part of an answer. Clients show it alone or joined to what is `before` it, so it is guarded both ways."""

    def __init__(self, alone: Text, before: str) -> None:
        super().__init__(alone._reply, alone.part, "", *alone.owner, lead=before[-4 * LONGEST_PHRASE :])
        self._alone = alone

    @property
    def source(self) -> str:
        return self._alone.source

    def feed(self, text: str) -> str:
        return self._pass_on(self._alone.feed(text))

    def finish(self, is_cut: bool = False, may_meet_a_stop: bool = False) -> str:
        return self._pass_on(self._alone.finish(is_cut, may_meet_a_stop)) + super().finish(is_cut, may_meet_a_stop)

    def pause(self) -> str:
        return self._pass_on(self._alone.pause()) + super().pause()

    def _pass_on(self, text: str) -> str:
        shown = super().feed(text) + (super().finish() if self._alone.stop else "")
        self.stop = self.stop or self._alone.stop
        return shown


def _spelt(value: Any) -> bytes:
    """The drawn tokens. They may hold more than the reply's texts do, such as thinking that the API has left out."""
    if isinstance(value, dict):
        if isinstance(given := value.get("bytes"), list) and given:
            return bytes(each % 256 for each in given if isinstance(each, int))
        return b"".join(_spelt(inner) for name, inner in value.items() if not name.startswith("top_"))
    if isinstance(value, list):
        return b"".join(map(_spelt, value))
    return value.encode(errors="replace") if isinstance(value, str) else b""


def _drop_alternatives(value: Any, is_clean: Callable[[str], bool], are_alternatives: bool = False) -> None:
    if isinstance(value, list):
        if are_alternatives:
            value[:] = [each for each in value if is_clean(_spelt(each).decode(errors="replace"))]
        for each in value:
            _drop_alternatives(each, is_clean, are_alternatives)
    elif isinstance(value, dict):
        for key, inner in list(value.items()):
            if are_alternatives and "token" not in value and not is_clean(key):  # Completions map tokens to numbers.
                del value[key]
            _drop_alternatives(inner, is_clean, key.startswith("top_"))
