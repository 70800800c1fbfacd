"""The hits that a server would have had in a finished chat, with each message in the part that its role gives it."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator

from decoding.guard.texts import Searches, guarded
from decoding.matching.spans import PartName
from decoding.rules.blocklist import Blocklist
from decoding.rules.instructions import SYSTEM_ROLES, protected_in
from decoding.rules.policy import Policy
from decoding.rules.rule import Hit

_MEDIA = ("image_url", "input_audio", "input_image", "image")


def _as_text(value: Any) -> object:
    """Content may be a list of parts, and some logs keep a call's arguments as an object."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_text_of_part, value)))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value or ""


def _text_of_part(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") in _MEDIA:
        return ""
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError("a part of another API's kind may hold text that would go unread")
    return text


_Text = Annotated[str, BeforeValidator(_as_text)]


class _Function(BaseModel):
    name: str = ""
    arguments: _Text = ""


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: _Text = ""
    content: _Text = ""
    refusal: _Text = ""
    reasoning_content: _Text = ""
    reasoning: _Text = ""
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None

    def texts(self) -> Iterator[tuple[PartName, str, str]]:
        """Each with its part in a reply and its tool, in the order in which a model writes them."""
        yield "reasoning", "", self.reasoning_content or self.reasoning
        yield "content", "", "\n".join(filter(None, [self.content, self.refusal]))
        for function in filter(None, [*(call.function for call in self.tool_calls or ()), self.function_call]):
            yield "arguments", function.name, function.arguments
        yield "input", "", self.name


class _Chat(BaseModel):
    messages: list[_Message]
    tools: Any = ()


def chat_hits(given: object, policy: Policy, tenant: str | None, searches: Searches) -> Iterator[tuple[int, Hit, str]]:
    """Each hit with its message's place and its text. Raises `ValueError` for what is no chat."""
    chat = _Chat.model_validate(given)
    system = Blocklist.of(protected=protected_in((each.model_dump() for each in chat.messages), chat.tools))
    on_replies, on_input = policy.rules_for(tenant, system), policy.rules_for(tenant, parts=["input"])
    is_unanswered = False  # A rule has stopped the input, so no model would have written the reply to it.
    for index, message in enumerate(chat.messages):
        is_reply = message.role == "assistant"
        was_stopped, is_unanswered = is_unanswered, is_unanswered and not (is_reply or message.role == "user")
        if is_reply and was_stopped:
            continue
        for part, tool, text in () if message.role in SYSTEM_ROLES else message.texts():
            if not text:
                continue
            is_written = is_reply and part != "input"
            # A reply is input on the next turn. A rule that holds for both counts its match once.
            later = [
                rule for rule in on_input if not (is_written and part in rule.parts) and tool not in rule.except_tools
            ]
            read = guarded(searches.guard(later, "input", in_json=part == "arguments"), text) if later else None
            written = guarded(searches.guard(on_replies, part, tool), text) if is_written else None
            yield from ((index, hit, text) for each in (written, read) if each for hit in each.hits)
            is_unanswered |= bool(read and read.is_stopped and not is_reply)
            if written and written.is_stopped:
                break
