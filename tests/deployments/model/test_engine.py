import asyncio
import random
import threading

import numpy as np
import pytest

from decoding.rules.blocklist import Blocklist
from deployments.model import outbox
from deployments.model.engine import loop as engine
from deployments.sampler import lists
from deployments.sampler import service as sampler
from tests import rule
from tests.scripted import SIZE, WORDS, change_list_at, deltas_of, id_of, only, rambles, says

SLIDING = {"n_positions": 20, "bridle": {"format_version": 1, "sliding_context": True}}
WORD_IDS = [id_of(word) for word in WORDS]


def random_request(rng, shared):
    mode = rng.choice([{}, {"temperature": 1}, {"temperature": 1, "n": 3}, {"num_beams": 3, "n": 2}])
    blocks = rng.choice([{}, {"blocked_token_ids": rng.sample(WORD_IDS, 5)}, {"blocked_phrases": ["blue*", "sun s*"]}])
    prompt = shared[: rng.randrange(len(shared))] + rng.choices(WORD_IDS, k=rng.randint(1, 20))
    return {"prompt": prompt, "max_tokens": rng.randint(1, 30), "seed": rng.randrange(9)} | mode | blocks


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("seed", range(18))
def test_each_request_equals_its_solo_run_however_few_the_pages(stage, seed):
    rng, script = random.Random(seed), rambles(2, WORD_IDS)
    shared = rng.choices(WORD_IDS, k=50)
    requests = [random_request(rng, shared) for _ in range(10)]
    config = SLIDING if seed % 3 == 0 else {}
    crowded = stage(script, config=config, pages=rng.choice([14, 20, 200]), max_batch_size=rng.choice([2, 8, 32]))
    roomy = stage(script, config=config)
    assert crowded.together(requests, [rng.randrange(300) for _ in requests]) == [roomy.generate(**r) for r in requests]


@pytest.mark.parametrize("config", [{}, SLIDING])
def test_tokens_equal_a_loop_without_a_cache(stage, config):
    script, tokens = rambles(among=WORD_IDS), WORD_IDS * 2
    reply = stage(script, config=config).generate(tokens, max_tokens=40)
    for token in reply["choices"][0]["token_ids"]:
        assert token == script(tokens[-config.get("n_positions", 256) :]).argmax()
        tokens = [*tokens, token]


def test_only_the_window_of_a_long_prompt_is_kept(stage):
    served = stage(rambles(among=WORD_IDS), config=SLIDING)
    task = served.model.scheduler.add([5] * 10_000, width=1)
    assert task.rows[0].tokens == [5] * 20
    served.model.scheduler.remove(task)


def test_a_long_prompt_is_read_beside_running_streams(stage):
    served, sizes = stage(rambles(among=WORD_IDS)), []
    run = served.runner.run
    served.runner.run = lambda batch: sizes.append(sorted(len(c.tokens) for c in batch.chunks)) or run(batch)
    served.together([{"prompt": ">", "max_tokens": 60}, {"prompt": "x" * 200, "max_tokens": 1}], [0, 5])
    reading = [size for size in sizes if size[-1] > 1]
    assert len(reading) >= 8
    assert all(size[0] == 1 and size[-1] <= 25 for size in reading)


@pytest.mark.parametrize(("others", "expected"), [(0, [24] * 8), (1, [24, 24, 24, *[12] * 5, *[8] * 8])])
def test_chunks_shrink_deep_in_a_prompt_only_while_others_wait(stage, others, expected):
    served, chunks = stage(rambles(among=WORD_IDS)), []
    run = served.runner.run
    served.runner.run = lambda batch: chunks.extend(batch.chunks) or run(batch)
    served.together(
        [{"prompt": ">", "max_tokens": 60}] * others + [{"prompt": "x" * 200, "max_tokens": 1}], [0, 5][: others + 1]
    )
    sizes = [len(chunk.tokens) for chunk in chunks if chunk.tokens[-1] == id_of("x")]
    assert sizes[:-1] == expected


def test_beams_share_the_prompts_pages(stage):
    served = stage(rambles(among=WORD_IDS), pages=12 + 8)
    assert len(served.generate("x" * 193, num_beams=8, n=8, max_tokens=10)["choices"]) == 8
    assert served.runner.tokens_computed == 193 + 8 * 9


def test_a_second_turn_reads_only_what_is_new(stage):
    served, fields = stage(rambles(among=WORD_IDS)), {"max_tokens": 20, "temperature": 0}
    first = served.generate("x" * 100, **fields)["choices"][0]["token_ids"]
    second = [id_of("x")] * 100 + first + WORD_IDS[:3]
    before = served.runner.tokens_computed
    reply = served.post("/v1/completions", prompt=second, **fields).json()
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 112}
    assert served.runner.tokens_computed - before == 123 - 112 + 19
    assert reply["choices"][0]["text"] == stage(rambles(among=WORD_IDS)).generate(second, **fields)["text"]


def test_a_request_too_large_for_the_cache_is_refused_and_a_default_gives_way(stage):
    served = stage(rambles(among=WORD_IDS), pages=4)
    for stream in (False, True):
        error = served.post(prompt=">", max_tokens=40, n=2, stream=stream).json()["error"]
        assert error["param"] == "max_tokens"
        assert "at most 32 tokens" in error["message"]
    assert served.post(prompt="x" * 100).json()["error"]["param"] == "prompt"
    assert served.generate(n=2)["usage"]["completion_tokens"] == 64


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("fields", [{}, {"num_beams": 2}, {"echo": True, "logprobs": 0, "max_tokens": 0}])
def test_a_row_of_broken_logits_fails_only_its_request(stage, value, fields):
    served = stage(lambda tokens: np.full(SIZE, value) if tokens[0] == id_of("!") else says(" dog" * 9)(tokens))

    async def both():
        bodies = [{"prompt": ">", "temperature": 0}, {"prompt": "!!"} | fields]
        return await asyncio.gather(*(served.client.post("/v1/completions", json=body) for body in bodies))

    good, bad = served.run(both())
    assert good.json()["choices"][0]["text"] == " dog" * 9
    assert bad.status_code == 503
    assert "NaN" in bad.json()["error"]["message"]


def test_a_failed_step_leaves_no_false_page_in_the_prefix_cache(stage):
    served, faults = stage(rambles(among=WORD_IDS)), [MemoryError()]
    run = served.runner.run

    def flaky(batch):
        if faults:
            raise faults.pop()
        return run(batch)

    served.runner.run = flaky
    assert served.generate("x" * 50) == stage(rambles(among=WORD_IDS)).generate("x" * 50)
    assert served.recorder.resumes == 1


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_clients_leave(stage, stream):
    served = stage(rambles(among=WORD_IDS), max_batch_size=1)

    async def leave():
        body = {"prompt": ">", "max_tokens": 250, "stream": stream}
        clients = [asyncio.create_task(served.client.post("/generate", json=body)) for _ in range(2)]
        await until(lambda: served.model.engine.totals.steps > 3 and served.model.scheduler.waiting)
        steps = served.model.engine.totals.steps
        for client in clients:
            client.cancel()
        await asyncio.sleep(0.1)
        return served.model.engine.totals.steps - steps

    assert served.run(leave()) <= 2
    assert served.recorder.outcomes == ["cancelled"] * 2


def test_only_the_request_with_a_new_list_waits_for_it(stage, monkeypatch):
    served, may_finish, compile_ = stage(says(" dog" * 30)), threading.Event(), lists.CompiledList
    served.generate()
    monkeypatch.setattr(lists, "CompiledList", lambda *given: may_finish.wait(20) and compile_(*given))

    async def race():
        body = {"prompt": ">", "temperature": 0, "max_tokens": 30}
        slow = asyncio.create_task(served.client.post("/generate", json=body | {"blocked_phrases": ["dog"]}))
        quick = await served.client.post("/generate", json=body)
        assert not slow.done()
        may_finish.set()
        return quick.json()["text"], (await slow).json()["text"]

    quick, slow = served.run(race())
    assert quick == " dog" * 30
    assert not rule.is_blocked(slow, ["dog"])


def test_a_request_whose_list_is_slow_leaves_the_batch_and_sends_only_that_list(stage, monkeypatch):
    monkeypatch.setattr(sampler, "SLOW_DECISION_SECONDS", -1)
    served, calls = stage(says(" dog" * 9), operator=Blocklist.of(["cat"])), []
    served.generate()
    served.sample = lambda call: calls.append([each.phrases for each in call.lists]) or served.sampler(call)
    replies = served.together([{"prompt": ">"}, {"prompt": ">", "blocked_phrases": ["moon"]}])
    assert [reply["text"] for reply in replies] == [" dog" * 9] * 2
    assert list(filter(None, calls)) == [[("moon",)]] * 10


def test_a_paced_stream_sends_its_first_token_at_once_and_loses_none(stage, monkeypatch):
    monkeypatch.setattr(outbox, "MOST_PAUSE_SECONDS", 60)
    monkeypatch.setattr(outbox, "LEAST_PAUSE_SECONDS", 60)
    monkeypatch.setattr(outbox, "HEARTBEAT_SECONDS", 60)
    served, sizes = stage(says(" dog" * 9)), []

    async def counting(job):
        async for item in served.model.generate(job):
            sizes.extend(len(update.deltas) for update in getattr(item, "updates", ()))
            yield item

    served.route = counting
    assert deltas_of(served.stream()) == [" dog"] * 9
    assert sizes == [1, 9]


@pytest.mark.parametrize("fields", [{}, {"n": 2}, {"num_beams": 2}])
@pytest.mark.usefixtures("rewinding")
def test_a_running_request_switches_list_and_only_new_text_counts(stage, rewinding, fields):
    served, new = stage(lambda _: only({id_of(" dog"): 20, id_of(" cat"): 0})), Blocklist.of(["dog"])
    change_list_at(served, 5, new)
    events = served.stream(max_tokens=10, **fields)
    dogs = events[-1]["text"].count("dog")
    assert events[-1]["text"] == "".join(deltas_of(events)) == " dog" * dogs + " cat" * (10 - dogs)
    assert dogs == 5 or ("num_beams" in fields and dogs < 5)
    assert events[-1]["blocklist"]["version"] == served.policy_of(new).version


def test_unsent_text_is_checked_against_a_new_list(stage):
    served = stage(says(" dog blue moon dog"))
    change_list_at(served, 3, Blocklist.of(["blue"]))
    text = served.generate(stop=" blue moon river", max_tokens=8)["text"]
    assert text.startswith(" dog")
    assert not rule.is_blocked(text, ["blue"])


def test_a_step_that_never_ends_is_noticed(stage, monkeypatch):
    monkeypatch.setattr(engine, "STEP_TIMEOUT_SECONDS", 0.01)
    release = threading.Event()
    served = stage(lambda tokens: release.wait(20) and says(" dog")(tokens), threaded=True)

    async def watch():
        client = asyncio.create_task(served.client.post("/generate", json={"prompt": ">", "temperature": 0}))
        await until(lambda: served.model.engine.is_stuck)
        release.set()
        return await client

    assert served.run(watch()).json()["text"] == " dog"
    assert not served.model.engine.is_stuck


def test_the_samplers_caches_are_bounded(stage, monkeypatch):
    monkeypatch.setattr(lists, "REQUEST_LISTS_BYTES", 2**20)
    served = stage(says(" dog"), operator=Blocklist.of(["cat"]))
    served.together([{"prompt": ">", "blocked_phrases": [f"word{number}"]} for number in range(20)])
    cached = served.run(served.sampler.load())
    assert len(cached.lists._requests) <= 4
    assert len(cached.lists._policies) == 1
