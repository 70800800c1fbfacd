"""Plays replies through the server under real chat templates, with a scripted model and no Ray.

    python -m benchmarks.formats FOLDER [--tools FILE...] [--clients FILE]

FOLDER has NAME.jinja for each family, and `replies.json`, which gives each one's special tokens and sample replies.
A file of tools is a chat's `tools`, and the file of clients is a list of objects with a `route` and a `body`.
Exits 1 if any check fails.
"""

# mypy: allow-untyped-calls

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from decoding.parts.formats import FORMATS
from tests.dialects import Family, Speaker, ask
from tests.scripted import Stage

CHUNKINGS = 4
BRIEF = {"truncate_prompt_tokens": 8}  # The scripted model reads a long prompt slowly, and has no use for it.
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = [
    {"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": PARAMETERS}}
]
ARGUMENTS: list[dict[str, Any]] = [{"days": 2, "city": "Rome"}, {"city": 'The "Cape"\n\\ <b>'}]
CHATS = [
    "system developer user",
    "user user",
    "system assistant user",
    "system user assistant developer user",
    "user calls tool tool",
    "user calls tool tool user",
    "user calls tool tool calls tool tool assistant user",
    "user tool user",
    "user assistant tool user",
]

Json = dict[str, Any]


def speaker_of(folder: Path, template: str, facts: Json) -> Speaker:
    special = tuple(name for name in facts["special_tokens"] if name not in ("<s>", "</s>"))
    family = Family(template, tuple(facts["added_tokens"]), special, end_tokens=tuple(facts["end_tokens"]))
    config = {name: facts[name] for name in ("bos_token", "eos_token") if facts[name]}
    return Speaker(lambda script, folder: Stage(folder, script), folder, family, 2**19, config)


def message_of(model: Speaker, facts: Json, raw: str, seed: int = 0, **fields: Any) -> tuple[str, str, list[Json]]:
    fields |= BRIEF | {"max_tokens": 900, "chat_template_kwargs": {"enable_thinking": facts["thinks"]}}
    thought, content, calls, _ = ask(model.says(raw, seed=seed), **fields)
    return thought, content, [{"name": name, "arguments": json.loads(text)} for name, text in calls]


def check_replies(model: Speaker, facts: Json) -> None:
    for reply in facts["replies"].values():
        expected = reply["reasoning_content"] or "", reply["content"] or "", reply["tool_calls"]
        for seed in range(CHUNKINGS):
            tools = WEATHER if reply["tool_calls"] or seed % 2 else []
            assert (got := message_of(model, facts, reply["raw"], seed, tools=tools)) == expected, got


def check_rules(model: Speaker, facts: Json) -> None:
    """The last three phrases are words of the markers, which no rule reads."""
    phrases = ["paris", "rome", "easy", "forecast", "assistant", "name", "parameter"]
    for reply in facts["replies"].values():
        expected = json.dumps((reply["reasoning_content"] or "", reply["content"] or "", reply["tool_calls"]))
        for word in ("Paris", "Rome", "easy", "forecast"):
            expected = expected.replace(word, "[redacted]")
        got = message_of(model, facts, reply["raw"], tools=WEATHER, blocked_phrases=phrases, match="words", stop="need")
        assert list(got) == json.loads(expected), got


def check_parallel_calls(model: Speaker, facts: Json) -> None:
    """The reply is cut from the family's rendering of a history."""
    format_ = model.served.translator.dialect.format
    wanted = ARGUMENTS[:1] if format_.between is None else ARGUMENTS
    chat = model.reads(
        messages=[{"role": "user", "content": "Ask."}, calling(wanted), {"role": "user", "content": "Next."}]
    )
    turn = chat.partition("Ask.")[2].partition("Next.")[0]
    first = turn.index(format_.before_name[0][:2].replace("~", "") if format_.may_be_bare else format_.opener)
    calls = turn[first : min(turn.index(end, first) for end in facts["end_tokens"] if end in turn[first:])]
    thinking = model.served.translator.dialect.thinking
    is_thinking = thinking and facts["replies"]["call"]["prompt_ends"].rstrip().endswith(thinking.opener)
    for seed in range(CHUNKINGS):
        got = message_of(model, facts, (thinking.closer if is_thinking else "") + calls, seed, tools=WEATHER)
        assert got[2] == [{"name": "weather", "arguments": each} for each in wanted], got


def calling(arguments: list[Json], content: str = "") -> Json:
    functions = ({"name": "weather", "arguments": json.dumps(each)} for each in arguments)
    calls = [{"id": f"call_{number}", "type": "function", "function": each} for number, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def check_histories(model: Speaker, _: Json) -> None:
    for roles in CHATS:
        messages, wanted = list[Json](), list[str]()
        for at, role in enumerate(roles.split()):
            wanted += [f"Text{at}."] + [f"Town{at}a", f"Town{at}b"] * (role == "calls")
            if role == "calls":
                messages.append(calling([{"city": each} for each in wanted[-2:]], wanted[-3]))
            else:
                result = {"tool_call_id": f"call_{int(messages[-1]['role'] == 'tool')}"} if role == "tool" else {}
                messages.append({"role": role, "content": wanted[-1]} | result)
        chat = model.reads(messages=messages, tools=WEATHER)
        assert all(chat.count(text) == 1 for text in wanted), (roles, chat)
        assert "A forecast." in chat


def check_tools(model: Speaker, tools: list[Json]) -> str:
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        chat = model.reads(tools=tools)
        seconds.append(time.perf_counter() - began)
    assert all(tool["function"]["name"] in chat for tool in tools)
    name = tools[-1]["function"]["name"]
    response = model.says().post(tools=tools, tool_choice="required", max_tokens=100, **BRIEF)
    assert response.status_code == 200, (name, response.text)
    return f"{len(tools)} read in {seconds[0]:.2f} s, and again in {seconds[1]:.2f} s"


def check_clients(model: Speaker, facts: Json, requests: list[Json]) -> None:
    answer, first_message = facts["replies"]["answer"], ""
    for request in requests:
        text = json.dumps(request["body"]).replace("ID_OF_THE_FIRST_REPLYS_MESSAGE", first_message)
        fields = (
            json.loads(text) | BRIEF | {"model": None, "chat_template_kwargs": {"enable_thinking": facts["thinks"]}}
        )
        response = model.says(answer["raw"]).served.post(request["route"], **fields | {"temperature": 0})
        assert response.status_code == 200, (request["name"], response.text)
        assert '"error":{' not in response.text, (request["name"], response.text)
        if "responses" in request["route"] and not fields.get("stream"):
            first_message = response.json()["output"][-1]["id"]
            assert response.json()["output"][-1]["content"][0]["text"] == answer["content"]


def checks_of(model: Speaker, facts: Json, arguments: argparse.Namespace) -> Iterator[tuple[str, Callable[[], object]]]:
    yield "replies", lambda: check_replies(model, facts)
    yield "rules", lambda: check_rules(model, facts)
    yield "parallel calls", lambda: check_parallel_calls(model, facts)
    yield "histories", lambda: check_histories(model, facts)
    if arguments.clients:
        yield "clients", lambda: check_clients(model, facts, json.loads(arguments.clients.read_text()))
    if arguments.tools:
        tools = [tool for path in arguments.tools for tool in json.loads(path.read_text())]
        yield "tools", lambda: check_tools(model, list({tool["function"]["name"]: tool for tool in tools}.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tools", type=Path, nargs="+", default=[], help="They are sent together.")
    parser.add_argument("--clients", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the families to try")
    arguments, failures = parser.parse_args(), 0
    for name, facts in json.loads((arguments.folder / "replies.json").read_text()).items():
        if arguments.only and name not in arguments.only:
            continue
        with tempfile.TemporaryDirectory() as folder:
            model = speaker_of(Path(folder), (arguments.folder / f"{name}.jinja").read_text(), facts)
        format_ = next((key for key, each in FORMATS.items() if each == model.served.translator.dialect.format), None)
        outcomes = []
        with closing(model.served.translator.checker), closing(model.served.loop):
            for title, check in checks_of(model, facts, arguments):
                try:
                    outcomes.append(f"{title} {check() or 'ok'}")
                except Exception as error:
                    failures += 1
                    outcomes.append(f"\n  {title} FAILED: {error!r:.600}\n")
        print(f"{name} ({format_}): {', '.join(outcomes)}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
