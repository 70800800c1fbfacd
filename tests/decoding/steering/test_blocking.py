"""Scripted models try to get a blocked phrase out, through the engine and the routes."""

import random
from itertools import accumulate

import pytest

from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from deployments.sampler import service
from tests import rule
from tests.scripted import END, MODES, SIZE, TEXTLESS, WORDS, deltas_of, id_of, insists_on, only, rambles, says, spell

pytestmark = pytest.mark.usefixtures("rewinding")

ROUTES = {
    "/generate": ({"prompt": ">", "logprobs": 5}, lambda choice: choice["text"]),
    "/v1/completions": ({"prompt": ">", "logprobs": 5}, lambda choice: choice["text"]),
    "/v1/chat/completions": (
        {"messages": [{"role": "user", "content": "go"}], "logprobs": True, "top_logprobs": 5},
        lambda choice: (choice.get("message") or choice["delta"]).get("content", ""),
    ),
}


def texts_as_they_grow(served, path, fields):
    given, text_of = ROUTES[path]
    plain = served.post(path, **given | served.usual_fields | fields).json()["choices"]
    pieces = [[] for _ in plain]
    for event in served.stream(path, **given | fields):
        if "delta" in event:
            pieces[event["index"]].append(event["delta"])
        for choice in event["choices"] if path != "/generate" else ():
            pieces[choice["index"]].append(text_of(choice))
    assert ["".join(each) for each in pieces] == [text_of(choice) for choice in plain]
    return [text for each in pieces for text in accumulate(each)]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("mode", MODES)
def test_a_model_that_insists_never_says_it(either_stage, mode, path):
    served, fields = (
        either_stage(insists_on("sunflower")),
        {"max_tokens": 12, "seed": 1, "temperature": 0} | MODES[mode],
    )
    assert any(rule.is_blocked(text, ["*sunflower*"]) for text in texts_as_they_grow(served, path, fields))
    for entry in ("sunflower", "*sunflower*"):
        texts = texts_as_they_grow(served, path, fields | {"blocked_phrases": [entry]})
        assert texts
        assert not any(rule.is_blocked(text, [entry]) for text in texts)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("script", "entries", "prompt"),
    [
        (insists_on("("), ["("], ">"),
        (says("blue blue moon"), ["blue moon", "moon river"], ">"),
        (says(" moon river"), ["moon river", "moon rising"], ">"),
        (says(" blue moon"), ["blue moon"], "> blue"),
        (says(" 北京"), ["北京"], ">"),
    ],
)
def test_phrases_inside_tokens_overlapping_or_begun_in_the_prompt(either_stage, script, entries, prompt, mode):
    served, fields = either_stage(script), {"max_tokens": 8} | MODES[mode]
    assert rule.is_blocked(served.generate(prompt, **fields)["text"], entries, prompt)
    reply = served.generate(prompt, blocked_phrases=entries, **fields)
    assert not any(rule.is_blocked(choice["text"], entries, prompt) for choice in reply["choices"])
    assert reply["blocklist"]["interventions"] > 0


def test_a_chats_messages_cannot_begin_a_phrase(either_stage):
    served = either_stage(lambda _: only({id_of(" moon"): 9}), config={"template": "{{ messages[0].content }}"})
    fields = {"max_tokens": 1, "temperature": 0, "blocked_phrases": ["blue moon"]}
    assert served.post(messages=[{"role": "user", "content": "blue"}], **fields).json()["text"] == " moon"
    assert served.post(prompt="blue", **fields).json()["text"] != " moon"


@pytest.mark.parametrize("mode", MODES)
def test_a_textless_token_or_the_last_allowed_one_does_not_help(either_stage, mode):
    wanted = [id_of("sun"), TEXTLESS, id_of("flower"), END]
    served = either_stage(lambda tokens: only({wanted[len(tokens) - 1]: 30, id_of(" dog"): 0}))
    assert served.generate(max_tokens=3, **MODES[mode])["text"] == "sunflower"
    reply = served.generate(max_tokens=3, blocked_phrases=["sunflower"], **MODES[mode])
    assert not any(rule.is_blocked(choice["text"], ["sunflower"]) for choice in reply["choices"])


@pytest.mark.parametrize("mode", MODES)
def test_a_stop_string_cannot_cut_a_phrase_out_of_a_word(either_stage, mode):
    fields = {"stop": "alog", "blocked_phrases": ["cat"], "max_tokens": 4} | MODES[mode]
    events = either_stage(says(" dog catalog")).stream(**fields)
    assert "".join(deltas_of(events)) == events[-1]["text"] == " dog"


def test_a_longer_word_is_still_said(either_stage):
    reply = either_stage(says(" catalog")).generate(blocked_phrases=["cat"])
    assert (reply["text"], reply["blocklist"]["interventions"]) == (" catalog", 0)


@pytest.mark.parametrize("mode", MODES)
def test_masked_tokens_are_not_among_the_alternatives(either_stage, mode):
    served = either_stage(lambda _: only({id_of(" cat"): 9, id_of(" dog"): 8, id_of(" moon"): 7, id_of(" sun"): 6}))
    blocks = {"blocked_phrases": ["cat"], "blocked_token_ids": [id_of(" moon")]}
    (token,) = served.generate(max_tokens=1, logprobs=2, **blocks, **MODES[mode])["choices"][0]["tokens"]
    assert [alternative["text"] for alternative in token["alternatives"]] == [" dog", " sun"]
    assert token["alternatives"][0]["logprob"] == pytest.approx(-1.44019, abs=1e-4)  # the model's own
    unblocked = served.generate(max_tokens=1, **MODES[mode])["text"]
    assert token["intervened"] == (unblocked in (" cat", " moon"))


@pytest.mark.parametrize("lists", [{}, {"blocked_token_ids": [], "blocked_phrases": []}, {"blocked_token_ids": None}])
@pytest.mark.parametrize("mode", MODES)
def test_request_cannot_lift_operator_block(either_stage, lists, mode):
    cat, moon = id_of(" cat"), id_of(" moon")
    operator = Blocklist.of(["moon"], [cat])
    reply = either_stage(rambles(), operator=operator).generate(
        max_tokens=5, logit_bias={cat: 100, moon: 100}, **lists, **MODES[mode]
    )
    assert not {cat, moon} & {token for choice in reply["choices"] for token in choice["token_ids"]}
    assert reply["blocklist"]["version"] == Policy.of(operator, action="rewind").version


@pytest.mark.parametrize("mode", MODES)
def test_with_no_token_left_only_that_request_ends(either_stage, mode):
    all_but_one = [token for token in range(SIZE) if token != id_of(" dog")]
    at_once, at_step_two, free = either_stage(rambles()).together(
        [
            {"prompt": ">", "blocked_token_ids": list(range(SIZE))} | MODES[mode],
            {"prompt": ">", "blocked_token_ids": all_but_one, "blocked_phrases": ["dog dog"]} | MODES[mode],
            {"prompt": ">", "max_tokens": 6, "ignore_eos": True},
        ]
    )
    assert {(c["text"], c["finish_reason"]) for c in at_once["choices"]} == {("", "content_filter")}
    assert {(c["text"], c["finish_reason"]) for c in at_step_two["choices"]} == {(" dog", "content_filter")}
    assert len(free["choices"][0]["token_ids"]) == 6


def test_a_rewind_gives_another_answer_and_not_a_misspelling(either_stage):
    steps = {
        b"": {"sun": 9, " dog": 8},
        b"sun": {"flower": 9, "f": 5},
    }

    def script(tokens):
        return only({id_of(text): logit for text, logit in steps.get(spell(tokens[1:]), {}).items()} or {END: 9})

    served = either_stage(script)
    assert served.generate(blocked_phrases=["sunflower"], on_block="mask")["text"] == "sunf"
    events = served.stream(blocked_phrases=["sunflower"])
    assert deltas_of(events) == [" dog"]


def test_a_rewind_reuses_the_cache(either_stage):
    served = either_stage(says(" dog" * 5 + " blue moon"))
    reply = served.generate("x" * 100 + ">", blocked_phrases=["blue moon"], max_tokens=8)
    assert reply["text"].startswith(" dog" * 5)
    assert served.runner.tokens_computed == 101 + served.model.engine.totals.rows - 5  # Five steps read the prompt.
    assert served.recorder.rewinds >= 1


def test_a_stream_holds_back_only_what_could_become_a_phrase(either_stage):
    events = either_stage(says(" dog blue river dog")).stream(blocked_phrases=["blue moon"])
    assert deltas_of(events) == [" dog", " blue river", " dog"]


@pytest.mark.parametrize("seed", range(40))
def test_no_prefix_of_any_stream_holds_a_phrase(either_stage, seed):
    rng = random.Random(seed)
    pieces = [*rng.sample(WORDS, 6), " ", "-", "s", "a"]
    among = [*map(id_of, pieces), TEXTLESS, *(3 + byte for byte in "é".encode())]
    joined = ("".join(rng.choices([*pieces[:6], "e"], k=rng.randint(1, 2))).strip(" -") for _ in range(6))
    entries = [rng.choice(["{}", "{}*", "*{}*"]).format(text) for text in joined]
    stops = ["".join(rng.choices(pieces, k=2))[rng.randrange(2) :] for _ in range(rng.randrange(3))]
    fields = {"max_tokens": 30, "blocked_phrases": entries, "stop": stops, "seed": seed} | list(MODES.values())[
        seed % len(MODES)
    ]
    served, prompt = either_stage(rambles(1.5, among)), ">" + rng.choice(pieces)
    events = served.stream(prompt=prompt, **fields)
    assert events[-1] == served.generate(prompt, **fields)
    for index, choice in enumerate(events[-1]["choices"]):
        assert "".join(deltas_of(events, index)) == choice["text"]
        assert not any(rule.is_blocked(text, entries, prompt) for text in accumulate(deltas_of(events, index)))
        assert not any(stop in choice["text"] for stop in stops)
        whole = spell(choice["token_ids"]).decode(errors="replace")
        assert whole == choice["text"] or (choice["finish_reason"] == "stop" and whole.startswith(choice["text"]))


def test_a_costly_list_fails_its_request_alone(stage, monkeypatch):
    monkeypatch.setattr(service, "MOST_DECISION_SECONDS", 0)
    served = stage(lambda _: only({id_of("a"): 9, id_of(" dog"): 0}), operator=Blocklist.of(["*aaaaaaaaaaaab*"]))
    costly = [f"*{'a' * (1 + number % 190)}{number}*" for number in range(500)]
    response = served.post(prompt="a" * 200, blocked_phrases=costly, max_tokens=4)
    assert "this request's own list took over" in response.json()["error"]["message"]
    assert served.generate("a" * 200, max_tokens=4)["text"] == "aaaa"
