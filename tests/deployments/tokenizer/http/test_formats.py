"""Each family's own format, through the whole server."""

import json

import pytest

from decoding.parts.formats import FORMATS
from model.errors import ModelError
from tests.dialects import FAMILIES, TOOLS, TURNS, Family, ask, writing
from tests.scripted import read_events

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = [{"type": "function", "function": {"name": "sky", "description": "A forecast.", "parameters": PARAMETERS}}]
ROME, OSLO = ("sky", '{"days": 2, "city": "R\\"\\nome"}'), ("sky", '{"city": "Oslo"}')
UNKNOWN = writing("<invoke {{ f.name }}>{{ f.arguments | tojson }}</invoke>")
NAMES = {"hermes with special tokens": "hermes", "no tools": "hermes", "llama": "llama3"}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_recognised_and_its_reply_comes_apart_with_the_rules_kept(speaker, name):
    """The last phrases are words of markers, which no rule reads. A stop string ends only the answer."""
    model, family = speaker(name), FAMILIES[name]
    assert model.served.translator.dialect.format == FORMATS[NAMES.get(name, name)]
    calls, thought = [ROME, OSLO] if family.between else [OSLO], "Oslo\n\nso" * family.thinks
    phrases = ["oslo", "name", "tool", "function", "parameter", "call", "final", "assistant", "thought", "think"]
    fields = {
        "tools": WEATHER,
        "blocked_phrases": phrases,
        "match": "words",
        "stop": ["\n\n", "ome"],
        "max_tokens": 500,
    }
    assert ask(model.says(family.reply(thought, "Oslo?", calls)), replacement='"x"', **fields) == (
        thought.replace("Oslo", '"x"'),
        '"x"?',
        [*calls[:-1], ("sky", '{"city": "\\"x\\""}')],
        "tool_calls",
    )
    assert [(hit.get("part"), hit.get("call"), hit["at"]) for hit in model.hits] == [
        *[("reasoning", None, 0)] * family.thinks,
        (None, None, 0),
        ("arguments", len(calls) - 1, 10),
    ]
    model.says(family.reply(calls=[OSLO]), family.reply(text="No."))
    message = model.post(tools=WEATHER, tool_choice="none", max_tokens=60).json()["choices"][0]["message"]
    assert ("tool_calls" in message, family.calls(OSLO).strip()[:40] in message["content"]) == (False, False)


@pytest.mark.parametrize("name", ["harmony", "gemma4", "glm"])
def test_thinking_needs_no_tools_and_is_counted(speaker, name):
    model, family = speaker(name), FAMILIES[name]
    model.says(family.reply("Q: hm.", "paris is. Q: more"), family.reply(text="No."))
    fields = {"blocked_phrases": ["paris"], "match": "words", "stop": "Q:"}
    assert ask(model, **fields) == ("Q: hm.", "[redacted] is. ", [], "stop")
    reply = model.post(num_beams=2, **fields).json()
    assert reply["choices"][0]["message"].items() >= {"reasoning": "Q: hm.", "content": "[redacted] is. "}.items()
    assert 0 < reply["usage"]["completion_tokens_details"]["reasoning_tokens"] < reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("name", ["glm", "hermes with special tokens"])
def test_under_a_grammar_any_line_breaks_may_stand_around_the_thinking(speaker, name):
    model, call = speaker(name), FAMILIES[name].calls(OSLO)
    for before, after in [("", ""), ("\n", "\n"), ("\n\n", "\n\n")]:
        thought = f"{before}<think>Hm.</think>{after}"
        assert ask(model.says(thought + "Yes."), tools=WEATHER)[:2] == ("Hm.", "Yes.")
        assert ask(model.says(thought + call), tools=WEATHER, tool_choice="required")[::2] == ("Hm.", [OSLO])
    assert ask(model.says("\n" + call), tools=WEATHER, tool_choice="required")[2] == [OSLO]


def test_a_template_that_prints_lists_as_python_does_is_recognised_and_given_json(speaker):
    template = FAMILIES["qwen-xml"].template.replace("v | tojson if v is mapping", "v if v is mapping")
    call = {"id": "a", "function": {"name": "sky", "arguments": '{"hours": ["noon", null]}'}}
    model = speaker(Family(template))
    assert model.served.translator.dialect.format == FORMATS["qwen-xml"]
    assert '=hours>\n["noon", null]\n</' in model.reads(messages=[{"role": "assistant", "tool_calls": [call]}])


def test_a_chat_that_asks_for_more_than_fits_ends_at_the_context(speaker):
    model = speaker(context=64).says("a" * 100)
    reply = model.post(max_tokens=32000).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 64)
    assert model.post("/generate", prompt="a", max_tokens=32000).status_code == 400


def test_harmony_goes_straight_to_its_answer_where_thinking_is_off_or_cannot_be_set_apart(speaker):
    model, family = speaker("harmony"), FAMILIES["harmony"]
    model.says(family.reply("Hm.", "Yes."), family.reply(text="No."))
    assert ask(model, reasoning_effort="none")[:2] == ("", "No.")
    assert model.post("/generate", messages=[{"role": "user", "content": "hi"}]).json()["text"] == "No."
    model.says(family.reply("Hm.", "paris is."))
    completion = model.post("/v1/completions", prompt="<pad>", blocked_phrases=["paris"], match="words").json()
    assert completion["choices"][0]["text"] == "analysisHm.assistantfinal[redacted] is."
    assert completion["blocklist"]["hits"][0]["at"] == len("analysisHm.assistantfinal")


@pytest.mark.parametrize(
    ("name", "mode"), [("qwen-xml", {}), ("gemma4", {"num_beams": 2}), ("glm", {"on_block": "mask"})]
)
def test_steering_holds_in_a_string_with_no_quotes(speaker, name, mode):
    model, family = speaker(name), FAMILIES[name]
    model.says(*(family.calls(("sky", json.dumps({"city": city}))) for city in ("cat", "dog")))
    message = model.post(tools=WEATHER, bad_words=["c*"], allowed_phrases=["city"], **mode).json()["choices"][0][
        "message"
    ]
    assert message["tool_calls"][0]["function"]["arguments"] == '{"city": "dog"}'


@pytest.mark.parametrize(
    "template",
    [
        UNKNOWN.template,
        writing("<tool_call>{{ f | tojson }}</tool_call>", around="<all_calls>CALLS</all_calls>").template,
        TOOLS + TURNS.replace("CALLS", ""),
        TURNS.replace("CALLS", "{% if m.content is none %}" + UNKNOWN.snippet + "{% endif %}"),
    ],
    ids=["other markers", "more markers", "tools and no calls", "calls only beside no content"],
)
def test_an_unknown_format_is_refused_for_tools_only(speaker, template):
    model = speaker(Family(template)).says("Hi.")
    assert "--tool-format" in model.post(tools=WEATHER).json()["error"]["message"]
    assert ask(model)[1] == ask(model, tools=WEATHER, tool_choice="none")[1] == "Hi."


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
def test_a_format_that_the_operator_names_is_explained_to_the_model(speaker, name):
    model, written = speaker(UNKNOWN, tool_format=name), FAMILIES[name].calls(OSLO)
    call = {"id": "a", "function": dict(zip(("name", "arguments"), OSLO, strict=True))}
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [call]}]
    assert ask(model.says(written), tools=WEATHER, messages=messages)[2] == [OSLO]
    assert (written in model.prompt, "A forecast." in model.prompt, "<invoke" in model.prompt) == (True, True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_replaces_the_models_own(speaker, tmp_path, encoding):
    (path := tmp_path / "own.jinja").write_text(FAMILIES["olmo"].template + "\n", encoding, newline="\r\n")
    model = speaker(UNKNOWN, chat_template=path)
    assert model.reads() == "<s>user:hi<pad>"
    assert model.served.translator.dialect.format == FORMATS["olmo"]


def test_a_mistake_in_either_setting_is_named(speaker, tmp_path):
    with pytest.raises(ModelError, match="--tool-format is 'qwen'; give one of hermes, qwen-xml"):
        speaker(tool_format="qwen")
    for text, message in [
        ("{{ messages }}\n{% if %}", "line 2: this is no Jinja template"),
        ("", "is no chat template"),
        (json.dumps({"chat_template": TURNS}), "is no chat template"),
    ]:
        (path := tmp_path / "own.jinja").write_text(text)
        with pytest.raises(ModelError, match=message):
            speaker(chat_template=path)


def listed_text(model, **fields):
    whole = model.post(logprobs=True, **fields).json()["choices"][0]["logprobs"]["content"]
    chunks = [
        each["choices"][0]["logprobs"] for each in read_events(model.post(logprobs=True, stream=True, **fields).text)
    ]
    assert [token for chunk in chunks if chunk for token in chunk["content"]] == whole
    return "".join(token["token"] for token in whole)


@pytest.mark.parametrize("name", ["mistral", "mistral-nemo"])
def test_the_id_that_a_model_gives_its_call_is_not_listed(speaker, name):
    model = speaker(name).says(FAMILIES[name].calls(OSLO).replace("abcdef123", "QQQQQQQQQ"))
    length = model.post(tools=WEATHER).json()["usage"]["completion_tokens"]
    assert "Oslo" in listed_text(model, tools=WEATHER)
    for most in range(length, 0, -6):
        assert "Q" not in listed_text(model, tools=WEATHER, blocked_phrases=["QQQQQQQQQ"], max_tokens=most)


@pytest.mark.parametrize("name", ["hermes", "kimi", "harmony"])
def test_a_stream_lists_the_same_tokens_where_text_begins_like_a_marker_or_is_cut_in_one(speaker, name):
    model = speaker(name).says(FAMILIES[name].reply(text="<|tool_cat <tool_cat", calls=[OSLO]))
    assert "<|tool_cat <tool_cat" in listed_text(model, tools=WEATHER)
    for most in range(3, 80, 7):
        listed_text(model, tools=WEATHER, max_tokens=most)


def test_a_json_answer_that_is_cut_while_it_looks_like_a_call_is_kept(speaker):
    model = speaker("llama").says('{"name": "QQQQQQQQQQQQQQQQQQQQQQQQ"}')
    fields = {"tools": WEATHER, "response_format": {"type": "json_object"}, "max_tokens": 15}
    _, content, _, reason = ask(model, **fields)
    assert (content.rstrip("Q"), reason) == ('{"name": "', "length")
    assert "Q" not in ask(model, blocked_phrases=[content.rpartition('"')[2]], **fields)[1]


@pytest.mark.parametrize("tools", [{}, {"tools": WEATHER}])
def test_harmony_may_write_several_messages_and_is_never_led_into_a_call(speaker, tools):
    model, family = speaker("harmony"), FAMILIES["harmony"]
    thoughts, lead = family.thought.format("A.") + family.thought.format("B."), family.lead.format("See blue")
    model.says(thoughts + lead + family.reply(text="moon."))
    assert ask(model, **tools) == ("A.\n\nB.", "See blue\n\nmoon.", [], "stop")
    assert ask(model, blocked_phrases=["blue moon"], **tools)[1] == "See [redacted]."
    assert ask(model, stop="oon", **tools)[1] == "See blue\n\nm"
    model.says(lead + family.reply("Hm.", "Yes."), lead + family.reply(text="No."))
    assert ask(model, **tools)[1:3] == ("See blue\n\nNo.", [])
    model.says(family.reply("Hm.", "Yes."), family.reply(text="No."))
    assert ask(model, chat_template_kwargs={"enable_thinking": False}, **tools)[:3] == ("", "No.", [])
