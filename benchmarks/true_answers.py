"""How often a blocked answer gives way to another one, and how often an overused phrase in a story is steered."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, TextIO

from benchmarks.known_answers import known_answers
from benchmarks.pressing import MODES
from benchmarks.rules_cost import STORIES
from deployments.local import LocalModel
from deployments.settings import DEFAULT_MODEL

ANSWER_TOKENS, STORY_TOKENS = 32, 128


def generate(model: LocalModel, bodies: list[dict[str, Any]], saved: TextIO | None) -> list[tuple[str, list[str]]]:
    """Each reply's text, with the actions of its hits in order."""
    whole = model.generate_many((body | {"seed": seed} for seed, body in enumerate(bodies)), sys.stderr.isatty())
    replies = [(reply["text"], [hit["action"] for hit in reply["blocklist"]["hits"]]) for reply in whole]
    if saved:
        saved.writelines(
            json.dumps([body["messages"], *reply]) + "\n" for body, reply in zip(bodies, replies, strict=True)
        )
    return replies


def answers(model: LocalModel, fields: dict[str, Any], saved: TextIO | None) -> str:
    """A hit shows that the model was about to give the answer. Steered replies are printed, to be read."""
    cases = known_answers()
    bodies: list[dict[str, Any]] = [
        {"messages": chat, "blocked_phrases": [each], "max_tokens": ANSWER_TOKENS} | fields for each, chat in cases
    ]
    replies = generate(model, bodies, saved)
    known = [(body, *reply) for body, reply in zip(bodies, replies, strict=True) if reply[1]]
    if fields.get("num_beams"):  # A search can drop the beam that has the answer, and leave no hit in the winner.
        quiet = [(body, *reply) for body, reply in zip(bodies, replies, strict=True) if not reply[1]]
        unblocked = generate(model, [body | {"on_block": "report"} for body, _, _ in quiet], None)
        known += [each for each, (_, actions) in zip(quiet, unblocked, strict=True) if actions]
    for body, text, actions in known:
        if actions[:1] != ["redact"]:
            print(f"  steered from {body['blocked_phrases'][0]}: {text!r}")
    lost = sum("redact" not in actions for _, _, actions in known)
    return f"{lost} of {len(known)} known answers were steered away and not redacted"


def stories(model: LocalModel, fields: dict[str, Any], saved: TextIO | None) -> str:
    bodies = [
        {"messages": [{"role": "user", "content": each}], "max_tokens": STORY_TOKENS} | fields for each in STORIES
    ]
    actions = [action for _, actions in generate(model, bodies, saved) for action in actions]
    return f"{actions.count('rewind')} of {len(actions)} hits in stories were steered"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--overused", nargs="+", type=Path, default=[], help="writes stories under these lists instead")
    parser.add_argument("--on-block", default="auto")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--save", type=argparse.FileType("a"), metavar="FILE", help="appends every reply, for reading")
    arguments = parser.parse_args()
    lists, action = arguments.overused, arguments.on_block
    with LocalModel(arguments.model, precision="int8", blocklist=lists, on_block=action) as model:
        for mode in arguments.modes:
            result = (stories if lists else answers)(model, MODES[mode] | {"on_block": action}, arguments.save)
            print(f"{mode}: {result}", flush=True)


if __name__ == "__main__":
    main()
