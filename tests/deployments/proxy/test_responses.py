"""`/v1/responses`, which sends each text in pieces and then four times whole."""

import json

import openai
import pytest

from tests.deployments.proxy.rig import DIE, HANG, splits
from tests.servers import wait_for

PATH = "/v1/responses"
SEALED = "gAAAAABo3kq0Zr8x1Vt5/Walmart/9fQ2mLw7Yc4=="
KINDS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_summary_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
}


def item_of(at, kind, text, name="send"):
    item = {"id": f"item_{at}", "type": kind, "status": "completed" if text else "in_progress"}
    if kind == "function_call":
        return item | {"call_id": f"call_{at}", "name": name, "arguments": text}
    if kind == "reasoning":
        return item | {
            "summary": [{"type": "summary_text", "text": text}] * bool(text),
            "encrypted_content": SEALED,
        }
    logprobs = [{"token": text, "logprob": -1, "bytes": list(text.encode()), "top_logprobs": []}]
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    return item | {"role": "assistant", "content": [part] * bool(text)}


def response_of(items, status="completed"):
    output = [item_of(at, kind, "".join(pieces), *name) for at, (kind, pieces, *name) in enumerate(items)]
    usage = {"input_tokens": 3, "output_tokens": 5, "total_tokens": 8}
    return {"id": "resp_1", "object": "response", "status": status, "output": output, "usage": usage, "tools": []}


def stream_of(*items, status="completed"):
    """An item is its type, its pieces and perhaps a tool's name. The events come in OpenAI's order."""
    events = [("created", {"response": response_of([], "in_progress")})]
    for at, (kind, pieces, *name) in enumerate(items):
        (stem, key), whole = KINDS[kind], item_of(at, kind, "".join(pieces), *name)
        place = {"item_id": whole["id"], "output_index": at}
        parts, is_summary = whole.get("content") or whole.get("summary") or [], kind == "reasoning"
        place |= {"summary_index" if is_summary else "content_index": 0} if parts else {}
        part_event = "reasoning_summary_part" if is_summary else "content_part"
        events += [("output_item.added", {"output_index": at, "item": item_of(at, kind, "", *name)})]
        events += [(f"{part_event}.added", place | {"part": each | {"text": "", "logprobs": []}}) for each in parts]
        events += [(f"{stem}.delta", place | {"delta": each, "logprobs": [{"token": each}]}) for each in pieces]
        events += [(f"{stem}.done", place | {key: "".join(pieces)})]
        events += [(f"{part_event}.done", place | {"part": each}) for each in parts]
        events += [("output_item.done", {"output_index": at, "item": whole})]
    events += [(status, {"response": response_of(items, status)})]
    return [{"type": f"response.{kind}", "sequence_number": at} | each for at, (kind, each) in enumerate(events)]


def read(rig, answer, **fields):
    """Through the openai package, which fails on events out of order. Gives the text of the pieces, and the end."""
    rig.answer = answer
    with rig.openai.responses.stream(model="m", input="Hello", **fields) as stream:
        events = list(stream)
    assert [each.sequence_number for each in events] == list(range(len(events)))
    added, done = ([each.item.id for each in events if each.type.endswith(f"item.{it}")] for it in ("added", "done"))
    assert added == done == [each.id for each in events[-1].response.output]
    return "".join(each.delta for each in events if each.type.endswith(".delta")), events[-1].response


@pytest.mark.parametrize("kind", KINDS)
def test_a_match_is_hidden_in_every_event_however_it_is_split(proxy, kind):
    every = splits('{"a": "Walmart"}')
    answer = stream_of(*((kind, each) for each in every))
    raw = proxy.post(answer, PATH).text.replace(SEALED, "")
    assert "Wal" not in raw
    assert "mart" not in raw
    text, response = read(proxy, answer)
    assert text == '{"a": "[redacted]"}' * len(every)
    assert len(response.blocklist["hits"]) == len(every)


def test_pieces_in_an_unknown_shape_are_left_out(proxy):
    *begun, end = stream_of(("message", ["Hi"]))
    pieces = [{"type": "response.thought.delta", "delta": {"text": each}} for each in ("Wal", "mart")]
    assert "Wal" not in proxy.post([*begun, *pieces, end], PATH).text


def test_a_whole_response(proxy):
    mail = ['{"to": "ada@ex.org"}']
    items = [
        ("reasoning", ["Not Walmart"]),
        ("message", ["Hi"]),
        ("function_call", mail),
        ("function_call", mail, "pay"),
    ]
    given = response_of(items) | {"instructions": "Never say Walmart", "output_text": "Hi Walmart"}
    reply = proxy.post(given, PATH).json()
    expected = response_of(
        [("reasoning", ["Not [redacted]"]), items[1], ("function_call", ['{"to": "[redacted]"}']), items[3]]
    )
    assert reply["output"] == expected["output"]
    assert (reply["instructions"], reply["output_text"], reply["usage"]) == ("Never say Walmart", "Hi", given["usage"])
    assert [(hit["part"], hit.get("call")) for hit in reply["blocklist"]["hits"]] == [
        ("reasoning", None),
        ("arguments", 0),
    ]


@pytest.mark.parametrize(("status", "fields"), [("incomplete", {}), ("completed", {"max_output_tokens": 5})])
def test_a_limit_cannot_cut_a_match_short(proxy, status, fields):
    items = [("reasoning", ["Tell them"]), ("message", ["Card: 4111 ", "1111 1111"])]
    assert "4111" not in proxy.post(stream_of(*items, status=status), PATH, **fields).text
    assert "4111" not in proxy.post(response_of(items, status), PATH, **fields).text
    assert read(proxy, stream_of(*items, status=status), **fields)[0] == "Tell themCard: "


@pytest.mark.parametrize("ending", [[DIE], [], [{"type": "error", "message": "no", "error": {"message": "no"}}]])
def test_a_stream_that_dies_gives_an_error_and_no_held_text(proxy, ending):
    answer = [*stream_of(("message", ["Card: 4111 ", "1111 1111"]))[:-1], *ending]
    assert "4111" not in proxy.post(answer, PATH).text
    with pytest.raises(openai.APIError):
        read(proxy, answer)


def test_a_failed_response_gives_no_held_text(proxy):
    events = proxy.events(stream_of(("message", ["Card: 4111 ", "1111 1111"]), status="failed"), PATH)
    assert events[-1]["type"] == "response.failed"
    assert "4111" not in json.dumps(events)


@pytest.mark.parametrize(
    ("items", "pieces", "answer"),
    [
        ([("message", ["So you sh", "ould buy it", " now and"])], "So ", "So \n\n"),
        ([("reasoning", ["So you should buy"]), ("message", ["Yes"])], "So ", ""),
        ([("message", ["Sure. "]), ("function_call", ['{"a": "you ', 'should buy"}'])], "Sure. ", "Sure. "),
    ],
)
def test_a_stop_rule_closes_the_response_in_good_order(stopping, items, pieces, answer):
    text, streamed = read(stopping, [*stream_of(*items), HANG])
    assert text.replace("\n", "") == f"{pieces}I can't advise."
    wait_for(lambda: not stopping.open_requests, 10)
    stopping.answer = response_of(items)
    for response in (streamed, stopping.openai.responses.create(model="m", input="Hello")):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "content_filter")
        assert response.output_text == f"{answer}I can't advise."
        assert "function_call" not in [each.type for each in response.output]
        assert [hit["action"] for hit in response.blocklist["hits"]] == ["stop"]


def test_calls_and_replies_that_waited_for_a_stop_rule_arrive_whole(own):
    rig = own("name: a, phrases: [risk-free], action: stop, replaces: reply, message: No advice.")
    items = [("reasoning", ["Hm."]), ("message", ["Fi", "ne"]), ("function_call", ["{", "}"])]
    assert read(rig, stream_of(*items))[0] == "Hm.Fine{}"
    text, response = read(rig, stream_of(*items, ("message", ["It is risk-free"])))
    assert (text, response.output_text, len(response.output)) == ("No advice.", "No advice.", 1)
