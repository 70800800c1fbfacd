"""Shapes of requests and replies that only some APIs have. None lets a match, or the most of one, through."""

import json

import pytest
from aiohttp import web

from deployments.policy import watch
from tests.deployments.proxy.rig import DONE, HANG, HELLO, call, chunk, completion, content, gathered, rig, said
from tests.deployments.proxy.test_responses import PATH, SEALED, read, response_of, stream_of
from tests.servers import wait_for

POLICY = """format: 1
rules:
  - {name: names, phrases: [Walmart, Ana Maria Silva]}
  - {name: data, kinds: [email, card], except_tools: [pay]}
  - {name: asked, kinds: [email, card], phrases: [Globex], action: redact, parts: [input]}
  - {name: thought, phrases: [Zorblax], parts: [reasoning]}
"""
CARD, CUT, KEY = "4111 1111 1111 1111", "Card: 4111 1111 1111", "sk-operator-123"
FILTERS = {"content_filter_results": {"hate": {"filtered": False, "severity": "safe"}}}
END, LIMIT = [chunk(finish="stop"), DONE], [chunk(finish="length"), DONE]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRIDLE_UPSTREAM_API_KEY", KEY)
        with rig(tmp_path_factory.mktemp("shapes"), POLICY) as made:
            patch.undo()
            yield made


@pytest.mark.parametrize(("text", "shown"), [("Mail ada@ex.org", "Mail [redacted]"), ("Walmart", "[redacted]")])
def test_encrypted_content_that_is_plain_text_is_guarded(api, text, shown):
    *events, last = stream_of(("reasoning", [text]))
    last["response"]["output"][0]["encrypted_content"] = events[-1]["item"]["encrypted_content"] = text
    assert text not in api.post([*events, last], PATH).text.replace(SEALED, "")
    assert api.post(last["response"], PATH).json()["output"][0]["encrypted_content"] == shown
    api.post({}, PATH, input=[{"type": "reasoning", "encrypted_content": CARD}])
    assert api.sent["input"][0]["encrypted_content"] == "[redacted]"


def test_stored_turns_are_refused_only_where_system_messages_are_protected(api, own):
    protecting, reference = own("name: a, protect: system"), [{"type": "item_reference", "id": "m"}]
    for name, value in {
        "previous_response_id": "r",
        "conversation": "c",
        "prompt": {"id": "p"},
        "input": reference,
    }.items():
        assert protecting.post({}, PATH, **{name: value}).json()["error"]["param"] == name
        assert api.post({}, PATH, **{name: value}).status_code == 200


@pytest.mark.parametrize(
    ("answer", "fields"),
    [
        ([chunk({"reasoning": CUT, "channel": "analysis"}, **FILTERS), *LIMIT], {}),
        ([chunk({"content": "Hi"}), chunk({"reasoning": CUT}), *LIMIT], {}),
        ([chunk(call("", "ping")), chunk({"content": CUT}), *LIMIT], {}),
        (completion("length", FILTERS, reasoning_content=CUT, content="\n"), {}),
        (completion("stop", {"matched_stop": " 1111"}, reasoning_content=CUT), {"stop": " 1111"}),
        (completion("stop", {"stop_reason": 16}, content=CUT), {"stop_token_ids": [16]}),
        (completion(None, content=CUT), {}),
        (completion("length") | {"raw": CUT}, {}),
        (web.json_response({"error": {"failed_generation": CUT, "message": f"bad {CUT}"}}, status=400), {}),
        ([{"error": {"message": CUT}}], {}),
    ],
)
def test_a_cut_holds_for_whichever_text_was_written_last(api, answer, fields):
    text = api.post(answer, **fields).text
    assert "Card: " in text
    assert "4111 " not in text


def test_stop_tokens_leave_a_plain_ending(api):
    assert content(api.events(said("It is Paris."), stop_token_ids=[16])) == "It is Paris."


def test_calls_wait_for_a_stop_rule_that_a_change_of_policy_brings(own, monkeypatch):
    def change():
        before = live.proxy.rules.policy
        live.policy.write_text("format: 1\nrules: [{name: a, phrases: [Acme], action: stop}]\n")
        wait_for(lambda: live.proxy.rules.policy is not before, 10)

    monkeypatch.setattr(watch, "STILL_SECONDS", 0.01)
    live = own("name: a, phrases: [Walmart]")
    events = live.events([chunk({"content": "Hi"}), change, chunk(call('{"a": "', "f")), chunk(call('Acme"}')), *END])
    assert events[-1]["choices"][0]["finish_reason"] == "content_filter"
    assert "tool_calls" not in json.dumps(events)


def test_only_more_text_shows_that_an_item_of_a_response_was_not_cut(api):
    items = [("reasoning", [CUT]), ("message", ["\n"])]
    *events, last = stream_of(items[0], status="incomplete")
    for answer in (response_of(items, "incomplete"), [*events, {"type": "keepalive"}, last]):
        assert "4111" not in api.post(answer, PATH).text
    assert read(api, stream_of(*items, status="incomplete"))[0] == "Card: \n"
    assert read(api, stream_of(*items))[0] == f"{CUT}\n"


def test_rules_on_input_read_every_key_of_the_clients_data(api):
    def fields(card):
        data = {"id": card, "source": card, "card_token": card, card: 1}
        document = {"type": "document", "source": {"type": "text", "data": card}}
        messages = [{"role": "tool", "content": each} for each in (data, [data], [document])]
        others = {"documents": [data], "chat_template_kwargs": data, "prompt": {"id": "p", "variables": data}}
        return {"messages": messages, "user": CARD} | others

    api.post(completion(content="Hi"), **fields(CARD))
    assert api.sent == {"model": "m", "stream": False} | fields("[redacted]")
    for file in ({"type": "input_file", "file_data": "a"}, {"type": "document", "source": {"type": "base64"}}):
        assert api.post({}, PATH, prompt={"id": "p", "variables": {"a": file}}).status_code == 400


def test_parts_are_guarded_alone_and_joined(api):
    def parts(*texts):
        return [{"type": "text", "text": each} for each in texts]

    api.post({}, messages=[{"role": "user", "content": parts("Mail ada@", "ex.org at", "Globex")}])
    assert api.sent["messages"][0]["content"][0]["text"] == "Mail [redacted] at\n[redacted]"
    texts, shown = ["Go to Wal", "mart or to", "Walmart"], "Go to Wal[redacted] or to[redacted]"
    reply = api.post(completion(content=parts(*texts))).json()
    assert gathered(reply, "choices", 0, "message", "content", "text") == shown
    items = [("message", [each]) for each in texts]
    pieces, response = read(api, stream_of(*items))
    assert (pieces, response.output_text, len(response.blocklist["hits"])) == (shown, shown, 2)
    api.answer = response_of(items)
    assert api.openai.responses.create(model="m", input="Hello").output_text == shown


def test_a_chunk_has_text_only_in_its_delta_and_keeps_its_notes(api):
    pieces, notes = ["Card", " 4111", " 1111", " 1111", " 1111"], {"citations": ["https://ex.org/a"]}
    answer = [
        chunk({"content": each, "channel": "final"}, message={"content": "".join(pieces[: at + 1])}, **FILTERS)
        | {"response": each}
        | notes
        for at, each in enumerate(pieces)
    ]
    events = api.events([*answer, *END])
    assert (content(events), len(events[-1]["blocklist"]["hits"])) == ("Card [redacted]", 1)
    assert "111" not in json.dumps(events)
    choice = events[0]["choices"][0]
    assert (events[0] | choice).items() >= (notes | FILTERS).items()
    assert choice["delta"]["channel"] == "final"
    cited = [{"type": "reference", "reference_ids": [1, 2]}]
    assert api.post(completion(content=cited)).json()["choices"][0]["message"]["content"] == cited


def test_a_copy_gets_the_rules_of_every_part(api):
    reply = api.post(completion(content="Zorblax") | {"__verbose": {"content": "<think>Zorblax</think>"}}).json()
    assert reply["choices"][0]["message"]["content"] == "Zorblax"
    assert reply["__verbose"]["content"] == "<think>[redacted]</think>"
    shell = {"type": "local_shell_call", "action": {"type": "exec", "env": {"id": "Walmart", "Walmart": "1"}}}
    assert "Walmart" not in api.post({"output": [shell]}, PATH).text


def test_no_error_has_the_operators_key(api):
    error = {"error": {"message": f"bad key {KEY}"}}
    for answer in (error, [error], completion("error", error)):
        assert "bad key [key]" in api.post(answer).text
    assert "bad key [key]" in api.post([{"type": "error", "message": f"bad key {KEY}"}], PATH).text


def test_tokens_pass_only_if_they_spell_a_clean_text(api):
    def entry(text, *others):
        return {"token": "token_id:1", "bytes": list(text.encode()), "top_logprobs": [entry(each) for each in others]}

    def passed(**tokens):
        choice = api.post(completion(content="Hi", more=tokens)).json()["choices"][0]
        return [choice[name] for name in tokens]

    assert passed(token_ids=[1, 2]) == [[]]
    assert passed(logprobs={"tokens": ["token_id:1"]}) == [None]
    assert passed(logprobs={"content": [entry("Wal"), entry("mart")]}, token_ids=[1, 2]) == [None, []]
    assert passed(logprobs={"content": [entry("Hi", " Walmart", "Ho")]}) == [{"content": [entry("Hi", "Ho")]}]
    assert "Walmart" not in api.post(completion() | {"prompt_logprobs": [{"1": {"decoded_token": "Walmart"}}]}).text


@pytest.mark.parametrize("head", [{"id": ""}, {"index": 0}])
def test_calls_that_share_an_id_or_an_index_are_told_apart(api, head):
    def calls(*addresses):
        pairs = zip(("pay", "send", "send"), addresses, strict=True)
        return [head | {"function": {"arguments": json.dumps({'"}': to}), "name": name}} for name, to in pairs]

    given, tools = calls(*["ada@ex.org"] * 3), [{"function": {"name": name}} for name in ("pay", "send")]
    whole = [api.post(completion(tool_calls=given), tools=tools).json()]
    together = api.events([chunk({"tool_calls": given}), *END], tools=tools)
    apart = api.events([*(chunk({"tool_calls": [each]}) for each in given), *END], tools=tools)
    for events in (whole, together, apart):
        messages = [each["choices"][0].get("message") or each["choices"][0]["delta"] for each in events]
        got = [each for message in messages for each in message.get("tool_calls", ())]
        assert got == calls("ada@ex.org", "[redacted]", "[redacted]")
        assert [hit["call"] for hit in events[-1]["blocklist"]["hits"]] == [1, 2]


def test_arguments_are_parsed_once(api, monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **more: parsed.append(text) or loads(text, **more))
    api.post([chunk(call('{"r":[{}', "f")), *[chunk(call(',{"k":1}'))] * 20, chunk(call("]}")), *END])
    assert sum(str(each).startswith('{"r"') for each in parsed) == 1


def test_a_call_in_the_middle_of_a_phrase_shows_none_of_it(api):
    answer = [chunk({"content": "Ask Ana Maria "}), chunk(call("{}", "f")), *said("Silva now")]
    assert content(api.events(answer)) == "Ask [redacted] now"


def test_failures_are_named(api, own):
    events = api.events([chunk({"content": "One. "}, "stop"), chunk({"content": "Two."}, "stop"), DONE])
    assert (content(events), events[-1]["error"]["code"]) == ("One. ", "upstream_failed")
    response = api.post(completion("error", {"error": {"code": 429, "message": "slow down"}}), messages=HELLO)
    assert (response.status_code, response.json()["error"]["message"]) == (429, "slow down")
    slow = own(request_timeout=0.1)
    slow.answer = [HANG]
    assert slow.http.get("/v1/models").json()["error"]["code"] == "timeout"


def test_a_response_may_close_all_its_items_at_the_end_and_number_none(api):
    *events, last = stream_of(("reasoning", ["Tell them"]), ("message", [CUT]))
    events.sort(key=lambda each: each["type"].endswith(".done"))
    answer = [{key: value for key, value in each.items() if key != "output_index"} for each in (*events, last)]
    for most, shown in ((5, "Card: "), (6, CUT)):
        output = api.events(answer, PATH, max_output_tokens=most)[-1]["response"]["output"]
        assert (output[0]["summary"][0]["text"], output[1]["content"][0]["text"]) == ("Tell them", shown)
