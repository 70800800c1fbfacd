"""Chats and completions: every string of the model's is guarded, wherever and however it arrives."""

import json

import openai
import pytest

from tests.deployments.proxy.rig import (
    DIE,
    DONE,
    HANG,
    HELLO,
    USAGE,
    call,
    chunk,
    completion,
    content,
    gathered,
    said,
    splits,
)
from tests.servers import wait_for

TEXT, SHOWN = "At Wal-Mart, ada@ex.org", "At [redacted], [redacted]"
PLACES = [
    ("content",),
    ("refusal",),
    ("reasoning_content",),
    ("reasoning_details", 0, "text"),
    ("provider_specific_fields", "notes"),
    ("function_call", "arguments"),
    ("tool_calls", 0, "function", "name"),
]


def nested(path, text):
    if not path:
        return text
    inner = nested(path[1:], text)
    return [{"index": path[0], **inner}] if isinstance(path[0], int) else {path[0]: inner}


def final(rig, answer, **fields):
    rig.answer = answer
    with rig.openai.chat.completions.stream(model="m", messages=HELLO, **fields) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("path", PLACES, ids=str)
def test_a_match_is_hidden_wherever_it_stands_and_however_it_is_split(proxy, path):
    every = splits(TEXT)
    answer = [
        chunk(nested(path, each[at]), index=n) for at in range(len(TEXT)) for n, each in enumerate(every) if each[at:]
    ]
    events = proxy.events([*answer, *(chunk(finish="stop", index=n) for n in range(len(every))), DONE], n=len(every))
    assert {gathered(events, "choices", n, "delta", *path) for n in range(len(every))} == {SHOWN}
    assert len(events[-1]["blocklist"]["hits"]) == 2 * len(every)
    whole = proxy.post(completion(**nested(path, TEXT))).json()
    assert gathered(whole, "choices", 0, "message", *path) == SHOWN


def test_completions_and_a_match_that_the_prompt_begins(proxy):
    def piece(text, index=0, finish=None):
        return {"choices": [{"index": index, "text": text, "finish_reason": finish}]}

    answer = [piece("mart "), piece("mart ", 1), piece("Wal"), piece("mart", finish="stop"), piece("", 1, "stop"), DONE]
    events = proxy.events(answer, "/v1/completions", prompt=["Go to Wal", "A "])
    assert [gathered(events, "choices", n, "text") for n in (0, 1)] == ["[redacted] [redacted]", "mart "]
    assert proxy.post(piece(TEXT, finish="stop"), "/v1/completions", prompt="").json()["choices"][0]["text"] == SHOWN


def test_arguments_are_read_as_json_and_each_call_is_whole_before_the_next(proxy):
    first, second = '{"to": "ada\\u0040ex.org", "at": "W\\u0061lmart", "x": "Wal"}', '{"to": "ada@ex.org"}'
    pieces = [call("", "send"), *map(call, first), call("", "pay", 1), *(call(each, index=1) for each in second)]
    tools = [{"type": "function", "function": {"name": name}} for name in ("send", "pay")]
    answer = [chunk({"role": "assistant"}), *map(chunk, pieces), chunk(finish="tool_calls"), DONE]
    send, pay = final(proxy, answer, tools=tools).message.tool_calls
    assert json.loads(send.function.arguments) == {"to": "[redacted]", "at": "[redacted]", "x": "Wal"}
    assert (pay.function.name, pay.function.arguments) == ("pay", second)
    events = proxy.events(answer, tools=tools)
    order = [each["index"] for event in events for each in event["choices"][0]["delta"].get("tool_calls", ())]
    assert order == sorted(order)
    assert {(hit["part"], hit["call"]) for hit in events[-1]["blocklist"]["hits"]} == {("arguments", 0)}


def test_arguments_that_come_as_an_object_and_fields_outside_the_choices(proxy):
    answer = completion(**call({"id": "Walmart", "n": 1}, "send")) | {"citations": ["Walmart"], "raw": {"tokens": [1]}}
    reply = proxy.post(answer).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == {"id": "[redacted]", "n": 1}
    assert (reply["citations"], reply["raw"]) == (["[redacted]"], {"tokens": []})
    pieces = [chunk({"content": each}, text=each) | {"__verbose": {"content": each}} for each in ("Wal", "mart")]
    assert "Wal" not in proxy.post([*pieces, chunk(finish="stop"), DONE]).text


def test_thinking_ends_before_the_answer_begins_and_counts_once_under_two_names(proxy):
    thoughts = [chunk({"reasoning": each, "reasoning_content": each}) for each in ("Not Wal", "mart. Say hi.")]
    events = proxy.events([*thoughts, *said("Hi")])
    deltas = [each["choices"][0]["delta"] for each in events]
    texts = [each.get("reasoning") or each.get("content") or "" for each in deltas]
    assert "".join(texts) == "Not [redacted]. Say hi.Hi"
    assert events[-1]["blocklist"]["hits"] == [
        {"choice": 0, "at": 4, "rule": "rivals", "action": "redact", "part": "reasoning"}
    ]
    mixed = [chunk({"reasoning": "Wal"}), chunk({"content": "Hi"}), chunk({"reasoning": "mart"}), *said()]
    assert gathered(proxy.events(mixed), "choices", 0, "delta", "reasoning") == "[redacted]"


def listed(*tokens, others=()):
    alternatives = [{"token": each, "logprob": -2, "bytes": list(each.encode())} for each in others]
    entries = [
        {"token": each, "logprob": -1, "bytes": list(each.encode()), "top_logprobs": alternatives} for each in tokens
    ]
    return {"logprobs": {"content": entries}, "token_ids": [7] * len(tokens)}


@pytest.mark.parametrize("is_a_stream", [False, True])
def test_tokens_pass_only_where_nothing_was_hidden(proxy, is_a_stream):
    def last(*tokens, text=None, others=()):
        if not is_a_stream:
            return proxy.post(completion(content=text or "".join(tokens), more=listed(*tokens, others=others))).json()
        pieces = [chunk({"content": "" if text else each}, **listed(each, others=others)) for each in tokens]
        *before, end = proxy.events([*pieces, *said(text or "")])
        assert not any(each["choices"][0].get(key) for each in before for key in ("logprobs", "token_ids"))
        return end

    assert (
        last("A", " shop", others=[" Walmart", " b"])["choices"][0].items()
        >= listed("A", " shop", others=[" b"]).items()
    )
    hidden = last("A", " Wal", "mart")["choices"][0]
    assert (hidden["logprobs"], hidden["token_ids"]) == (None, [])
    assert last("Wal", "mart", " Hi", text="Hi")["choices"][0]["logprobs"] is None


@pytest.mark.parametrize("ending", [[DIE], [], [DONE], [b"data: {oops\n\n"], [chunk(finish="error"), DONE]])
def test_a_stream_that_dies_gives_an_error_and_no_held_text(proxy, ending):
    proxy.answer, pieces = [chunk({"content": "Pay with 4111 1111 1111"}), *ending], []
    stream = proxy.openai.chat.completions.create(model="m", messages=HELLO, stream=True)
    with pytest.raises(openai.APIError, match="the API behind the proxy"):
        pieces.extend(each.choices[0].delta.content for each in stream)
    assert "".join(pieces) in ("Pay ", "Pay with ")


def test_the_apis_own_error_ends_a_stream_and_is_guarded_too(proxy):
    events = proxy.events([chunk({"content": "Wal"}), {"error": {"message": "bad: Walmart", "code": 500}}, *said("k")])
    assert (content(events), events[-1]["error"]) == ("", {"message": "bad: [redacted]", "code": 500})


@pytest.mark.parametrize(("finish", "fields"), [("length", {}), ("stop", {"stop": [" 1111"]})])
def test_a_limit_or_a_stop_string_cannot_cut_a_match_short(proxy, finish, fields):
    text = "Card: 4111 1111 1111"
    assert content(proxy.events(said(*text, finish=finish), **fields)) == "Card: "
    assert proxy.post(completion(finish, content=text), **fields).json()["choices"][0]["message"]["content"] == "Card: "
    assert content(proxy.events(said(*text))) == text


def test_a_stop_rule_ends_the_apis_work_once_no_choice_is_left(stopping):
    choice = final(stopping, [*said("Well, you sh", "ould buy", " it and more")[:-2], HANG])
    assert (choice.message.content, choice.finish_reason) == ("Well, \n\nI can't advise.", "content_filter")
    wait_for(lambda: not stopping.open_requests, 10)
    pieces = [
        chunk({"content": "You should buy it and"}),
        chunk({"content": " more"}),
        chunk({"content": "No"}, "stop", 1),
    ]
    events = stopping.events([*pieces, HANG], n=2)
    assert (content(events), content(events, 1)) == ("I can't advise.", "No")


@pytest.mark.parametrize("is_a_stream", [False, True])
def test_a_stop_in_thinking_or_a_call_gives_the_message_and_no_half_of_a_call(stopping, is_a_stream):
    def message(*deltas, **fields):
        if is_a_stream:
            return final(stopping, [chunk({"role": "assistant"}), *map(chunk, deltas), *said()[1:]], **fields).message
        stopping.answer = completion(**{key: value for each in deltas for key, value in each.items()})
        return stopping.openai.chat.completions.create(model="m", messages=HELLO, **fields).choices[0].message

    stopped = message({"content": "Sure."}, call('{"note": "you should buy it"}', "send"))
    assert (stopped.content, stopped.tool_calls) == ("Sure.I can't advise.", None)
    stopped = message({"reasoning_content": "So you should buy"}, {"content": "It is good"})
    assert (stopped.reasoning_content, stopped.content) == ("So ", "I can't advise.")
    stopped = message({"content": '{"a": "you should buy"}'}, response_format={"type": "json_object"})
    assert (stopped.content, stopped.refusal) == ('{"a": "', "I can't advise.")
    (passed,) = message(call('{"note": "hi"}', "send")).tool_calls
    assert (passed.function.name, passed.function.arguments) == ("send", '{"note": "hi"}')


def test_a_rule_may_replace_a_sentence_or_the_whole_reply(own):
    rig = own(
        "name: a, phrases: [risk-free], action: stop, replaces: reply, message: No advice.",
        "name: b, phrases: [Acme], action: redact, replaces: sentence, replacement: '[cut]'",
    )
    thought = chunk({"reasoning_content": "Let me see."})
    events = rig.events([thought, *said("Fine. It is risk", "-free, yes")])
    assert [each["choices"][0]["delta"] for each in events] == [{"role": "assistant", "content": "No advice."}]
    whole = rig.post(completion(reasoning_content="Let me see.", content="It is risk-free")).json()
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": "No advice."}
    usage = {"choices": [], "usage": USAGE}
    events = rig.events([thought, *said("Hi. Try Ac", "me now. Bye")[:-1], usage, DONE])
    assert (content(events), events[-1]["usage"]) == ("Hi. [cut] Bye", USAGE)


def test_events_may_be_framed_in_any_way_that_the_standard_allows(proxy):
    first, last = (
        json.dumps(chunk({"content": "é Wal"}), ensure_ascii=False, indent=1),
        json.dumps(chunk({"content": "mart"}, "stop")),
    )
    data = (
        ": Walmart\r\nevent: x\r\n" + "".join(f"data:{line}\r\n" for line in first.splitlines()) + f"\r\ndata: {last}"
    )
    response = proxy.events([bytes([each]) for each in data.encode()])
    assert content(response) == "é [redacted]"
