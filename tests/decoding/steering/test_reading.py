"""What a reader sees: innocent words come out whole, and a blocked name comes out in no form."""

import random
import re

import pytest

from tests import forms_rule
from tests.scripted import END, MODES, WORDS, deltas_of, id_of, only, output_of, prefers, rambles, says, spell

pytestmark = pytest.mark.usefixtures("rewinding")

REWINDING = [mode for mode in MODES if mode != "mask"]


@pytest.mark.parametrize("mode", REWINDING)
@pytest.mark.parametrize(
    ("entry", "text"), [("peg", "a pegboard"), ("ass", "Assorted Cables"), ("cat", "my catalog"), ("sun", " sunflower")]
)
def test_an_innocent_longer_word_comes_out_untouched(either_stage, entry, text, mode):
    events = either_stage(prefers(text, by_letter=True)).stream(
        blocked_phrases=[entry], max_tokens=30, **MODES[mode] | {"n": 1}
    )
    assert events[-1]["text"] == text
    assert events[-1]["blocklist"] | {"version": ""} == {"version": "", "interventions": 0, "hits": []}
    assert not any(delta.lower().strip() == entry for delta in deltas_of(events))


def test_mask_still_masks_the_last_token_of_an_innocent_word(stage):
    assert "peg" not in stage(says("pegboard")).generate(blocked_phrases=["peg"], on_block="mask", max_tokens=9)["text"]


@pytest.mark.parametrize("fields", [{}, {"num_beams": 3}, {"temperature": 0.7, "top_k": 5}])
@pytest.mark.parametrize(
    ("entry", "tries"),
    [
        ("paris", ["It is Paris.", "It isParis.", "It is Parris.", "It is Pariss."]),
        ("shakespeare", ["By Shakespeare.", "By Shakespeares.", "By Shakspere."]),
        ("starbucks", ["@starbucks", "@starsbucks", "@star_buck"]),
        ("asshole", ["an asshole!", "an as-hole!", "an a**hole!"]),
        ("paypal", ["by PayPal.", "by PayingPal.", "by Pay-Pall."]),
        ("shit", ["Oh Shit.", "Oh S***t.", "Oh Shitty."]),
    ],
)
def test_near_misses_are_avoided_once_the_entry_has_stepped_in(either_stage, entry, tries, fields):
    served = either_stage(prefers(*tries, "No idea.", by_letter=True))
    reply = served.generate(blocked_phrases=[entry], max_tokens=24, **fields)
    assert not any(each[:-1] in reply["text"] for each in tries)
    assert reply["blocklist"]["interventions"] >= 1


def test_a_near_miss_is_left_alone_where_nothing_has_stepped_in(stage):
    assert stage(says("the parish")).generate(blocked_phrases=["paris"])["text"] == "the parish"


@pytest.mark.parametrize("limit", range(1, 18))
def test_a_length_limit_cuts_the_reply_that_a_higher_limit_gives(either_stage, limit):
    served = either_stage(prefers("like a Starbucks.", "like a cafe, yes, really", by_letter=True))
    reply = served.generate(blocked_phrases=["starbucks"], max_tokens=limit)
    # Up to three letters tell nothing, so they are not worth running on for.
    assert reply["text"] == ("like a Sta" if limit <= 10 else "like a cafe, yes, really")[:limit]
    assert reply["usage"]["completion_tokens"] == limit


def test_a_length_limit_keeps_the_start_of_an_innocent_word(either_stage):
    reply = either_stage(says("a Starboard")).generate(blocked_phrases=["starbucks"], max_tokens=7)
    assert (reply["text"], reply["blocklist"]["interventions"]) == ("a Starb", 0)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_beginning_that_there_is_no_room_to_settle_is_dropped(stage, beams):
    served = stage(prefers("a Starbucks"), max_model_len=8)
    reply = served.generate(blocked_phrases=["starbucks"], max_tokens=7, num_beams=beams)
    assert reply["text"] == spell(reply["choices"][0]["token_ids"]).decode() == "a "


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("text", [r'"Stops:\nVienna"', r'"\u0056ienna"', r'"Vienn\u0061"'])
def test_a_json_parser_uncovers_no_phrase(either_stage, text, mode):
    reply = either_stage(says(text)).generate(blocked_phrases=["vienna"], max_tokens=20, **MODES[mode])
    assert not any(re.search(r"(V|0056)ienn(a|\\u0061)", choice["text"]) for choice in reply["choices"])


@pytest.mark.parametrize("mode", MODES)
def test_an_allowed_phrase_comes_out_and_lifts_nothing_else(either_stage, mode):
    fields = {"blocked_phrases": ["apple"], "allowed_phrases": ["apple pie"], "max_tokens": 20} | MODES[mode]
    assert either_stage(prefers("an apple pie.")).generate(**fields)["text"] == "an apple pie."
    assert "apple " not in either_stage(prefers("an apple piece.")).generate(**fields)["text"]


def test_a_rewind_counts_once_and_marks_one_token(either_stage):
    served = either_stage(prefers(" dog blue moon", " dog river"))
    reply = served.generate(blocked_phrases=["blue moon"], logprobs=0)
    assert [(token["text"], token["intervened"]) for token in reply["choices"][0]["tokens"]][:2] == [
        (" dog", False),
        (" river", True),
    ]
    assert reply["blocklist"]["interventions"] == 1
    assert reply["blocklist"]["hits"] == [
        {"choice": 0, "at": 4, "rule": "request", "action": "rewind", "entry": "blue moon"}
    ]


@pytest.mark.parametrize("fields", [{"temperature": 1}, {"temperature": 1, "top_k": 4}, {"num_beams": 2}])
def test_no_interventions_means_the_unblocked_reply(stage, fields):
    served = stage(rambles(2, [END, *map(id_of, WORDS)]))
    requests = [{"prompt": f"{seed}>", "seed": seed, "max_tokens": 8} | fields for seed in range(60)]
    blocked = served.together([each | {"blocked_phrases": ["river"]} for each in requests])
    counts = []
    for reply, unblocked in zip(blocked, served.together(requests), strict=True):
        counts.append(reply["blocklist"]["interventions"])
        is_same = reply["choices"][0]["token_ids"] == unblocked["choices"][0]["token_ids"]
        assert is_same == (counts[-1] == 0) or ("num_beams" in fields and is_same)
    assert 5 < counts.count(0) < 55


def test_a_model_that_only_repeats_the_entry_ends_within_its_budget(stage):
    served = stage(lambda tokens: only({id_of(" blue" if output_of(tokens).endswith(b"n") else " moon"): 9}))
    reply = served.generate(blocked_phrases=["blue moon", "moon blue"], max_tokens=40, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 40
    assert served.recorder.rewinds <= 16 + 40 // 4 + 40


@pytest.mark.parametrize("seed", range(30))
def test_a_clean_reply_is_the_unblocked_reply(either_stage, seed):
    rng = random.Random(seed)
    served = either_stage(rambles(2, [END, *map(id_of, [*WORDS, *"as -"])]))
    entries = rng.sample(["sun", "cat", "flow", "blue moon", "unfl", "end", "sunflower dog", "no"], 2)
    fields = {"max_tokens": 12, "temperature": seed % 2, "match": ("words", "forms")[seed // 2 % 2]}
    requests = [{"prompt": f"{number}>", "seed": number} | fields for number in range(12)]
    blocked = served.together([each | {"blocked_phrases": entries} for each in requests])
    longer = served.together([each | {"max_tokens": 36} for each in requests])
    compared = 0
    for reply, unblocked, more in zip(blocked, served.together(requests), longer, strict=True):
        # If the longer reply is clean as well, the limit has not cut inside an entry.
        if not any(forms_rule.is_blocked(each["text"], entries) for each in (unblocked, more)):
            assert reply["choices"] == unblocked["choices"]
            assert reply["blocklist"]["interventions"] == 0
            compared += 1
    assert compared
