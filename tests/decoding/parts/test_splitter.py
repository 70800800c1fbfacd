"""The splitter reads back what each family's template writes, however the text is cut."""

import json
import pickle
import random

import pytest

from decoding.guard.guard import CONTEXT, Guard
from decoding.guard.scanner import Scanner
from decoding.matching.marks import mark_of
from decoding.matching.search import ListSearch
from decoding.parts.formats import FORMATS, THINKING
from decoding.parts.splitter import START, split
from decoding.parts.syntax import Syntax, ValueTypes
from decoding.rules.blocklist import Blocklist
from decoding.rules.rule import Rule
from tests.dialects import FAMILIES

OWN = {"llama3": "llama"}
TEXTS = ["", " ", "a b", "2", "True", "null", "[1]", '"\\', "\n\n", "é😀", "<", "</", "}", ")", ", ", "x:1", "<|", "\t"]
every_format = pytest.mark.parametrize("name", FORMATS)


def family_and_syntax(name, types=()):
    family = FAMILIES[OWN.get(name, name)]
    thinking = next(each for each in THINKING if family.thought.startswith(each.opener))
    return family, Syntax("may think", thinking, FORMATS[name], False, tuple(types))


def random_value(rng, depth=2):
    kind = rng.randrange(5 if depth else 3)
    if kind < 3:
        return "".join(rng.choices(TEXTS, k=3)) if kind else rng.choice([0, -1.5, True, False, None])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return items if kind == 3 else dict(zip(("a", "dc:title"), items, strict=False))


def parts_of(syntax, chunks):
    state, parts = START, {}
    for chunk in chunks:
        stretches, state = split(syntax, chunk, pickle.loads(pickle.dumps(state)))
        for each in stretches:
            parts[each.part] = parts.get(each.part, "") + each.text
    return [(part.kind, part.tool, text) for part, text in parts.items()]


def chunks_of(text, rng, most=9):
    while text:
        yield text[: (size := rng.randint(1, most))]
        text = text[size:]


@every_format
def test_any_arguments_come_back_as_json_in_any_chunks(name):
    rng = random.Random(name)
    for _ in range(40):
        count = 1 if FORMATS[name].between is None else rng.randint(1, 2)
        calls = {
            tool: {key: random_value(rng) for key in rng.sample("xyz", rng.randrange(4))}
            for tool in ("f", "f.g:h")[:count]
        }
        types = [
            ValueTypes(tool, key, ("number",))
            for tool, arguments in calls.items()
            for key in arguments
            if not isinstance(arguments[key], str)
        ]
        family, syntax = family_and_syntax(name, types)
        text = family.reply("Hm <b>.", "See < this.", [(tool, json.dumps(each)) for tool, each in calls.items()])
        parts = parts_of(syntax, [text])
        assert parts[:2] == [("reasoning", "", "Hm <b>."), ("content", "", "See < this.")]
        assert {tool: json.loads(text) for kind, tool, text in parts if kind == "arguments"} == calls
        assert parts == parts_of(syntax, chunks_of(text, rng)) == parts_of(syntax, text)


@pytest.mark.parametrize(
    ("written", "value"),
    [("None", None), ("None.", "None."), ("12", 12), ("012", "012"), ('["a"]', ["a"]), ("[redacted]", "[redacted]")],
)
def test_a_value_of_several_types_is_a_string_unless_it_reads_as_another(written, value):
    _, syntax = family_and_syntax("qwen-xml", [ValueTypes("f", None, ("array", "integer", "null", "string"))])
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert json.loads(parts_of(syntax, text)[-1][2]) == {"x": value}


def guarded(syntax, blocklist, chunks, replacement):
    guard = Guard(
        Scanner([(Rule("rule", blocklist, "redact", replacement), ListSearch(blocklist, False))], syntax=syntax)
    )
    return "".join([*(guard.feed(chunk).text for chunk in chunks), guard.finish().text])


@every_format
def test_the_guard_reads_each_part_as_the_reader_gets_it(name):
    """The filler is longer than all that the guard remembers. A key tells what kind of number follows it."""
    blocklist = Blocklist.of(["blue moon", "tool", "function", "final"], patterns=[r"key=\S+"], kinds=["phone"])
    filler, rng = 'said "so"\n' * (CONTEXT // 4), random.Random(name)

    def reply(phrase, key, phone):
        arguments = {
            "a": f"{phrase}.",
            "b": filler + key,
            "phone": phone,
            "order": "723 813 266",
            "c": ["blue", "moon"],
        }
        return family.reply(f"{phrase} blue", f"moon {key}", [("f", json.dumps(arguments))])

    family, syntax = family_and_syntax(name, [ValueTypes("f", "c", ("array",))])
    text = reply("blue\nmoon", "key=1", "723 813 266")
    assert guarded(syntax, blocklist, chunks_of(text, rng, 400), '"#"') == reply(*['"#"'] * 3)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [(["final", "paris"], ["final", "#"]), (["par", "is"], ["#"]), (["com", "parison"], ["com", "parison"])],
)
def test_a_special_token_is_a_word_edge_and_hides_no_word(pieces, expected):
    mark = mark_of(200_005)
    assert guarded(None, Blocklist.of(["paris"]), [pieces[0], mark, *pieces[1]], "#") == mark.join(expected)
