"""Learns what a chat template does by rendering sample chats with it. A model's name is never looked at."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import count, product
from typing import Any, NamedTuple

from decoding.parts.formats import FORMATS, HERMES, THINKING, CallFormat, Thinking
from decoding.parts.modes import pattern_of
from decoding.parts.splitter import split
from decoding.parts.syntax import Syntax, ValueTypes
from deployments.tokenizer.chat import history
from deployments.tokenizer.chat.history import Rewrite, Turns
from model.chat import ChatTemplate, Turn
from model.errors import PromptError

QUESTION, ABOUT_THE_TOOL, PLACE = "Is it hot there?", "Probes the weather.", "Zanzibar"
_TYPES = {"place": "string", "days": "integer", "hours": "array"}
_PROPERTIES = {key: {"type": type_, "description": f"Which {key}."} for key, type_ in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES}
TOOL = {"type": "function", "function": {"name": "probe", "description": ABOUT_THE_TOOL, "parameters": _PARAMETERS}}
_ARGUMENTS = {"place": PLACE, "days": 2, "hours": ["noon"]}
_FORMS = (history.with_arguments_as_objects, history.with_arguments_as_text, history.with_inner_values_as_text)


class ToolSupport(NamedTuple):
    format: CallFormat | None  # None where the template has tools in a format that Bridle does not know
    shows_tools: bool = False
    writes_calls: bool = False
    arguments: Rewrite = history.with_arguments_as_objects  # puts them in the form that the template needs


def sample(*roles: str) -> Turns:
    """Besides the roles, `call`, `calls` and `silence` are an assistant's turns, and `stray` is an unasked result."""
    turns: Turns = []
    called, answered = count(), count()
    for role in roles:
        if role in ("call", "calls"):
            calls = [_call(next(called)) for _ in range(1 + (role == "calls"))]
            turns.append({"role": "assistant", "content": "", "tool_calls": calls})
        elif role in ("tool", "stray"):
            id_ = f"probe{next(answered) if role == 'tool' else 9999:04}"
            turns.append({"role": "tool", "content": "Probed.", "tool_call_id": id_})
        elif role == "silence":
            turns.append({"role": "assistant", "content": ""})
        else:
            turns.append({"role": role, "content": QUESTION if role == "user" else "Said."})
    return turns


def _call(number: int) -> Turn:
    return {"id": f"probe{number:04}", "type": "function", "function": {"name": "probe", "arguments": _ARGUMENTS}}


class Prober:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def render(self, turns: Turns, tools: Sequence[Turn] = (), begins_turn: bool = True, **switches: object) -> str:
        """It is empty if the template refuses."""
        try:
            return self._template.render(turns, switches, tools, begins_turn)
        except PromptError:
            return ""

    def unseen(
        self, turns: Turns, tools: Sequence[Turn], switches: Mapping[str, object], begins_turn: bool
    ) -> Turn | None:
        """The first turn whose text or calls the template leaves out. Raises `PromptError` if it refuses them."""
        labels: dict[str, Turn] = {}

        def label(turn: Turn) -> str:
            labels[name := f"Label{len(labels)}x"] = turn
            return name

        def labelled_call(call: Turn, turn: Turn) -> Turn:
            is_text = isinstance(call["function"]["arguments"], str)
            function = {"name": "probe", "arguments": json.dumps({"a": label(turn)}) if is_text else {"a": label(turn)}}
            return {"id": re.sub(r"[^ -~]", "", call["id"]), "type": "function", "function": function}

        def labelled(turn: Turn) -> Turn:
            """It holds none of the client's text, so it is quick to render."""
            copy: dict[str, Any] = {"role": turn["role"], "content": label(turn) if turn["content"] else ""}
            if "tool_call_id" in turn:
                copy |= {"name": "probe", "tool_call_id": re.sub(r"[^ -~]", "", turn["tool_call_id"])}
            if "tool_calls" in turn:
                copy["tool_calls"] = [labelled_call(call, turn) for call in turn["tool_calls"]]
            return copy

        chat = self._template.render(list(map(labelled, turns)), switches, [TOOL] * bool(tools), begins_turn)
        seen = set(re.findall(r"Label\d+x", chat))
        return next((turn for name, turn in labels.items() if name not in seen), None)

    def shows(self, turns: Turns, tools: Sequence[Turn]) -> bool:
        try:
            return self.unseen(turns, tools, {}, True) is None
        except PromptError:
            return False

    def thinking(self) -> Thinking | None:
        """A template may mention a marker only to take thinking out of earlier turns, so its source counts too."""
        question, call, result = sample("user", "call", "tool")
        thought = {**call, **dict.fromkeys(("reasoning_content", "thinking"), "Hm.")}
        prompt = self.render([question], enable_thinking=True)
        shown = self._template.source + prompt + self.render([question, thought, result], [TOOL], enable_thinking=True)
        for each in THINKING:
            if (each.opener if each.answer_openers else each.closer) in shown or prompt.rstrip().endswith(each.opener):
                return each
        return None

    def key_of_thinking(self, ids: str) -> str | None:
        """Where the template reads an earlier turn's thinking."""
        for key in ("reasoning_content", "thinking", "reasoning"):
            question, call, result = history.with_matched_results(sample("user", "call", "tool"), ids)
            if "Pondered." in self.render([question, {**call, key: "Pondered."}, result], [TOOL], enable_thinking=True):
                return key
        return None

    def tool_support(self) -> ToolSupport:
        shows_tools = ABOUT_THE_TOOL in self.render(sample("user"), [TOOL])
        for arguments, format_ in product(_FORMS, FORMATS.values()):
            if self._writes(format_, arguments):
                return ToolSupport(format_, shows_tools, True, arguments)
        described = self._described_format()
        return ToolSupport(described, shows_tools, writes_calls=described is None)

    def _described_format(self) -> CallFormat | None:
        """For a template that writes no known calls: Hermes if it has no tools, or only asks for that format."""
        question, call, result = sample("user", "call", "tool")
        chats = (form([question, {**call, "content": text}, result]) for form, text in product(_FORMS, ("", None)))
        if any(PLACE in self.render(each, [TOOL]) for each in chats):
            return None
        prompt = self.render([question], [TOOL])
        is_described = re.search(pattern_of(HERMES.opener + '~{~"name"~:'), prompt) and '"arguments"' in prompt
        return HERMES if is_described or prompt == self.render([question]) else None

    def _writes(self, format_: CallFormat, form: Rewrite) -> bool:
        """Whether the splitter reads the template's rendering of a call back as that call."""
        turns = form(history.with_matched_results(sample("user", "call"), format_.ids))
        turn = self.render(turns, [TOOL], begins_turn=False).rpartition(QUESTION)[2]
        first = pattern_of(*format_.before_name) if format_.may_be_bare else pattern_of(format_.opener)
        starts = [found.start() for found in re.finditer(first, turn[: max(turn.find(PLACE), 0)])]
        if not starts:
            return False
        # A word that comes before a call and not before an answer would be a marker that this format lacks.
        answer = self.render(sample("user", "assistant"), [TOOL]).rpartition(QUESTION)[2]
        known = re.findall(r"\w+", " ".join([answer, *(each.opener for each in THINKING)]))
        if not set(re.findall(r"\w+", turn[: starts[-1]])) <= set(known):
            return False
        types = tuple(ValueTypes("probe", key, (type_,)) for key, type_ in _TYPES.items())
        syntax = Syntax("body", None, format_._replace(between=None, closer=""), False, types)
        stretches, state = split(syntax, turn[starts[-1] :] + "\0")
        try:
            arguments = json.loads("".join(each.text for each in stretches if each.part.tool == "probe"))
        except ValueError:
            return False
        return state.mode == "done" and bool(arguments == _ARGUMENTS)
