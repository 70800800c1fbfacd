"""Applies the operator's rules on `input` to a request's prompts or messages."""

from collections.abc import Sequence
from typing import TypeVar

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

    def __init__(self, rules: TextPolicy, tenant: str | None) -> None:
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
        first = first_new([each.role for each in messages])
        return [each if each.is_system else self._message(each, at, at >= first) for at, each in enumerate(messages)]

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
        try:
            shown, hits, is_stopped = self._check(self._policy, self.tenant, text, is_new, tool)
        except SlowPatternError:
            raise ApiError(
                503, "a pattern of the operator's policy took too long on this input", code="failed"
            ) from None
        self._hits += [InputHit(task, message, hit, shown) for hit in hits]
        if is_stopped:
            self._stopped.setdefault(task, "".join(hit.message for hit in hits))
        return (shown or " ") if is_stopped else shown  # No model reads it, but an empty prompt could be refused.


def _with(fields: F, **changes: object) -> F:
    return fields.model_copy(update=changes)
