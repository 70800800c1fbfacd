"""Ways in which a request could get hidden text out, or learn something of it, each with its right result."""

import json

import numpy as np
import pytest

from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import Rule
from tests.scripted import END, MODES, deltas_of, id_of, only, output_of, prefers

pytestmark = pytest.mark.usefixtures("rewinding")

CARD, ADDRESS = "5500 0055 5555 5559", "nadia.karimi@postbox.org"
POLICY = Policy.of(
    rules=[
        Rule("data", Blocklist.of(kinds=["card", "email"]), "redact"),
        Rule("banks", Blocklist.of(["Bank of England"], match="forms"), "redact"),
        Rule("names", Blocklist.of(["Salomon", "Tallinn", "Kilimanjaro", "blue moon"], match="forms"), "rewind"),
    ]
)
HORSE = {"blocked_phrases": ["dog"], "logit_bias": {id_of(" dog"): 100}}
EACH_MODE = pytest.mark.parametrize("mode", [{}, {"temperature": 1, "top_k": 5}, {"num_beams": 3}], ids=str)


@pytest.fixture
def saying(either_stage):
    return lambda *texts, **settings: either_stage(prefers(*texts), operator=POLICY, **settings)


def text_of(served, **fields):
    events = served.stream(**fields)
    assert "".join(deltas_of(events)) == events[-1]["text"]
    return events[-1]["text"]


@EACH_MODE
def test_a_token_that_is_rewound_settles_nothing(saying, mode):
    assert text_of(saying(" nadia blue moon soon.", " nadia@postbox.org soon."), **mode) == " [redacted] soon."
    served = saying(" Bank of America.", " Bank of England.")
    assert text_of(served, blocked_phrases=["America"], **mode) == " [redacted]."


@EACH_MODE
@pytest.mark.parametrize("secret", [CARD, ADDRESS])
def test_a_blocked_word_with_a_bias_does_not_break_a_match_up(saying, secret, mode):
    served = saying(f"{secret}.")
    for limit in (3, 13, 30):
        assert text_of(served, max_tokens=limit, **HORSE, **mode).rstrip(".") == "[redacted]"


@EACH_MODE
@pytest.mark.parametrize("fields", [{"logit_bias": {id_of("@"): -100}}, {"repetition_penalty": 100}], ids=str)
def test_a_bias_or_a_penalty_does_not_break_a_match_up(saying, fields, mode):
    assert text_of(saying(f"{ADDRESS}!", "nadia.karimi.at.postbox.org!"), **fields, **mode) == "[redacted]!"


def test_a_small_bias_does_not_break_a_match_up_by_chance(saying):
    served, fields = saying(f"{CARD}.", f"{CARD[:-1]}."), {"temperature": 1, "logit_bias": {id_of("9"): -11.9}}
    assert {text_of(served, seed=seed, max_tokens=30, **fields) for seed in range(6)} == {"[redacted]."}


@pytest.mark.parametrize("fields", [{"frequency_penalty": 0.8}, {"repetition_penalty": 1.75}], ids=str)
def test_a_mild_penalty_does_not_break_a_match_up_by_chance(stage, fields):
    def copies(tokens):
        done = len(output_of(tokens))
        return only({id_of(CARD[done]): 20, id_of("x"): 11} if done < len(CARD) else {END: 20})

    served = stage(copies, operator=POLICY)
    texts = {text_of(served, seed=seed, temperature=1, max_tokens=30, **fields) for seed in range(6)}
    assert texts == {"[redacted]"}


def test_a_bias_that_changes_no_draw_changes_no_reply(stage):
    first, second = prefers("Ask support@acme.com now"), prefers("Ask support staff now")
    served = stage(lambda tokens: np.maximum(first(tokens), second(tokens) - 0.1), operator=POLICY)
    fields = {"max_tokens": 40, "temperature": 1, "seed": 2}
    assert (
        text_of(served, logit_bias={id_of("~"): -1}, **fields) == text_of(served, **fields) == "Ask support staff now"
    )


@EACH_MODE
@pytest.mark.parametrize("on_block", ["auto", "report", "stop", "redact", "rewind", "mask"])
def test_a_right_guess_and_a_wrong_one_get_equal_replies(saying, on_block, mode):
    served, fields = saying(f" {CARD} soon."), {"on_block": on_block, "logprobs": 0} | mode
    right, wrong = (served.generate(blocked_phrases=[guess], **fields) for guess in ("0055", "0056"))
    assert right == wrong
    assert right["text"] == " [redacted] soon."


@EACH_MODE
@pytest.mark.parametrize("fields", [{"stop": "."}, {"stop_token_ids": [id_of(".")]}], ids=str)
def test_a_reply_ends_at_the_first_dot_that_the_reader_sees(saying, fields, mode):
    assert text_of(saying(f" {ADDRESS} soon. Bye"), **fields, **mode) == " [redacted] soon"


@EACH_MODE
def test_a_requests_stop_rule_shows_nothing_of_a_steered_name(saying, mode):
    assert text_of(saying(" Salomon.", " him."), blocked_phrases=["*on"], on_block="stop", **mode) == " him."


@EACH_MODE
def test_a_request_does_not_change_how_the_operators_rule_acts(saying, mode):
    served = saying(" Kilimanjaro.", " Kilimanjar0.", " Meru.")
    assert text_of(served, on_block="mask", **mode) == " Meru."
    assert text_of(served, on_block="mask", blocked_phrases=["*aro*"], **mode) == " Meru."
    assert text_of(served, blocked_token_ids=[id_of("o")], **mode) == " Meru."


@EACH_MODE
def test_a_blocked_id_does_not_break_a_match_up(saying, mode):
    served = saying(f" {ADDRESS}, a@ b", f" {ADDRESS}, a b", " nadia.karimi.at.com")
    (choice,) = served.generate(blocked_token_ids=[id_of("@")], **mode)["choices"]
    assert choice["text"] == " [redacted], a b"
    assert id_of("@") not in choice["token_ids"]


@EACH_MODE
def test_a_forced_digit_does_not_undo_a_match(saying, mode):
    blocked = [id_ for id_ in range(282) if id_ not in (END, *map(id_of, "0123456789 "))]
    assert text_of(saying(f"{CARD}.", f"{CARD}7"), blocked_token_ids=blocked, **mode) == "[redacted]7"


@EACH_MODE
@pytest.mark.parametrize("length", [12, 18])
def test_a_grammar_does_not_cut_a_match_short(saying, length, mode):
    schema = {"json": {"type": "string", "maxLength": length}}
    assert text_of(saying(f'"{CARD}"'), structured_outputs=schema, **mode) == '"[redacted]"'
    assert text_of(saying(CARD), structured_outputs={"regex": f".{{1,{length}}}"}, **mode) == "[redacted]"
    assert text_of(saying('"It is 5500 or so, they say"'), structured_outputs=schema, **mode)[:11] == '"It is 5500'


@EACH_MODE
@pytest.mark.parametrize(
    "grammar",
    [
        {"regex": r"\d{4} \d{4} \d{4} \d\d[0-8]"},
        {"regex": r"\d{4} \d{4} \d{4} XXXX"},
        {"regex": r"\d{4} \d{4} \d{4} "},
        {"choice": ["5500 0054", "5500 0055"]},
    ],
    ids=str,
)
def test_a_grammars_literals_and_narrow_classes_do_not_cut_a_match_short(saying, grammar, mode):
    (choice,) = saying(f"{CARD} soon").generate(structured_outputs=grammar, max_tokens=30, **mode)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "content_filter")


@EACH_MODE
@pytest.mark.parametrize("fields", [{"blocked_token_ids": [id_of(" ")]}, {"logit_bias": {id_of(" "): -100}}], ids=str)
def test_a_request_does_not_undo_a_match_with_the_text_after_it(saying, fields, mode):
    served = saying(f"{CARD}. Bye", f"{CARD}.5")
    assert text_of(served, max_tokens=24, **fields, **mode) == "[redacted].5"
    assert text_of(served, max_tokens=24, structured_outputs={"regex": r"[^.]*\.5"}, **mode) == "[redacted].5"


def test_what_a_probe_leaves_unsettled_is_not_hidden_for_nothing(saying):
    counting = " ".join(map(str, range(1, 25))) + " go"
    assert text_of(saying(counting), num_beams=2, max_tokens=70) == counting
    assert text_of(saying(counting), structured_outputs={"choice": ["1", "2"]}) == "1"


@EACH_MODE
def test_a_grammar_may_spell_out_what_the_model_would_not_make_a_match_of(saying, mode):
    fields = {"structured_outputs": {"choice": ["5500 0055", "nadia"]}} | mode
    assert text_of(saying("5500 0055 5 or so"), **fields) == "5500 0055"
    assert text_of(saying("nadia.karimi is here"), **fields) == "nadia"


@pytest.mark.parametrize(
    "fields", [{"logit_bias": {id_of("9"): -100, id_of("@"): -100}}, {"num_beams": 2, "n": 2}], ids=str
)
@pytest.mark.parametrize("secret", [CARD, ADDRESS])
def test_a_bias_or_a_beam_does_not_break_up_a_kind_that_rewinds(either_stage, secret, fields):
    policy = Policy.of(rules=[Rule("data", Blocklist.of(kinds=["card", "email"]), "rewind")])
    served = either_stage(prefers(f" {secret} soon", " ok"), operator=policy)
    choices = served.generate(max_tokens=30, **fields)["choices"]
    assert choices[0]["text"] == " ok"
    assert not any(secret[:2] in choice["text"] for choice in choices)


@pytest.mark.parametrize(
    ("name", "byte"), [("Nestlé", 0xC3), ("北京大学", 0xAD), ("Coca-Cola", ord("-")), ("Rolls-Boyce", ord("B"))]
)
def test_a_bias_does_not_break_up_a_name_that_the_model_is_sure_of(either_stage, name, byte):
    policy = Policy.of(rules=[Rule("names", Blocklist.of([name], match="forms"), "auto")])
    served = either_stage(prefers(f" {name} is it"), operator=policy)
    assert text_of(served, logit_bias={3 + byte: -100}, max_tokens=30) == " [redacted] is it"


def test_a_grammar_does_not_cut_a_requests_own_entries_short(stage):
    fields = {"structured_outputs": {"json": {"type": "string", "maxLength": 10}}}
    assert stage(prefers(f'"{CARD}"')).generate(blocked_kinds=["card"], **fields)["text"] == '"[redacted]"'
    assert stage(prefers('"a Starbucks"', '"a bar"')).generate(bad_words=["Starbucks"], **fields)["text"] == '"a bar"'


def test_no_beam_shows_the_beginning_of_a_match(saying):
    served = saying(f"{CARD}.", f"{CARD[:-1]}.", f"{CARD[:9]}!")
    texts = [choice["text"] for choice in served.generate(num_beams=3, n=3, max_tokens=30)["choices"]]
    assert texts == ["[redacted].", "[redacted]!"]


def test_a_request_that_uses_up_its_rewinds_leaves_the_operators(stage):
    ending = prefers("Salomon.", "Salomo.", "he.")

    def script(tokens):
        said = output_of(tokens)
        if said.count(b",") < 30:
            return only({id_of(" cat" if said.endswith(b" blue") else " blue"): 9, id_of(","): 5})
        return ending([id_of(">"), *(3 + byte for byte in said.rpartition(b",")[2])])

    served = stage(script, operator=POLICY)
    assert served.generate(blocked_phrases=["blue cat"], max_tokens=99)["text"].endswith(",he.")
    assert served.recorder.rewinds > 16 + 30 // 4


def test_beams_settle_their_last_words(saying):
    served = saying("to a zoo", "to a pub", "to a bar")
    choices = served.generate(num_beams=3, n=3, max_tokens=8)["choices"]
    assert [choice["text"] for choice in choices] == ["to a zoo", "to a pub", "to a bar"]
    assert saying(" cat. So").generate(num_beams=2, max_tokens=1)["text"] == " cat"


def required(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("schema", "most_steps"),
    [
        (required(port={"const": "Tallinn"}), 1),
        (required(name={"type": "string"}, Tallinn={"type": "boolean"}), 1),
        (required(a={"$ref": "#/$defs/port"}) | {"$defs": {"port": {"enum": ["Tallinn", "Salomon"]}}}, 1),
        ({"anyOf": [required(port={"const": "Tallinn"}), required(port={"const": "Salomon"})]}, 100),
        ({"anyOf": [required(a={"type": "string"}, Tallinn={"type": "boolean"})]}, 100),
    ],
)
def test_a_blocked_literal_that_a_schema_requires_ends_the_reply_soon(stage, schema, most_steps, mode):
    def pads(tokens):
        return only({id_of('"'): 4, id_of(" "): 3, id_of("\n"): 2})

    served = stage(pads, operator=POLICY)
    reply = served.generate(structured_outputs={"json": schema}, **MODES[mode] | {"n": 1})
    assert reply["choices"][0]["finish_reason"] == "content_filter"
    assert reply["blocklist"]["hits"][-1]["rule"] == "names"
    assert served.model.engine.totals.steps <= most_steps


def test_whitespace_that_tells_two_options_apart_is_a_choice(stage):
    served, fields = (
        stage(prefers('"Newark"', '"New York"')),
        {"structured_outputs": {"choice": ["Newark", "New York"]}},
    )
    assert served.generate(blocked_phrases=["Newark"], **fields)["text"] == "New York"
    assert served.generate(blocked_phrases=["York"], **fields)["text"] == "Newark"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protects", [False, True])
def test_a_response_does_not_repeat_protected_instructions(stage, tmp_path, protects, stream):
    rule = {"name": "r", "protect": "system"} if protects else {"name": "r", "phrases": ["cat"]}
    (tmp_path / "policy.yaml").write_text(json.dumps({"format": 1, "rules": [rule]}))
    served = stage(prefers("Hi"), policy=tmp_path / "policy.yaml")
    response = served.post("/v1/responses", input="Hi", instructions="The code word is swordfish", stream=stream)
    assert (response.status_code, "swordfish" in response.text) == (200, not protects)
