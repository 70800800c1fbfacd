"""Rules on `input`."""

import json

import pytest

from decoding.guard import inputs
from deployments.cli.main import main
from tests.deployments.policy.assistant import CARD, HERMES, TOOLS, assistant, earlier_call, user
from tests.dialects import Family, ask, named_events
from tests.scripted import read_events

RULES = [
    "name: cards, kinds: [card], parts: [input], except_tools: [transfer]",
    "name: threats, phrases: [or else], parts: [input], action: stop, message: No threats.",
    "name: rivals, phrases: [Globex], parts: [input]",
    "name: moods, phrases: [angry], parts: [input], action: report",
]


@pytest.fixture
def model(stage, tmp_path):
    return assistant(stage, tmp_path, RULES).says("Globex is fine")


def test_the_model_reads_every_message_but_the_systems_redacted_and_its_reply_is_left_alone(model):
    messages = [
        {"role": "system", "content": "Globex 1"},
        {"role": "developer", "content": "Globex 2"},
        {"role": "user", "content": [{"type": "text", "text": "angry at **Glo**bex 3"}]},
        {"role": "assistant", "content": "Globex 4", "reasoning_content": "Globex 5"},
        *earlier_call("open_ticket", "Globex 7", note="Globex 6"),
    ]
    assert ask(model, messages=messages, tools=TOOLS)[1] == "Globex is fine"
    assert all(f"Globex {at}" in model.prompt for at in (1, 2))
    assert all(f"[redacted] {at}" in model.prompt for at in (3, 4, 5, 6, 7))
    assert [(hit["message"], hit["action"], hit["part"]) for hit in model.hits[:2]] == [
        (2, "report", "input"),
        (2, "redact", "input"),
    ]


def test_an_excepted_tools_earlier_call_stays_whole(model):
    messages = [user("hi"), *earlier_call("transfer", "ok", to=CARD), *earlier_call("open_ticket", "ok", note=CARD)]
    prompt = model.reads(messages=messages, tools=TOOLS)
    assert f'"to": "{CARD}"' in prompt
    assert '"note": "[redacted]"' in prompt


def test_a_match_in_a_tools_json_result_is_found_behind_its_escapes(model):
    result = json.dumps({"note": "see\nGlobex", "card": CARD.replace(" ", "\u00a0")})
    prompt = model.reads(messages=[user("hi"), *earlier_call("open_ticket", result, note="x")], tools=TOOLS)
    assert ("Globex" in prompt, "1111" in prompt) == (False, False)


@pytest.mark.parametrize("last", [[user("Pay, or else")], [user("hi"), *earlier_call("transfer", "or else", to="x")]])
def test_a_stopped_turn_runs_no_model_and_does_not_wedge_the_next(model, last):
    assert ask(model, messages=last, tools=TOOLS) == ("", "No threats.", [], "content_filter")
    assert model.served.runner.tokens_computed == 0
    for answer in ([{"role": "assistant", "content": "No threats."}], []):
        assert ask(model, messages=[*last, *answer, user("Sorry")], tools=TOOLS)[1] == "Globex is fine"
        assert "or else" not in model.prompt


def test_each_prompt_of_a_completion_is_checked_by_itself(model):
    fields = {"prompt": ["or else", f"{CARD}<pad>"], "n": 2, "echo": True, "max_tokens": 20}
    choices = model.post("/v1/completions", **fields).json()["choices"]
    assert [(each["text"][:10], each["finish_reason"]) for each in choices] == [
        *[("No threats", "content_filter")] * 2,
        *[("[redacted]", "stop")] * 2,
    ]
    chunks = [each["choices"][0] for each in read_events(model.post("/v1/completions", **fields, stream=True).text)]
    streamed = ["".join(each["text"] for each in chunks if each["index"] == at) for at in range(4)]
    assert streamed == [each["text"] for each in choices]


@pytest.mark.parametrize("given", [{"prompt": "or else"}, {"messages": [user("or else")], "num_beams": 2}])
def test_generate(model, given):
    reply = model.post("/generate", **given).json()
    assert (reply["text"], reply["choices"][0]["finish_reason"]) == ("No threats.", "content_filter")
    assert reply["blocklist"]["interventions"] == len(reply["blocklist"]["hits"]) == 1


def test_responses(model):
    fields = {"input": "or else", "instructions": "Globex"}
    reply = model.served.post("/v1/responses", **fields).json()
    assert (reply["output"][0]["content"][0]["text"], reply["status"]) == ("No threats.", "incomplete")
    events = named_events(model.served.post("/v1/responses", **fields, stream=True).text)
    assert [event["delta"] for event in events if "delta" in event] == ["No threats."]


@pytest.mark.parametrize("route", ["/generate", "/v1/completions"])
def test_token_ids_are_refused_only_where_a_rule_reads_the_input(stage, tmp_path, model, route):
    refused = model.post(route, prompt=[5, 6])
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "prompt")
    assert assistant(stage, tmp_path, ["name: a, kinds: [card]"]).post(route, prompt=[5, 6]).status_code == 200


def test_a_later_turn_searches_only_its_new_text(model, monkeypatch):
    searched, guarded = [], inputs.guarded
    monkeypatch.setattr(inputs, "guarded", lambda guard, text: searched.append(text) or guarded(guard, text))
    model.reads(messages=[user("Globex")])
    model.reads(messages=[user("Globex"), {"role": "assistant", "content": "two"}, user("three")])
    assert searched == ["Globex", "two", "three"]


@pytest.mark.parametrize("depth", [2, 3])
def test_a_match_is_found_in_json_within_json(model, depth):
    result = f"see\nGlobex\t{CARD}"
    for _ in range(depth):
        result = json.dumps({"body": result})
    prompt = model.reads(messages=[user("hi"), *earlier_call("open_ticket", result, note="x")], tools=TOOLS)
    assert ("Globex" in prompt, "1111" in prompt, prompt.count("[redacted]")) == (False, False, 2)


def test_a_hit_in_the_history_is_listed_again_and_counted_once(stage, tmp_path, capsys):
    model, messages = assistant(stage, tmp_path, RULES, audit_log=tmp_path / "log").says("Fine"), [user("Globex")]
    for _ in range(3):
        assert len(model.post(messages=messages).json()["blocklist"]["hits"]) == 1
        messages += [{"role": "assistant", "content": "Fine"}, user("Go on")]
    assert [json.loads(line).get("repeated") for line in (tmp_path / "log").read_text().splitlines()] == [
        None,
        True,
        True,
    ]
    main(["audit", str(tmp_path / "log"), "--json"])
    assert json.loads(capsys.readouterr().out)["hits"] == len(model.served.recorder.hits) == 1


def test_a_rule_on_input_does_not_block_the_message_that_the_user_reads(stage, tmp_path):
    model = assistant(stage, tmp_path, [RULES[1], "name: a, phrases: [threats], parts: [input]"])
    assert ask(model, messages=[user("or else")])[1] == "No threats."


def test_a_text_that_is_too_long_is_refused_unread(model, monkeypatch):
    monkeypatch.setattr(inputs, "guarded", lambda *_: pytest.fail("it was searched"))
    assert model.post(messages=[user("Globex " * 100_000)]).json()["error"]["param"] == "messages"
    assert model.post("/generate", prompt="Globex " * 100_000).json()["error"]["param"] == "prompt"


def test_the_text_in_a_templates_variables_is_input_too(stage, tmp_path):
    model = assistant(stage, tmp_path, RULES, Family("{{ documents | tojson }}" + HERMES.template))
    prompt = model.reads(chat_template_kwargs={"documents": [{"Globex": f"Pay {CARD}", "page": 2}]})
    assert prompt.startswith('[{"[redacted]": "Pay [redacted]", "page": 2}]')
