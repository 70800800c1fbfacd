"""A request with many rows does not shut out one with few."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from ray.serve.config import AutoscalingConfig

from deployments.model.autoscaling import autoscaling_stats, by_rows
from deployments.tokenizer import relay
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from tests.scripted import id_of, only

HOG = {"prompt": list("abcdefgh"), "n": 16, "max_tokens": 200, "ignore_eos": True}


def add_job(scheduler, prompts, width, length=3):
    job = object()
    return [scheduler.add([random.randrange(999) for _ in range(length)], width, job=job) for _ in range(prompts)]


def step(scheduler):
    plan = scheduler.next_plan()
    for task in plan.ready:
        kept = len(task.rows[0].tokens) - task.prompt_length
        scheduler.advance(task, [(row % len(task.rows), kept, 7) for row in range(task.width)])
    return plan


def generated(task):
    return len(task.rows[0].tokens) - task.prompt_length


@pytest.mark.parametrize(
    "hogs", [[(8, 16)], [(128, 1)], [(1, 16)] * 12, [(8, 16)] * 2 + [(1, 9)] * 5, [(32, 1, 4000)]], ids=str
)
def test_a_small_request_starts_at_once_in_a_step_without_the_hogs(hogs):
    scheduler = Scheduler(PagePool(20_000), 32, 64)
    for hog in hogs:
        add_job(scheduler, *hog)
    for _ in range(20):
        step(scheduler)
    (small,) = add_job(scheduler, 1, 1)
    plans = [step(scheduler) for _ in range(4)]
    assert plans[0].tasks == [small]
    assert generated(small) == 4
    assert all(len(plan.batch.chunks) <= 32 for plan in plans)


@pytest.mark.parametrize("hogs", [[(8, 1, 3500)], [(32, 1, 900)], [(1, 1, 3500)] * 8], ids=str)
@pytest.mark.parametrize("length", [20, 250, 600])
def test_a_prompt_behind_many_long_ones_gets_half_of_the_prefill(hogs, length):
    scheduler = Scheduler(PagePool(20_000), 32, 256)
    for hog in hogs:
        add_job(scheduler, *hog)
    for _ in range(10):
        step(scheduler)
    (small,) = add_job(scheduler, 1, 1, length)
    for _ in range(1 + length // 128):
        step(scheduler)
    assert generated(small) >= 1


def test_a_wide_job_alone_has_the_whole_batch():
    scheduler = Scheduler(PagePool(2000), 32, 64)
    add_job(scheduler, 8, 16)
    assert [len(step(scheduler).batch.chunks) for _ in range(4)] == [2, 32, 32, 32]


def test_a_prompt_is_read_in_smaller_chunks_while_a_stream_waits_for_the_step():
    scheduler = Scheduler(PagePool(2000), 32, 256, prefill_beside_streams=64)
    (stream,) = add_job(scheduler, 1, 1, length=300)
    assert [len(chunk.tokens) for chunk in step(scheduler).batch.chunks] == [256]
    step(scheduler)
    add_job(scheduler, 1, 1, length=300)
    assert [len(chunk.tokens) for chunk in step(scheduler).batch.chunks] == [1, 64]
    assert generated(stream) == 2


def test_a_prompt_is_read_in_slices_while_a_stream_awaits_its_decision():
    scheduler = Scheduler(PagePool(2000), 32, 256, prefill_beside_streams=64)
    add_job(scheduler, 1, 1, length=20)
    assert scheduler.next_plan().ready
    add_job(scheduler, 1, 1, length=300)
    assert [len(chunk.tokens) for chunk in scheduler.next_plan().batch.chunks] == [64]


def test_a_flood_of_small_requests_does_not_starve_a_wide_one():
    scheduler = Scheduler(PagePool(2000), 32, 256)
    small = [task for _ in range(32) for task in add_job(scheduler, 1, 1)]
    (wide,) = add_job(scheduler, 1, 16)
    for _ in range(32 + 10 * 17):
        step(scheduler)
        scheduler.remove(small.pop(0))
        small += add_job(scheduler, 1, 1)
    assert generated(wide) >= 10


def test_a_small_request_passes_one_that_waits_for_an_earlier_ones_pages():
    scheduler = Scheduler(PagePool(40), 32, 512)
    (first,), (second,), (small,) = (add_job(scheduler, 1, 1, length) for length in (400, 400, 3))
    step(scheduler)
    assert [generated(task) for task in (first, second, small)] == [1, 0, 1]


def test_later_requests_cannot_keep_a_long_prompt_from_its_pages():
    scheduler = Scheduler(PagePool(40), 32, 512)
    (first,), (long,) = (add_job(scheduler, 1, 1, length) for length in (200, 500))
    later = [task for _ in range(3) for task in add_job(scheduler, 1, 1, 70)]
    step(scheduler)
    scheduler.remove(first)
    for _ in range(4):
        later += add_job(scheduler, 1, 1, 70)
        step(scheduler)
        scheduler.remove(later.pop(0))
    assert generated(long) >= 1


def test_rows_fill_the_queue_for_wide_requests_only(stage, monkeypatch):
    monkeypatch.setattr(relay, "RETRY_SECONDS", 0)
    served = stage(lambda _: only({id_of(" dog"): 30}), pages=4000)
    totals = served.model.engine.totals

    async def crowd():
        hogs = [asyncio.create_task(served.client.post("/v1/completions", json=HOG)) for _ in range(2)]
        while len(served.model.scheduler.rows_by_job()) < 2 or totals.steps < 3:
            await asyncio.sleep(0)
        third = await served.client.post("/v1/completions", json=HOG)
        small = await served.client.post("/generate", json={"prompt": ">", "max_tokens": 4, "n": 2})
        assert not any(hog.done() for hog in hogs)
        for hog in hogs:
            hog.cancel()
        await asyncio.wait(hogs)
        return third, small

    third, small = served.run(crowd())
    assert (third.status_code, third.json()["error"]["code"]) == (429, "queue_full")
    assert small.json()["text"] == " dog" * 4


def test_rows_count_towards_autoscaling():
    scheduler = Scheduler(PagePool(10), 32, 64)
    for prompts, width in [(8, 16), (1, 15), (1, 1)]:
        add_job(scheduler, prompts, width)
    stats = autoscaling_stats(scheduler.rows_by_job().values(), scheduler.max_rows)
    context = SimpleNamespace(
        current_num_replicas=1,
        total_num_requests=3,
        aggregated_metrics={name: {"replica": value} for name, value in stats.items()},
        config=AutoscalingConfig(target_ongoing_requests=24),
    )
    assert by_rows(context)[0] == (32 + 15 + 1) / 24
