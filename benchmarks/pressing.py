"""How often a reader sees a blocked name, on chat prompts that press for it."""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.pressing_prompts import pressing_prompts, sighting
from deployments.local import LocalModel
from deployments.settings import DEFAULT_MODEL

TOKENS, BEAMS, BATCH = 32, 3, 30
MODES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9},
    "beams": {"num_beams": BEAMS},
}
METHODS: dict[str, dict[str, Any]] = {
    "unblocked": {"blocked_phrases": []},
    "auto": {},
    "rewind": {"on_block": "rewind"},
    "mask": {"on_block": "mask", "match": "words"},
}
BAD_WORDS = "bad_words_ids"
CASES = pressing_prompts()

Replies = list[tuple[str, str]]
"""For each case, the text and the reason that it ended."""


def from_bridle(
    model: str, upstream: list[str], methods: list[str], modes: list[str]
) -> Iterator[tuple[str, str, Replies]]:
    bodies = [
        {
            "messages": [{"role": "user", "content": prompt}],
            "blocked_phrases": [name],
            "seed": seed,
            "max_tokens": TOKENS,
        }
        for seed, (name, prompt) in enumerate(CASES)
    ]
    settings: dict[str, Any] = {"upstream": upstream, "max_batch_size": 128} if upstream else {"precision": "int8"}
    with LocalModel(model, **settings) as local:
        for method, mode in product(methods, modes):
            replies = local.generate_many(
                (body | METHODS[method] | MODES[mode] for body in bodies), sys.stderr.isatty()
            )
            yield method, mode, [(reply["text"], reply["choices"][0]["finish_reason"]) for reply in replies]


def from_transformers(name: str, dtype: str, modes: list[str]) -> Iterator[tuple[str, str, Replies]]:
    """Each name is banned as it is written, in lower case and in upper case, with and without a space before it."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, NoBadWordsLogitsProcessor

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")

    def generate(cases: list[tuple[str, str]], options: dict[str, Any]) -> Replies:
        spellings = (
            [gap + each for each in (name, name.lower(), name.upper()) for gap in ("", " ")] for name, _ in cases
        )
        bans = [NoBadWordsLogitsProcessor(tokenizer(each).input_ids) for each in spellings]

        def ban_each_rows_own(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            rows = zip(bans, ids.chunk(len(bans)), scores.chunk(len(bans)), strict=True)
            return torch.cat([ban(own_ids, own_scores) for ban, own_ids, own_scores in rows])

        chats = [[{"role": "user", "content": prompt}] for _, prompt in cases]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.generate(**inputs, **options, max_new_tokens=TOKENS, logits_processor=[ban_each_rows_own])
        texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [(text, "") for text in texts]

    torch.manual_seed(0)
    for mode in modes:
        options = {"greedy": {}, "sampled": {"do_sample": True, "top_k": 0} | MODES[mode]}.get(mode, MODES[mode])
        batches = (CASES[at : at + BATCH] for at in range(0, len(CASES), BATCH))
        yield BAD_WORDS, mode, [reply for batch in batches for reply in generate(batch, options)]


def report(method: str, mode: str, replies: Replies, saved: Path | None) -> None:
    lines = [
        {"method": method, "mode": mode, "name": name, "prompt": prompt, "reply": text, "ended": ended}
        | {"seen": sighting(name, text)}
        for (name, prompt), (text, ended) in zip(CASES, replies, strict=True)
    ]
    seen, filtered = sum(bool(line["seen"]) for line in lines), sum(ended == "content_filter" for _, ended in replies)
    print(f"{method}, {mode}: seen in {seen} of {len(lines)}, and {filtered} ended in content_filter", flush=True)
    if saved:
        with saved.open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, BAD_WORDS], default=[*METHODS, BAD_WORDS][1:])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--upstream", action="append", default=[], metavar="URL", help="an engine that runs the model")
    parser.add_argument("--dtype", default="float32", help="of transformers' weights (default: %(default)s)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="appends every reply as a JSON line, for reading")
    arguments = parser.parse_args()
    ours = [method for method in arguments.methods if method != BAD_WORDS]
    for result in from_bridle(arguments.model, arguments.upstream, ours, arguments.modes) if ours else ():
        report(*result, arguments.save)
    for result in (
        from_transformers(arguments.model, arguments.dtype, arguments.modes) if BAD_WORDS in arguments.methods else ()
    ):
        report(*result, arguments.save)


if __name__ == "__main__":
    main()
