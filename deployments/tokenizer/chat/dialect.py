"""How a chat is put to one model: its family's format, and the rewrites that its template needs."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from decoding.matching.marks import mark_of
from decoding.parts.formats import FORMATS, HERMES, CallFormat
from decoding.parts.modes import pattern_of
from decoding.parts.syntax import Start, Syntax
from deployments.settings import Settings
from deployments.tokenizer.chat import history
from deployments.tokenizer.chat.history import Rewrite, Turns
from deployments.tokenizer.chat.probes import ABOUT_THE_TOOL, PLACE, TOOL, Prober, sample
from deployments.tokenizer.chat.tool_lists import ToolLister
from deployments.tokenizer.errors import bad_field
from model.chat import ChatTemplate, Turn, any_of
from model.checkpoint import Checkpoint
from model.errors import ModelError, PromptError
from model.vocabulary import Vocabulary

T = TypeVar("T")

MENDS: list[tuple[Rewrite, list[str]]] = [
    (partial(history.with_results_as_prose, only_strays=True), ["user stray", "user assistant stray"]),
    (history.with_no_system_message, ["system user"]),
    (history.with_one_system_message, ["system system user", "system user assistant user system"]),
    (history.with_runs_joined, ["user user", "user assistant assistant user"]),
    (history.with_a_user_first, ["system", "system assistant user", "system call tool"]),
    (history.with_every_question_answered, ["user call tool user"]),
    (history.with_one_call_a_turn, ["user calls tool tool"]),
]
"""In order. A template gets a rewrite if it refuses one of its sample chats, or leaves a message out."""


class ChatStyle(NamedTuple):
    switches: Mapping[str, object] = {}
    tools: Sequence[Turn] = ()
    may_think: bool = True
    begins_turn: bool = True
    continues: bool = False
    is_split: bool = True  # The route sets the reply's thinking apart, and drops its markers.


class Dialect:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        if settings.tool_format not in (None, *FORMATS):
            raise ModelError(f"--tool-format is {settings.tool_format!r}; give one of {', '.join(FORMATS)}")
        self.template = ChatTemplate(checkpoint, vocabulary, settings.chat_template)
        self._prober = prober = Prober(self.template)
        self._special_ids, self._special_names = vocabulary.special_ids, any_of(vocabulary.special_ids)
        self.thinking = prober.thinking()
        written, takes_text = prober.written_format() or (None, False)
        own = written or prober.described_format()
        self.format = FORMATS[settings.tool_format] if settings.tool_format else own
        """None where the template has tools in a format that Bridle does not know."""
        self._shows_tools = self.format == own and ABOUT_THE_TOOL in prober.render(sample("user"), [TOOL])
        self._can_check = prober.shows(sample("user"), ())  # A template may change the text past knowing.
        self._lister = ToolLister(prober)
        self._label = f"B{secrets.token_hex(8)}"
        self._rewrites: list[Rewrite] = []
        self._choose_rewrites(writes_calls=self.format == written, takes_text=takes_text)

    def render(self, turns: Sequence[Turn], style: ChatStyle) -> tuple[str, Start]:
        """The chat's text, and the place in a reply at which it ends."""
        if style.tools and not self.format:
            remedy = f"if the model writes one of {', '.join(FORMATS)}, start the server with --tool-format"
            raise bad_field("tools", f"this model's chat template has tools in a format that Bridle lacks; {remedy}")
        thinking = self.thinking
        # Where a reply is not split, markers that show as nothing would run the thinking into the answer.
        may_think = style.may_think and (style.is_split or not thinking or self._marked(thinking) == thinking)
        switches = style.switches if may_think else {**style.switches, "enable_thinking": False}
        chat = self._rendered(turns, style._replace(switches=switches))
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

    def _choose_rewrites(self, writes_calls: bool, takes_text: bool) -> None:
        prober, format_, rewrites = self._prober, self.format or HERMES, self._rewrites
        tools, key = [TOOL] * self._shows_tools, prober.key_of_thinking(format_.ids)
        rewrites.append(partial(history.with_matched_results, ids=format_.ids))
        if self.thinking and not key:
            rewrites.append(partial(history.with_thinking_in_the_text, thinking=self.thinking))
        if "Ada" not in prober.render([{"role": "user", "name": "Ada", "content": "Hello."}]):
            rewrites.append(history.with_names_in_the_text)
        if takes_text and writes_calls:
            rewrites.append(history.with_arguments_as_text)
        elif writes_calls:
            rewrites.append(history.with_arguments_as_objects)
        else:
            rewrites.append(partial(history.with_calls_as_text, format_=format_))
        has_results = writes_calls or self._shows_tools
        if not (has_results and prober.shows(self._rewritten(sample("user", "call", "tool")), tools)):
            rewrites.append(history.with_results_as_prose)
        for rewrite, chats in MENDS if self._can_check else ():
            samples = [self._rewritten(sample(*chat.split())) for chat in chats]
            repeats_tools = (
                rewrite is history.with_one_system_message
                and prober.render(samples[0], tools).count(ABOUT_THE_TOOL) > 1
            )
            if repeats_tools or not all(prober.shows(each, tools) for each in samples):
                rewrites.append(rewrite)
        if key not in (None, "reasoning_content"):
            rewrites.append(partial(history.with_thinking_under, key=key))
        question, call, *rest = sample("user", "call", "tool", "assistant", "user")
        chat = prober.render(self._rewritten([question, {**call, "content": "Let me see."}, *rest]), tools)
        self._loses_lead = bool(self.format and writes_calls) and not 0 <= chat.find("Let me see.") < chat.find(PLACE)

    def _rewritten(self, turns: Turns) -> Turns:
        for rewrite in self._rewrites:
            turns = rewrite(turns)
        return turns

    def _rendered(self, given: Sequence[Turn], style: ChatStyle) -> str:
        leads: list[str] = []
        begins_turn = style.begins_turn and not style.continues

        def fit(turns: Turns, tools: Sequence[Turn]) -> tuple[Turns, Sequence[Turn]]:
            if tools and self.format and not self._shows_tools:
                turns, tools = history.with_instructions(turns, tools, self.format), ()
            turns = self._rewritten(turns)
            if self._loses_lead:
                turns = [self._without_lead(turn, leads) for turn in turns]
            if self._can_check and (unseen := self._prober.unseen(turns, tools, style.switches, begins_turn)):
                cause = f"the model's chat template would leave out one whose role is {unseen['role']}"
                raise PromptError(f"{cause}; send it another way, or start the server with --chat-template")
            return turns, tools

        tools = self._lister(style.tools) if self._shows_tools else style.tools
        if style.continues:
            chat = self.template.render_unfinished(given, style.switches, tools, fit)
        else:
            chat = self.template.render(given, style.switches, tools, begins_turn, fit)
        return self._with_leads(chat, leads, self.format) if leads and self.format else chat

    def _without_lead(self, turn: Turn, leads: list[str]) -> Turn:
        """A lead is the text before a turn's calls. A label in the first call's name marks where it belongs."""
        if not (turn["content"] and "tool_calls" in turn):
            return turn
        first, *others = turn["tool_calls"]
        function = first["function"] | {"name": f"{self._label}{len(leads)}x{first['function']['name']}"}
        leads.append(turn["content"])
        return {**turn, "content": "", "tool_calls": [first | {"function": function}, *others]}

    def _with_leads(self, chat: str, leads: list[str], format_: CallFormat) -> str:
        header = self.thinking.answer_openers[-1] if self.thinking and self.thinking.answer_openers else ""
        opener = format_.opener * format_.may_be_bare
        heads = (("" if opener else format_.opener) + format_.before_first + each for each in format_.before_name)
        call = re.compile(rf"({pattern_of(*(each.lstrip('~') for each in heads))}\s*){self._label}(\d+)x")
        chat, count = call.subn(lambda found: header + leads[int(found[2])] + opener + found[1], chat)
        if count < len(leads):
            raise PromptError("the model's chat template would leave out the text before an assistant's calls")
        return re.sub(rf"{self._label}\d+x", "", chat)
