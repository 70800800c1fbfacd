import json
import re
import socket

import jsonschema
import pytest

from tests.scripted import MODES, prefers, rambles

SCHEMA = {
    "type": "object",
    "properties": {"title": {"enum": [{"title": "kept"}]}, "n": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["title", "n"],
    "additionalProperties": False,
}


def format_of(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


@pytest.mark.parametrize("mode", MODES)
def test_a_reply_follows_its_constraint_in_every_mode(stage, mode):
    served = stage(rambles(), config={"n_positions": 512})

    def texts(**fields):
        choices = served.generate(max_tokens=400, **MODES[mode], **fields)["choices"]
        assert {choice["finish_reason"] for choice in choices} == {"stop"}
        return [choice["text"] for choice in choices]

    for text in texts(**format_of(SCHEMA)):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert texts(structured_outputs={"json": json.dumps(SCHEMA)}) == texts(**format_of(SCHEMA))
    assert all(re.fullmatch(r"[0-9]{2}/\n[a-c]", text) for text in texts(structured_outputs={"regex": r"\d\d/\n[a-c]"}))
    choices = ["a.b", "/ \\", "é\n(", "[x]"]
    assert set(texts(structured_outputs={"choice": choices})) <= set(choices)


def test_every_route_takes_a_format(stage):
    served, fields = stage(prefers("No.", "[1]", '{"a": 1}')), {"response_format": {"type": "json_object"}}
    fields |= {"temperature": 0}
    chat = served.post("/v1/chat/completions", messages=[{"role": "user", "content": "hi"}], **fields).json()
    completion = served.post("/v1/completions", prompt=">", **fields).json()
    texts = {
        chat["choices"][0]["message"]["content"],
        completion["choices"][0]["text"],
        served.generate(**fields)["text"],
    }
    assert texts == {'{"a": 1}'}


def test_padding_and_unicode_escapes_are_ruled_out(stage):
    served = stage(prefers('{\n\n"a":1}', '{"\\u0061":1}', '{\n  "b": 1\n}'))
    assert served.generate(response_format={"type": "json_object"})["text"] == '{\n  "b": 1\n}'


def test_a_blocked_key_ends_the_reply(stage):
    (choice,) = stage(rambles()).generate(**format_of(SCHEMA), blocked_phrases=["title"])["choices"]
    assert (choice["finish_reason"], "title" in choice["text"]) == ("content_filter", False)


def test_a_schema_that_cannot_be_enforced_gets_a_400_with_the_cause(stage):
    served, nested = stage(rambles()), {}
    for _ in range(101):
        nested = {"items": nested}
    chain = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)} | {"5000": {}}}
    for schema, message in [
        ({"type": "strng"}, "it cannot be enforced: Invalid type: strng"),
        ({"uniqueItems": True}, 'it cannot be enforced: Unimplemented keys: ["uniqueItems"]'),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "it cannot be enforced: Unsatisfiable schema"),
        ({"oneOf": [{"minimum": 1}, {"maximum": 5}]}, "oneOf is supported only where"),
        ({"$ref": "#"}, "no text can satisfy it"),
        ({"x-guidance": {"lenient": True}}, "x-guidance could relax the schema"),
        ({"const": 2**53 + 1}, "it needs an integer beyond 2^53"),
        (nested, "it is nested more than 100 deep"),
        ({"enum": list(range(20_001))}, "it has more than 20,000 values"),
        (chain, "it is too costly"),  # overflows llguidance's stack
        ({"patternProperties": {f"^k{n}x": {} for n in range(500)}}, "it is too costly"),  # takes it many seconds
    ]:
        response = served.post(prompt=">", **format_of(schema))
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(f"response_format: {message}")
    assert served.runner.tokens_computed == 0
    assert served.generate(**format_of({"const": 5}))["text"] == "5"


def test_a_mistake_in_the_fields_gets_a_400(stage):
    served = stage(rambles())
    for fields, message in [
        ({"response_format": {"type": "json_schema"}}, 'response_format: the type "json_schema" and the field'),
        ({"structured_outputs": {}}, "structured_outputs: send exactly one"),
        ({"structured_outputs": {"json": {}, "regx": "a"}}, "structured_outputs.regx: no such field"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json: it is not valid JSON"),
        ({"structured_outputs": {"json": '{"const": NaN}'}}, "structured_outputs.json: it holds NaN"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex: it cannot be enforced: invalid regex"),
        ({"structured_outputs": {"regex": "a\\"}}, "structured_outputs.regex: it ends with a lone backslash"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice: list should have at least 1"),
        ({"structured_outputs": {"regex": "a"}} | format_of({}), "structured_outputs: response_format also"),
    ]:
        assert served.post(prompt=">", **fields).json()["error"]["message"].startswith(message)


def test_a_reference_fetches_nothing(stage, tmp_path):
    served = stage(rambles())
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", (tmp_path / "schema.json").as_uri()):
            error = served.post(prompt=">", **format_of({"$ref": address})).json()["error"]
            assert "Bridle fetches none" in error["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
