"""A row's logits are the same bits however its tokens reached the network."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from model.checkpoint import Checkpoint
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk, pages_for
from model.scheduling.pages import PagePool
from model.scheduling.scheduler import Scheduler
from tests.checkpoints import SMOL, write_checkpoint

pytestmark = pytest.mark.usefixtures("single_threaded_torch", "unsaved_weights")

CHARACTERS = {"vocab_size": 65, "hidden_size": 128, "intermediate_size": 341, "head_dim": 32}
NETWORKS = {
    "llama": {},
    "characters": CHARACTERS | {"num_attention_heads": 4, "num_key_value_heads": 4},
    "odd sizes": {"hidden_size": 42, "intermediate_size": 51, "head_dim": 22, "attention_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 21},
    "qwen3": {"model_type": "qwen3", "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 48},
    "gpt2": {"model_type": "gpt2"},
    "beyond float16": {},
    "flat columns": {},
}


@pytest.fixture(scope="module", params=NETWORKS)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, **NETWORKS[request.param])
    tensors = load_file(folder / "model.safetensors")
    if request.param == "beyond float16":
        tensors["model.layers.0.self_attn.v_proj.weight"] *= 1e6
    if request.param == "flat columns":
        tensors["lm_head.weight"][:, ::7] = 0.5
    save_file(tensors, folder / "model.safetensors")
    return Checkpoint(str(folder))


def load(checkpoint, precision, threads):
    return Runner(checkpoint, precision, "cpu", 512, cache_bytes=2**24, threads=threads)


def alone(runner, tokens):
    pages = tuple(range(pages_for(len(tokens))))
    return runner.run(Batch([Chunk(tokens, 0, pages, wants_next=True)])).next_logits[0]


def under_load(runner, rng, steps, pages, longest):
    """(tokens, logits) of rows that come and go, share prefixes, fork, rewind and lose their pages."""
    scheduler = Scheduler(PagePool(pages), max_rows=12, prefill_tokens=rng.randint(longest // 8, longest))
    opening = rng.choices(range(65), k=longest)
    for _ in range(steps):
        if len(scheduler.waiting) < 2:
            prompt = opening[: rng.randrange(longest // 2)] + rng.choices(range(65), k=rng.randint(1, longest // 2))
            scheduler.add(prompt, width=rng.randint(1, 3))
        plan = scheduler.next_plan()
        logits = iter(runner.run(plan.batch).next_logits)
        for group in plan.ready:
            yield from [(row.tokens, next(logits)) for row in group.rows]
            parents = rng.choices(range(len(group.rows)), k=group.width)
            made = [len(group.rows[parent].tokens) - group.prompt_length for parent in parents]
            kept = [rng.randint(0, count) if rng.random() < 0.1 else count for count in made]
            scheduler.advance(group, zip(parents, kept, rng.choices(range(65), k=group.width), strict=True))
            if rng.random() < 0.08:
                scheduler.remove(group)


@pytest.mark.parametrize("precision", ["auto", "int8", "int4", "float32"])
def test_logits_do_not_depend_on_batch_chunks_cache_or_threads(checkpoint, precision):
    reference = load(checkpoint, precision, threads=1)
    for threads, pages in ((2, 24), (5, 200)):
        rows = list(under_load(load(checkpoint, precision, threads), random.Random(threads), 30, pages, longest=130))
        assert len(rows) > 60
        for tokens, logits in rows:
            assert np.isfinite(logits).all()
            assert logits.tobytes() == alone(reference, tokens).tobytes()


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_a_scored_prompt_has_the_logits_of_its_prefixes(checkpoint, precision):
    runner, tokens = load(checkpoint, precision, threads=2), random.Random(0).choices(range(65), k=70)
    output = runner.run(Batch([Chunk([3], 0, (9,), True), Chunk(tokens, 0, (4, 3, 2, 1, 0), True, wants_all=True)]))
    expected = np.stack([alone(runner, tokens[:end]) for end in range(1, 71)])
    assert np.stack(list(output.all_logits[0])).tobytes() == expected.tobytes()
    assert output.next_logits.tobytes() == alone(runner, [3]).tobytes() + expected[-1].tobytes()


def test_what_a_page_held_before_does_not_matter(tmp_path):
    write_checkpoint(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = float("nan")
    save_file(tensors, tmp_path / "model.safetensors")
    runner = load(Checkpoint(str(tmp_path)), "auto", threads=2)
    before = alone(runner, [1, 2, 3])
    assert np.isnan(alone(runner, [7] * 40)).all()
    assert alone(runner, [1, 2, 3]).tobytes() == before.tobytes()


def test_calls_from_several_threads_take_turns(tmp_path):
    write_checkpoint(tmp_path)
    runner = load(Checkpoint(str(tmp_path)), "int8", threads=3)

    def logits(page):
        return runner.run(Batch([Chunk(list(range(16)), 0, (page,), True)])).next_logits.tobytes()

    with ThreadPoolExecutor(4) as callers:
        assert set(callers.map(logits, range(400))) == {logits(0)}


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_a_real_model_is_invariant_too(precision):
    runner = load(Checkpoint(SMOL), precision, threads=2)
    rows = list(under_load(runner, random.Random(0), 8, runner.pages, longest=40))
    assert len(rows) > 12
    for tokens, logits in rows[-6:]:
        assert logits.tobytes() == alone(runner, tokens).tobytes()
