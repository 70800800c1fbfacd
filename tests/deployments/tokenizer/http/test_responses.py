import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from deployments.messages import Accepted, Failed, ListStamp
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.openai_responses.fields import ResponsesFields
from deployments.tokenizer.http.openai_responses.store import ItemStore
from tests.dialects import named_events

PATH = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
ROME = ("weather", '{"city": "Rome"}')
EVENT = TypeAdapter(ResponseStreamEvent)


def summary(output):
    texts = (item.get("arguments") or item.get("input") or item["content"][0]["text"] for item in output)
    return [(item["type"], item["status"], text) for item, text in zip(output, texts, strict=True)]


def ask(model, **fields):
    """The reply, once its stream is seen to say the same."""
    reply = model.post(PATH, **{"input": "hi"} | fields).json()
    Response.model_validate(reply)
    events = named_events(model.post(PATH, **{"input": "hi"} | fields, stream=True).text)
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{reply['status']}")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert summary(done) == summary(reply["output"])
    for index, (_, _, text) in enumerate(summary(done)):
        assert "".join(event.get("delta", "") for event in events if event.get("output_index") == index) == text
    return reply


def test_thinking_text_and_calls_are_items(speaker):
    model = speaker()
    reply = ask(model.says("<think>Hm.</think>\n\nWait. " + model.family.calls(ROME, ROME)), tools=TOOLS)
    call = ("function_call", "completed", ROME[1])
    assert summary(reply["output"]) == [
        ("reasoning", "completed", "Hm."),
        ("message", "completed", "Wait."),
        call,
        call,
    ]
    assert reply["output"][2]["call_id"] != reply["output"][3]["call_id"]
    assert 0 < reply["usage"]["output_tokens_details"]["reasoning_tokens"] <= len("<think>Hm.")

    history = [{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}, *reply["output"]]
    history += [{"type": "function_call_output", "call_id": item["call_id"], "output": "hot"} for item in history[3:]]
    assert summary(ask(model.says(""), input=history, instructions="Be brief.")["output"]) == [
        ("message", "completed", "")
    ]
    assert model.prompt.startswith('<s>system:Be brief.<s>user:hi<s>assistant:Hm.Wait.<tool_call>\n{"name": "weather"')
    assert model.prompt.endswith("</tool_call><s>tool:hot<s>tool:hot<pad>")


def test_a_format_a_chosen_tool_and_the_blocklist(speaker):
    model = speaker()
    model.says("No.", ROME[1], '{"city": "Oslo"}', model.family.calls(ROME))
    reply = ask(model, text={"format": {"type": "json_schema", "schema": CITY}}, blocked_phrases=["Rome"])
    assert summary(reply["output"]) == [("message", "completed", '{"city": "[redacted]"}')]
    assert [hit["entry"] for hit in reply["blocklist"]["hits"]] == ["Rome"]
    chosen = {"type": "function", "name": "weather"}
    for choice in (chosen, {"type": "allowed_tools", "mode": "required", "tools": [chosen]}):
        assert summary(ask(model, tools=TOOLS, tool_choice=choice)["output"]) == [
            ("function_call", "completed", ROME[1])
        ]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"max_tokens": None, "max_output_tokens": 3}, "max_output_tokens"),
        ({"blocked_phrases": ["x"], "on_block": "stop"}, "content_filter"),
    ],
)
def test_a_reply_that_was_cut_is_incomplete(speaker, fields, reason):
    reply = ask(speaker().says("Hi x y"), **fields)
    assert (reply["status"], reply["incomplete_details"]) == ("incomplete", {"reason": reason})
    assert summary(reply["output"]) == [("message", "incomplete", "Hi ")]


def test_earlier_thinking_and_system_messages_reach_the_template_as_asked(speaker):
    model = speaker().says("Hi")
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    history = [{"role": "developer", "content": "B"}, {"role": "user", "content": "a"}, thought]
    history += [{"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    history.append({"type": "reasoning", "encrypted_content": "x"})
    for context, shown in (("all_turns", "Hm.b"), ("current_turn", "b")):
        ask(model, input=history, instructions="A", reasoning={"context": context})
        assert model.prompt == f"<s>system:A\n\nB<s>user:a<s>assistant:{shown}<s>user:c<pad>"


def test_thinking_is_turned_off_by_either_name(speaker):
    model = speaker().says("<think>Hm.</think>Hi", "Hi")
    assert ask(model)["output"][0]["type"] == "reasoning"
    off = summary(ask(model, reasoning={"effort": "none"})["output"])
    assert summary(ask(model, reasoning_effort="none")["output"]) == off
    assert [kind for kind, _, _ in off] == ["message"]


def test_errors_name_this_routes_own_fields(speaker):
    model = speaker()
    for fields, message in [
        (
            {"previous_response_id": "resp_1"},
            "previous_response_id: Bridle stores no responses; send the whole history",
        ),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input[0]: an item is a message"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type:"),
        ({"input": "x" * 5000}, "input: the prompt has"),
        ({"max_tokens": None, "max_output_tokens": 0}, "max_output_tokens: it must be at least 1"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]: Bridle cannot search the web"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]: a tool is a function"),
        (
            {"tools": [{"type": "namespace", "name": "n", "tools": [*TOOLS, TOOLS[0]]}]},
            "tools[0].tools[1]: an earlier tool is also named n__weather",
        ),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format: it cannot be enforced"),
        ({"max_tokens": None, "max_completion_tokens": 0}, "max_completion_tokens: it must be"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type: input should be 'function'"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm: Bridle does not implement this"),
        ({"n": 2}, "n: input should be 1"),
    ]:
        response = model.post(PATH, **{"input": "hi"} | fields)
        assert (response.status_code, response.json()["error"]["message"][: len(message)]) == (400, message)


def test_namespaces_and_custom_tools_are_called_and_sent_back_in_their_own_shapes(speaker):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    returning = TOOLS[0] | {"output_schema": {"title": "Degrees"}}
    tools = [{"type": "namespace", "name": "sky", "description": "Above.", "tools": [returning]}, patch]
    fields = {"tools": [*tools, {"type": "web_search", "external_web_access": False}], "client_metadata": {"a": "b"}}
    model = speaker()
    written = model.family.calls(("sky__weather", ROME[1]), ("patch", '{"input": "+a\\n"}'))
    reply = ask(model.says(written), metadata={"k": "v"}, reasoning={"effort": "low", "summary": "auto"}, **fields)
    assert [(item["type"], item.get("namespace"), item["name"]) for item in reply["output"]] == [
        ("function_call", "sky", "weather"),
        ("custom_tool_call", None, "patch"),
    ]
    assert reply["output"][1]["input"] == "+a\n"
    assert all(text in model.prompt for text in ("Above.", "Degrees", "start: X"))
    assert (reply["metadata"], reply["reasoning"]) == ({"k": "v"}, {"effort": "low", "summary": "auto"})
    assert [reply["tools"][0]["tools"][0]["strict"], len(reply["tools"])] == [False, 2]

    result = {"type": "custom_tool_call_output", "call_id": reply["output"][1]["call_id"], "output": "Done."}
    sunny = {"type": "function_call_output", "call_id": reply["output"][0]["call_id"], "output": "Sunny."}
    ask(model.says("Ok."), input=[{"role": "user", "content": "hi"}, *reply["output"], result, sunny], **fields)
    assert model.prompt.endswith(written.replace(">\n<", "><") + "<s>tool:Sunny.<s>tool:Done.<pad>")


def test_an_item_is_recalled_by_its_id_unless_it_was_not_stored(speaker):
    model = speaker().says("I will look.")
    stored, unstored = (ask(model, store=store)["output"][0]["id"] for store in (True, False))
    ask(model, input=[{"role": "user", "content": "a"}, {"type": "item_reference", "id": stored}])
    assert model.prompt == "<s>user:a<s>assistant:I will look.<pad>"
    assert "has no item" in model.post(PATH, input=[{"id": unstored}]).json()["error"]["message"]


def test_one_tenant_cannot_recall_anothers_item():
    store, fields = ItemStore(), ResponsesFields.model_validate({"input": [{"id": "msg_1"}]})
    store.keep("a", {"id": "msg_1", "role": "assistant", "content": "Hello."})
    assert store.resolved("a", fields).input[0].content == "Hello."
    with pytest.raises(ApiError, match="has no item"):
        store.resolved("b", fields)


def test_a_length_is_lowered_to_what_fits_and_auto_truncation_drops_the_oldest_turns(speaker):
    model = speaker(context=128).says("a" * 200)
    reply = model.post(PATH, input="hi", max_tokens=None, max_output_tokens=32000).json()
    assert (reply["incomplete_details"], reply["usage"]["total_tokens"]) == ({"reason": "max_output_tokens"}, 128)
    turns = [{"role": role, "content": f"{n}" * 20} for n, role in enumerate(["user", "assistant"] * 2 + ["user"])]
    assert model.post(PATH, input=turns).json()["error"]["code"] == "context_length_exceeded"
    ask(model.says("Hi"), input=turns, instructions="Be brief.", truncation="auto", max_tokens=9)
    assert model.prompt == f"<s>system:Be brief.<s>user:{'2' * 20}<s>assistant:{'3' * 20}<s>user:{'4' * 20}<pad>"


def test_a_stream_that_fails_says_so_in_typed_events(speaker):
    model = speaker()

    async def failing(job):
        yield Accepted(99, ListStamp("", 0))
        yield Failed("it broke")

    model.served.route = failing
    events = [EVENT.validate_python(each) for each in named_events(model.post(PATH, input="hi", stream=True).text)]
    assert [event.type for event in events] == ["response.created", "response.in_progress", "error", "response.failed"]
    assert events[2].message == events[3].response.error.message == "it broke"
