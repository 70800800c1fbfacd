"""Each family's small random checkpoint, through the whole engine, against transformers' `generate`."""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3TextConfig

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.runner import FORCE_TRANSFORMERS
from model.scheduling.batch import Batch, Chunk
from tests.checkpoints import (
    SMOL,
    TRANSFORMERS_FAMILIES,
    edit_config,
    load_reference,
    make_config,
    rope,
    word_tokenizer,
    write_checkpoint,
)
from tests.model.comparing import largest_error, load

pytestmark = pytest.mark.usefixtures("single_threaded_torch")

SETTINGS = {"precision": "float32", "device": "cpu", "threads": 1, "kv_cache_memory": 2**24}
TOKENS = 10
# With a window of 21, the first stays inside it, the second leaves it while decoding, and the third starts past it.
PROMPTS = [random.Random(length).choices(range(2, 300), k=length) for length in (3, 16, 45)]


class Family(NamedTuple):
    folder: object
    reference: object


@pytest.fixture(scope="module", params=TRANSFORMERS_FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    return Family(folder, write_checkpoint(folder, tokenizer=word_tokenizer(), **TRANSFORMERS_FAMILIES[request.param]))


def generated(reference, prompt, count, beams=1):
    options = {"max_new_tokens": count, "num_beams": beams, "do_sample": False, "early_stopping": False}
    return reference.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def token_ids(reply):
    return reply["choices"][0]["token_ids"]


def test_greedy_and_beam_tokens_equal_transformers_alone_and_mixed(family, stage):
    server, cases = stage(folder=family.folder, **SETTINGS), [(p, beams) for p in PROMPTS for beams in (1, 3)]
    requests = [{"prompt": prompt, "num_beams": beams, "max_tokens": TOKENS} for prompt, beams in cases]
    expected = [generated(family.reference, prompt, TOKENS, beams) for prompt, beams in cases]
    assert len({token for tokens in expected for token in tokens}) > 15, "the network only repeats itself"
    assert list(map(token_ids, server.together(requests, delays=[0, 0, 20, 20, 40, 40]))) == expected
    assert [token_ids(server.generate(**fields)) for fields in requests] == expected


def test_tokens_after_a_rewind_equal_transformers(family, stage):
    server, prompt = stage(folder=family.folder, **SETTINGS), PROMPTS[2]
    free = generated(family.reference, prompt, TOKENS)
    # The phrase crosses from one page into the next, so the rewind gives a page back.
    phrase = server.translator.vocabulary.decode(free[2:6]).strip()
    blocked = token_ids(server.generate(prompt, max_tokens=TOKENS, blocked_phrases=[phrase]))
    assert blocked[:2] == free[:2]
    assert blocked[2] != free[2]
    assert blocked[3:] == generated(family.reference, prompt + blocked[:3], TOKENS - 3)


def test_logits_equal_transformers(family):
    runner = load(family.folder)
    assert runner.description == ("cpu", "float32", "transformers")
    assert largest_error(runner, family.reference) < 2e-4


@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 0.03), ("int8", 0.5), ("bfloat16", 0.5)])
def test_lower_precisions_differ_only_by_rounding(tmp_path, precision, tolerance):
    reference = write_checkpoint(tmp_path, **TRANSFORMERS_FAMILIES["granite"])
    assert 0 < largest_error(load(tmp_path, precision), reference) < tolerance


def test_without_the_native_kernels_torch_computes_the_linear_layers(tmp_path, monkeypatch):
    reference = write_checkpoint(tmp_path, "gemma3_text", attention_bias=True)
    monkeypatch.setattr("model.runner.find_library", lambda: None)
    assert largest_error(load(tmp_path), reference) < 2e-4
    assert largest_error(load(tmp_path, "auto"), reference) < 0.03


def test_a_bfloat16_checkpoint_runs_with_float32_constants(tmp_path):
    write_checkpoint(tmp_path, "gemma3_text").to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="40KB")
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    assert largest_error(load(tmp_path), load_reference(tmp_path)) < 2e-4


def test_a_multimodal_config_may_leave_out_the_defaults(tmp_path):
    """As the published Gemma 3 configs do."""
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    ours, theirs = Checkpoint(str(tmp_path)).architecture, Gemma3TextConfig()
    assert (ours.vocab_size, ours.context_length) == (theirs.vocab_size, theirs.max_position_embeddings)
    assert (ours.heads, ours.head_size) == (theirs.num_attention_heads, theirs.head_dim)


def test_a_vision_tower_is_not_kept(tmp_path):
    stored = dict(write_checkpoint(tmp_path, "gemma3").named_parameters())
    kept = dict(load(tmp_path)._stepper._network.named_parameters())
    assert any("vision_tower" in name for name in stored)
    assert not any("vision_tower" in name for name in kept)


def test_longrope_does_not_depend_on_the_other_rows(tmp_path, caplog):
    factors = rope("longrope", short_factor=[1.0, 1.1, 1.2, 1.3], long_factor=[1.0, 2.0, 4.0, 8.0])
    reference = write_checkpoint(tmp_path, "phi3", original_max_position_embeddings=32, **factors)
    architecture = Checkpoint(str(tmp_path)).architecture
    assert (architecture.context_length, architecture.longest_context) == (32, 512)

    for tokens, context_length in ((PROMPTS[1], 32), (PROMPTS[2], 512)):
        runner = load(tmp_path, context_length=context_length)
        runner.run(Batch([Chunk(tokens[:10], 0, (0,), False)], fresh_pages=[0, 1, 2]))
        (logits,) = runner.run(Batch([Chunk(tokens[10:], 10, (0, 1, 2), True)])).next_logits
        assert logits == pytest.approx(reference(torch.tensor([tokens])).logits[0, -1].tolist(), abs=2e-4)
        assert ("long-context rope" in caplog.text) == (context_length == 512)


def test_no_code_from_a_checkpoint_is_run(tmp_path):
    reference = write_checkpoint(tmp_path, "olmo2")
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (tmp_path / "custom_generate").mkdir()
    for script in ("custom.py", "custom_generate/generate.py"):
        (tmp_path / script).write_text(trap)
    edit_config(
        tmp_path,
        auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
        attn_implementation="flash_attention_2",
        experts_implementation="made_up",
    )
    assert largest_error(load(tmp_path), reference) < 2e-4
    edit_config(tmp_path, model_type="custom")
    with pytest.raises(ModelError, match=r"model_type to 'custom'.*never runs code"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_smollm2_gives_the_tokens_of_our_own_network(stage, monkeypatch):
    requests = [
        {"prompt": "The capital of France is", "max_tokens": 8},
        {"prompt": "Once upon a time, in a small village by the sea,", "max_tokens": 8, "num_beams": 3},
        {"prompt": "My favourite food is", "max_tokens": 8, "temperature": 1, "seed": 3},
    ]
    own = stage(folder=SMOL, **SETTINGS)
    monkeypatch.setenv(FORCE_TRANSFORMERS, "1")
    monkeypatch.setattr("model.runner.NativeStepper.__init__", None)
    forced = stage(folder=SMOL, **SETTINGS)
    assert list(map(token_ids, forced.together(requests))) == list(map(token_ids, own.together(requests)))


MEASURE_LOADING = """
import re, sys
from pathlib import Path
from tests.model.comparing import load

def mib(field):
    return int(re.search(rf"{field}:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

load(sys.argv[1], "auto")  # A tiny model, so that all the code has been imported.
Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
before = mib("VmRSS")
runner = load(sys.argv[2], "auto")
print(mib("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak memory")
def test_loading_never_holds_two_copies_of_the_weights(tmp_path):
    small, large = tmp_path / "small", tmp_path / "large"
    write_checkpoint(small, "olmo2")
    sizes = {"hidden_size": 384, "head_dim": 64, "intermediate_size": 2048, "num_hidden_layers": 48}
    AutoModelForCausalLM.from_config(make_config("olmo2", **sizes), dtype=torch.bfloat16).save_pretrained(large)
    growth = subprocess.check_output(
        [sys.executable, "-c", MEASURE_LOADING, small, large], cwd=Path(__file__).parents[3]
    )
    assert 0.9 < float(growth) / ((large / "model.safetensors").stat().st_size / 2**20) < 1.5
