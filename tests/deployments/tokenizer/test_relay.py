"""Requests outlive their replicas, here engines whose streams are cut."""

import asyncio
import random
from contextlib import aclosing

import pytest

from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from deployments.cluster.condition import Condition
from deployments.messages import Declined, Failed, ListStamp, SourceStamp
from deployments.tokenizer import relay, retries
from deployments.tokenizer.relay import QUEUE_FULL
from tests.scripted import WORDS, deltas_of, id_of, rambles, read_events

SCRIPT = rambles(1.5, [id_of(word) for word in WORDS])
LOST = Failed("the model replica was lost", may_resume=True)


def cut_streams(served, lengths, then=LOST, **engine):
    """Each of the first attempts gives that many items, and each later one goes to a fresh engine."""
    lengths = list(lengths)

    async def route(job):
        left = lengths.pop(0) if lengths else None
        async with aclosing(served.model.generate(job)) as items:
            while left != 0 and (item := await anext(items, None)):
                yield item
                left = left and left - 1
        if left == 0:
            served.retired = [*getattr(served, "retired", []), served.model]
            served.model = served.start_model(SCRIPT, **engine)
            yield then or await asyncio.Event().wait()

    served.route = route


@pytest.mark.parametrize("seed", range(24))
def test_a_resumed_stream_equals_an_undisturbed_one(stage, seed):
    rng = random.Random(seed)
    mode = [{"temperature": 1}, {"temperature": 1, "n": 3}, {"num_beams": 3, "n": 2}][seed % 3]
    fields = {"max_tokens": 60, "seed": seed, "blocked_phrases": ["blue b*", "*sun s*"], "stop": "dog dog d", **mode}
    fields |= {"logprobs": 2, "frequency_penalty": 0.2}
    served = stage(SCRIPT)
    undisturbed = served.stream(**fields)
    cut_streams(served, [rng.randrange(3), rng.randint(2, 6)])
    events = served.stream(**fields)
    assert served.recorder.resumes >= 1
    assert events[-1] == undisturbed[-1]
    assert all("".join(deltas_of(events, i)) == choice["text"] for i, choice in enumerate(events[-1]["choices"]))


def test_echoed_prompts_resume_each_from_its_own_place(stage):
    served, fields = stage(SCRIPT), {"prompt": ["ab", "c" * 90], "echo": True, "logprobs": 1, "max_tokens": 9}

    def by_choice():
        choices = [event["choices"][0] for event in served.stream("/v1/completions", **fields)]
        return sorted(choices, key=lambda choice: choice["index"])

    undisturbed = by_choice()
    cut_streams(served, [2, 3])
    assert by_choice() == undisturbed
    assert served.recorder.resumes == 2


def test_a_silent_replica_is_left(stage, monkeypatch):
    monkeypatch.setattr(relay, "LONGEST_SILENCE_SECONDS", 0.5)
    served = stage(SCRIPT)
    undisturbed = served.stream(max_tokens=20)
    cut_streams(served, [4], then=None)
    assert served.stream(max_tokens=20) == undisturbed
    assert served.recorder.resumes >= 1


def test_a_poisonous_request_is_tried_three_times(stage):
    served = stage(SCRIPT)
    cut_streams(served, [2] * 9)
    *_, last = served.stream(max_tokens=50)
    assert last["error"]["message"] == "the model replica was lost, and the request was tried 3 times"
    assert len(served.retired) == 3
    cut_streams(served, [0] * 9)
    assert served.post(prompt=">", stream=True).status_code == 503


def test_a_request_never_returns_to_an_older_list(stage):
    old, new = Blocklist.of(["cat"]), Blocklist.of(["cat", "dog"])
    served = stage(SCRIPT, operator=old, request_timeout=1.5)
    served.run(served.model.adopt(Policy.of(new)))
    cut_streams(served, [3], operator=old)
    *deltas, last = served.stream(max_tokens=50, logit_bias={id_of(" dog"): 100})
    assert "older blocklist" in last["error"]["message"]
    assert "dog" not in "".join(deltas_of(deltas))


def test_which_replica_is_behind():
    first, fresh_second = ListStamp("1", 10), ListStamp("2", 25)
    second = first.followed_by("2", 20)
    assert first.is_behind(second)
    assert first.is_behind(fresh_second)
    assert ListStamp("1", 30).is_behind(second)  # started late, on a node that the change has not reached
    assert not second.is_behind(ListStamp("1", 30))
    assert not second.is_behind(fresh_second)
    assert not second.followed_by("1", 40).is_behind(second)  # the operator went back
    assert second.is_behind(second.followed_by("1", 40))


def test_a_full_queue_refuses_a_new_request_and_not_an_accepted_one(stage):
    served = stage(SCRIPT)
    undisturbed = served.stream(max_tokens=20)
    cut_streams(served, [3])
    route, is_full = served.route, [True, True, False, True, False]

    async def crowded(job):
        if is_full.pop(0):
            yield QUEUE_FULL
            return
        async with aclosing(route(job)) as items:
            async for item in items:
                yield item

    served.route = crowded
    for stream in (False, True):
        refused = served.post(prompt=">", stream=stream)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["code"] == "queue_full"
    assert served.stream(max_tokens=20) == undisturbed


def test_a_request_that_never_leaves_the_queue_times_out(stage):
    served = stage(SCRIPT, request_timeout=0.05)
    cut_streams(served, [0], then=None)
    response = served.post(prompt=">")
    assert (response.status_code, response.json()["error"]["code"]) == (503, "timeout")


def test_a_failure_in_mid_stream_is_an_error_event_on_openai_routes(stage):
    served = stage(SCRIPT)
    cut_streams(served, [3], then=Failed("it broke"))
    events = read_events(served.post("/v1/completions", prompt=">", stream=True).text)
    assert events[0]["choices"][0]["text"]
    assert events[-1] == {"error": {"message": "it broke", "type": "server_error", "param": None, "code": "failed"}}


def test_a_new_replica_is_not_behind_when_its_sources_were_written_later():
    def stamp(digest, *sources, **fields):
        return ListStamp(digest, 50, sources=tuple(SourceStamp(*source) for source in sources), **fields)

    seen = stamp("2", ("file", "b", 20), ("user_config", "x", 5), replaced=("1",))
    assert not stamp("1", ("file", "a", 30), ("user_config", "x", 50)).is_behind(seen)  # the operator went back
    assert not stamp("1", ("file", "b", 20), ("user_config", "y", 50)).is_behind(seen)
    assert stamp("1", ("file", "a", 10), ("user_config", "x", 50)).is_behind(seen)  # the change has not come yet
    assert stamp("1", ("file", "a", 10), ("user_config", "y", 50)).is_behind(seen)


def with_weights(served, *hashes):
    """The model has the first hash, and each replica that replaces it has the next."""
    hashes, start = list(hashes), served.start_model
    served.model.weights = hashes.pop(0)

    def start_model(*arguments):
        model = start(*arguments)
        model.weights = hashes.pop(0)
        return model

    served.start_model = start_model


def test_a_reply_is_never_continued_by_other_weights(stage, monkeypatch):
    monkeypatch.setattr(retries, "DECLINED_SECONDS", 0)
    served = stage(SCRIPT)
    with_weights(served, "old", "new")
    cut_streams(served, [4])
    *deltas, last = served.stream(max_tokens=50)
    assert deltas
    assert "the model that began this reply has been replaced" in last["error"]["message"]
    assert served.runner.tokens_computed == 0


def test_a_reply_that_has_not_begun_may_move_to_other_weights(stage):
    served = stage(SCRIPT)
    with_weights(served, "old", "new")
    cut_streams(served, [1])
    assert served.stream(max_tokens=5)[-1]["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize("starting", [0, 1])
def test_a_job_that_every_replica_declines_is_given_up_unless_one_is_starting(stage, monkeypatch, starting):
    monkeypatch.setattr(retries, "DECLINED_SECONDS", 0)
    monkeypatch.setattr(relay, "RETRY_SECONDS", 0.001)
    served, declines = stage(SCRIPT), [Declined("not here")] * 9
    served.condition = Condition(starting_models=starting)

    async def decline():
        yield declines.pop()

    served.route = lambda job: decline() if declines else served.model.generate(job)
    response = served.post(prompt=">", max_tokens=2)
    assert response.status_code == (200 if starting else 503)
    assert starting or response.json()["error"]["message"] == "not here"


@pytest.mark.parametrize("stream", [False, True])
def test_requests_and_health_get_the_cause_when_no_replica_can_start(stage, monkeypatch, stream):
    monkeypatch.setattr(relay, "OUTAGE_CHECK_SECONDS", 0.001)
    served = stage(SCRIPT)
    assert served.run(served.client.get("/health")).status_code == 200
    served.condition = Condition("no model replica can start: it is broken")
    cut_streams(served, [0], then=None)
    for response in (served.post(prompt=">", stream=stream), served.run(served.client.get("/health"))):
        assert (response.status_code, response.json()["error"]["message"]) == (503, served.condition.outage)


def test_health_gives_the_cause_only_for_a_key(stage):
    served = stage(SCRIPT, api_key="key")
    served.condition = Condition("no model replica can start: /etc/policy.yaml is broken")
    replies = [
        served.run(served.client.get("/health", headers={"Authorization": f"Bearer {k}"})) for k in ("no", "key")
    ]
    assert [(reply.status_code, "policy.yaml" in reply.text) for reply in replies] == [(503, False), (503, True)]


def test_a_request_outlives_losses_that_are_far_apart(stage):
    served = stage(SCRIPT)
    undisturbed = served.stream(max_tokens=120)
    cut_streams(served, [25] * 4)
    assert served.stream(max_tokens=120)[-1] == undisturbed[-1]
    assert served.recorder.resumes == 4
