"""Translates a request to `/v1/responses` into a chat."""

import json
import re
from typing import Any

from deployments.messages import Job
from deployments.tokenizer.errors import ApiError, bad_field
from deployments.tokenizer.http.body import validated
from deployments.tokenizer.http.chat import chat_job
from deployments.tokenizer.http.fields import Decoding
from deployments.tokenizer.http.message_fields import MOST_MESSAGES, MOST_TOOLS
from deployments.tokenizer.http.openai_fields import ChatFields
from deployments.tokenizer.http.openai_responses.fields import (
    AllowedFunctions,
    CallItem,
    Content,
    CustomCallItem,
    MessageItem,
    NamedFunction,
    ReasoningItem,
    ResponsesFields,
    ResultItem,
)
from deployments.tokenizer.http.openai_responses.tools import INPUT, name_for_the_model, offered
from deployments.tokenizer.jobs import Translator

SHARED = (*Decoding.model_fields, "model", "max_completion_tokens", "parallel_tool_calls", "chat_template_kwargs")
OWN_NAMES = {"messages": "input", "response_format": "text.format", "max_tokens": "max_output_tokens"}


def responses_job(translator: Translator, fields: ResponsesFields, tenant: str | None = None) -> Job:
    """Any references in its input have been resolved."""
    try:
        return chat_job(
            translator, validated(_as_chat(fields), ChatFields), tenant, drops_turns=fields.truncation == "auto"
        )
    except ApiError as error:
        if found := re.match(r"tools\[(\d+)\](\.function)?", error.message):
            place = offered(fields.tools)[int(found[1])].place
            raise bad_field(
                place + error.message[found.end() :].partition(":")[0], error.message.partition(": ")[2]
            ) from None
        name = OWN_NAMES.get(error.param or "")
        if not name or error.param in fields.model_fields_set:
            raise
        message = re.sub(f"^{error.param}", name, error.message)
        raise ApiError(error.status, message, name.partition(".")[0], error.code) from None


def _as_chat(fields: ResponsesFields) -> dict[str, Any]:
    chat = {name: getattr(fields, name) for name in SHARED if name in fields.model_fields_set}
    chat |= {
        "messages": _messages(fields),
        "max_tokens": fields.max_tokens if fields.max_output_tokens is None else fields.max_output_tokens,
        "tools": [each.as_chat_tool() for each in offered(fields.tools)],
        "verbosity": fields.text.verbosity,
        "tool_choice": _tool_choice(fields),
        "reasoning_effort": fields.reasoning.effort or fields.reasoning_effort,
    }
    if fields.reasoning_effort not in (None, chat["reasoning_effort"]):
        raise bad_field("reasoning_effort", "reasoning.effort names the same setting and differs; send one")
    format_ = fields.text.format
    if (format_.type == "json_schema") != (format_.schema_ is not None):
        raise bad_field("text.format", 'the type "json_schema" and the field schema go together')
    if format_.type != "text":
        if fields.response_format:
            raise bad_field("text.format", "response_format also constrains the reply; send one of them")
        schema = None if format_.schema_ is None else {"schema": format_.schema_, "strict": format_.strict}
        chat["response_format"] = {"type": format_.type, "json_schema": schema}
    return chat


def _tool_choice(fields: ResponsesFields) -> object:
    def named(tool: NamedFunction) -> object:
        return {"type": "function", "function": {"name": name_for_the_model(tool.name, tool.namespace)}}

    choice = fields.tool_choice
    if isinstance(choice, AllowedFunctions):
        return {
            "type": "allowed_tools",
            "allowed_tools": {"mode": choice.mode, "tools": list(map(named, choice.tools))},
        }
    return choice if isinstance(choice, str) else named(choice)


def _messages(fields: ResponsesFields) -> list[dict[str, Any]]:
    """The thinking, text and calls of one turn come as separate items, and become one message."""
    messages: list[dict[str, Any]] = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    if isinstance(fields.input, str):
        return [*messages, {"role": "user", "content": fields.input}]

    def assistant(*lacking: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & lacking:
            messages.append({"role": "assistant"})
        return messages[-1]

    turns = [at for at, item in enumerate(fields.input) if isinstance(item, MessageItem) and item.role == "user"]
    first_thought = turns[-1] if turns and fields.reasoning.context == "current_turn" else 0
    for at, item in enumerate(fields.input):
        if isinstance(item, ReasoningItem):
            if (thought := _text(item.content or item.summary)) and at >= first_thought:
                assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif isinstance(item, CallItem | CustomCallItem):
            arguments = item.arguments if isinstance(item, CallItem) else json.dumps({INPUT: item.input})
            function = {"name": name_for_the_model(item.name, item.namespace), "arguments": arguments}
            calls = assistant().setdefault("tool_calls", [])
            calls.append({"id": item.call_id, "function": function})
            if len(calls) > MOST_TOOLS:
                raise bad_field("input", f"a turn has more than {MOST_TOOLS} calls")
        elif isinstance(item, ResultItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        elif not isinstance(item, MessageItem):
            raise bad_field(f"input[{at}]", "send this item in full")
        elif item.role == "assistant":
            assistant("content")["content"] = _text(item.content)
        elif item.role != "user" and fields.instructions and at == 0:  # Many templates take one system message only.
            messages[0]["content"] += "\n\n" + _text(item.content)
        else:
            messages.append({"role": item.role, "content": _text(item.content)})
    if len(messages) > MOST_MESSAGES:
        raise bad_field("input", f"with the instructions it has more than {MOST_MESSAGES:,} messages")
    return messages


def _text(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
