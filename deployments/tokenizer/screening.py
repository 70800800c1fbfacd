"""Applies the operator's rules on `input` to a request's prompts or messages."""

from collections.abc import Sequence
from math import inf
from typing import Any, TypeVar

from decoding.guard.inputs import first_new
from decoding.matching.patterns import SlowPatternError
from deployments.messages import InputHit, Screened
from deployments.policy.text_policy import TextPolicy
from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.http.message_fields import Message
from deployments.tokenizer.http.strict import Fields

F = TypeVar("F", bound=Fields)


class Screen:
    """For one request. Its methods return what the model is to read, and gather the hits."""

    def __init__(self, rules: TextPolicy, tenant: str | None, most_characters: float = inf) -> None:
        if not rules.policy.knows(tenant):  # Keys are reloaded apart from the rules, and may be ahead of them.
            raise ApiError(503, "this key's tenant is not in the policy that is in force; try again", code="failed")
        self._most, self._read, self._seen_before = most_characters, 0, 0
        self.tenant, self._policy, self._check = tenant, rules.policy, rules.check_input
        self.applies = bool(self._policy.rules_for(tenant, parts=["input"]))
        self._hits: list[InputHit] = []
        self._stopped: dict[int, str] = {}

    @property
    def result(self) -> Screened:
        rules = self._policy.of_tenant(self.tenant)
        stops_calls = any(rule.action == "stop" and "arguments" in rule.parts for rule in rules)
        protects = any(rule.protects_system for rule in rules)
        return Screened(tuple(self._hits), self._stopped, self._policy.digest, stops_calls, protects)

    def prompts(self, prompts: Sequence[str | list[int]]) -> list[str | list[int]]:
        if not self.applies:
            return list(prompts)
        if len(texts := [each for each in prompts if isinstance(each, str)]) < len(prompts):
            raise bad_field("prompt", "this server's policy has rules on input, which read text; send no token ids")
        return [self.text(text, task, None, is_new=True) for task, text in enumerate(texts)]

    def messages(self, messages: Sequence[Message]) -> list[Message]:
        if not self.applies:
            return list(messages)
        first = self.begin_chat([each.role for each in messages])
        return [each if each.is_system else self._message(each, at, at >= first) for at, each in enumerate(messages)]

    def begin_chat(self, roles: Sequence[str]) -> int:
        """Returns where this turn's input begins. All that precedes the last reply has been input before."""
        first = first_new(roles)
        self._seen_before = max((at for at in range(first) if roles[at] == "assistant"), default=0)
        return first

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """A template may print its variables, such as `documents`."""

        def screened(value: Any) -> Any:
            if isinstance(value, dict):
                return {screened(key): screened(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(screened, value))
            return self.text(value, 0, None, is_new=True) if isinstance(value, str) else value

        try:
            return {name: screened(value) for name, value in given.items()} if self.applies else given
        except RecursionError:
            raise bad_field("chat_template_kwargs", "a value in it is nested too deeply") from None

    def _message(self, message: Message, index: int, is_new: bool) -> Message:
        texts = {"content": message.text, "name": message.name}
        texts["reasoning_content"] = message.reasoning_content or message.reasoning
        changes = {key: text and self.text(text, 0, index, is_new) for key, text in texts.items()}
        calls = []
        for call in message.tool_calls:
            arguments = self.text(call.function.arguments, 0, index, is_new, call.function.name)
            calls.append(_with(call, function=_with(call.function, arguments=arguments)))
        return _with(message, **changes, refusal="", reasoning=None, tool_calls=calls)

    def text(self, text: str, task: int, message: int | None, is_new: bool, tool: str | None = None) -> str:
        self._read += len(text)
        if self._read > self._most:
            field = "prompt" if message is None else "messages"
            raise bad_field(field, f"it has more than {self._most:,} characters; send less")
        try:
            shown, hits, is_stopped = self._check(self._policy, self.tenant, text, is_new, tool)
        except SlowPatternError:
            raise ApiError(
                503, "a pattern of the operator's policy took too long on this input", code="failed"
            ) from None
        is_repeated = message is not None and message < self._seen_before
        self._hits += [InputHit(task, message, hit._replace(is_repeated=is_repeated), shown) for hit in hits]
        if is_stopped:
            self._stopped.setdefault(task, "".join(hit.message for hit in hits))
        return (shown or " ") if is_stopped else shown  # No model reads it, but an empty prompt could be refused.


def _with(fields: F, **changes: object) -> F:
    return fields.model_copy(update=changes)
