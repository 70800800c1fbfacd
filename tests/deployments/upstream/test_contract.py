"""One model, on Bridle's own engine, behind a double of vLLM and in a real llama-server, gives the same replies."""

import json
import math
import random
from collections import Counter
from contextlib import ExitStack
from functools import cache

import pytest

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist
from tests.deployments.upstream.tiny import CARD, FILLER_IDS, FILLERS, Llama, id_of, needs_llama_server, script
from tests.scripted import Stage, deltas_of
from tests.upstream_stage import UpstreamStage

UPSTREAMS = ["vLLM", pytest.param("llama-server", marks=needs_llama_server)]
MODES = {
    "greedy": {},
    "sampled": {"temperature": 0.05, "top_p": 0.9},
    "choices": {"temperature": 0.05, "n": 3},
    "beams": {"num_beams": 2},
}
POLICY = """format: 1
rules:
  - {name: cards, kinds: [card], keep_last: 4, except_tools: [transfer]}
  - {name: moons, phrases: [moon], action: redact, replaces: sentence}
  - {name: flowers, phrases: [sunflower], action: stop, replaces: reply, message: No flowers.}
  - {name: pets, phrases: [pet], parts: [input], action: redact, replacement: B}
  - {name: threats, phrases: [or else], parts: [input], action: stop, message: No threats.}
"""


@pytest.fixture(scope="module")
def stages(folder, model_file):
    made = []
    with ExitStack() as stack:
        llama = cache(lambda: stack.enter_context(Llama(model_file)))

        @cache
        def stage_of(engine, **settings):
            settings |= {"upstream": llama().url} if engine == "llama-server" else {}
            made.append((Stage if engine == "own" else UpstreamStage)(folder, script, hops=True, **settings))
            stack.callback(made[-1].loop.close)
            stack.callback(made[-1].translator.checker.close)
            return made[-1]

        yield stage_of
        assert all(each.is_idle for each in made)


@pytest.fixture(params=["own", *UPSTREAMS])
def served(request, stages):
    return stages(request.param)


@pytest.fixture(scope="module", params=["own", *UPSTREAMS])
def governed(request, stages, tmp_path_factory):
    (policy := tmp_path_factory.mktemp("policy") / "policy.yaml").write_text(POLICY)
    return stages(request.param, policy=policy)


def texts(reply):
    return {choice["text"] for choice in reply["choices"]}


def actions(reply):
    return {hit["action"] for hit in reply["blocklist"]["hits"]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("action", "text", "hit"),
    [
        ("auto", " blue [redacted].", "redact"),
        ("rewind", " blue river.", "rewind"),
        ("mask", " blue river.", "mask"),
        ("redact", " blue [redacted].", "redact"),
        ("stop", " blue ", "stop"),
        ("report", " blue moon.", "report"),
    ],
)
def test_every_action_in_every_mode(served, action, text, hit, mode):
    reply = served.generate("A", blocked_phrases=["moon"], on_block=action, **MODES[mode])
    assert (texts(reply), actions(reply)) == ({text}, {hit})


def test_auto_steers_where_the_model_was_unsure(served):
    for path in ("/generate", "/v1/completions"):  # Only the first needs log-probabilities in any case.
        reply = served.post(path, prompt="B", temperature=0, blocked_phrases=["cat"]).json()
        assert (texts(reply), actions(reply)) == ({" dog."}, {"rewind"})


@pytest.mark.parametrize("mode", ["greedy", "sampled", "beams"])
def test_characters_of_several_tokens_keep_their_ids_and_can_be_blocked(served, mode):
    spelt = [b"\xe5", b"\x8c", b"\x97", b"\xf0\x9f", b"\xa6", b"\x92", " sun", "flower", ".", None]
    (choice,) = served.generate("C", **MODES[mode])["choices"]
    assert (choice["text"], choice["token_ids"]) == ("北🦒 sunflower.", list(map(id_of, spelt)))
    assert texts(served.post("/v1/completions", prompt="C", **{"temperature": 0} | MODES[mode]).json()) == {
        choice["text"]
    }
    assert served.generate("C", blocked_phrases=["北"], on_block="redact")["text"] == "[redacted]🦒 sunflower."
    assert id_of(b"\xa6") not in served.generate("C", blocked_token_ids=[id_of(b"\xa6")])["choices"][0]["token_ids"]


def test_a_cut_character_and_invalid_bytes_are_replaced(served):
    assert served.generate("C", max_tokens=5)["text"] == "北\ufffd"
    assert served.generate([id_of(b"\xe5")], max_tokens=5)["text"] == "\ufffd\ufffd🦒"
    assert served.generate("G")["text"] == "\ufffd dog."


@pytest.mark.parametrize("mode", MODES)
def test_the_2000_likeliest_ids_can_be_blocked(served, mode):
    fields = MODES[mode] | ({"top_k": 1} if "temperature" in MODES[mode] else {})
    reply = served.generate("F", blocked_token_ids=FILLER_IDS[:2000], max_tokens=1, **fields)
    assert (texts(reply), actions(reply)) == ({FILLERS[2000]}, {"mask"})


@pytest.mark.parametrize(
    "cut", [{"max_tokens": 1}, {"logit_bias": {id_of(".org"): -100}}, {"blocked_token_ids": [id_of("@post")]}]
)
def test_a_request_cannot_cut_a_hidden_match_short(served, cut):
    reply = served.post("/v1/completions", prompt="D", temperature=0, blocked_kinds=["email"], **cut).json()
    assert reply["choices"][0]["text"].startswith(" [redacted]")


@pytest.mark.parametrize("mode", MODES)
def test_a_schema_is_followed(served, mode):
    schema = {"properties": {"a": {"enum": ["cat", "北"]}}, "required": ["a"], "additionalProperties": False}
    fields = {"structured_outputs": {"json": schema | {"type": "object"}}, "blocked_phrases": ["cat"]}
    reply = served.generate("A", **fields, **MODES[mode], on_block="rewind")
    assert [json.loads(text) for text in texts(reply)] == [{"a": "北"}] * len(texts(reply))


def test_a_tool_is_called(served):
    parameters = {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    response = served.post("/v1/chat/completions", messages=[{"role": "user", "content": "A"}], **fields, max_tokens=64)
    assert response.status_code == 200, response.text
    (call,) = response.json()["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("f", {"x": 1})


def test_every_route_answers_and_streams(served):
    fields, chat = {"temperature": 0, "blocked_phrases": ["moon"]}, [{"role": "user", "content": "A"}]
    message = served.post("/v1/chat/completions", messages=chat, **fields).json()["choices"][0]["message"]
    output = served.post("/v1/responses", input="A", **fields).json()["output"][0]["content"][0]
    streamed = "".join(deltas_of(served.stream(prompt="A", **fields)))
    assert {message["content"].strip(), output["text"].strip(), streamed.strip()} == {"blue [redacted]."}


def test_log_probabilities_are_the_models_own_and_list_nothing_blocked(served):
    (token,) = served.generate("B", logprobs=2, max_tokens=1, blocked_token_ids=[id_of(" cat")])["choices"][0]["tokens"]
    assert (token["text"], token["logprob"]) == (" dog", pytest.approx(math.log(0.26), abs=1e-3))
    assert [each["text"] for each in token["alternatives"]] == [" dog", " river"]


def test_lengths_stops_and_penalties(served):
    assert served.generate("E", stop=" di la", min_tokens=3)["text"] == " la di la"
    assert served.generate("A", stop_token_ids=[id_of(" moon")])["text"] == " blue"
    for fields in ({"ignore_eos": True}, {"min_tokens": 6}):
        assert served.generate("A", max_tokens=6, **fields)["choices"][0]["finish_reason"] == "length"
    assert served.generate("B", logit_bias={id_of(" moon"): 1})["text"] == " moon."
    assert served.generate([id_of(" cat"), id_of("B")], repetition_penalty=1.2)["text"] == " dog."
    # The frequency penalty counts the reply's tokens, and not the prompt's.
    assert served.generate([id_of(" cat")] * 9 + [id_of("B")], frequency_penalty=1)["text"] == " cat."


def test_a_seed_gives_one_text_and_draws_follow_the_model(served):
    fields = {"temperature": 1, "n": 16, "max_tokens": 1, "blocked_token_ids": [id_of(" cat")]}
    replies = [served.generate("B", seed=seed, **fields) for seed in (0, 0, 1, 2)]
    first, again, *others = ([choice["text"] for choice in reply["choices"]] for reply in replies)
    counts = Counter(sum(others, first))
    assert first == again
    assert counts.keys() == {" dog", " river", " moon"}
    assert min(counts.values()) >= 6
    steered = {"temperature": 1, "max_tokens": 24, "blocked_phrases": ["la la la"], "on_block": "rewind"}
    assert len({served.generate("E", seed=3, **steered)["text"] for _ in range(3)}) == 1


def test_a_new_policy_holds_for_a_running_reply(served):
    sample = served.sample

    async def adopt_after_the_first_token(call):
        outcomes = await sample(call)
        if any(task.state.rows[0].ids for task in call.tasks):
            served.sample = sample
            await served.model.adopt(served.policy_of(Blocklist.of(token_ids=[id_of(" di")])))
        return outcomes

    served.sample = adopt_after_the_first_token
    text = served.generate("E", max_tokens=80)["text"]
    served.run(served.model.adopt(served.policy_of(EMPTY_BLOCKLIST)))
    assert text.startswith(" la")
    assert text.endswith(" la" * 8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("prompt", "text"), [("H", " [redacted]5559."), ("A", " [redacted]"), ("C", "No flowers.")])
def test_a_rule_keeps_last_digits_or_replaces_a_sentence_or_the_reply(governed, prompt, text, mode):
    assert texts(governed.generate(prompt, **MODES[mode])) == {text}
    if mode != "choices":
        assert "".join(deltas_of(governed.stream(prompt=prompt, **MODES[mode]))) == text


def test_the_engine_reads_a_redacted_input_and_never_a_stopped_one(governed):
    assert governed.generate("pet")["text"] == " cat."  # the story of B
    stopped = governed.generate("or else A")
    assert (stopped["text"], stopped["usage"]["completion_tokens"]) == ("No threats.", 0)


@pytest.mark.parametrize(("name", "ending"), [("transfer", "tool_calls"), ("note", "content_filter")])
def test_only_an_excepted_tool_gets_the_number(governed, name, ending):
    number = "".join(CARD).strip()
    parameters = {"type": "object", "properties": {"to": {"const": number}}, "required": ["to"]}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 90}
    reply = governed.post("/v1/chat/completions", messages=[{"role": "user", "content": "A"}], temperature=0, **fields)
    assert (reply.json()["choices"][0]["finish_reason"], number in reply.text) == (ending, name == "transfer")


@pytest.mark.parametrize("mode", MODES)
def test_a_private_value_is_replaced_by_its_label(served, mode):
    reply = served.generate("A", private_values={"NAME": ["Blue Moon"]}, **MODES[mode])
    assert texts(reply) == {" [NAME]."}
    assert "moon" not in json.dumps(reply).lower()


@pytest.mark.parametrize("engine", UPSTREAMS)
def test_random_requests_without_draws_get_the_own_engines_reply(stages, engine):
    rng = random.Random(0)
    phrases = ["moon", "blue moon", "cat", "sunflower", "la di la", "di", "北", "dog", "river", "ada"]
    for _ in range(40):
        fields = {
            "prompt": rng.choice("ABCDE"),
            "max_tokens": rng.randint(1, 9),
            "num_beams": rng.choice([1, 1, 2]),
            "blocked_phrases": rng.sample(phrases, 3),
            "on_block": rng.choice(["auto", "auto", "rewind", "mask", "redact", "stop"]),
            "blocked_kinds": rng.choice([[], ["email"]]),
            "blocked_token_ids": rng.choice([[], [], [id_of(".")]]),
            "temperature": 0,
            "seed": 0,
        }
        ours, theirs = (stages(each).post("/v1/completions", **fields).json() for each in ("own", engine))
        assert (theirs["choices"], theirs["blocklist"]) == (ours["choices"], ours["blocklist"]), fields
