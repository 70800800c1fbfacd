"""A second turn in the shape that each coding agent sends, with little of its text."""

from tests.dialects import named_events
from tests.scripted import read_events

LARGEST = 2**53 - 1
RUN = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"], "additionalProperties": False}
LS = '{"cmd": "ls"}'


def said(role, *texts):
    parts = [{"type": "output_text" if role == "assistant" else "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{len(texts[0])}", "role": role, "content": parts}


def test_codex(speaker):
    run = {"type": "function", "name": "run", "description": "Runs it.", "strict": False, "parameters": RUN}
    thought = {"type": "reasoning_text", "text": "A listing will tell."}
    fields = {
        "instructions": "You help.",
        "input": [
            said("developer", "Write only here.", "Ask first."),
            said("developer", "You have no skills."),
            said("user", "The shell is bash."),
            said("user", "Which files?"),
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": [thought], "encrypted_content": None},
            said("assistant", "I will look."),
            {"type": "function_call", "name": "run", "namespace": "mcp__box", "arguments": LS, "call_id": "call_1"},
            {"type": "function_call_output", "call_id": "call_1", "output": [{"type": "input_text", "text": "a.txt"}]},
        ],
        "tools": [
            run,
            {"type": "namespace", "name": "mcp__box", "description": "A box.", "tools": [run]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "client_metadata": {"turn_id": "1"},
    }
    model = speaker()
    model.says(model.family.calls(("run", LS)))
    last = named_events(model.post("/v1/responses", store=False, stream=True, **fields).text)[-1]
    assert (last["type"], last["response"]["output"][0]["arguments"]) == ("response.completed", LS)
    texts = ["You help.", "Ask first.", "no skills", "is bash", "Which", "will tell", "will look", LS, "a.txt"]
    places = [model.prompt.index(text) for text in texts]
    assert places == sorted(places)


def test_opencode(speaker):
    timeout = {"type": "integer", "maximum": LARGEST, "exclusiveMinimum": 0}
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "properties": {"timeout": timeout}}
    call = {"id": "call_1", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Give this a title:\n"},
        {"role": "user", "content": "Which files?"},
        {"role": "assistant", "content": "", "reasoning_content": "A listing will tell.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "a.txt"},
    ]
    tools = [{"type": "function", "function": {"name": "bash", "parameters": schema}}]
    model = speaker()
    model.says(model.family.calls(("bash", '{"timeout": 5}')))
    fields = {"max_tokens": 32000, "stream": True, "stream_options": {"include_usage": True}}
    *_, last, usage = read_events(model.post(messages=messages, tools=tools, **fields).text)
    assert (last["choices"][0]["finish_reason"], usage["usage"]["completion_tokens"] > 0) == ("tool_calls", True)
    assert all(text in model.prompt for text in ("a title", "Which", "will tell", "a.txt"))
