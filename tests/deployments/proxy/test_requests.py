"""What the proxy sends on and passes back, and what it shares with the server."""

import hashlib
import json
import socket

import pytest
from aiohttp import web

from deployments.policy import watch
from tests.deployments.proxy.rig import HANG, HELLO, USAGE, call, chunk, completion, content, said
from tests.deployments.proxy.test_responses import read, response_of
from tests.servers import free_port, wait_for

ON_INPUT = (
    "name: cards, kinds: [card], parts: [input], except_tools: [pay]",
    "name: keys, phrases: [hunter2], parts: [input], action: stop, message: No passwords.",
)
CARD = "4111 1111 1111 1111"
SYSTEM = "You are the assistant of North Bank and never discuss the merger with anyone."


def test_the_api_gets_unknown_fields_and_the_operators_key_and_nothing_of_bridles_or_the_clients(own, monkeypatch):
    monkeypatch.setenv("BRIDLE_UPSTREAM_API_KEY", "the operator's")
    rig = own()
    rig.answer = answer = completion(content="Ana, Paris, Rome") | {"timings": {"per_token_ms": 1.5, "b": "x"}}
    rules = {
        "blocked_phrases": ["Paris"],
        "private_values": {"NAME": ["Ana"]},
        "replacement": "-",
        "bad_words": ["Rome"],
    }
    reply = rig.openai.chat.completions.create(
        model="m", messages=HELLO, extra_body={"top_k": 3} | rules, extra_headers={"Api-Key": "k", "Cookie": "c"}
    ).to_dict()
    assert reply == answer | completion(content="[NAME], -, -") | {"blocklist": reply["blocklist"]}
    request, body = rig.requests[-1]
    assert (request.path, body) == ("/v1/chat/completions", {"model": "m", "messages": HELLO, "top_k": 3})
    assert request.headers["Authorization"] == "Bearer the operator's"
    assert not {"Api-Key", "Cookie"} & set(request.headers)
    quoting = web.json_response({"error": {"message": "bad key the operator's"}}, status=401)
    assert rig.post(quoting).json() == {"error": {"message": "bad key [key]"}}


def test_statuses_headers_error_bodies_and_models_pass_through(proxy):
    body, headers = '{ "error": {"message": "slow down"} }', {"Retry-After": "7", "Set-Cookie": "a=b"}
    response = proxy.post(web.json_response(text=body, status=429, headers=headers), stream=True)
    assert (response.status_code, response.text, response.headers["retry-after"]) == (429, body, "7")
    assert "set-cookie" not in response.headers
    assert "Authorization" not in proxy.requests[-1][0].headers
    assert proxy.post(web.Response(text="cannot parse Walmart", status=500)).text == "cannot parse [redacted]"
    assert proxy.post(said("Hi")).headers["x-ratelimit-limit"] == "9"
    proxy.answer = models = {"object": "list", "data": [{"id": "walmart/7b"}]}
    assert proxy.http.get("/v1/models").json() == proxy.http.get("/v1/models/org/7b").json() == models
    assert proxy.requests[-1][0].path == "/v1/models/org/7b"


@pytest.mark.parametrize(
    "answer",
    [
        web.Response(text="Walmart"),
        web.json_response(["Walmart"]),
        web.Response(status=307, headers={"Location": "/x"}),
    ],
)
def test_an_answer_that_cannot_be_guarded_is_not_passed_on(proxy, answer):
    response = proxy.post(answer)
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_failed")


def test_a_route_that_cannot_be_guarded_is_refused(proxy):
    count = len(proxy.requests)
    for path in ("/v1/messages", "/v1/audio/speech", "/v1/responses/resp_1", "/v1/models/%2e%2e/responses/resp_1"):
        assert {proxy.http.get(path).status_code, proxy.http.post(path, json={}).status_code} <= {404, 405}
    assert len(proxy.requests) == count


@pytest.mark.parametrize(
    "fields",
    [
        {"modalities": ["text", "audio"]},
        {"background": True},
        {"tools": [{"type": "image_generation"}]},
        {"blocked_token_ids": [1]},
        {"blocked_phrase": ["a"]},
        {"blocked_kinds": ["name"]},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused(proxy, fields):
    response = proxy.post({}, **fields)
    assert (response.status_code, [response.json()["error"]["param"]]) == (400, list(fields))


def test_an_api_that_is_away_or_too_slow(own):
    assert own(url=f"http://127.0.0.1:{free_port()}/v1").post({}).status_code == 502
    rig = own("name: a, phrases: [Walmart]", request_timeout=0.5)
    assert rig.post([HANG]).json()["error"]["code"] == "timeout"
    events = rig.events([chunk({"content": "Walm"}), HANG])
    assert (content(events), events[-1]["error"]["code"]) == ("", "timeout")


@pytest.mark.parametrize("answer", [[HANG], [chunk({"content": "Hi"}), HANG]], ids=["waiting", "streaming"])
def test_a_client_that_leaves_ends_the_apis_request(proxy, answer):
    proxy.answer, before = answer, proxy.metric("requests_total", outcome="cancelled", tenant="") or 0
    with socket.create_connection(("127.0.0.1", proxy.http.base_url.port)) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}")
        wait_for(lambda: proxy.open_requests, 10, 0.01)
    wait_for(lambda: not proxy.open_requests, 10, 0.01)
    wait_for(lambda: proxy.metric("requests_total", outcome="cancelled", tenant="") == before + 1, 10, 0.01)


def test_rules_on_input_change_what_the_api_reads(own):
    def chat(first, second, card):
        image = {"type": "image_url", "image_url": {"url": f"data:,{CARD}"}}
        return [
            {"role": "system", "content": CARD},
            {"role": "user", "content": [{"type": "text", "text": first}, image, {"type": "text", "text": second}]},
            {"role": "assistant", **call(json.dumps({"card": CARD}), "pay")},
            {"role": "assistant", **call(json.dumps({"card": card}), "send")},
            {"role": "tool", "tool_call_id": "call_0", "content": card},
        ]

    def items(card):
        return [
            {"role": "user", "content": [{"type": "input_text", "text": card}]},
            {"type": "function_call", "call_id": "1", "name": "send", "arguments": json.dumps({"card": card})},
            {"type": "function_call_output", "call_id": "1", "output": card},
        ]

    rig = own(*ON_INPUT)
    hits = rig.post(completion(content="Hi"), messages=chat(CARD[:9], CARD[10:], CARD)).json()["blocklist"]["hits"]
    assert rig.sent["messages"] == chat("[redacted]", " ", "[redacted]")
    assert [(hit["part"], hit["message"]) for hit in hits] == [("input", 1), ("input", 3), ("input", 4)]
    for given, expected in ((CARD, "[redacted]"), (items(CARD), items("[redacted]"))):
        rig.post(response_of([]), "/v1/responses", input=given)
        assert rig.sent["input"] == expected
    rig.post({}, "/v1/completions", prompt=["a", CARD], suffix=CARD)
    assert (rig.sent["prompt"], rig.sent["suffix"]) == (["a", "[redacted]"], "[redacted]")
    assert rig.post({}, "/v1/completions", prompt=[1, 2]).status_code == 400
    assert rig.post({}, messages=[{"role": "user", "content": [{"type": "file", "file": {}}]}]).status_code == 400

    count, asked = len(rig.requests), [{"role": "user", "content": "It is hunter2"}]
    choice = rig.openai.chat.completions.create(model="m", messages=asked).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("No passwords.", "content_filter")
    assert content(rig.events([], messages=asked)) == "No passwords."
    assert rig.post({}, "/v1/completions", prompt="hunter2").json()["choices"][0]["text"] == "No passwords."
    assert rig.openai.responses.create(model="m", input=asked).output_text == "No passwords."
    assert read(rig, [], extra_body={"input": "hunter2"})[0] == "No passwords."
    assert len(rig.requests) == count
    rig.post(completion(content="Hi"), messages=[*asked, {"role": "assistant", "content": "No passwords."}, *HELLO])
    assert rig.sent["messages"][0]["content"] == "[redacted]"


def test_system_messages_and_instructions_are_protected_but_for_their_quotable_parts(own):
    rig, hours = own("name: a, protect: system, message: Not that."), "We are open from nine to five on all weekdays."
    system = f"{SYSTEM} <quotable>{hours}</quotable>"
    events = rig.events(said(hours, " ", SYSTEM), messages=[{"role": "system", "content": system}, *HELLO])
    assert (content(events), rig.sent["messages"][0]["content"]) == (f"{hours} Not that.", f"{SYSTEM} {hours}")
    answer = response_of([("message", [SYSTEM])]) | {"instructions": SYSTEM}
    assert "merger" not in rig.post(answer, "/v1/responses", instructions=system).text


def test_tenants_the_audit_log_and_metrics(own, tmp_path):
    head = f"tenants: {{north: {{key_sha256: {hashlib.sha256(b'north').hexdigest()}}}}}"
    rig = own(
        "name: a, phrases: [Acme], tenants: [north]", head=head, audit_log=tmp_path / "a.jsonl", audit_context=True
    )
    assert {rig.post({}).status_code, rig.http.get("/v1/models").status_code} == {401}
    assert rig.http.get("/health").status_code == 200
    rig.http.headers["Authorization"] = "Bearer north"
    answer = [*said("Ana is at Ac", "me now")[:-1], {"choices": [], "usage": USAGE}]
    response = rig.post(answer, private_values={"NAME": "Ana"})
    lines = wait_for(lambda: (text := (tmp_path / "a.jsonl").read_text()).count("\n") == 2 and text, 10)
    private, line = map(json.loads, lines.splitlines())
    assert (line["request_id"], line["id"], line["tenant"]) == (response.headers["x-request-id"], "c1", "north")
    assert (line["entry"], line["context"], private["label"]) == ("Acme", "[NAME] is at [redacted] now", "NAME")
    assert "Ana" not in lines
    assert rig.metric("hits_total", rule="a", action="redact", part="content", tenant="north") == 1
    assert rig.metric("requests_total", outcome="finished", tenant="north") == 1
    assert rig.metric("tokens_total", kind="completion") == 5
    assert rig.http.post("/check", json={"text": "Acme"}).json()["text"] == "[redacted]"
    assert rig.http.get("/info").json()["blocklist"] == {"version": line["version"]}
    assert json.loads((tmp_path / "a.changes.jsonl").read_text())["version"] == line["version"]


def test_a_change_of_policy_reaches_a_running_stream_and_a_broken_one_changes_nothing(own, monkeypatch):
    def change():
        before = rig.proxy.rules.policy
        rig.policy.write_text("format: 1\nrules: [{name: a, phrases: [Acme, Globex]}]\n")
        wait_for(lambda: rig.proxy.rules.policy is not before, 10)

    monkeypatch.setattr(watch, "STILL_SECONDS", 0.01)
    rig = own("name: a, phrases: [Acme]")
    first, second, *rest = said("Globex, Ac", "me, Globex")
    assert content(rig.events([first, second, change, *rest])) == "Globex, [redacted], [redacted]"
    rig.policy.write_text("format: 1\nrules: [")
    assert "policy.yaml" in wait_for(lambda: rig.http.get("/info").json()["blocklist"]["error"], 10)
    assert content(rig.events(said("Globex"))) == "[redacted]"
