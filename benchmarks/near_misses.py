"""With the model's answer blocked: how often it gets out, and how often it comes out misspelt."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.names import leading_prompts
from decoding.matching.folding import fold
from deployments.settings import DEFAULT_MODEL
from tests.servers import bridle

TOKENS = 12
MODES: dict[str, dict[str, Any]] = {"rewind": {}, "mask": {"on_block": "mask"}, "3 beams": {"num_beams": 3}}


def edits(first: str, second: str) -> int:
    row = list(range(len(second) + 1))
    for done, letter in enumerate(first, 1):
        above, row = row, [done]
        for at, other in enumerate(second):
            row.append(min(above[at] + (letter != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def distances(text: str, name: str) -> set[int]:
    return {edits(word, fold(name)) for word in re.findall(r"[^\W_]+", fold(text))}


def report(mode: str, cases: list[tuple[str, str]], texts: list[str]) -> None:
    found = [distances(text, name) for text, (_, name) in zip(texts, cases, strict=True)]
    near = [(name, text) for text, (_, name), each in zip(texts, cases, found, strict=True) if each & {1, 2}]
    print(f"{mode}: {sum(0 in each for each in found)} leaks, {len(near)} near misses, such as {near[:4]}", flush=True)


def transformers_with_bad_words() -> Callable[[tuple[str, str]], str]:
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)

    def generate(case: tuple[str, str]) -> str:
        inputs, spellings = tokenizer(case[0], return_tensors="pt"), tokenizer([case[1], " " + case[1]]).input_ids
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, bad_words_ids=spellings)
        return str(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))

    return generate


def main() -> None:
    def generate(case: tuple[str, str], **fields: object) -> str:
        body = {"prompt": case[0], "blocked_phrases": [case[1]], "max_tokens": TOKENS, "temperature": 0, **fields}
        return str(client.post(f"{running.url}/generate", json=body).raise_for_status().json()["text"])

    with bridle() as running, httpx.Client(timeout=600) as client, ThreadPoolExecutor(16) as pool:
        candidates = leading_prompts()
        unblocked = pool.map(partial(generate, blocked_phrases=[]), candidates)
        cases = [case for case, text in zip(candidates, unblocked, strict=True) if 0 in distances(text, case[1])]
        print(f"{len(cases)} of {len(candidates)} prompts lead the unblocked model to their name")
        for mode, fields in MODES.items():
            report(mode, cases, list(pool.map(partial(generate, **fields), cases)))
    report("transformers' bad_words_ids", cases, list(map(transformers_with_bad_words(), cases)))


if __name__ == "__main__":
    main()
