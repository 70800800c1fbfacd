"""Tenants take turns for rows, pages, prefill, the queue and the sampler's work on lists."""

import asyncio
import random
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest

from decoding.rules.policy import Policy
from deployments.model import sampler_client
from deployments.model.engine import loop
from deployments.sampler import lists
from deployments.sampler import service as sampler
from deployments.tokenizer import queues
from deployments.tokenizer.errors import ApiError
from deployments.tokenizer.http.body import LARGEST_BODY, Lane
from model.scheduling import occupancy
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from tests.deployments.model.test_engine import SLIDING, WORD_IDS, random_request, until
from tests.deployments.model.test_sharing import generated, step
from tests.scripted import id_of, only, rambles

HOG, OTHER = b"hog", b"other"


def add(scheduler, tenant, count=1, length=3, width=1, **options):
    prompts = ([random.randrange(999) for _ in range(length)] for _ in range(count))
    return [scheduler.add(prompt, width, tenant=tenant, **options) for prompt in prompts]


def run(scheduler, steps):
    return [step(scheduler) for _ in range(steps)]


def steps_until(scheduler, task, tokens):
    return next(steps for steps in range(1, 2000) if step(scheduler) and generated(task) >= tokens)


@pytest.mark.parametrize("hogs", [(32, 1), (48, 1), (20, 16)], ids=str)
def test_a_tenant_gets_a_row_in_every_step_beside_a_full_batch(hogs):
    scheduler = Scheduler(PagePool(2000), 32, 256)
    add(scheduler, HOG, hogs[0], width=hogs[1])
    run(scheduler, 10)
    assert steps_until(scheduler, *add(scheduler, OTHER), tokens=4) == 4


def test_a_tenant_with_few_rows_starts_in_steps_of_its_own_but_cannot_keep_the_batch_waiting():
    scheduler = Scheduler(PagePool(2000), 32, 256, small_steps_are_quick=True)
    add(scheduler, HOG, 32)
    run(scheduler, 10)
    (first,) = add(scheduler, OTHER)
    assert [len(plan.tasks) for plan in run(scheduler, 10)] == [1] * 8 + [32] * 2
    scheduler.remove(first)
    sizes = []
    for _ in range(5):
        (short,) = add(scheduler, OTHER)
        sizes += [len(plan.tasks) for plan in run(scheduler, 4)]
        scheduler.remove(short)
    assert sizes == ([1] * 8 + [32]) * 2 + [1] * 2


def test_even_a_lone_prompt_is_read_in_shorter_steps_near_its_end():
    scheduler = Scheduler(PagePool(500), 32, 256, costly_depth=576)
    (long,) = add(scheduler, HOG, length=7700)
    sizes = [len(step(scheduler).batch.chunks[0].tokens) for _ in range(200) if long.prefill_left]
    assert (sizes[0], sizes[-2]) == (256, 64)


@pytest.mark.parametrize(
    "loads",
    [[(32, 1), (32, 1)], [(48, 1), (16, 1)], [(2, 16), (31, 1)], [(1, 16), (1, 16), (30, 1)], [(11, 1)] * 3],
    ids=str,
)
def test_busy_tenants_get_equal_rows(loads):
    scheduler, rows = Scheduler(PagePool(2000), 32, 256), Counter()
    for tenant, (count, width) in enumerate(loads):
        add(scheduler, bytes([tenant]), count, width=width)
    for plan in run(scheduler, 60):
        assert len(plan.batch.chunks) <= 32
        for task in plan.ready:
            rows[task.tenant] += task.width
    assert len(rows) == len(loads)
    assert max(rows.values()) - min(rows.values()) <= 64


def test_a_tenant_cannot_save_up_rows():
    scheduler = Scheduler(PagePool(2000), 32, 256)
    add(scheduler, HOG, 32)
    add(scheduler, OTHER)
    run(scheduler, 50)
    add(scheduler, OTHER, 31)
    assert sum(task.tenant == HOG for plan in run(scheduler, 4) for task in plan.ready) >= 48


def test_a_task_as_wide_as_the_batch_is_not_starved_by_another_tenant():
    scheduler = Scheduler(PagePool(2000), 16, 256)
    add(scheduler, OTHER)
    add(scheduler, HOG)
    (wide,) = add(scheduler, HOG, width=15)
    add(scheduler, OTHER)
    run(scheduler, 60)
    assert generated(wide) >= 3


def test_a_short_request_does_not_wait_for_its_own_tenants_long_ones():
    scheduler = Scheduler(PagePool(2000), 32, 256)
    add(scheduler, HOG, 32, max_tokens=1000)
    run(scheduler, 5)
    (long,), (short,) = add(scheduler, HOG, max_tokens=1000), add(scheduler, HOG, max_tokens=4)
    assert steps_until(scheduler, short, tokens=4) <= 5
    assert scheduler.waiting == [long]


@pytest.mark.parametrize("pages", [484, 728, 1456, 20_000])
@pytest.mark.parametrize("hogs", [(8, 7700), (48, 200)], ids=str)
def test_a_prompt_gets_pages_and_half_of_the_prefill_whatever_another_tenant_has_sent(pages, hogs):
    scheduler = Scheduler(PagePool(pages), 32, 256)
    add(scheduler, HOG, *hogs)
    run(scheduler, 3)
    assert steps_until(scheduler, *add(scheduler, OTHER, length=400), tokens=1) <= 4


def test_long_prompts_leave_pages_for_their_own_tenants_short_one():
    scheduler = Scheduler(PagePool(1456), 32, 256)
    add(scheduler, HOG, 8, 7700)
    run(scheduler, 3)
    assert steps_until(scheduler, *add(scheduler, HOG, length=400), tokens=1) <= 4


def test_when_pages_run_out_the_tenant_with_the_most_gives_way():
    scheduler = Scheduler(PagePool(60), 32, 256)
    add(scheduler, HOG, 16)
    run(scheduler, 5)
    (other,) = add(scheduler, OTHER)
    run(scheduler, 200)
    assert generated(other) == 200
    assert scheduler.waiting


def test_tenants_that_each_need_most_of_the_cache_take_long_turns():
    scheduler = Scheduler(PagePool(100), 32, 64)
    tasks = add(scheduler, HOG, length=1000) + add(scheduler, OTHER, length=990)
    order = [plan.tasks[0] for plan in run(scheduler, 600)]
    assert 3 <= sum(task is not last for last, task in pairwise(order)) <= 5
    assert min(map(generated, tasks)) >= 200


@pytest.mark.parametrize("idle_steps", [0, 5])
def test_another_tenants_small_requests_cannot_starve_one_that_needs_the_whole_cache(idle_steps):
    scheduler = Scheduler(PagePool(100), 32, 64)
    (large,) = add(scheduler, HOG, length=1400)
    for _ in range(20):
        (small,) = add(scheduler, OTHER, length=700)
        steps_until(scheduler, small, tokens=1)
        scheduler.remove(small)
        run(scheduler, idle_steps)
        if generated(large):
            break
    assert generated(large) >= occupancy.TURN_TOKENS


def by_tenant(served):
    """A request's tenant is named by its seed, so that a stage needs no policy and no keys."""
    generate = served.relay.generate
    served.model._sampler.policy = Policy.of(tenants="012")
    object.__setattr__(
        served.relay, "generate", lambda job: generate(replace(job, tenant=str(job.tasks[0].spec.options.seed % 3)))
    )
    return served


@pytest.mark.parametrize("seed", range(6))
def test_each_request_equals_its_solo_run_however_tenants_preempt_each_other(stage, monkeypatch, seed):
    monkeypatch.setattr(occupancy, "PATIENCE_STEPS", 4)
    monkeypatch.setattr(occupancy, "TURN_TOKENS", 2)
    monkeypatch.setattr(queues, "OFFER_SECONDS", 0)
    rng, script, preempted = random.Random(seed), rambles(2, WORD_IDS), []
    shared = rng.choices(WORD_IDS, k=50)
    requests = [random_request(rng, shared) for _ in range(12)]
    config = SLIDING if seed % 4 == 0 else {}
    crowded = by_tenant(
        stage(script, config=config, pages=14, max_batch_size=rng.choice([2, 8]), run_ahead=1 + seed % 3)
    )
    preempt = occupancy.Occupancy.preempt
    monkeypatch.setattr(occupancy.Occupancy, "preempt", lambda *given: preempted.append(preempt(*given)))
    replies = crowded.together(requests, [rng.randrange(100) for _ in requests])
    assert preempted
    roomy = by_tenant(stage(script, config=config))
    assert replies == [roomy.generate(**request) for request in requests]


def start(served, tenant, **fields):
    body = {"prompt": ">", "temperature": 0, "max_tokens": 4, "seed": tenant} | fields
    return asyncio.create_task(served.client.post("/generate", json=body))


def dogs(_):
    return only({id_of(" dog"): 30})


def test_a_flood_fills_only_its_own_tenants_queue_and_is_served_in_order(stage, monkeypatch):
    monkeypatch.setattr(queues, "OFFER_SECONDS", 0)
    served, ended = by_tenant(stage(dogs, max_batch_size=2)), []

    async def flood():
        first = [start(served, 0, max_tokens=250) for _ in range(3)]
        while len(served.model.scheduler.rows_by_job()) < 3:
            await asyncio.sleep(0)
        queued = [start(served, 0) for _ in range(16)]
        for request in queued:
            request.add_done_callback(ended.append)
        refused, other = await start(served, 0), await start(served, 1)
        assert (refused.status_code, other.json()["text"]) == (429, " dog" * 4)
        assert not any(request.done() for request in first + queued)
        for request in (*first, queued.pop(0), queued.pop(5)):  # Clients may leave from any place in the queue.
            request.cancel()
        assert [reply.json()["text"] for reply in await asyncio.gather(*queued)] == [" dog" * 4] * 14
        assert ended[2:] == queued

    served.run(flood())
    assert served.recorder.queued[-1] == 0


def test_a_queue_does_not_wait_for_a_job_that_was_offered_to_a_hung_replica(stage, monkeypatch):
    monkeypatch.setattr(queues, "PATIENCE_SECONDS", 0)
    served, offers = stage(dogs), []

    async def hang():
        yield await asyncio.Event().wait()

    async def busy():
        yield queues.BUSY

    served.route = lambda job: offers.append(job) or [busy(), hang(), served.model.generate(job)][len(offers) - 1]

    async def pass_it():
        stuck = start(served, 0)
        await until(lambda: len(offers) == 2)
        assert (await start(served, 0)).json()["text"] == " dog" * 4
        stuck.cancel()

    served.run(pass_it())


def test_large_bodies_are_read_in_turns_and_a_flood_of_them_refuses_only_its_own():
    lane, read = Lane(), []

    async def flood():
        bodies = (lane.run(tenant, LARGEST_BODY, partial(read.append, tenant)) for tenant in ["hog"] * 9 + ["other"])
        return await asyncio.gather(*bodies, return_exceptions=True)

    assert [isinstance(outcome, ApiError) for outcome in asyncio.run(flood())] == [False] * 8 + [True, False]
    assert read == ["hog", "other", *["hog"] * 7]


@pytest.mark.parametrize(("tenant", "entries"), [(1, 3), (0, 1)], ids=["another tenant's", "a small one"])
def test_a_new_list_does_not_wait_for_all_of_a_flood_of_large_ones(stage, monkeypatch, tenant, entries):
    monkeypatch.setattr(sampler_client, "LARGEST_SMALL_LIST", 2)
    served, may_go, compiled, compile_ = by_tenant(stage(dogs)), threading.Event(), [], lists.CompiledList
    served.generate()

    def slowly(blocklist, lexicon):
        may_go.wait(20)
        compiled.append("mine" in blocklist.phrases)
        return compile_(blocklist, lexicon)

    monkeypatch.setattr(lists, "CompiledList", slowly)

    async def flood():
        requests = [start(served, 0, blocked_phrases=[f"word{number}", "cat", "moon"]) for number in range(8)]
        requests.append(start(served, tenant, blocked_phrases=["mine", "cat", "moon"][:entries]))
        await until(lambda: len(served.model._sampler._background) == 9)
        may_go.set()
        return [reply.json()["text"] for reply in await asyncio.gather(*requests)]

    assert served.run(flood()) == [" dog" * 4] * 9
    assert compiled.index(True) <= 1


def test_a_tenants_large_lists_rest_only_while_another_tenant_is_served(stage, monkeypatch):
    monkeypatch.setattr(sampler_client, "LARGEST_SMALL_LIST", 0)
    monkeypatch.setattr(sampler_client, "REST_AFTER_A_LARGE_LIST", 1e9)
    served = by_tenant(stage(dogs))

    async def share():
        for word in ("cat", "moon"):
            await start(served, 0, blocked_phrases=[word])
        other = start(served, 1, max_tokens=250)
        await start(served, 0, blocked_phrases=["river"])
        assert not other.done()
        resting = start(served, 0, blocked_phrases=["sun"])
        await other
        assert not resting.done()
        resting.cancel()

    served.run(share())


def test_lists_that_are_slow_only_together_leave_the_batch(stage, monkeypatch):
    monkeypatch.setattr(sampler, "MOST_BATCH_SECONDS", 0)
    served, decided = stage(dogs), []
    served.generate(blocked_phrases=["cat"])

    async def sample(call):
        outcomes = await served.sampler(call)
        if not call.lists:
            decided.append(
                [len(task.rules) for task, o in zip(call.tasks, outcomes, strict=True) if hasattr(o, "state")]
            )
        return outcomes

    served.sample = sample
    replies = served.together(
        [{"prompt": ">", "max_tokens": 4, "blocked_phrases": each} for each in [["cat"]] * 4 + [[]]]
    )
    assert [reply["text"] for reply in replies] == [" dog" * 4] * 5
    assert max(map(sum, decided)) == 1


SCORED = {"prompt": "a" * 40, "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 0, "blocked_phrases": ["*aab*"]}


def test_a_prompt_that_is_slow_to_score_is_read_a_token_at_a_time(stage, monkeypatch):
    expected = stage(dogs).post("/v1/completions", **SCORED).json()["choices"]
    monkeypatch.setattr(loop, "USUAL_SCORING_SECONDS", 1e-9)
    served = stage(dogs)
    assert served.post("/v1/completions", **SCORED).json()["choices"] == expected
    assert served.model.engine.totals.steps >= 39


def test_a_list_that_is_too_slow_on_a_scored_prompt_fails_only_its_request(stage, monkeypatch):
    monkeypatch.setattr(loop, "MOST_SCORING_SECONDS", 0)
    served = stage(dogs)
    assert served.post("/v1/completions", **SCORED).json()["error"]["message"] == loop.COSTLY_SCORING
    assert served.post("/v1/completions", **SCORED | {"blocked_phrases": []}).status_code == 200
