"""Each format's grammar against its splitter, with jsonschema as the judge."""

import json
import random
from itertools import permutations

import jsonschema
import pytest

from decoding.parts.formats import FORMATS
from decoding.parts.splitter import split
from decoding.parts.syntax import Syntax
from decoding.spec import Options, TaskSpec
from decoding.steering.grammar import Grammar, Grammars
from deployments.tokenizer.chat.checker import Checker
from deployments.tokenizer.chat.grammar import Structures
from deployments.tokenizer.chat.layout import Answer, Layout, Tool
from deployments.tokenizer.errors import ApiError
from tests.dialects import FAMILIES

BYTES = [bytes([byte]) for byte in range(128)]
GRAMMARS = Grammars(BYTES, ())
NOTATIONS = ["hermes", "qwen-xml", "glm", "deepseek", "gemma4", "olmo"]
every_notation = pytest.mark.parametrize("name", NOTATIONS)


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


TEXT, DIGIT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}
NODE = object_of(["id"], id=DIGIT, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})
RICH = object_of(
    ["short", "day"],
    short={"type": "string", "minLength": 1, "maxLength": 3},
    day={"type": "string", "format": "date"},
    code={"type": "string", "pattern": "^[a-c]{2}$"},
    mode={"enum": ["2", "true", "a b"]},
    maybe={"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
    flag={"type": "boolean"},
    fixed={"const": {"a": [1, "x"]}},
    nodes={"type": "array", "items": {"$ref": "#/$defs/node"}, "minItems": 1, "maxItems": 2},
    pair={"type": "array", "prefixItems": [DIGIT, object_of(a=DIGIT)], "items": False},
    both={"allOf": [{"type": "object", "properties": {"a": DIGIT}}, object_of(["b"], a={}, b=DIGIT)]},
    never=False,
) | {"$defs": {"node": NODE}}


@pytest.fixture(scope="module")
def structure_of():
    checker = Checker()
    yield Structures(checker)
    checker.close()


@pytest.fixture
def calling(structure_of):
    def make(name, schema, is_strict=False):
        tools = (Tool("tools[0]", "f", schema, is_strict),)
        return structure_of(Layout(None, tools, True, False, Syntax("body", None, FORMATS[name])))

    return make


def grammar_of(structure):
    return Grammar(GRAMMARS, structure.grammar, TaskSpec(Options(1)))


def takes(structure, text):
    return grammar_of(structure).is_complete(0, GRAMMARS.spell(text.encode()))


def call(name, arguments):
    return FAMILIES[name].calls(("f", json.dumps(arguments))).lstrip()


@every_notation
def test_a_random_walk_through_the_grammar_gives_valid_arguments(calling, name):
    structure, rng = calling(name, RICH, is_strict=True), random.Random(name)
    grammar, keys = grammar_of(structure), set()
    for walk in range(12):
        ids = []
        while not grammar.is_complete(walk, ids):
            ways = sorted(grammar.ways_on(walk, ids))
            ids = [*ids, rng.choice([way for way in ways if way < len(BYTES) + 128] or ways)]
        text = bytes(id_ - len(BYTES) for id_ in ids).decode()
        stretches, _ = split(structure.syntax, text)
        arguments = json.loads("".join(each.text for each in stretches if each.part.kind == "arguments"))
        jsonschema.validate(arguments, RICH, format_checker=jsonschema.FormatChecker())
        keys |= arguments.keys()
    assert len(keys) >= 8


@every_notation
def test_keys_come_in_any_order_and_each_once(calling, name):
    inner = object_of(end=DIGIT, start=DIGIT)
    structure = calling(name, object_of(["start"], end=TEXT, start=TEXT, spans={"type": "array", "items": inner}))
    pairs = [("start", "a"), ("end", "b"), ("spans", [{"start": 1, "end": 2}, {}])]
    assert all(takes(structure, call(name, dict(order))) for order in permutations(pairs))
    assert takes(structure, call(name, {"start": "a"}))
    for wrong in ({"end": "b"}, {"start": "a", "other": "b"}, {"start": "a", "spans": [{"end": "x"}]}):
        assert not takes(structure, call(name, wrong))
    assert not takes(structure, call(name, {"start": "a", "end": "b"}).replace("end", "start"))


@every_notation
def test_a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(calling, name):
    schema = object_of(
        ["word"],
        word={"type": "string", "pattern": "^(?!x)", "maxLength": 3},
        path={"type": "string", "format": "path", "not": {"const": ""}},
        tags={"type": "array", "items": DIGIT, "uniqueItems": True},
        names={"type": "object", "propertyNames": {"pattern": "^a"}, "additionalProperties": DIGIT},
        odd={"type": "strng", "required": True, "$ref": "other.json"},
    )
    structure, good = calling(name, schema), {"odd": 1, "names": {"a/b c": 1}, "tags": [1], "path": "/", "word": "abc"}
    assert takes(structure, call(name, good))
    for wrong in ({"word": "abcd"}, {"tags": [10]}, {"names": {"a": "x"}}):
        assert not takes(structure, call(name, good | wrong))
    with pytest.raises(ApiError, match=r"tools\[0\]: it cannot be enforced"):
        calling(name, object_of(tags=schema["properties"]["tags"]), is_strict=True)


def test_what_only_llguidance_can_enforce_is_still_enforced_on_a_strict_tool(calling):
    schema = {"type": "object", "patternProperties": {"^a": DIGIT}, "additionalProperties": False}
    structure = calling("hermes", schema, is_strict=True)
    assert [takes(structure, call("hermes", each)) for each in ({"ab": 1}, {"b": 1})] == [True, False]
    with pytest.raises(ApiError, match="way of writing calls cannot enforce patternProperties"):
        calling("glm", schema, is_strict=True)


def test_an_answer_keeps_its_order_only_where_every_key_is_required(structure_of):
    def answering(schema, is_strict=True):
        return structure_of(Layout(Answer("response_format", "json", schema, is_strict)))

    structure = answering(object_of(["why", "span"], why=TEXT, span=object_of(end=DIGIT, start=DIGIT)))
    assert takes(structure, '{"why": "", "span": {"start": 1, "end": 2}}')
    assert not takes(structure, '{"span": {}, "why": ""}')
    assert takes(answering({"type": "array", "items": DIGIT, "uniqueItems": True}, is_strict=False), "[1]")


def test_a_hundred_tools_are_written_and_checked_once(structure_of, monkeypatch):
    def layout():
        tools = tuple(Tool(f"tools[{n}]", f"f{n}", object_of(**{f"k{n}": TEXT, "n": DIGIT})) for n in range(100))
        return Layout(None, tools, syntax=Syntax("body", None, FORMATS["hermes"]))

    first = structure_of(layout())
    monkeypatch.setattr(Checker, "climb", None)
    assert structure_of(layout()) is first
    assert takes(first, FAMILIES["hermes"].calls(("f99", '{"n": 1, "k99": ""}'), ("f9", "{}")))


def test_replies_that_are_only_checked_do_not_wear_a_grammar_out(structure_of):
    """As an upstream engine's are. Each byte here makes the lexer build a state, and its budget is for all of them."""
    structure, rng = structure_of(Layout(Answer("regex", "regex", "[ab]*a[ab]{40}"))), random.Random(0)
    assert all(takes(structure, "".join(rng.choices("ab", k=1000)) + "a" * 41) for _ in range(100))


@every_notation
def test_a_string_with_a_generous_limit_can_be_ended(calling, name):
    structure = calling(name, object_of(note={"type": "string", "maxLength": 2000}))
    grammar, ids = grammar_of(structure), GRAMMARS.spell(call(name, {"note": "a <b>"}).encode())
    assert all(ids[at] in grammar.ways_on(0, ids[:at]) for at in range(len(ids)))


@every_notation
def test_a_loose_schema_leaves_room_for_all_that_it_allows(calling, name):
    digit = DIGIT | {"nullable": True}
    schema = {
        "type": ["object", "null"],
        "properties": {"size": digit, "sizes": {"type": "array", "items": digit}},
        "if": {"required": ["size"]},
        "then": {"properties": {"unit": TEXT}, "required": ["unit"]},
    }
    structure = calling(name, schema)
    assert takes(structure, call(name, {"size": None, "sizes": [1, None], "unit": "cm"}))
    assert not takes(structure, call(name, {"size": 10}))
