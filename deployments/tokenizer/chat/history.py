"""Rewrites a chat's tools, calls and results into what a model's template can take."""

import json
from collections.abc import Sequence
from hashlib import sha256
from itertools import groupby

from deployments.tokenizer.chat.formats import HERMES, ToolFormat
from model.chat import Turn

INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call a function, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Never guess what a function would return: call it. When the functions have returned all that the user asked for, \
tell the user the answer in a plain sentence."""
# Results have no tags, since a model that was not trained on them copies the tags and makes up the next result.
RESULT = "The function {name} returned: {content}"


def fitted(turns: Sequence[Turn], format_: ToolFormat) -> Sequence[Turn]:
    """For a template that writes calls itself."""
    if format_.id_length:
        turns = [_with_short_ids(turn, format_.id_length) for turn in turns]
    return turns if format_.between else _one_call_a_turn(turns)


def as_plain_turns(turns: Sequence[Turn], tools: Sequence[Turn], has_system: bool) -> Sequence[Turn]:
    """For a template without tools: they go in the system message, calls become Hermes text, and results prose."""
    names: dict[str, str] = {}  # by id, which a client may use again in a later turn
    plain: list[Turn] = []
    for is_result, group in groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (
                RESULT.format(name=names.get(turn.get("tool_call_id", ""), "call"), content=turn["content"])
                for turn in group
            )
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            for turn in group:
                names |= {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", ())}
                plain.append(_with_calls_as_text(turn))
    if not tools:
        return plain
    instructions = INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    first, *rest = plain
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    if has_system:
        return [{"role": "system", "content": instructions}, *plain]
    return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *rest]


def _with_calls_as_text(turn: Turn) -> Turn:
    if "tool_calls" not in turn:
        return turn
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
    lines = [turn["content"], *(f"{HERMES.opener}\n{call}\n{HERMES.after[0]}" for call in calls)]
    others = {key: value for key, value in turn.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, lines))}


def _with_short_ids(turn: Turn, length: int) -> Turn:
    def short(id_: str) -> str:
        return id_ if len(id_) == length and id_.isalnum() else sha256(id_.encode()).hexdigest()[:length]

    if "tool_calls" in turn:
        return {**turn, "tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return {**turn, "tool_call_id": short(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn


def _one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Each call after a turn's first gets a turn of its own, just before its result."""
    split: list[Turn] = []
    waiting: list[Turn] = []  # calls

    def alone(call: Turn) -> Turn:
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    for turn in turns:
        if turn["role"] != "tool":
            split += map(alone, waiting)
            waiting = turn.get("tool_calls", [])[1:]
        elif waiting and split[-1]["role"] == "tool":
            split.append(alone(waiting.pop(0)))
        split.append({**turn, "tool_calls": turn["tool_calls"][:1]} if "tool_calls" in turn else turn)
    return [*split, *map(alone, waiting)]
