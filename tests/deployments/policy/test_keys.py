"""Where a rule applies, how much it takes out, and where a `stop` rule's message goes."""

import pytest

from tests.deployments.policy.assistant import CARD, HERMES, MODES, TOOLS, assistant, called, user
from tests.dialects import FAMILIES, ask, named_events
from tests.scripted import deltas_of, read_events

STOP = "name: a, phrases: [gold], action: stop, message: No advice."
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


@pytest.mark.parametrize("action", ["redact", "auto", "report"])
@pytest.mark.parametrize("part", ["reasoning", "content", "arguments"])
def test_a_rule_holds_only_in_its_parts(stage, tmp_path, part, action):
    model = assistant(stage, tmp_path, [f"name: a, phrases: [gold], parts: [{part}], action: {action}"])
    model.says(HERMES.reply("a gold", "b gold", [called("transfer", to="c gold")]))
    reasoning, content, calls, _ = ask(model, tools=TOOLS)
    texts = {"reasoning": reasoning, "content": content, "arguments": calls[0][1]}
    assert [name for name, text in texts.items() if "gold" not in text] == [part] * (action != "report")
    assert [hit.get("part", "content") for hit in model.hits] == [part]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("action", ["rewind", "mask"])
def test_steering_leaves_an_excepted_tool_alone(stage, tmp_path, mode, action):
    model = assistant(stage, tmp_path, [f"name: a, phrases: [gold], except_tools: [transfer], action: {action}"])
    calls = [called("transfer", to="gold"), called("open_ticket", note="gold")]
    model.says(HERMES.calls(*calls), HERMES.calls(calls[0], called("open_ticket", note="iron")))
    made = ask(model, tools=TOOLS, **mode)[2]
    assert made[0] == calls[0]
    assert not any('"gold"' in arguments for _, arguments in made[1:])


@pytest.mark.parametrize("family", [name for name, each in FAMILIES.items() if name != "no tools"])
def test_except_tools_in_every_format(stage, tmp_path, family):
    model = assistant(stage, tmp_path, ["name: a, kinds: [card], except_tools: [transfer]"], FAMILIES[family])
    for name, key, shown in (("transfer", "to", CARD), ("open_ticket", "note", "[redacted]")):
        model.says(model.family.reply(calls=[called(name, **{key: CARD})]))
        assert ask(model, tools=TOOLS)[2] == [called(name, **{key: shown})]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("keys", "written", "read"),
    [
        ("action: redact, replaces: sentence", "Hi. Ask Dr. Li for gold, sir! Bye.", "Hi. [redacted] Bye."),
        ("action: redact, replaces: sentence", "- one\n- gold or gold\n- two", "- one\n[redacted]\n- two"),
        ("action: redact, replaces: reply", "Hi. Buy gold. Bye.", "[redacted]"),
        ("action: redact, replaces: reply", "Hi. Buy goldfish.", "Hi. Buy goldfish."),
        ("action: stop, replaces: sentence, message: No.", "Hi. Buy gold. Bye.", "Hi. No."),
        ("action: stop, replaces: reply, message: No.", "Hi. Buy gold. Bye.", "No."),
        ("action: stop, message: No.", "Hi. Buy gold.", "Hi. Buy \n\nNo."),
        ("action: stop, message: ' [cut]'", "Buy-gold.", "Buy- [cut]"),
        ("match_case: true", "Gold, GOLD, **go**lds, gold", "Gold, GOLD, **[redacted], [redacted]"),
        ("allow_patterns: ['gold \\d{2}\\b']", "gold 18, gold 185", "gold 18, [redacted] 185"),
    ],
)
def test_what_a_rule_takes_out(stage, tmp_path, mode, keys, written, read):
    model = assistant(stage, tmp_path, [f"name: a, phrases: [gold], {keys}"])
    assert ask(model.says(written), **mode)[1] == read


@pytest.mark.parametrize(
    ("replaces", "pieces"), [("sentence", ["One two. ", "Three four."]), ("reply", ["One two. Three four."])]
)
def test_a_stream_holds_back_what_the_rule_could_take_out(stage, tmp_path, replaces, pieces):
    model = assistant(stage, tmp_path, [f"{STOP}, replaces: {replaces}"]).says("One two. Three four.")
    events = read_events(model.post("/generate", messages=[user("hi")], stream=True).text)
    assert [each for each in deltas_of(events) if each] == pieces


def test_a_sentence_in_json_ends_with_its_string(stage, tmp_path):
    model = assistant(stage, tmp_path, ["name: a, phrases: [gold], replaces: sentence"])
    model.says(HERMES.calls(called("open_ticket", note='Hi. Buy "gold" now')))
    assert ask(model, tools=TOOLS)[2] == [called("open_ticket", note="Hi. [redacted]")]


def test_a_number_that_is_cut_short_keeps_no_digits(stage, tmp_path):
    model = assistant(stage, tmp_path, ["name: a, kinds: [card], keep_last: 4"]).says("5500 0055 5555 5559 ok")
    texts = {ask(model, max_tokens=count)[1] for count in range(1, 24)}
    assert "[redacted]5559 ok" in texts
    assert all("[redacted]5559 ok".startswith(text) for text in texts)


def test_allow_lifts_protected_text(stage, tmp_path):
    motto = "We put our customers first on every single day"
    model = assistant(stage, tmp_path, [f"name: a, protect: system, allow: [{motto}]"]).says(f"{motto}.")
    assert ask(model, messages=[{"role": "system", "content": f"Say: {motto}."}, user("hi")])[1] == f"{motto}."


@pytest.mark.parametrize("mode", MODES)
def test_a_call_that_a_rule_cuts_is_dropped_and_the_message_is_content(stage, tmp_path, mode):
    calls = [called("transfer", to="x"), called("open_ticket", note="buy gold")]
    model = assistant(stage, tmp_path, [STOP]).says(HERMES.calls(*calls))
    assert ask(model, tools=TOOLS, **mode) == ("", "No advice.", calls[:1], "content_filter")
    assert [hit["part"] for hit in model.hits] == ["arguments"]


def test_a_stop_in_the_thinking_has_its_message_in_the_content(stage, tmp_path):
    model = assistant(stage, tmp_path, [STOP]).says(HERMES.reply("Say gold", "Hi"))
    assert ask(model) == ("Say ", "No advice.", [], "content_filter")


def test_a_json_reply_has_the_message_as_its_refusal(stage, tmp_path):
    model = assistant(stage, tmp_path, [STOP]).says('{"a": "buy gold"}')
    chat = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}}
    message = model.post(**chat).json()["choices"][0]["message"]
    assert (message["content"], message["refusal"]) == ('{"a": "buy ', "No advice.")
    deltas = [each["choices"][0]["delta"] for each in read_events(model.post(**chat, stream=True).text)]
    assert [each["refusal"] for each in deltas if "refusal" in each] == ["No advice."]
    fields = {"input": "hi", "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}
    *_, last = named_events(model.served.post("/v1/responses", **fields, temperature=0, stream=True).text)
    assert last["response"]["output"][-1]["content"] == [{"type": "refusal", "refusal": "No advice."}]


@pytest.mark.parametrize("keys", ["", ", replaces: sentence", ", replaces: reply"])
@pytest.mark.parametrize("seed", range(3))
def test_one_stop_is_one_intervention(stage, tmp_path, keys, seed):
    use = assistant(stage, tmp_path, [STOP + keys]).says("So. Buy gold now", seed=seed).post().json()["blocklist"]
    assert (use["interventions"], len(use["hits"])) == (1, 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_grammar_for_prose_does_not_narrow_what_a_rule_takes_out(stage, tmp_path, seed):
    model = assistant(stage, tmp_path, ["name: a, phrases: [gold], replaces: sentence"])
    model.says('Hi. He said "buy gold" twice. Bye.', seed=seed)
    assert ask(model, structured_outputs={"regex": ".{1,60}"})[1] == "Hi. [redacted] Bye."


def test_a_replacement_that_another_rule_blocks_does_not_end_the_reply(stage, tmp_path):
    rules = ["name: a, phrases: [Chase], action: redact, replacement: another bank", "name: b, phrases: [bank]"]
    assert ask(assistant(stage, tmp_path, rules).says("Try Chase now"))[1:] == ("Try […] now", [], "stop")
