"""Engines that die, hang, fill up or change, and clients that leave."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from deployments.cluster.condition import Condition
from deployments.cluster.upstreams import UpstreamWatch
from deployments.messages import Failed, Progress
from deployments.upstream import line, server
from tests.deployments.upstream.tiny import id_of
from tests.scripted import deltas_of

LONG = {"prompt": "E", "max_tokens": 40, "temperature": 0}
WHOLE = " la di" * 20


def hold(double, after=10):
    """The engine stops at this many tokens, prompt included, until the returned event is set."""
    goes_on = asyncio.Event()
    double.is_held = False

    async def before_token(tokens):
        if len(tokens) >= after and not goes_on.is_set():
            double.is_held = True
            await goes_on.wait()

    double.before_token = before_token
    return goes_on


def begin(served, path="/v1/completions", key="", **fields):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return served.loop.get_loop().create_task(served.client.post(path, json=LONG | fields, headers=headers))


def finish(served, request):
    response = served.run(asyncio.wait_for(request, 30))
    assert response.status_code == 200, response.text
    return [choice["text"] for choice in response.json()["choices"]]


@pytest.mark.parametrize("mode", [{}, {"n": 2}, {"num_beams": 2}])
def test_a_reply_goes_on_from_another_engine(upstream, mode):
    served = upstream(doubles=[{}, {}])
    first, second = served.doubles
    hold(first)
    request = begin(served, **mode)
    served.run(served.until(lambda: first.is_held and served.model.pool.seated[0].job.has_begun))
    served.run(first.kill())
    assert set(finish(served, request)) == {WHOLE}
    assert any(len(each["prompt"]) >= 10 for each in second.requests)


def test_a_reply_waits_for_its_engine_and_never_goes_on_with_another_vocabulary(upstream, other_folder):
    served = upstream()
    double, (engine,), goes_on = served.double, served.model.pool.servers, hold(served.double)
    request = begin(served)
    served.run(served.until(lambda: double.is_held and served.model.pool.seated[0].job.has_begun))
    served.run(double.kill())
    error = served.post("/v1/completions", **LONG)
    assert (error.status_code, error.json()["error"]["code"]) == (503, "unavailable")

    own, double.tokenizer = double.tokenizer, Tokenizer.from_file(str(other_folder / "tokenizer.json"))
    goes_on.set()
    double.requests.clear()
    served.run(double.start())
    served.run(served.until(lambda: engine.is_misfit))
    assert f"its token {id_of(' moon')} is ' river', and the model's is ' moon'" in served.post(**LONG).text
    assert not double.requests

    double.tokenizer = own
    assert finish(served, request) == [WHOLE]


def test_an_engine_that_is_swapped_between_two_polls_is_noticed(upstream):
    served = upstream()
    decode = served.double.tokenizer.decode
    served.double.tokenizer = SimpleNamespace(decode=lambda ids, **_: decode([id_ + 1 for id_ in ids]))
    assert "has another vocabulary" in served.post(**LONG).text
    assert not served.double.requests


def test_one_missed_check_fails_no_request(upstream, monkeypatch):
    monkeypatch.setattr(server, "POLL_SECONDS", 60)
    served, misses = upstream(), [TimeoutError()]
    connection = served.model.pool.servers[0].connection
    ask = connection.ask

    async def miss_once(*arguments):
        if misses:
            raise misses.pop()
        return await ask(*arguments)

    connection.ask = miss_once
    assert served.generate("A")["text"] == " blue moon."
    assert not misses


def test_a_stream_that_hangs_or_fails_is_begun_again(upstream, monkeypatch):
    monkeypatch.setattr(line, "MOST_SILENT_SECONDS", 0.05)
    served, faults = upstream(), {10: "hang", 20: "error"}

    async def before_token(tokens):
        if (fault := faults.pop(len(tokens), None)) == "error":
            raise RuntimeError("EngineCore encountered an issue")
        await asyncio.sleep(60 if fault else 0)

    served.double.before_token = before_token
    assert "".join(deltas_of(served.stream(**LONG))) == WHOLE
    assert not faults


def test_a_job_resumes_on_another_replica(upstream):
    served, losses = upstream(hops=True, run_ahead=4), []
    route = served.route

    async def lose_the_replica_twice(job):
        async with aclosing(route(job)) as items:
            async for item in items:
                yield item
                if len(losses) < 2 and isinstance(item, Progress) and item.updates:
                    losses.append(job)
                    yield Failed("the model replica was lost", may_resume=True)
                    return

    served.route = lambda job: lose_the_replica_twice(replace(job, is_suspect=True))  # It then reports every step.
    fields = {"n": 3, "max_tokens": 16, "blocked_phrases": ["di la di"], "on_block": "rewind"}
    assert finish(served, begin(served, **fields)) == finish(served, begin(served, **fields))
    assert len(losses) == 2


def test_a_client_that_leaves_frees_the_engines_slot(upstream):
    served = upstream()
    hold(served.double)
    request = begin(served, n=2)
    served.run(served.until(lambda: served.double.open == 2))
    request.cancel()
    served.run(served.until(lambda: not served.double.open and not served.model.pool.seated))


def test_the_engine_gets_one_batch_and_a_full_queue_is_a_429(upstream):
    served = upstream(max_batch_size=2)
    goes_on = hold(served.double, after=0)
    requests = [begin(served, max_tokens=2) for _ in range(24)]
    served.run(served.until(lambda: any(each.done() for each in requests) and served.double.open == 2))
    goes_on.set()
    statuses = [served.run(asyncio.wait_for(each, 30)).status_code for each in requests]
    assert set(statuses) == {200, 429}
    assert statuses.count(200) >= 16
    assert served.double.most_open == 2


def test_a_wide_job_gives_up_a_row_to_a_narrow_one(upstream):
    served = upstream(max_batch_size=2)
    goes_on = hold(served.double)
    wide = begin(served, n=4)
    served.run(served.until(lambda: served.double.is_held))
    assert finish(served, begin(served, prompt="A")) == [" blue moon."]
    goes_on.set()
    assert finish(served, wide) == [WHOLE] * 4


@pytest.mark.parametrize(("status", "ours"), [(429, (429, 429)), (500, (503, 503)), (400, (400, 503))])
def test_an_engines_error_shows_neither_its_key_nor_hidden_text(upstream, monkeypatch, caplog, status, ours):
    monkeypatch.setenv(server.KEY_VARIABLE, "open-sesame")
    monkeypatch.setattr(line, "MOST_BUSY_SECONDS", 0.02)
    served = upstream(doubles=[{"key": "open-sesame"}])
    served.double.status = status
    first = served.post(**LONG)

    async def fail_once_begun(tokens):
        served.double.status = status

    served.double.status, served.double.before_token = 200, fail_once_begun
    later = served.post("/v1/completions", prompt="D", max_tokens=2, temperature=0, blocked_kinds=["email"])
    served.double.key = "another"
    refused = served.post(**LONG)
    assert (first.status_code, later.status_code, refused.status_code) == (*ours, 503)
    for secret in ("open-sesame", " ada"):
        assert secret not in first.text + later.text + refused.text + caplog.text


def test_a_conversation_goes_back_to_the_engine_that_has_its_prefix(upstream):
    served, openings = upstream(doubles=[{}, {}]), [letter * 40 for letter in "wxyz"]
    for prompt in (*openings, *(opening + "more" * 4 for opening in openings[::-1])):
        served.generate(prompt + "A")
    firsts = [{request["prompt"][0] for request in double.requests} for double in served.doubles]
    assert list(map(len, firsts)) == [2, 2]
    assert not firsts[0] & firsts[1]


def test_health_fails_only_while_no_engine_can_be_used(upstream):
    served, contexts = upstream(doubles=[{"max_model_len": 99}, {}]), []
    watch = UpstreamWatch(list, lambda: asyncio.sleep(0, Condition()), contexts.append)
    for double, engine, status in zip(served.doubles, served.model.pool.servers, (200, 503), strict=True):
        served.run(double.kill())
        served.run(served.until(lambda engine=engine: engine.error))
        watch.take([SimpleNamespace(**served.model.status)])
        served.condition = served.run(watch.condition())
        assert served.run(served.client.get("/health")).status_code == status
    assert contexts == [99, 99]


@pytest.mark.parametrize("fields", [{}, {"num_beams": 2}])
def test_a_reply_leaves_an_engine_that_hangs_while_its_front_end_answers(upstream, monkeypatch, fields):
    served, hung, recovers = upstream(doubles=[{}, {}], request_timeout=30), [], asyncio.Event()
    whole = served.generate(**LONG | fields)["text"]
    monkeypatch.setattr(line, "MOST_SILENT_SECONDS", 0.2)

    async def before_token(double, tokens):
        hung.extend([double] * (len(tokens) >= 8 and not hung))
        if double in hung:
            await recovers.wait()

    for double in served.doubles:
        double.before_token = partial(before_token, double)
    assert [served.generate(**LONG | fields)["text"] for _ in range(2)] == [whole] * 2
    assert hung
    recovers.set()
