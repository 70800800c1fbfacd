"""How one model's template takes tools and thinking, which is found by trying it, and how a chat is put to it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from deployments.settings import Settings
from deployments.tokenizer.chat import history
from deployments.tokenizer.chat.formats import FORMATS, HERMES, ToolFormat
from deployments.tokenizer.chat.layout import Thinking
from model.chat import END_THINK, THINK, ChatTemplate, Turn
from model.checkpoint import Checkpoint
from model.errors import ModelError, PromptError
from model.vocabulary import Vocabulary

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}}
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
_USER = {"role": "user", "content": "Hello."}
_ROUND_TRIP: list[Turn] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Probed.", "tool_call_id": _CALL["id"]},
]


class ChatStyle(NamedTuple):
    switches: Mapping[str, object] = {}
    tools: Sequence[Turn] = ()
    may_think: bool = True
    begins_turn: bool = True
    continues: bool = False


class Dialect:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self.template = ChatTemplate(checkpoint, vocabulary, settings.chat_template)
        if settings.tool_format not in (None, *FORMATS):
            raise ModelError(f"--tool-format is {settings.tool_format!r}; give one of {', '.join(FORMATS)}")
        own = FORMATS[settings.tool_format] if settings.tool_format else self._own_format()
        self.format, self._knows_tools = own or HERMES, own is not None
        self._has_system = "Be brief." in self._tried([{"role": "system", "content": "Be brief."}, _USER])

    def render(self, turns: Sequence[Turn], style: ChatStyle) -> tuple[str, Thinking]:
        """The chat's text, and whether the reply to it can have thinking."""
        if self._knows_tools:
            turns, tools = history.fitted(turns, self.format), style.tools
        else:
            turns, tools = history.as_plain_turns(turns, style.tools, self._has_system), ()
        switches = style.switches if style.may_think else {**style.switches, "enable_thinking": False}
        if style.continues:
            chat = self.template.render_unfinished(turns, switches, tools)
            begun = turns[-1]["content"]
            is_thinking = self.template.thinks and begun.rfind(THINK) > begun.rfind(END_THINK)
            return chat, "begun" if is_thinking else "none"
        chat = self.template.render(turns, switches, tools, style.begins_turn)
        if not self.template.thinks or chat.rstrip().endswith(END_THINK):
            return chat, "none"
        has_begun = chat.rstrip().endswith(THINK)
        if style.may_think:
            return chat, "begun" if has_begun else "optional"
        # This template has no switch, so the model is shown a thought that is already over.
        return chat + (f"\n{END_THINK}\n\n" if has_begun else f"{THINK}\n\n{END_THINK}\n\n") * style.begins_turn, "none"

    def _own_format(self) -> ToolFormat | None:
        chat = self._tried(_ROUND_TRIP, [_TOOL])
        if json.dumps("A probe.") not in chat or "Probed." not in chat:
            return None
        return next((each for each in FORMATS.values() if re.search(each.sign, chat)), None)

    def _tried(self, turns: Sequence[Turn], tools: Sequence[Turn] = ()) -> str:
        try:
            return self.template.render(turns, tools=tools)
        except PromptError:
            return ""
