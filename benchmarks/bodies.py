"""What the largest and most awkward request bodies cost the tokenizer replica, in processor time and memory.

    python -m benchmarks.bodies [MODEL]

Each body is parsed, validated and turned into a job in a process of its own. Exits 1 if one misses a target.
It runs on Linux only.
"""

import argparse
import json
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from deployments.settings import DEFAULT_MODEL, Settings
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http import fields
from deployments.tokenizer.http.body import LARGEST_BODY, validate
from deployments.tokenizer.http.chat import chat_job
from deployments.tokenizer.http.completions import completion_job
from deployments.tokenizer.http.message_fields import MOST_MESSAGES
from deployments.tokenizer.http.openai_fields import ChatFields, CompletionFields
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
        yield f"{name} at the limit", "tokenize", {"prompt": filled(unit, limit)}
        yield f"{name}, most kept", "completions", {"prompt": filled(unit), "truncate_prompt_tokens": limit // 8}
    yield (
        "128 prompts, truncated",
        "completions",
        {"prompt": [filled("1 ", ROOM // 129)] * 128, "truncate_prompt_tokens": 256},
    )
    yield "most parts at the limit", "chat", {"messages": [said([{"type": "text", "text": "1" * 12}] * 19_000)]}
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


def status_mib(name: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) / 1024


def measure(translator: Translator, route: str, body: bytes) -> tuple[float, float, str]:
    kind, handle, _ = ROUTES[route]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    mib, began = status_mib("VmRSS"), time.process_time()
    try:
        result = handle(translator, validate(body, kind))
        outcome = f"handled, {len(json.dumps(result) if isinstance(result, dict) else pickle.dumps(result)):,} bytes"
    except ApiError as error:
        outcome = f"{error.status} {error.message}"
    return time.process_time() - began, status_mib("VmHWM") - mib, outcome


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
    for cases in (texts(translator.text_limit), values(), lists()):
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
