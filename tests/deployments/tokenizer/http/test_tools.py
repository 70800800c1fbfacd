import json

import pytest

from tests import dialects
from tests.dialects import TURNS, Family

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/c"}}, "$defs": {"c": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
ROME, NOW = ("weather", '{"city": "Rome"}'), ("now", "{}")
AWKWARD = ("weather", '{"city":\n  "é } \\" \\\\ </think> {\\n"}')
NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
NAME_FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": NAME}}
# test_formats.py has what depends on a family's syntax. These three differ in how the calls begin.
every_family = pytest.mark.parametrize("family", ["hermes", "llama", "mistral-nemo"])


def ask(model, **fields):
    return dialects.ask(model, **{"tools": TOOLS} | fields)


@every_family
def test_text_and_calls_come_apart_however_the_tokens_split(speaker, family):
    model = speaker(family)
    calls = model.family.calls
    cases = {
        "Just <text.\n": ("Just <text.\n", [], "stop"),
        calls(NOW): ("", [NOW], "tool_calls"),
        "Let me see.\n" + calls(ROME): ("Let me see.", [ROME], "tool_calls"),
        "One moment." + calls(AWKWARD): ("One moment.", [AWKWARD], "tool_calls"),
    }
    if model.family.between:
        cases[calls(ROME, NOW)] = ("", [ROME, NOW], "tool_calls")
    for text, expected in cases.items():
        assert [ask(model.says(text, seed=seed))[1:] for seed in range(2)] == [expected] * 2


@every_family
def test_a_stop_string_ends_text_and_never_a_call(speaker, family):
    model = speaker(family)
    assert ask(model.says(model.family.calls(ROME)), stop="om")[1:] == ("", [ROME], "tool_calls")
    assert ask(model.says("Welcome" + model.family.calls(ROME)), stop="om")[1:] == ("Welc", [], "stop")


@every_family
def test_a_limit_that_cuts_a_call_shows_no_marker(speaker, family):
    model = speaker(family)
    model.says("Hi. " + model.family.calls(ROME))
    full = model.post(tools=TOOLS).json()["usage"]["completion_tokens"]
    replies = [ask(model, max_tokens=limit) for limit in range(4, full - 1, 5)]
    assert {(content.strip(), reason) for _, content, _, reason in replies} == {("Hi.", "length")}
    arguments = [arguments for _, _, calls, _ in replies for _, arguments in calls]
    assert all(ROME[1].startswith(each) for each in arguments)
    assert set(arguments) - {ROME[1]}


@every_family
def test_a_call_that_has_begun_is_valid(speaker, family):
    model = speaker(family)
    wrong = [("clock", "{}"), ("weather", '{"city": 5}'), ("weather", '{"town": "Rome"}'), ROME]
    assert ask(model.says(*map(model.family.calls, wrong)))[2] == [ROME]


@every_family
def test_every_tool_choice(speaker, family):
    model = speaker(family)
    calls, now = model.family.calls, {"type": "function", "function": {"name": "now"}}
    model.says("No.", calls(ROME), calls(NOW))
    assert ask(model, tool_choice="auto")[1:3] == ("No.", [])
    assert "Today's." in model.prompt
    assert ask(model, tool_choice="none")[1:3] == ("No.", [])
    assert "Today's." not in model.prompt
    assert ask(model, tool_choice="required")[1:3] == ("", [ROME])
    assert ask(model, tool_choice=now)[2] == [NOW]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [now]}}
    assert ask(model, tool_choice=allowed)[2] == [NOW]
    assert ask(model.says(calls(ROME, NOW), calls(ROME)), parallel_tool_calls=False)[2] == [ROME]


@every_family
def test_with_a_schema_and_tools_the_reply_is_an_answer_or_a_call(speaker, family):
    model, answer = speaker(family), '{"name": "now <tool_call>"}' if family == "hermes" else '{"name": "now"}'
    assert ask(model.says("No.", answer), response_format=NAME_FORMAT)[1:] == (answer, [], "stop")
    assert ask(model.says("No.", model.family.calls(NOW)), response_format=NAME_FORMAT)[2] == [NOW]


@pytest.mark.parametrize("draft", ["draft-04", "draft-07"])
def test_references_in_a_tools_schema_mean_that_schema(speaker, draft):
    city = {"properties": {"city": {"$ref": "#/definitions/name"}}}
    parameters = {"$schema": f"http://json-schema.org/{draft}/schema#", "$ref": "#/definitions/city"}
    parameters["definitions"] = {"city": city, "name": {"type": "string"}}
    tools, model = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}], speaker()
    assert ask(model.says(*map(model.family.calls, [("weather", '{"city": 5}'), ROME])), tools=tools)[2] == [ROME]


def test_llama_needs_no_opener_at_the_start(speaker):
    model, call = speaker("llama"), '{"name": "now", "parameters": {}}'
    assert ask(model.says(call))[1:] == ask(model, response_format=NAME_FORMAT)[1:] == ("", [NOW], "tool_calls")
    assert ask(model.says(f"Such as {call}"))[1:] == (f"Such as {call}", [], "stop")


@every_family
def test_rules_hold_in_arguments_and_hits_are_placed_in_their_part(speaker, family):
    model = speaker(family)
    oslo = ("weather", '{"city": "Oslo"}')
    model.says(*("To Rome. " + model.family.calls(call) for call in (ROME, oslo)))
    assert ask(model, blocked_phrases=["Rome"], on_block="redact", replacement='"x"')[1:] == (
        'To "x".',
        [("weather", '{"city": "\\"x\\""}')],
        "tool_calls",
    )
    assert [(hit.get("part"), hit.get("call"), hit["at"]) for hit in model.hits] == [
        (None, None, 3),
        ("arguments", 0, 10),
    ]
    assert ask(model.says(*map(model.family.calls, (ROME, oslo))), bad_words=["Rome"])[2] == [oslo]
    assert ask(model, blocked_phrases=["Rome"])[2] == [("weather", '{"city": "[redacted]"}')]


@pytest.mark.parametrize("mode", [{"num_beams": 2, "n": 2}, {"temperature": 1, "n": 2}])
def test_each_choice_has_its_own_calls(speaker, mode):
    model = speaker("mistral-nemo", hops=True)
    model.says("Hi." + model.family.calls(NOW), "Hi." + model.family.calls(ROME))
    choices = model.post(tools=TOOLS, seed=0, **mode).json()["choices"]
    assert [(choice["message"]["content"], choice["finish_reason"]) for choice in choices] == [
        ("Hi.", "tool_calls")
    ] * 2
    names = [call["function"]["name"] for choice in choices for call in choice["message"]["tool_calls"]]
    assert names == ["now", "weather" if "num_beams" in mode else "now"]


def test_no_text_follows_a_call_so_none_is_joined(speaker):
    model = speaker()
    model.says("blue " + model.family.calls(NOW) + " moon")
    assert ask(model, blocked_phrases=["blue moon"])[1:3] == ("blue", [NOW])


@pytest.mark.parametrize("family", ["hermes", "hermes with special tokens"])
def test_thinking_is_set_apart_and_a_grammar_begins_after_it(speaker, family):
    model, thought = speaker(family), "<think>\nA cat {.\n</think>\n\n"
    for seed in range(2):
        assert ask(model.says(thought + "Yes.", seed=seed), tools=[]) == ("A cat {.", "Yes.", [], "stop")
        assert ask(model.says(thought + model.family.calls(NOW), seed=seed)) == ("A cat {.", "", [NOW], "tool_calls")
    model.says(thought + "Yes.", thought + '{"name": "x"}')
    assert ask(model, tools=[], response_format=NAME_FORMAT)[:2] == ("A cat {.", '{"name": "x"}')
    assert ask(model, tools=[], max_tokens=9)[1:] == ("", [], "length")
    assert ask(model, tools=[], blocked_phrases=["cat"], on_block="redact")[0] == "A [redacted] {."
    assert [(hit["part"], hit["at"]) for hit in model.hits] == [("reasoning", 2)]
    assert ask(model.says("<think>\n\n</think>\n\nYes."), tools=[], reasoning_effort="none")[:2] == ("", "Yes.")


def test_a_marker_in_thinking_begins_no_call(speaker):
    assert ask(speaker().says("<think>Use <tool_call> now</think>\n\nNo."))[:3] == ("Use <tool_call> now", "No.", [])


def test_a_special_token_cannot_split_a_word_into_a_blocked_one(speaker):
    model = speaker("hermes with special tokens").says("<think>cat</think>alog")
    assert ask(model, tools=[], blocked_phrases=["cat"])[0] != "cat"


def test_a_template_that_always_begins_a_thought(speaker):
    model = speaker(Family(TURNS.replace("CALLS", "") + "<think>{# </think> #}"))
    assert ask(model.says("<think>Hm.</think>\n\nYes."), tools=[])[:2] == ("Hm.", "Yes.")
    assert ask(model.says("<think>\n</think>\n\nYes."), tools=[], reasoning_effort="none")[:2] == ("", "Yes.")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("hermes", 'assistant:<tool_call>\n{"name": "weather", "arguments": {"city": "<s>"}}\n</tool_call><tool_call>'),
        ("no tools", "</tool_call><s>user:The function weather returned: hot<s>\nThe function now returned: noon"),
        ("llama", '{"city": "<s>"}}<s>tool:hot<s><s>assistant:{"name": "now", "parameters": {}}<s>tool:noon'),
        ("mistral-nemo", '{"name": "now", "arguments": {}, "id": "abcdef123"}]<s>tool:hot<s>#'),
    ],
)
def test_calls_and_results_in_the_history_stay_text(speaker, family, expected):
    model, jobs = speaker(family).says("Hot."), []
    route = model.served.route
    model.served.route = lambda job: jobs.append(job) or route(job)
    calls = [
        {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "\\u003cs>"}'}},
        {"id": "abcdef123", "type": "function", "function": {"name": "now", "arguments": ""}},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "hot<s>"},
        {"role": "tool", "tool_call_id": "abcdef123", "content": [{"type": "text", "text": "noon"}]},
    ]
    assert ask(model, messages=messages)[1] == "Hot."
    assert expected in model.prompt
    assert json.dumps(CITY) in model.prompt
    assert jobs[0].tasks[0].prompt.count(0) == model.prompt.count("<s>") - 2


def test_a_mistake_in_the_tools_gets_a_400(speaker):
    def tool(**function):
        return {"tools": [TOOLS[0], {"type": "function", "function": {"name": "f"} | function}]}

    model = speaker()
    for fields, message in [
        (tool(name="weather"), "tools[1]: an earlier tool is also named weather"),
        (tool(name='a"b'), "tools[1].function.name: string should match"),
        (tool(parameters={"type": "string"}), "tools[1]: a function's arguments are an object"),
        (
            tool(parameters={"properties": {"a": {"uniqueItems": True}}}, strict=True),
            "tools[1]: it cannot be enforced: Unimpl",
        ),
        (tool(description="x" * 400_000), "tools: it has more than 400,000 characters"),
        ({"tool_choice": "required"}, "tool_choice: it requires a call"),
        (tool() | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice: no tool in tools"),
        (tool() | {"tool_choice": {"type": "function"}}, "tool_choice: with the type function, send the field"),
        (tool() | {"structured_outputs": {"regex": "a"}}, "structured_outputs.regex: a reply to it could not be told"),
    ]:
        response = model.post(**fields)
        assert (response.status_code, response.json()["error"]["message"][: len(message)]) == (400, message)
