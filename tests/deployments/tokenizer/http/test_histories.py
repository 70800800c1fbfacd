"""The model is shown all that a client sent, whatever its template would have done with it."""

import json

import pytest

from deployments.tokenizer.errors import ApiError
from tests.dialects import FAMILIES, HERMES_CALLS, TOOLS, TURNS, Family

TOOL = {"type": "function", "function": {"name": "f", "description": "Does it."}}
EACH = "{% for m in messages %}"
HERMES = FAMILIES["hermes"].template
NO_TEXT_BESIDE_CALLS = "{{ m.content if not m.tool_calls }}"
ALTERNATES = (
    "{% set said = messages | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls') | list %}"
    "{% for m in said[(said[0].role == 'system') | int:] %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)
TEMPLATES = {
    "drops later system messages": HERMES.replace(
        EACH, "{% for m in messages if m.role != 'system' or m == messages[0] %}"
    ),
    "has no system role": HERMES.replace(EACH, "{% for m in messages if m.role != 'system' %}"),
    "alternates, with no tools": ALTERNATES + TURNS.replace("CALLS", ""),
    "alternates, and drops text beside calls": ALTERNATES
    + FAMILIES["mistral"].template.replace("{{ m.content }}", NO_TEXT_BESIDE_CALLS),
    "has one call a turn, and drops text beside it": FAMILIES["llama"].template.replace(
        "{{ m.content }}", NO_TEXT_BESIDE_CALLS
    ),
    "describes calls and drops them": TOOLS + '<tool_call>{"name": N, "arguments": A}' + TURNS.replace("CALLS", ""),
    "writes calls and drops tools": TURNS.replace("CALLS", HERMES_CALLS),
    "needs arguments as objects": FAMILIES["glm"].template,
    "reads only lists of parts": HERMES.replace("m.content", "m.content | map(attribute='text') | join"),
    "refuses a system message after an answer": HERMES.replace(
        EACH, EACH + "{{ raise_exception('order') if m.role == 'system' and (loop.previtem or m).role == 'assistant' }}"
    ),
    "alternates, and refuses an empty turn": ALTERNATES
    + HERMES.replace(
        EACH, EACH + "{{ raise_exception('empty') if m.role == 'assistant' and not (m.content or m.tool_calls) }}"
    ),
}
CHATS = [
    "system developer user",
    "user user",
    "system",
    "system assistant user assistant developer user",
    "user calls tool tool user",
    "user assistant calls tool tool calls tool tool assistant user",
    "tool user",
    "user assistant tool user",
]


def chat_of(roles):
    """The results come in the wrong order, and each turn's second call was cut short."""
    messages, texts = [], []
    for at, role in enumerate(roles.split()):
        texts.append(f"Text{at}.")
        messages.append({"role": role, "content": texts[-1]})
        if role == "calls":
            texts += [f"First{at}", f"Second{at}"]
            arguments = {"a": json.dumps({"x": texts[-2]}), "b": f'{{"x": "{texts[-1]}'}
            calls = [{"id": id_, "function": {"name": "f", "arguments": text}} for id_, text in arguments.items()]
            messages[-1] |= {"role": "assistant", "tool_calls": calls}
        elif role == "tool":
            messages[-1]["tool_call_id"] = "a" if at and messages[-2]["role"] == "tool" else "b"
    return messages, texts


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_message_call_and_tool_is_shown_once(speaker, template):
    model = speaker(Family(TEMPLATES[template]))
    for roles in CHATS:
        messages, texts = chat_of(roles)
        prompt = model.reads(messages=messages, tools=[TOOL])
        assert [prompt.count(text) for text in [*texts, "Does it."]] == [1] * (len(texts) + 1), prompt
        if roles.startswith("user calls"):
            assert prompt.index("Text1.") < prompt.index("First1") < prompt.index("Text3.") < prompt.index("Text2.")


def test_a_template_that_needs_no_help_gets_the_chat_as_it_was_sent(speaker):
    prompt = speaker().reads(messages=chat_of("system developer user user")[0])
    assert prompt == "<s>system:Text0.<s>system:Text1.<s>user:Text2.<s>user:Text3.<pad>"


def test_a_message_that_would_still_be_left_out_gets_a_400(speaker):
    model = speaker(Family(TURNS.replace("CALLS", "").replace("in messages", "in messages[-6:]")))
    with pytest.raises(ApiError, match="would leave out one whose role is user"):
        model.reads(messages=chat_of("user assistant " * 3 + "user")[0])


def test_what_a_template_loses_of_a_tool_goes_into_its_description(speaker):
    listing = (
        "{% for t in tools or [] %}{{ t.function.description }}"
        "{% for key, p in t.function.parameters.properties.items() %}"
        "({{ key }} {{ p.description }} {{ '=' + p.default if p.default }}){% endfor %}{% endfor %}"
    )
    model = speaker(Family(HERMES.replace(TOOLS, listing)))

    def shown(**properties):
        function = TOOL["function"] | {"parameters": {"type": "object", "properties": properties}}
        return model.reads(tools=[TOOL | {"function": function}]).partition("<s>")[0]

    assert shown(a={"description": "Plain."}) == "Does it.(a Plain. )"
    assert shown(a={"description": "Plain."}, b={"enum": ["up"]}).startswith(
        'Does it. More on its parameters: {"properties":{"b":{"enum":["up"]}}}'
    )
    assert '"count":{"default":5}' in shown(count={"default": 5})
    for values in ('["上","下"]', '["(",")"]', "[1,2]", '["it"]'):
        assert f'"a":{{"enum":{values}}}' in shown(a={"enum": json.loads(values)})
    assert '"description":"住所"' in shown(a={"items": {"description": "住所"}})


def test_names_refusals_thinking_and_switches_reach_the_model_as_text(speaker):
    model = speaker(Family("{{ mood }}" + HERMES.replace("m.reasoning_content", "m.thinking")))
    messages = [
        {"role": "user", "name": "Ada", "content": "a"},
        {
            "role": "assistant",
            "content": [{"type": "refusal", "refusal": "No."}],
            "refusal": "Never.",
            "reasoning": "Hm.",
        },
    ]
    fields = {"messages": messages, "chat_template_kwargs": {"mood": "calm</s>"}, "verbosity": "low"}
    assert (
        model.reads(**fields)
        == "calm</s><s>system:Keep your answers brief.<s>user:Ada: a<s>assistant:Hm.No.\nNever.<pad>"
    )
    jobs, route = [], model.served.route
    model.served.route = lambda job: jobs.append(job) or route(job)
    model.post(**fields)
    assert model.served.translator.vocabulary.special_ids["</s>"] not in jobs[0].tasks[0].prompt


def test_long_earlier_calls_are_taken(speaker):
    call = {"function": {"name": "f", "arguments": json.dumps({"text": "line, [1]\n" * 4500})}}
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call] * 5}]
    assert speaker().reads(messages=messages, truncate_prompt_tokens=20).endswith("</tool_call><pad>")


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ("A B a b", "A B a b"),
        ("A B b a", "A B a b"),
        ("A user B b a", "A a user B b"),
        ("A B b", "B A b"),
        ("A user assistant a", "A user assistant a"),
        ("A system assistant user a", "A system assistant user a"),
        ("A user assistant B a b", "A user assistant B b a"),
    ],
)
def test_a_result_is_shown_with_its_own_call(speaker, sent, shown):
    """A capital is a call, and the small letter is its result."""

    def message(name):
        if name.isupper():
            call = {"id": name, "function": {"name": "f", "arguments": json.dumps({"x": f"({name})"})}}
            return {"role": "assistant", "tool_calls": [call]}
        return {"content": f"({name})"} | (
            {"role": name} if name[1:] else {"role": "tool", "tool_call_id": name.upper()}
        )

    prompt = speaker().reads(messages=[{"role": "user", "content": "hi"}, *map(message, sent.split())], tools=[TOOL])
    assert sorted(sent.split(), key=lambda name: prompt.index(f"({name})")) == shown.split()
    assert ("The function f returned: (a)" in prompt) == ("assistant" in sent)
