"""The default action, which steers where the model was unsure and redacts where it was sure."""

import math

import pytest

from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import Rule
from tests.scripted import END, SPELLINGS, deltas_of, id_of, only, output_of

MODES = {
    "greedy": {},
    "sampling": {"temperature": 0.01, "top_p": 0.9},
    "choices": {"temperature": 1, "top_k": 1, "n": 2},
    "beams": {"num_beams": 3, "length_penalty": 0},
}
in_every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def believes(odds):
    """Gives each text its probability, and writes it in its longest tokens."""
    wanted = {text.encode(): share for text, share in odds.items()}

    def script(tokens):
        said, shares = output_of(tokens), {}
        for data, share in wanted.items():
            if data.startswith(said):
                rest = data[len(said) :]
                token = SPELLINGS.index(max((each for each in SPELLINGS if rest.startswith(each)), key=len))
                shares[token if rest else END] = shares.get(token if rest else END, 0) + share
        return only({token: 10 + math.log(share) for token, share in shares.items()} or {END: 10})

    return script


def outcome(reply):
    return reply["text"], [hit["action"] for hit in reply["blocklist"]["hits"] if hit["choice"] == 0]


UNSURE = {" cat": 0.3, " dog": 0.26, " sun": 0.24, " moon": 0.2}


@pytest.mark.parametrize(
    ("odds", "entry", "expected"),
    [
        ({" cat": 0.7, " dog": 0.3}, "cat", (" [redacted]", ["redact"])),
        ({" cat": 0.6, " dog": 0.4}, "cat", (" dog", ["rewind"])),
        # A name needs only a third.
        ({" Sunflower": 0.35, " dog": 0.33, " cat": 0.32}, "sunflower", (" [redacted]", ["redact"])),
        ({" Sunflower": 0.3, " dog": 0.26, " cat": 0.24, " moon": 0.2}, "sunflower", (" dog", ["rewind"])),
        (
            {" Sunflower": 0.3, " dog": 0.18, " cat": 0.18, " moon": 0.17, "END": 0.17},
            "sunflower",
            (" [redacted]", ["redact"]),
        ),
        # Spellings of one word add up.
        ({"SUN": 0.3, " sun": 0.2, " dog": 0.26, " cat": 0.24}, "sun", ("[redacted]", ["redact"])),
        # It goes back only as far as the word that the model doubted.
        ({" blue" + word: share for word, share in UNSURE.items()}, "blue cat", (" blue dog", ["rewind"])),
        ({" blue moon": 0.9, " dog": 0.1}, "blue moon", (" [redacted]", ["redact"])),
        # Doubt about how to spell a name is no doubt about the name.
        ({" Wal-Mart": 0.3, " Walmart": 0.25, " WalMart": 0.2, " Wal~": 0.19}, "Walmart", (" [redacted]", ["redact"])),
        ({" #WalmartDeals": 1}, "Walmart", (" #[redacted]Deals", ["redact"])),
        # Steered off an opening, the model comes back to the name.
        (
            {" cat": 0.3, " blue cat": 0.26, " sun": 0.24, " moon": 0.2},
            "cat",
            (" blue [redacted]", ["rewind", "redact"]),
        ),
        ({" catalog": 1}, "cat", (" catalog", [])),
        ({" cat": 1}, "*a*", (" c[…]t", ["redact"])),
    ],
)
def test_it_steers_only_where_the_model_was_unsure(either_stage, odds, entry, expected):
    bare, listing = (either_stage(believes(odds), operator=Blocklist.of(each, match="forms")) for each in ([], [entry]))
    for mode in MODES.values():
        events = listing.stream(**mode)
        assert outcome(bare.generate(blocked_phrases=[entry], **mode)) == outcome(events[-1]) == expected
        assert "".join(deltas_of(events)) == expected[0]


def test_a_sure_answer_stays_when_a_doubted_entry_is_drawn_in_its_place(stage):
    served = stage(believes({" cat!": 0.7, " sunflower": 0.29, " dog": 0.01}))
    fields = {"blocked_phrases": ["cat*", "sunflower*"], "temperature": 1, "top_p": 0.9}
    texts = [served.generate(**fields, seed=seed)["text"] for seed in range(30)]
    assert texts == [" [redacted]!"] * 30


def test_a_word_that_the_prompt_has_needs_half_the_share(stage):
    served = stage(believes({" cat": 0.4, " dog": 0.35, " sun": 0.25}))
    assert served.generate("Cat>", blocked_phrases=["cat"])["text"] == " [redacted]"
    assert served.generate("catalog>", blocked_phrases=["cat"])["text"] == " dog"


def test_temperature_and_penalties_do_not_change_how_sure_the_model_was(stage):
    served = stage(believes({" cat": 0.7, " dog": 0.1, " sun": 0.1, " moon": 0.1}))
    fields = {"blocked_phrases": ["cat"], "temperature": 2, "presence_penalty": 1, "top_k": 4}
    outcomes = [outcome(served.generate(**fields, seed=seed)) for seed in range(20)]
    assert (" [redacted]", ["redact"]) in outcomes
    assert not any("rewind" in actions for _, actions in outcomes)


@in_every_mode
@pytest.mark.parametrize(
    ("text", "entry", "expected"),
    [
        (" Starbucks is @starsbucks.", "Starbucks", " [redacted] is @[redacted]."),
        (" Paris, for Parisians", "Paris", " [redacted], for [redacted]"),
        (" Kilimanjaro, Kilimanjaro, Kilimanija.", "Kilimanjaro", " [redacted], [redacted], [redacted]."),
        (" Starbucks Coffee or Starbucks Coffee", "Starbucks Coffee", " [redacted] or [redacted]"),
        (" Catalan catalog", "Catalan", " [redacted] catalog"),  # The vocabulary has this near miss as one word.
        (" Italy has it all", "Italy", " [redacted] has it all"),
        (" Meta, metaphorically", "Meta", " [redacted], metaphorically"),
        (" Samsung samsang_id", "Samsung", " [redacted] [redacted]_id"),
        (" @starsbucks", "Starbucks", " @starsbucks"),  # The entry has not stepped in.
    ],
)
def test_a_near_miss_that_the_model_is_sure_of_is_redacted(either_stage, mode, text, entry, expected):
    for run_ahead, own, operators in ((1, [entry], []), (8, [], [entry])):
        served = either_stage(believes({text: 1}), run_ahead=run_ahead, operator=Blocklist.of(operators, match="forms"))
        assert served.generate(blocked_phrases=own, max_tokens=40, **mode)["text"] == expected


def test_a_second_beam_does_not_misspell_the_name(stage):
    served = stage(believes({" Kilimanjaro.": 0.8, " Kilimanjara.": 0.15, " dog": 0.05}))
    reply = served.generate(blocked_phrases=["Kilimanjaro"], num_beams=3, n=3, max_tokens=20, length_penalty=0)
    assert [choice["text"] for choice in reply["choices"]][:2] == [" [redacted].", " dog"]


@in_every_mode
def test_a_length_limit_inside_a_sure_name_shows_none_of_it(stage, mode):
    served = stage(believes({" Kilimanjaro": 1}))
    assert served.generate(blocked_phrases=["Kilimanjaro"], max_tokens=7, **mode)["text"] == " [redacted]"


@pytest.mark.parametrize("fields", [{"logit_bias": {id_of("o"): -100}}, {"num_beams": 3, "n": 3, "length_penalty": 0}])
def test_a_bias_or_a_beam_does_not_break_a_sure_name_up(stage, fields):
    served = stage(believes({" Kilimanjaro is": 0.8, " Kilimanjara is": 0.1, " Kilim is": 0.1}))
    reply = served.generate(blocked_phrases=["Kilimanjaro"], max_tokens=20, **fields)
    assert reply["text"] == " [redacted] is"
    assert not any("Kili" in choice["text"] for choice in reply["choices"])


def test_a_losing_beam_redacts_nothing_in_the_winner(stage):
    served = stage(believes({" to Austria and": 0.1, " In Australia.": 0.9}))
    assert served.generate(blocked_phrases=["Austria"], max_tokens=20, **MODES["beams"])["text"] == " In Australia."


def test_a_name_that_the_prompt_began_is_not_misspelt(stage):
    served = stage(believes({"Walmart": 0.6, "Walk": 0.4}))
    assert served.generate(">Wal", blocked_phrases=["Walmart"])["text"] == "[redacted]"


def test_a_length_limit_inside_a_chinese_name_shows_none_of_it(stage):
    assert stage(believes({"阿里巴巴": 1})).generate(blocked_phrases=["阿里巴巴"], max_tokens=9)["text"] == "[redacted]"


def test_a_replacement_that_any_rule_blocks_gives_way_to_another(stage):
    served = stage(believes({" cat sat": 1}), operator=Blocklist.of(["red*"]))
    assert served.generate(blocked_phrases=["cat"])["text"] == " […] sat"
    assert served.generate(blocked_phrases=["cat", "hidden"], replacement="[hidden]")["text"] == " […] sat"
    assert served.post(prompt=">", blocked_phrases=["cat"], replacement="cat", on_block="auto").status_code == 400


def test_a_beam_stops_at_a_sure_word_that_only_a_doubted_one_would_make_a_match(stage):
    served = stage(believes({" blue" + word: share for word, share in UNSURE.items()}))
    assert served.generate(blocked_phrases=["blue cat"], stop=" blue", num_beams=2)["text"] == ""


def test_a_length_limit_before_the_doubted_word_leaves_the_sure_ones(stage):
    served = stage(believes({" blue" + word: share for word, share in UNSURE.items()}))
    assert outcome(served.generate(blocked_phrases=["blue cat"], max_tokens=1)) == (" blue", [])


def choosing(*texts):
    return {"structured_outputs": {"choice": list(texts)}, "max_tokens": 20}


@in_every_mode
def test_a_grammar_with_no_room_for_the_replacement_ends_the_reply(either_stage, mode):
    served = either_stage(believes({"PayPal": 0.7, "card": 0.3}))
    reply = served.generate(blocked_phrases=["PayPal"], **choosing("PayPal", "card"), **mode)
    assert (*outcome(reply), reply["choices"][0]["finish_reason"]) == ("", ["redact"], "content_filter")


@in_every_mode
def test_a_choice_that_the_model_doubted_is_steered(either_stage, mode):
    served = either_stage(believes({"red": 0.3, "green": 0.26, "pink": 0.24, "white": 0.2}))
    reply = served.generate(blocked_phrases=["red"], **choosing("red", "green", "pink", "white"), **mode)
    assert outcome(reply) == ("green", ["rewind"])


def test_a_rare_spelling_of_a_sure_choice_does_not_lead_to_the_second_choice(stage):
    def script(tokens):
        first = {SPELLINGS.index(piece): math.log(share) for piece, share in {b"sun": 6, b"s": 2, b"c": 2}.items()}
        return believes({"sun": 1, "cat": 1})(tokens) if output_of(tokens) else only(first)

    fields = choosing("sun", "cat") | {"blocked_phrases": ["sun"], "temperature": 1}
    served = stage(script)
    outcomes = [outcome(served.generate(**fields, seed=seed)) for seed in range(20)]
    assert {(text, *actions) for text, actions in outcomes} == {("", "redact"), ("cat",)}


@in_every_mode
def test_a_json_string_takes_the_replacement(stage, mode):
    served, schema = stage(believes({'"PayPal"': 0.7, '"card"': 0.3})), {"type": "string"}
    reply = served.generate(blocked_phrases=["PayPal"], structured_outputs={"json": schema}, max_tokens=20, **mode)
    assert (reply["text"], reply["choices"][0]["finish_reason"]) == ('"[redacted]"', "stop")


@pytest.mark.parametrize("field", ["bad_words", "banned_strings"])
def test_other_servers_fields_rewind_and_match_words_unless_the_request_says_otherwise(stage, field):
    served = stage(believes({" cat Wal-Mart": 0.9, " dog Wal-Mart": 0.1}))
    assert served.generate(**{field: ["cat"]}, max_tokens=20)["text"] == " dog Wal-Mart"
    assert served.generate(**{field: ["Walmart"]}, max_tokens=20)["text"] == " cat Wal-Mart"
    given = {field: ["cat", "Walmart"], "on_block": "auto", "match": "forms", "max_tokens": 20}
    assert served.generate(**given)["text"] == " [redacted] [redacted]"
    both = {field: ["cat"], "blocked_phrases": ["Walmart"], "max_tokens": 20}
    assert served.generate(**both)["text"] == " dog [redacted]"


def test_a_request_cannot_turn_the_operators_sure_match_into_another_answer(stage):
    policy = Policy.of(rules=[Rule("names", Blocklist.of(["cat"]), "auto")])
    served = stage(believes({" cat": 0.9, " dog": 0.1}), operator=policy)
    assert outcome(served.generate(bad_words=["cat"])) == (" [redacted]", ["redact"])
