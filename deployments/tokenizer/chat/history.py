"""Rewrites of a chat, each for templates that would otherwise refuse some message or leave it out."""

import json
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

from decoding.parts.formats import CallFormat, Thinking
from deployments.tokenizer.chat.notation import written_calls
from model.chat import Turn

INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call a function, reply in this form:
{call}
Never guess what a function would return: call it. When the functions have returned all that the user asked for, \
tell the user the answer in a plain sentence."""
_EXAMPLE = {"name": "the function's name", "arguments": {"an argument's name": "its value"}}
# Results have no tags, since a model that was not trained on them copies the tags and makes up the next result.
RESULT = "The function {name} returned: {content}"

Turns = list[Turn]
Rewrite = Callable[[Turns], Turns]


def with_matched_results(turns: Turns, ids: str) -> Turns:
    """Many templates show no ids, so results are put in their calls' order. `ids` is as in `CallFormat`."""
    matched: Turns = []
    for turn, results in _with_own_results(_with_split_turns_joined(turns)):
        answered = {result.get("tool_call_id") for result in results}
        calls = sorted(turn.get("tool_calls", []), key=lambda call: call["id"] not in answered)
        numbers = {call["id"]: number for number, call in reversed(list(enumerate(calls)))}
        renamed = [call | {"id": _id_for(call, number, ids)} for number, call in enumerate(calls)]
        matched += [{**turn, "tool_calls": renamed}] if calls else [turn] if turn else []
        if len(numbers) == len(calls):
            results = sorted(results, key=lambda result: numbers.get(result.get("tool_call_id"), len(calls)))
        for index, result in enumerate(results):
            id_ = result.get("tool_call_id", "")
            number = numbers.get(id_, index) if len(numbers) == len(calls) else index
            if number < len(calls) and (id_ in numbers or not id_):
                result = {"name": calls[number]["function"]["name"], **result, "tool_call_id": renamed[number]["id"]}
            else:
                result = {**result, "tool_call_id": _short(id_) if ids == "short" else id_, "is_stray": True}
            matched.append(result)
    return matched


def with_results_as_prose(turns: Turns, only_strays: bool = False) -> Turns:
    """A stray result follows no call of its own."""
    plain: Turns = []
    for is_prose, group in groupby(
        turns, lambda turn: turn["role"] == "tool" and ("is_stray" in turn or not only_strays)
    ):
        if is_prose:
            results = (RESULT.format(name=turn.get("name", "call"), content=turn["content"]) for turn in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += group
    return plain


def with_calls_as_text(turns: Turns, format_: CallFormat) -> Turns:
    def as_text(turn: Turn) -> Turn:
        calls = written_calls(turn["tool_calls"], format_, follows_text=bool(turn["content"]))
        others = {key: value for key, value in turn.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [turn["content"], calls]))}

    turns = with_one_call_a_turn(turns) if format_.between is None else turns
    return [as_text(turn) if "tool_calls" in turn else turn for turn in turns]


def with_instructions(turns: Turns, tools: Sequence[Turn], format_: CallFormat) -> Turns:
    """For a template that does not show tools."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    text = INSTRUCTIONS.format(tools=listed, call=written_calls([{"id": "a1B2c3D4e", "function": _EXAMPLE}], format_))
    count = _leading_system_turns(turns)
    return [*with_runs_joined([*turns[:count], {"role": "system", "content": text}]), *turns[count:]]


def with_arguments_as_objects(turns: Turns) -> Turns:
    """Arguments that a limit cut short are still text."""
    return _with_arguments(turns, lambda given: given if isinstance(given, dict) else {"arguments": given})


def with_arguments_as_text(turns: Turns) -> Turns:
    return _with_arguments(
        turns, lambda given: given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    )


def with_inner_values_as_text(turns: Turns) -> Turns:
    """For a template that would print a list or an object as Python does, where the model must write JSON."""

    def written(value: object) -> object:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

    return _with_arguments(with_arguments_as_objects(turns), lambda given: {key: written(given[key]) for key in given})


def with_names_in_the_text(turns: Turns) -> Turns:
    """Only users' names, since a model would copy one from its own turns."""
    is_named = (turn["role"] == "user" and "name" in turn for turn in turns)
    return [
        {**turn, "content": f"{turn['name']}: {turn['content']}"} if has_name else turn
        for turn, has_name in zip(turns, is_named, strict=True)
    ]


def with_thinking_under(turns: Turns, key: str) -> Turns:
    return [{**turn, key: turn["reasoning_content"]} if "reasoning_content" in turn else turn for turn in turns]


def with_thinking_in_the_text(turns: Turns, thinking: Thinking) -> Turns:
    """Only since the last question, as the templates that show thinking do."""
    asked = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    return turns[:asked] + [
        {**turn, "content": f"{thinking.opener}\n{turn['reasoning_content']}\n{thinking.closer}\n{turn['content']}"}
        if "reasoning_content" in turn
        else turn
        for turn in turns[asked:]
    ]


def with_one_system_message(turns: Turns) -> Turns:
    """The first ones are joined. A later one keeps its place, as the user's."""
    count = _leading_system_turns(turns)
    return [*with_runs_joined(turns[:count]), *map(_as_the_users, turns[count:])]


def with_no_system_message(turns: Turns) -> Turns:
    return with_runs_joined(list(map(_as_the_users, turns)))


def with_runs_joined(turns: Turns) -> Turns:
    """Messages of one role in a row become one, but for results."""
    joined: Turns = []
    for role, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1:
            joined += run
            continue
        texts = {
            key: "\n\n".join(filter(None, (turn.get(key) for turn in run))) for key in ("content", "reasoning_content")
        }
        extras = texts | {"tool_calls": [call for turn in run for call in turn.get("tool_calls", ())]}
        joined.append({"role": role, "content": ""} | {key: value for key, value in extras.items() if value})
    return joined


def with_a_user_first(turns: Turns) -> Turns:
    count = _leading_system_turns(turns)
    is_there = count < len(turns) and turns[count]["role"] == "user"
    return turns if is_there else [*turns[:count], {"role": "user", "content": ""}, *turns[count:]]


def with_every_question_answered(turns: Turns) -> Turns:
    """A user who interrupts a round of calls would otherwise speak twice with no answer between."""
    answered: Turns = []
    for turn in turns:
        if turn["role"] == "user" and answered and (answered[-1]["role"] == "tool" or "tool_calls" in answered[-1]):
            answered.append({"role": "assistant", "content": ""})
        answered.append(turn)
    return answered


def with_no_empty_answer(turns: Turns) -> Turns:
    return [
        {**turn, "content": turn["content"] or " "}
        if turn["role"] == "assistant" and "tool_calls" not in turn
        else turn
        for turn in turns
    ]


def with_one_call_a_turn(turns: Turns) -> Turns:
    """Each call after a turn's first gets a turn of its own, just before its result."""
    split: Turns = []
    for turn, results in _with_results(turns):
        if len(calls := turn.get("tool_calls", [])) < 2:
            split += [turn, *results] if turn else results
            continue
        for number, call in enumerate(calls):
            split.append({**(turn if not number else {"role": "assistant", "content": ""}), "tool_calls": [call]})
            if results and results[0]["tool_call_id"] == call["id"]:
                split.append(results.pop(0))
        split += results
    return split


def _with_results(turns: Turns) -> Iterator[tuple[Turn, Turns]]:
    """Each turn with the results that follow it. Results that begin the chat come with an empty turn."""
    last: Turn = {}
    results: Turns = []
    for turn in turns:
        if turn["role"] == "tool":
            results.append(turn)
        else:
            yield last, results
            last, results = turn, []
    yield last, results


def _with_split_turns_joined(turns: Turns) -> Turns:
    """Some clients send each of a turn's calls as a message of its own."""
    joined: Turns = []
    for _, group in groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        first = next((at for at, turn in enumerate(run) if "tool_calls" in turn), len(run))
        is_last = run[-1] is turns[-1]  # It may be a message to continue.
        joined += run if is_last else [*run[:first], *with_runs_joined(run[first:])]
    return joined


def _with_own_results(turns: Turns) -> list[tuple[Turn, Turns]]:
    """A late result goes back to its call. After an answer it is news, so it stays, and is told in words."""
    rounds: list[tuple[Turn, Turns]] = []
    callers: dict[str, tuple[str, Turns]] = {}
    answered: dict[str, tuple[str, Turns]] = {}
    for turn, results in _with_results(turns):
        own: Turns = []
        rounds.append((turn, own))
        if turn.get("role") == "assistant" and "tool_calls" not in turn:
            answered |= callers
            callers = {}
        callers |= {call["id"]: (call["function"]["name"], own) for call in turn.get("tool_calls", ())}
        for result in results:
            if (id_ := result.get("tool_call_id", "")) in callers or id_ not in answered:
                callers.get(id_, ("", own))[1].append(result)
            else:
                news = RESULT.format(name=answered[id_][0], content=result["content"])
                rounds.append(({"role": "user", "content": news}, []))
    return rounds


def _with_arguments(turns: Turns, change: Callable[[Any], object]) -> Turns:
    def changed(call: Turn) -> Turn:
        return {**call, "function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return [
        {**turn, "tool_calls": list(map(changed, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in turns
    ]


def _as_the_users(turn: Turn) -> Turn:
    return {**turn, "role": "user"} if turn["role"] == "system" else turn


def _id_for(call: Turn, number: int, ids: str) -> str:
    if ids == "numbered":
        return f"functions.{call['function']['name']}:{number}"
    return _short(call["id"]) if ids == "short" else str(call["id"])


def _short(id_: str) -> str:
    is_short = len(id_) == 9 and id_.isascii() and id_.isalnum()
    return id_ if is_short else sha256(id_.encode(errors="surrogatepass")).hexdigest()[:9]


def _leading_system_turns(turns: Turns) -> int:
    return next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
