"""How a chat is put to one model, and how its reply will be read."""

from collections.abc import Sequence
from typing import Any, TypeVar

from decoding.matching.marks import mark_of
from decoding.parts.formats import FORMATS
from decoding.parts.syntax import Start, Syntax
from deployments.settings import Settings
from deployments.tokenizer.chat.fitting import ChatStyle, Fitter
from deployments.tokenizer.chat.probes import Prober, ToolSupport
from deployments.tokenizer.errors import bad_field
from model.chat import ChatTemplate, Turn, any_of
from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.vocabulary import Vocabulary

T = TypeVar("T")


class Dialect:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        if settings.tool_format not in (None, *FORMATS):
            raise ModelError(f"--tool-format is {settings.tool_format!r}; give one of {', '.join(FORMATS)}")
        self.template = ChatTemplate(checkpoint, vocabulary, settings.chat_template)
        self._special_ids, self._special_names = vocabulary.special_ids, any_of(vocabulary.special_ids)
        prober = Prober(self.template)
        support = prober.tool_support()
        if settings.tool_format and FORMATS[settings.tool_format] != support.format:
            support = ToolSupport(FORMATS[settings.tool_format])  # The template would teach the model another.
        self.format, self.thinking = support.format, prober.thinking()
        self._fitter = Fitter(self.template, support, self.thinking)

    def render(self, turns: Sequence[Turn], style: ChatStyle) -> tuple[str, Start]:
        """The chat's text, and the place in a reply at which it ends."""
        if style.tools and not self.format:
            remedy = f"if the model writes one of {', '.join(FORMATS)}, start the server with --tool-format"
            raise bad_field("tools", f"this model's chat template has tools in a format that Bridle lacks; {remedy}")
        thinking = self.thinking
        is_allowed = style.may_think and style.switches.get("enable_thinking") is not False
        # Where a reply is not split, markers that show as nothing would run the thinking into the answer.
        may_think = is_allowed and (style.is_split or not thinking or self._marked(thinking) == thinking)
        switches = style.switches if may_think else {**style.switches, "enable_thinking": False}
        chat = self._fitter.render(turns, style._replace(switches=switches))
        if not thinking:
            return chat, "content" if style.continues else "body"
        if style.continues:
            begun = turns[-1]["content"]
            return chat, "thought" if begun.rfind(thinking.opener) > begun.rfind(thinking.closer) else "content"
        if thinking.answer_openers:
            if not style.is_split:
                return chat + thinking.answer_openers[0] * style.begins_turn, "content"
            return chat, "content" if not style.begins_turn else "may think" if may_think else "body"
        if chat.rstrip().endswith(thinking.closer):
            return chat, "body"
        has_begun = chat.rstrip().endswith(thinking.opener)
        if may_think:
            return chat, "before thought" if has_begun else "may think"
        # This template has no switch, so the model is shown a thought that is already over.
        return chat + ((thinking.opener + "\n") * (not has_begun) + thinking.early_end) * style.begins_turn, "body"

    def syntax(self, start: Start, with_calls: bool) -> Syntax:
        thinking = self.thinking
        if thinking and start in ("body", "content") and not thinking.answer_openers:
            thinking = None
        return Syntax(start, self._marked(thinking), self._marked(self.format) if with_calls else None)

    def _marked(self, value: T) -> T:
        """A format's record, with a mark for each of this vocabulary's special tokens."""
        marked: Any = value
        if isinstance(value, str):
            marked = self._special_names.sub(lambda name: mark_of(self._special_ids[name[0]]), value)
        elif isinstance(value, tuple):
            marked = getattr(value, "_make", tuple)(map(self._marked, value))
        result: T = marked
        return result
