"""Grammars as a part of the mask, alone and against a blocklist."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from tests import rule
from tests.scripted import END, MODES, WORDS, deltas_of, id_of, only, prefers, rambles

pytestmark = pytest.mark.usefixtures("rewinding")

NAMES = ["sun", "blue moon", "cat", "catalog", "a sunflower", "in the river", "dog", "é", "x\ncat"]
KINDS = [{"type": "integer", "minimum": 0, "maximum": 99}, {"type": "boolean"}, {"type": "string", "maxLength": 14}]


def under(served, grammar):
    """Gives every job this grammar, or this JSON schema."""
    if isinstance(grammar, dict):
        grammar = f"start: %json {json.dumps(grammar | {'x-guidance': {'whitespace_flexible': False}})}"
    route, source = served.route, f'%llguidance {{"no_forcing": true}}\n{grammar}'

    def with_grammar(task):
        return task._replace(spec=replace(task.spec, options=replace(task.spec.options, grammar=source)))

    served.route = lambda job: route(replace(job, tasks={at: with_grammar(task) for at, task in job.tasks.items()}))
    return served


def random_schema(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        return rng.choice(KINDS) if kind else {"enum": rng.sample(NAMES, 3)}
    if kind == 2:
        return {"type": "array", "items": random_schema(rng, depth - 1), "minItems": 1, "maxItems": 2}
    properties = {name: random_schema(rng, depth - 1) for name in rng.sample(["a", "b", "cat"], 2)}
    return {"type": "object", "properties": properties, "required": [min(properties)], "additionalProperties": False}


def strings_in(value):
    if isinstance(value, dict | list):
        return [
            text
            for item in (value.items() if isinstance(value, dict) else value)
            for text in strings_in(list(item) if isinstance(item, tuple) else item)
        ]
    return [value] if isinstance(value, str) else []


def has_a_clean_value(schema, entries):
    if "enum" in schema:
        return not all(rule.is_blocked(name, entries) for name in schema["enum"])
    inner = (
        [schema["items"]] if "items" in schema else [schema["properties"][key] for key in schema.get("required", ())]
    )
    return all(has_a_clean_value(each, entries) for each in inner)


def wordy(tokens):
    logits = rambles(2)(tokens)
    logits[[*map(id_of, [*WORDS, *'"\\n'])]] += 7
    return logits


@pytest.mark.parametrize("seed", range(60))
def test_a_reply_validates_and_no_parsed_string_holds_a_match(either_stage, seed):
    rng = random.Random(seed)
    schema, entries = random_schema(rng), rng.sample(["sun", "moon", "cat", "sunflower", "river", "dog", "é"], 2)
    fields = {"blocked_phrases": entries, "max_tokens": 200, "seed": seed} | list(MODES.values())[seed % len(MODES)]
    fields |= rng.choice([{}, {}, {"on_block": "redact", "replacement": '"'}]) | rng.choice([{}, {"stop": [",", "a"]}])
    events = under(either_stage(wordy), schema).stream(**fields)
    for index, choice in enumerate(events[-1]["choices"]):
        assert "".join(deltas_of(events, index)) == choice["text"]
        assert not rule.is_blocked(choice["text"], entries)
        if choice["finish_reason"] == "stop":
            jsonschema.validate(json.loads(choice["text"]), schema)
            assert not any(rule.is_blocked(text, entries) for text in strings_in(json.loads(choice["text"])))
        else:
            assert choice["finish_reason"] == "content_filter"
            assert "replacement" in fields or "cat" in entries or not has_a_clean_value(schema, entries)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["it is in the blue moon", "at home"], "at home"),
        (["in the sun", "in the moon", "at home"], "at home"),
        (["moon", "moor"], "moor"),
        (["sun", "moon"], None),
    ],
)
def test_at_a_dead_end_it_goes_back_further_and_with_no_way_on_it_ends(either_stage, options, expected, mode):
    served = under(either_stage(prefers(*(json.dumps(each) for each in options))), {"enum": options})
    reply = served.generate(blocked_phrases=["moon", "sun"], **MODES[mode])
    (choice, *_), hits = reply["choices"], reply["blocklist"]["hits"]
    assert (choice["text"], choice["finish_reason"]) == (
        (json.dumps(expected), "stop") if expected else ("", "content_filter")
    )
    assert hits[0]["rule"] == "request"
    assert reply["blocklist"]["interventions"] >= 1


def test_an_optional_key_that_is_blocked_is_left_out(either_stage):
    schema = {
        "properties": {"a": {"type": "string"}, "cat": {"const": 1}},
        "additionalProperties": False,
        "type": "object",
    }
    served = under(either_stage(prefers('{"a":"dog","cat":1}', '{"a":"dog"}')), schema)
    assert served.generate(blocked_phrases=["cat"])["text"] == '{"a":"dog"}'


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "string"}, ('"a \\"pet\\"\\n, ok"', "stop")),
        ({"type": "string", "maxLength": 7}, ('"a', "content_filter")),
    ],
)
def test_a_replacement_keeps_the_json_valid_or_ends_the_reply(either_stage, schema, expected):
    served = under(either_stage(prefers('"a cat, ok"', '"a cat"')), schema)
    replacement = '"pet"\n' + "!" * 9 * ("maxLength" in schema)
    reply = served.generate(blocked_phrases=["cat"], on_block="redact", replacement=replacement)
    assert (reply["text"], reply["choices"][0]["finish_reason"]) == expected
    assert [hit["action"] for hit in reply["blocklist"]["hits"]] == ["redact"]


def test_redaction_keeps_special_tokens_in_their_places(stage):
    wanted = [id_of("a"), 2, id_of(" cat"), id_of("."), END]
    served = under(stage(lambda tokens: only({wanted[len(tokens) - 1]: 9})), 'start: "a" <[2]> /[^.]+/ "."')
    (choice,) = served.generate(blocked_phrases=["cat"], on_block="redact")["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a [redacted].", "stop")


def test_a_stop_string_counts_only_where_the_text_is_complete(stage):
    served = under(stage(prefers("(a, b) c, d")), 'start: /[a-z ,]*/ ("(" /[a-z ,]+/ ")" /[a-z ,]*/)?')
    assert served.generate(stop=",")["text"] == served.generate(stop_token_ids=[id_of(",")])["text"] == "(a, b) c"


def test_a_finished_grammar_ends_the_reply_with_no_end_token(stage):
    served = under(stage(rambles(), config={"eos_token_id": None}), 'start: "yes" | "no"')
    (choice,) = served.generate(ignore_eos=True)["choices"]
    assert (choice["text"] in ("yes", "no"), choice["finish_reason"]) == (True, "stop")


def test_a_grammar_that_llguidance_gives_up_on_fails_and_does_not_look_finished(stage):
    response = under(stage(rambles()), "start: undefined").post(prompt=">")
    assert "schema or grammar" in response.json()["error"]["message"]
