"""What the largest and most awkward request bodies cost the tokenizer replica, in processor time and memory.

    python -m benchmarks.bodies [MODEL]

Each body is parsed, validated and turned into a job in a process of its own. Exits 1 if one misses a target.
It runs on Linux only. The time includes the process that checks schemas; the memory does not, and that process has a
limit of its own.
"""

import argparse
import json
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import psutil

from deployments.settings import DEFAULT_MODEL, Settings
from deployments.tokenizer.chat.lark import Ladder
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http import fields
from deployments.tokenizer.http.body import LARGEST_BODY, validate
from deployments.tokenizer.http.chat import chat_job
from deployments.tokenizer.http.completions import completion_job
from deployments.tokenizer.http.message_fields import MOST_MESSAGES, MOST_TOOLS
from deployments.tokenizer.http.openai_fields import ChatFields, CompletionFields
from deployments.tokenizer.http.openai_responses.fields import ResponsesFields
from deployments.tokenizer.http.openai_responses.request import responses_job
from deployments.tokenizer.http.strict import Fields
from deployments.tokenizer.http.tokens import detokenize, tokenize
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.json_size import MOST_CONTAINERS, MOST_STRINGS, MOST_VALUES
from model.checkpoint import Checkpoint

MOST_SECONDS, MOST_MIB = 0.5, 100
ROOM = LARGEST_BODY - 1000
ROUTES: dict[str, tuple[type[Fields], Callable[[Translator, Any], object], dict[str, object]]] = {
    "completions": (CompletionFields, completion_job, {"prompt": "a"}),
    "chat": (ChatFields, chat_job, {"messages": [{"role": "user", "content": "a"}]}),
    "responses": (ResponsesFields, responses_job, {"input": "a"}),
    "tokenize": (fields.TokenizeFields, tokenize, {}),
    "detokenize": (fields.DetokenizeFields, detokenize, {}),
}
UNITS = {"prose": "The quick brown fox, 2 dogs. ", "digits": "1", "spaces": " ", "emoji": "😀", "tags": "<|im_end|>"}
UNITS |= {"half tags": "<|im_", "angles": "<", "escapes": '\\"', "ligatures": "\ufdfa"}

Case = tuple[str, str, dict[str, object]]


def filled(unit: str, size: int = ROOM) -> str:
    return unit * (size // (len(json.dumps(unit, ensure_ascii=False).encode()) - 2))


def words(count: int, length: int = 4) -> list[str]:
    return ["".join(letters).ljust(length, "x") for letters in islice(product(ascii_lowercase, repeat=4), count)]


def said(content: object, role: str = "user") -> dict[str, object]:
    return {"role": role, "content": content}


def texts(limit: int) -> Iterator[Case]:
    cut = {"truncate_prompt_tokens": 1000}
    for name, unit in UNITS.items():
        yield f"{name}", "completions", {"prompt": filled(unit)}
        yield f"{name}, truncated", "completions", {"prompt": filled(unit), **cut}
        yield f"{name}, truncated", "chat", {"messages": [said(filled(unit))], **cut}
        yield f"{name}", "tokenize", {"prompt": filled(unit)}
        yield f"{name} at the limit", "tokenize", {"prompt": filled(unit, limit * 3 // 2)}
        yield f"{name}, most kept", "completions", {"prompt": filled(unit), "truncate_prompt_tokens": limit // 8}
    yield (
        "128 prompts, truncated",
        "completions",
        {"prompt": [filled("1 ", ROOM // 129)] * 128, "truncate_prompt_tokens": 128},
    )
    for name in ("prose", "digits"):
        yield f"128 prompts of {name}", "completions", {"prompt": [filled(UNITS[name], 3 * limit // 128)] * 128}
    yield "most parts at the limit", "chat", {"messages": [said([{"type": "text", "text": "1" * 5}] * 19_000)]}
    yield "most messages", "chat", {"messages": [said("1" * 990)] * MOST_MESSAGES, **cut}
    yield "most parts", "chat", {"messages": [said([{"type": "text", "text": "1" * 170}] * 19_000)], **cut}
    yield "most tags", "chat", {"messages": [said(("1" * 240 + "<|im_end|>") * 1024)], **cut}


def values() -> Iterator[Case]:
    ids = [index % 40_000 for index in range(MOST_VALUES - 200)]
    yield "too many ids", "completions", {"prompt": [1] * (ROOM // 2)}
    yield "most ids", "completions", {"prompt": ids, "truncate_prompt_tokens": 1000}
    yield "128 lists of ids", "completions", {"prompt": [ids[:2340]] * 128, "echo": True, "repetition_penalty": 2}
    yield "most ids", "detokenize", {"tokens": ids}
    yield "most blocked ids", "completions", {"blocked_token_ids": ids}
    yield "long numbers", "completions", {"metadata": [10**4000] * 1000}
    yield "too many objects", "completions", {"metadata": [{}] * (ROOM // 3)}
    yield "most objects", "completions", {"metadata": [{"a": [1.5e300] * 25}] * (MOST_CONTAINERS // 2 - 9)}
    yield "too many unknown keys", "completions", dict.fromkeys(words(ROOM // 10), 1)
    for name in ("stream_options", "logit_bias", "chat_template_kwargs"):
        yield f"most bad keys in {name}", "chat", {name: dict.fromkeys(words(MOST_STRINGS - 9, 30), 101)}
    for name in ("stop", "blocked_kinds", "blocked_phrases", "protected_text", "messages"):
        yield f"most bad items in {name}", "chat", {name: ids}


def lists() -> Iterator[Case]:
    count, size = fields.MOST_PHRASES, fields.MOST_PHRASE_CHARACTERS // fields.MOST_PHRASES // 2
    han = "".join(map(chr, range(0x4E00, 0x4E00 + fields.MOST_DIFFERENT_CHARACTERS)))
    kinds = {
        "longest": words(count, fields.LONGEST_ENTRY),
        "most": words(count, size),
        "Chinese": [(han * 2)[2 * index : 2 * index + size] for index in range(count)],
        "ever new": ["".join(map(chr, range(0x10000 + size * at, 0x10000 + size * (at + 1)))) for at in range(count)],
        "ligature": [word + "\ufdfa" * (size - 4) for word in words(count)],
        "punctuation": ["".join(marks).ljust(size, "!") for marks in islice(product("!?.,;:()[]", repeat=4), count)],
    }
    redacts = {"on_block": "redact", "match": "forms", "blocked_kinds": ["email", "card"]}
    for name, phrases in kinds.items():
        yield f"{name} phrases", "chat", {"blocked_phrases": phrases, "allowed_phrases": phrases, **redacts}
    most = fields.MOST_PROTECTED_CHARACTERS
    protected = {"words": " ".join(words(most // 5)), "Chinese": han * 10, "ligatures": "\ufdfa" * most}
    for name, text in (protected | {"too long": filled("a ")}).items():
        yield f"protected text, {name}", "chat", {"protected_text": text, **redacts}
    everything = {"blocked_phrases": kinds["most"], "allowed_phrases": kinds["most"], **redacts}
    everything |= {"protected_text": protected["words"], "prompt": filled(UNITS["prose"], ROOM - 2**20)}
    yield "every list and a long prompt", "completions", everything | {"truncate_prompt_tokens": 1000}


def schemas() -> Iterator[Case]:
    def constrained(schema: object) -> dict[str, object]:
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    def tools(schema: object, count: int = MOST_TOOLS) -> list[object]:
        return [{"type": "function", "function": {"name": name, "parameters": schema}} for name in words(count)]

    chain: dict[str, object] = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(5000)} | {"5000": {}}
    costly = {
        "too long": {"description": filled("a")},
        "too many values": {"enum": [1] * (MOST_VALUES - 99)},
        "long enum": {"enum": words(19_000)},
        "many keys": {"properties": {name: {} for name in words(9000)}},
        "many patterns": {"patternProperties": {f"^{name}": {} for name in words(500)}},
        "long patterns": {"properties": {f"k{at}": {"pattern": rf"\p{{L}}{{{at}}}\w+"} for at in range(3000)}},
        "a chain of references": {"$ref": "#/$defs/0", "$defs": chain},
        "products": {"allOf": [{"anyOf": [{"required": [name]}, {"required": [name * 2]}]} for name in words(40)]},
    }
    for name, schema in costly.items():
        yield f"schema, {name}", "chat", constrained(schema)
    cut = {"truncate_prompt_tokens": 1000}
    small = {"properties": {name: {"type": "string", "description": "A b c."} for name in words(12)}}
    yield "most tools", "chat", {"tools": tools(small), **cut}
    yield (
        "most tools",
        "responses",
        {"tools": [{"type": "function", "name": name} for name in words(MOST_TOOLS)], **cut},
    )
    yield "too many tools", "chat", {"tools": tools({}, 5000)}
    yield "a costly tool", "chat", {"tools": tools(costly["many keys"], 1), **cut}
    yield "most choices", "chat", {"structured_outputs": {"choice": words(19_000)}}
    yield "costly regex", "chat", {"structured_outputs": {"regex": r"(\p{L}{99}|.*a.{99}){99}" * 400}}
    calls = [{"function": {"name": "f", "arguments": json.dumps([[]] * 190)}}] * MOST_TOOLS
    yield "most arguments", "chat", {"messages": [{"role": "assistant", "tool_calls": calls}], **cut}
    calls = [{"function": {"name": "f"}}] * MOST_TOOLS
    yield "most calls", "chat", {"messages": [{"role": "assistant", "tool_calls": calls}] * 38, **cut}
    items = [said([{"type": "input_text", "text": "1" * 250}] * 2)] * MOST_MESSAGES
    yield "most items", "responses", {"input": items, **cut}
    lists_and_schema: dict[str, object] = {
        "blocked_phrases": words(10_000, 40),
        "protected_text": " ".join(words(40_000)),
    }
    lists_and_schema |= {"messages": [said("1" * 800)] * MOST_MESSAGES, **cut}
    chinese = ["".join(map(chr, range(0x4E00 + at, 0x4E00 + at + 40))) for at in range(10_000)]
    worst = {"prompt": ["1" * 3072] * 128, "blocked_phrases": chinese, "on_block": "redact", "match": "forms"}
    yield (
        "every limit at once",
        "completions",
        {**worst, "protected_text": chinese[0] * 5000, **constrained(costly["many keys"])},
    )
    yield "messages, lists and a costly schema", "chat", {**lists_and_schema, **constrained(costly["many keys"])}


def status_mib(name: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) / 1024


def checker_seconds() -> float:
    time.sleep(0.05)  # A fork's time is counted once its parent has seen it end.
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())


def measure(translator: Translator, route: str, body: bytes) -> tuple[float, float, str]:
    kind, handle, _ = ROUTES[route]
    if re.search(rb'"(tools|response_format|structured_outputs)":', body):
        translator.checker.check([Ladder("", ('"a"',))])  # A server starts this process only once.
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    mib, checked, began = status_mib("VmRSS"), checker_seconds(), time.process_time()
    try:
        result = handle(translator, validate(body, kind))
        outcome = f"handled, {len(json.dumps(result) if isinstance(result, dict) else pickle.dumps(result)):,} bytes"
    except ApiError as error:
        outcome = f"{error.status} {error.message}"
    return time.process_time() - began + checker_seconds() - checked, status_mib("VmHWM") - mib, outcome


def in_a_child(translator: Translator, route: str, body: bytes) -> tuple[float, float, str]:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, json.dumps(measure(translator, route, body)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        seconds, mib, outcome = json.loads(pipe.read() or '[Infinity, 0, "crashed"]')
    os.waitpid(child, 0)
    return seconds, mib, outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--only", default="", help="runs the cases whose names hold this text")
    arguments = parser.parse_args()
    translator = Translator(Settings.model_validate({"model": arguments.model}), Checkpoint(arguments.model))
    results = []
    for cases in (texts(translator.text_limit), values(), lists(), schemas()):
        for name, route, given in (case for case in cases if arguments.only in case[0]):
            body = json.dumps(ROUTES[route][2] | given, ensure_ascii=False, separators=(",", ":")).encode()
            assert len(body) <= LARGEST_BODY, name
            results.append(in_a_child(translator, route, body.ljust(LARGEST_BODY)))
            print("{:36} {:12} {:5.2f} s {:4.0f} MiB  {:.90}".format(name, route, *results[-1]), flush=True)
    seconds, mib = max(result[0] for result in results), max(result[1] for result in results)
    print(f"{len(results)} bodies of 4 MiB: at most {seconds:.2f} s and {mib:.0f} MiB")
    return int(seconds >= MOST_SECONDS or mib >= MOST_MIB)


if __name__ == "__main__":
    sys.exit(main())
