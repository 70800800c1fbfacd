"""A request that makes a step raise, or that kills its replica, fails alone."""

import asyncio
import logging
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from deployments.messages import Failed
from deployments.model.engine import loop, tasks
from deployments.model.replica import ModelReplica
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.responses import error_response
from deployments.tokenizer.retries import LOSSES_BEFORE_TRIAL, TRIAL_STEPS, Losses
from tests.scripted import WORDS, id_of, rambles

SCRIPT = rambles(1.5, [id_of(word) for word in WORDS])
GOOD = [{"prompt": f"{seed}>", "seed": seed, "max_tokens": 60, "n": 1 + seed % 2} for seed in range(5)]
GOOD.append({"prompt": "x" * 150, "seed": 1, "max_tokens": 40, "echo": True, "logprobs": 1})
POISON = {"prompt": "!>", "seed": 0, "max_tokens": 60}


def is_poisonous(tokens, length):
    return tokens[0] == id_of("!") and len(tokens) >= length


def send(served, bodies):
    async def every():
        return await asyncio.gather(*(served.client.post("/v1/completions", json=body) for body in bodies))

    return served.run(every())


def choices_of(responses):
    return [response.json().get("choices") for response in responses]


@pytest.fixture
def undisturbed(stage):
    return choices_of(send(stage(SCRIPT), GOOD))


@pytest.mark.parametrize("length", [2, 5, 30])
def test_a_request_that_makes_a_step_raise_fails_alone(stage, undisturbed, length):
    def script(tokens):
        if is_poisonous(tokens, length):
            raise MemoryError
        return SCRIPT(tokens)

    served = stage(script)
    first, second, *good = send(served, [POISON, POISON, *GOOD])
    assert choices_of(good) == undisturbed
    assert all("the model failed in a step" in each.json()["error"]["message"] for each in (first, second))
    assert not served.model.is_stuck


def test_a_runner_that_always_raises_fails_the_health_check_and_its_requests_move_on(stage, undisturbed, monkeypatch):
    def device_assert(tokens):
        raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(loop, "TRIAL_PAUSE_SECONDS", 0.01)
    served = stage(device_assert)
    broken, runner, healthy = served.model, served.runner, served.start_model(SCRIPT)
    served.route = lambda job: (healthy if broken.is_stuck else broken).generate(job)
    assert choices_of(send(served, GOOD)) == undisturbed
    with pytest.raises(RuntimeError, match="every step fails"):
        served.run(ModelReplica.check_health(SimpleNamespace(_loops=[], _model=broken)))

    runner.script = SCRIPT
    served.run(asyncio.sleep(0.05))
    assert not broken.is_stuck


@pytest.mark.parametrize("length", [2, 30])
@pytest.mark.parametrize("place", [0, 3, 6])
def test_a_request_that_kills_its_replica_fails_alone(stage, undisturbed, length, place):
    dead = []

    def start():
        def script(tokens):
            if is_poisonous(tokens, length) and model not in dead:
                dead.append(model)
            return SCRIPT(tokens)

        served.model.task.cancel()
        served.model = model = served.start_model(script)

    async def route(job):
        model = served.model
        async with aclosing(model.generate(job)) as items:
            async for item in items:
                if model in dead:
                    break
                yield item
        if model in dead:
            if served.model is model:
                start()
            for running in list(model._tasks.by_scheduled.values()):
                model._tasks.fail(running, Failed(""))
            yield Failed("the model replica was lost", may_resume=True)

    served = stage(SCRIPT)
    served.route = route
    start()
    responses = send(served, [*GOOD[:place], POISON | {"stream": True}, *GOOD[place:]])
    assert "was tried 3 times" in responses.pop(place).text
    assert choices_of(responses) == undisturbed
    assert len(dead) == 3


def test_only_a_loss_during_its_own_trial_ends_a_request_and_its_client_is_told_not_to_retry():
    async def lose(losses, times):
        for _ in range(times):
            losses.record_loss(Failed("lost", may_resume=True))
            await losses.wait_for_turn()

    async def outlive_many_culprits():
        losses = Losses(asyncio.Lock())
        for _ in range(5):
            await lose(losses, LOSSES_BEFORE_TRIAL)
            for _ in range(TRIAL_STEPS):
                losses.record_step()
        await lose(losses, LOSSES_BEFORE_TRIAL + 1)

    with pytest.raises(ApiError, match="tried 13 times") as error:
        asyncio.run(outlive_many_culprits())
    assert error_response(error.value).headers["x-should-retry"] == "false"


def test_a_request_that_kills_every_sampler_fails_alone(stage, undisturbed):
    served = stage(SCRIPT)

    async def sample(call):
        if any(task.spec.lead == POISON["prompt"] and task.state.rows[0].ids for task in call.tasks):
            raise ConnectionError
        return await served.sampler(call)

    served.sample = sample
    bad, *good = send(served, [POISON, *GOOD])
    assert bad.status_code == 503
    assert choices_of(good) == undisturbed


def test_when_no_sampler_is_left_the_requests_do_not_each_wait_in_turn(stage):
    served, lone_calls = stage(SCRIPT), []

    async def sample(call):
        if len(call.tasks) == 3:
            served.sample = time_out
            raise ConnectionError
        return await served.sampler(call)

    async def time_out(call):
        lone_calls.append(call)
        raise TimeoutError

    served.sample = sample
    assert [each.json()["error"]["message"] for each in send(served, GOOD[:3])] == ["no sampler replica answered"] * 3
    assert len(lone_calls) == 1


@pytest.mark.parametrize("spoil", [lambda outcome: [], lambda outcome: [outcome._replace(moves=[(9, 9, 9)])]])
def test_a_fault_in_a_background_decision_fails_the_request_and_is_logged(stage, monkeypatch, caplog, spoil):
    monkeypatch.setattr(tasks, "logger", logging.getLogger("tasks"))
    served = stage(SCRIPT)

    async def sample(call):
        outcomes = await served.sampler(call)
        return spoil(*outcomes) if call.request_lists else outcomes

    served.sample = sample
    bad, good = send(served, [GOOD[0] | {"blocked_phrases": ["secret"]}, GOOD[0]])
    assert (bad.status_code, bad.json()["error"]["code"], good.status_code) == (503, "failed", 200)
    assert "A request failed with" in caplog.text
    assert "sampler_client.py" in caplog.text
    assert "secret" not in caplog.text
