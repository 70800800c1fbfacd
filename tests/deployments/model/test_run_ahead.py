"""Running ahead and drafting change the speed, and never the reply."""

import asyncio
import random
from contextlib import aclosing
from types import SimpleNamespace

import pytest
import torch

from decoding.rules.blocklist import Blocklist
from decoding.rules.policy import Policy
from decoding.rules.rule import Rule
from decoding.sampling.shortlist import Shortlist
from deployments.messages import Failed
from deployments.model.engine import drafts, run_ahead
from deployments.model.engine.drafts import Drafter, Source
from model.errors import ModelError
from model.output import Output
from model.torch_backend.survey import survey_on_device
from tests.checkpoints import sentencepiece_tokenizer, write_checkpoint
from tests.scripted import END, SIZE, WORDS, deltas_of, id_of, only, prefers, rambles

AMONG = [*map(id_of, [*WORDS, *'s1" ']), END]
SAMPLING = [{}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 1, "top_k": 5, "top_p": 0.9}]
EXTRAS = [
    {},
    {"blocked_phrases": ["sun", "blue moon", "cat"], "on_block": "rewind", "match": "words"},
    {"blocked_phrases": ["sunflower", "catalog"], "match": "forms", "allowed_phrases": ["sunflower dog"]},
    {"blocked_phrases": ["cat", "sun"], "on_block": "mask"},
    {"blocked_phrases": ["dog", "blue moon"], "on_block": "redact"},
    {"blocked_token_ids": AMONG[:4]},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.3},
    {"presence_penalty": -0.5},
    {"stop": ["dog cat", "END N"]},
    {"min_tokens": 12, "logprobs": 2},
    {"structured_outputs": {"regex": "[a-z ]{30}( dog| cat)+END"}},
]
POLICY = Policy.of(rules=[Rule("digits", Blocklist.of(patterns=["1+ ?s"]), "redact", "#")])


def repetitive(noise):
    """Mostly a function of the last token, so that copies and a rougher draft model are often right."""

    def script(tokens):
        logits = rambles(4, AMONG)(tokens[-1:]) + noise * rambles(1)(tokens)
        logits[END] = min(logits[END], 1)
        return logits

    return script


def lose_the_replica_once(served, items):
    route, left = served.route, [items]

    async def losing(job):
        async with aclosing(route(job)) as stream:
            async for item in stream:
                yield item
                left[0] -= 1
                if left[0] == 0:
                    yield Failed("the model replica was lost", may_resume=True)
                    return

    served.route = losing


@pytest.fixture
def eager(monkeypatch):
    """Drafts whatever the clock says."""
    monkeypatch.setattr(Drafter, "_best_length", lambda self, source, rows, drafting: 3)


def mixed_requests(rng):
    return [
        {"prompt": rng.choices(AMONG[:-1], k=rng.randint(1, 20)), "max_tokens": rng.randint(12, 50), "seed": number}
        | rng.choice(SAMPLING)
        | rng.choice(EXTRAS)
        | rng.choice(EXTRAS)
        for number in range(5)
    ]


@pytest.mark.parametrize("seed", range(16))
def test_the_reply_is_the_same_for_any_run_ahead_and_with_any_drafts(either_stage, eager, seed):
    rng, script = random.Random(seed), repetitive(1)
    requests = mixed_requests(rng)
    common = {"operator": POLICY if seed % 2 else Policy.of()}
    plain = either_stage(script, **common).together(requests)
    for settings in (
        {"run_ahead": 2},
        {"run_ahead": 32, "drafts": "off"},
        {"run_ahead": 7, "draft_script": repetitive(0)},
    ):
        served = either_stage(script, pages=rng.choice([12, 256]), **common, **settings)
        assert served.together(requests) == plain
        assert served.model.engine.totals.guessed_right > 10
        lose_the_replica_once(served, 3)
        events = served.stream(**requests[0])
        assert events[-1] == plain[0]
        assert "".join(deltas_of(events)) == plain[0]["text"]
    assert served.model.engine.totals.drafted > served.model.engine.totals.drafted_right > 0


@pytest.mark.parametrize("seed", range(12))
def test_the_reply_is_the_same_whenever_decisions_arrive_and_steps_fail(either_stage, eager, monkeypatch, seed):
    rng, script = random.Random(seed), repetitive(1)
    requests = [*mixed_requests(rng), {"prompt": ">", "max_tokens": 9, "num_beams": 2}]
    common = {"operator": POLICY if seed % 2 else Policy.of()}
    plain = either_stage(script, **common).together(requests)
    monkeypatch.setattr(run_ahead, "MOST_WAIT_SECONDS", -1)
    served = either_stage(script, pages=rng.choice([12, 256]), run_ahead=9, draft_script=repetitive(0), **common)
    sample, run = served.sample, served.runner.run

    async def late(call):
        for _ in range(rng.randrange(9)):
            await asyncio.sleep(0)
        return await sample(call)

    def flaky(batch):
        if seed % 3 == 0 and len(batch.chunks) > 3 and rng.random() < 0.2:
            raise MemoryError
        return run(batch)

    served.sample, served.runner.run = late, flaky
    assert served.together(requests) == plain


def test_the_model_goes_on_while_the_sampler_decides(stage, monkeypatch):
    monkeypatch.setattr(run_ahead, "MOST_WAIT_SECONDS", -1)
    served, passes = stage(prefers(" dog cat" * 10), run_ahead=32, drafts="off"), []

    async def slow(call):
        before = served.model.engine.totals.steps
        for _ in range(5):
            await asyncio.sleep(0)
        passes.append(served.model.engine.totals.steps - before)
        return await served.sampler(call)

    served.sample = slow
    assert served.generate()["text"] == " dog cat" * 10
    assert min(passes[1:-2]) > 2
    assert served.model.engine.totals.steps == 21  # None was wasted.


def test_the_first_token_never_waits_and_then_one_call_decides_many(stage):
    served, calls = stage(prefers(" dog cat" * 10), run_ahead=8, drafts="off"), []
    served.sample = lambda call: calls.append(len(call.tasks[0].steps)) or served.sampler(call)
    assert served.generate()["text"] == " dog cat" * 10
    assert calls == [1, 8, 8, 4]


@pytest.mark.parametrize("sampling", SAMPLING)
def test_under_a_grammar_every_guess_is_right_and_no_whole_row_is_sent(stage, monkeypatch, sampling):
    monkeypatch.setattr("decoding.sampling.shortlist.SPARE", 5)
    fields = {"structured_outputs": {"regex": r"(\d[a-z ]{3}-){12}"}, "max_tokens": 60, "logprobs": 2, "seed": 0}
    served, rows = stage(rambles(2), hops=True, run_ahead=8, drafts="off"), []

    def recording(call):
        rows.extend(step.logits[0] for task in call.tasks for step in task.steps)
        return served.sampler(call)

    served.sample = recording
    reply, totals = served.generate(**fields | sampling), served.model.engine.totals
    assert totals.guessed_right == totals.guessed > 30
    # The first step is sent again, whole, once the sampler has compiled the grammar.
    assert [at for at, row in enumerate(rows) if not isinstance(row, Shortlist)] == [1]
    monkeypatch.setattr("decoding.sampling.shortlist.SPARE", 10**6)
    assert reply == stage(rambles(2)).generate(**fields | sampling)


@pytest.mark.parametrize("sampling", [*SAMPLING, {"temperature": 1, "n": 3}, {"num_beams": 2}])
def test_on_a_gpu_shortlists_prove_the_draws_and_whole_rows_stay_there(stage, eager, monkeypatch, sampling):
    monkeypatch.setattr("decoding.sampling.shortlist.SPARE", 20)
    requests = [
        {"prompt": f"{seed}>", "seed": seed, "max_tokens": 30, "ignore_eos": True} | sampling for seed in range(3)
    ]
    served, copied = stage(repetitive(1), run_ahead=8, draft_script=repetitive(0)), []
    run, rows = served.runner.run, Output.rows
    served.runner.run = lambda batch: Output(
        torch.from_numpy(run(batch).next_logits).view(-1, SIZE), [], survey_on_device
    )
    served.runner.description = SimpleNamespace(device="cuda")
    monkeypatch.setattr(Output, "rows", lambda self, start, stop: copied.append(start) or rows(self, start, stop))
    monkeypatch.delattr(Output, "next_logits")
    texts = [[reply["text"] for reply in each.together(requests)] for each in (served, stage(repetitive(1)))]
    assert texts[0] == texts[1]
    # Several choices draw their first tokens from one whole row.
    assert len(copied) <= len(requests) * ("n" in sampling or "num_beams" in sampling)


def test_a_draft_copied_from_the_prompt_saves_passes(stage, eager):
    text = " dog blue moon river cat sun END NO catalog sunflower"
    served = stage(prefers(text), run_ahead=32)
    assert served.generate([*map(id_of, (" " + word for word in text.split())), id_of(">")])["text"] == text
    assert served.model.engine.totals.steps == 5  # for ten words and the end


def test_drafting_backs_off_where_it_does_not_pay_and_tries_again(monkeypatch):
    def lengths(source, step_seconds, rounds=1):
        drafter = Drafter(16)
        for tokens in range(1, 17):
            drafter.record_step(tokens, step_seconds(tokens))
        return [drafter._best_length(source, 1, 1) for _ in range(rounds)]

    assert lengths(Source(80, 20, 0.1), lambda tokens: max(1, tokens / 5)) == [4]
    assert lengths(Source(80, 20, 0.0), lambda tokens: tokens) == [0]
    assert lengths(Source(5, 95, 0.1), lambda _: 1, drafts.PROBE_EVERY) == [0] * (drafts.PROBE_EVERY - 1) + [1]


def test_a_full_batch_drafts_nothing(stage, eager):
    served = stage(prefers(" dog" * 30), run_ahead=32, draft_script=prefers(" dog" * 30))
    reply = served.post("/v1/completions", prompt=[">"] * 16, max_tokens=20, temperature=0).json()
    assert {choice["text"] for choice in reply["choices"]} == {" dog" * 20}
    assert served.model.engine.totals.drafted == 0


def test_a_draft_model_that_fails_costs_only_its_drafts(stage, eager):
    assert (
        stage(prefers(" dog cat moon"), run_ahead=8, draft_script=lambda _: 1 / 0).generate()["text"] == " dog cat moon"
    )


def test_a_reply_that_ends_while_the_draft_model_runs_is_no_fault(stage, eager, monkeypatch):
    faults, script = [], prefers(" dog cat moon river blue sun END NO catalog sunflower")
    monkeypatch.setattr("deployments.model.engine.loop.log_fault", lambda what, error: faults.append(error))
    monkeypatch.setattr(run_ahead, "MOST_WAIT_SECONDS", -1)
    served = stage(script, run_ahead=32, draft_script=script)
    assert served.generate(stop=" moon")["text"] == " dog cat"
    assert not faults


def test_real_weights_give_the_same_reply_with_a_draft_model(stage, eager, tmp_path):
    for name, layers in (("large", 2), ("small", 1)):
        write_checkpoint(tmp_path / name, num_hidden_layers=layers)
    fields = {"prompt": "the quick", "temperature": 1, "max_tokens": 60, "ignore_eos": True, "logprobs": 1}
    served = stage(folder=tmp_path / "large", draft_model=str(tmp_path / "small"), device="cpu")
    assert served.generate(**fields) == stage(folder=tmp_path / "large", run_ahead=1, device="cpu").generate(**fields)
    assert served.model.engine.totals.drafted_right > 0

    write_checkpoint(tmp_path / "other", tokenizer=sentencepiece_tokenizer())
    with pytest.raises(ModelError, match="has another vocabulary"):
        stage(folder=tmp_path / "large", draft_model=str(tmp_path / "other"))


@pytest.mark.usefixtures("rewinding")
def test_after_a_rewind_the_guess_avoids_the_ban_and_the_row_is_not_computed_again(stage):
    def script(tokens):
        return only({id_of(","): 9} if tokens[-1] == id_of(" dog") else {id_of(" cat"): 9, id_of(" dog"): 8})

    served = stage(script, run_ahead=2, drafts="off")
    assert served.generate(blocked_phrases=["cat"], max_tokens=20)["text"] == " dog," * 10
    # Each " cat" takes a row to prove, and the first one a row to go back. Running ahead may waste one more.
    assert served.model.engine.totals.rows <= 20 + 10 * 2 + 1
