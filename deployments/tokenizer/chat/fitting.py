"""Renders a chat so that the model is shown all of it, with only the rewrites that its template proves to need."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from decoding.parts.formats import HERMES, CallFormat, Thinking
from decoding.parts.modes import pattern_of
from deployments.tokenizer.chat import history
from deployments.tokenizer.chat.history import Rewrite, Turns
from deployments.tokenizer.chat.probes import ABOUT_THE_TOOL, PLACE, TOOL, Prober, ToolSupport, sample
from deployments.tokenizer.chat.tool_lists import ToolLister
from model.chat import ChatTemplate, Turn
from model.errors import PromptError

MENDS: list[tuple[Rewrite, list[str]]] = [
    (
        partial(history.with_results_as_prose, only_strays=True),
        ["user stray", "user assistant stray", "user assistant stray assistant"],
    ),
    (history.with_no_system_message, ["system user"]),
    (
        history.with_one_system_message,
        [
            "system system user",
            "system user assistant user system",
            "user assistant system user",
            "user call tool system",
        ],
    ),
    (history.with_runs_joined, ["user user", "user assistant assistant user"]),
    (history.with_a_user_first, ["system", "system assistant user", "system call tool"]),
    (history.with_every_question_answered, ["user call tool user"]),
    (history.with_no_empty_answer, ["user silence user"]),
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


class Fitter:
    def __init__(self, template: ChatTemplate, support: ToolSupport, thinking: Thinking | None) -> None:
        self._template, self._support, self._thinking = template, support, thinking
        self._prober = prober = Prober(template)
        self._lister, self._label = ToolLister(prober), f"B{secrets.token_hex(8)}"
        # Where even a lone question does not come out as it went in, nothing can be learnt from what is missing.
        self._can_check = prober.shows(sample("user"), ())
        self._tools = [TOOL] * support.shows_tools
        self._listings = prober.render(sample("user"), self._tools).count(ABOUT_THE_TOOL)
        self._rewrites: list[Rewrite] = []
        self._choose_rewrites(support.format or HERMES)
        self._loses_leads = support.format is not None and support.writes_calls and not self._shows_leads()

    def render(self, given: Sequence[Turn], style: ChatStyle) -> str:
        leads: list[str] = []
        format_, shows_tools = self._support.format, self._support.shows_tools
        begins_turn = style.begins_turn and not style.continues

        def fit(turns: Turns, tools: Sequence[Turn]) -> tuple[Turns, Sequence[Turn]]:
            if tools and format_ and not shows_tools:
                turns, tools = history.with_instructions(turns, tools, format_), ()
            turns = self._rewritten(turns)
            if self._loses_leads:
                turns = [self._without_lead(turn, leads) for turn in turns]
            if self._can_check and (unseen := self._prober.unseen(turns, tools, style.switches, begins_turn)):
                cause = f"the model's chat template would leave out one whose role is {unseen['role']}"
                raise PromptError(f"{cause}; send it another way, or start the server with --chat-template")
            return turns, tools

        tools = self._lister(style.tools) if shows_tools else style.tools
        if style.continues:
            chat = self._template.render_unfinished(given, style.switches, tools, fit)
        else:
            chat = self._template.render(given, style.switches, tools, begins_turn, fit)
        return self._with_leads(chat, leads, format_) if leads and format_ else chat

    def _choose_rewrites(self, format_: CallFormat) -> None:
        """Each choice is made on samples that the earlier rewrites have been applied to."""
        support, rewrites, key = self._support, self._rewrites, self._prober.key_of_thinking(format_.ids)
        rewrites.append(partial(history.with_matched_results, ids=format_.ids))
        if self._thinking and not key:
            rewrites.append(partial(history.with_thinking_in_the_text, thinking=self._thinking))
        if "Ada" not in self._prober.render([{"role": "user", "name": "Ada", "content": "Hello."}]):
            rewrites.append(history.with_names_in_the_text)
        as_text = partial(history.with_calls_as_text, format_=format_)
        rewrites.append(support.arguments if support.writes_calls else as_text)
        if not ((support.writes_calls or support.shows_tools) and self._shows("user call tool")):
            rewrites.append(history.with_results_as_prose)
        for rewrite, chats in MENDS if self._can_check else ():
            if not all(map(self._shows, chats)):
                rewrites.append(rewrite)
        if key and key != "reasoning_content":
            rewrites.append(partial(history.with_thinking_under, key=key))

    def _shows(self, roles: str) -> bool:
        """Whether every message is shown, and the tools only once. One template lists them in each system message."""
        turns = self._rewritten(sample(*roles.split()))
        is_repeated = self._prober.render(turns, self._tools).count(ABOUT_THE_TOOL) > self._listings
        return self._prober.shows(turns, self._tools) and not is_repeated

    def _shows_leads(self) -> bool:
        """A lead is the text before a turn's calls."""
        question, call, *rest = sample("user", "call", "tool", "assistant", "user")
        chat = self._prober.render(self._rewritten([question, {**call, "content": "Let me see."}, *rest]), self._tools)
        return 0 <= chat.find("Let me see.") < chat.find(PLACE)

    def _rewritten(self, turns: Turns) -> Turns:
        for rewrite in self._rewrites:
            turns = rewrite(turns)
        return turns

    def _without_lead(self, turn: Turn, leads: list[str]) -> Turn:
        """A label in the first call's name marks where the lead belongs."""
        if not (turn["content"] and "tool_calls" in turn):
            return turn
        first, *others = turn["tool_calls"]
        function = first["function"] | {"name": f"{self._label}{len(leads)}x{first['function']['name']}"}
        leads.append(turn["content"])
        return {**turn, "content": "", "tool_calls": [first | {"function": function}, *others]}

    def _with_leads(self, chat: str, leads: list[str], format_: CallFormat) -> str:
        header = self._thinking.answer_openers[-1] if self._thinking and self._thinking.answer_openers else ""
        opener = format_.opener * format_.may_be_bare
        heads = (("" if opener else format_.opener) + format_.before_first + each for each in format_.before_name)
        call = re.compile(rf"({pattern_of(*(each.lstrip('~') for each in heads))}\s*){self._label}(\d+)x")
        chat, count = call.subn(lambda found: header + leads[int(found[2])] + opener + found[1], chat)
        if count < len(leads):
            raise PromptError("the model's chat template would leave out the text before an assistant's calls")
        return re.sub(rf"{self._label}\d+x", "", chat)
