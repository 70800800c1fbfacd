import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.networks.weights import load_network
from model.training.description import WEIGHTS
from model.training.folder import OWN_FILES, STATE
from model.training.state import best_of, read_state
from model.vocabulary import Vocabulary

# Dies for real, half-way through writing the weights for the second time.
KILLED_IN_MID_SAVE = """
import os, pathlib, signal, sys, torch
from deployments.cli.train import read_corpus
from model.training.folder import open_folder
from model.training.run import TrainingRun
from model.training.state import read_state

corpus, out, state = map(pathlib.Path, sys.argv[1:])
partial = out / ".model.safetensors.partial"

def fsync(descriptor):
    if partial.exists() and (out / "model.safetensors").exists():
        os.truncate(partial, partial.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
with open_folder(out) as folder:
    list(TrainingRun(read_corpus(corpus), read_state(state).recipe, folder, torch.device("cpu")).steps())
"""


class Killed(BaseException):
    pass


def weights(folder):
    return (folder / WEIGHTS).read_bytes()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def losses(folder):
    return [(check.step, check.training_loss, check.validation_loss) for check in read_state(folder / STATE).checks]


def take(run, steps):
    return list(itertools.islice(run.steps(), steps))


def loss_by_transformers(folder, text, context):
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text[int(len(text) * 0.9) :]).input_ids)
    windows = torch.stack([ids[start : start + context + 1] for start in range(0, len(ids) - context, context)])
    logits = AutoModelForCausalLM.from_pretrained(folder)(windows[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()


def die_at_rename(patch, number):
    renames, replace = itertools.count(), os.replace

    def replace_or_die(source, target):
        if next(renames) == number:
            raise Killed
        replace(source, target)

    patch.setattr(os, "replace", replace_or_die)


def test_best_weights_are_kept_and_not_the_last(train, tmp_path, text_path):
    # Validation is on text spelled backwards: learning the letters helps there, and learning the words then hurts.
    text = text_path.read_text("utf-8")
    text = text[: int(len(text) * 0.9)] + text[int(len(text) * 0.9) :][::-1]
    (tmp_path / "text.txt").write_text(text, "utf-8")
    run = train(tmp_path, corpus=tmp_path / "text.txt", steps=70)
    outcome = run.outcome()
    lowest = min(check.validation_loss for check in run.checks)
    assert run.checks[0].validation_loss > lowest
    assert outcome.last.validation_loss > lowest + 0.1
    assert loss_by_transformers(tmp_path, text, 16) == pytest.approx(lowest, abs=1e-4)
    assert outcome.validation_loss == pytest.approx(lowest, abs=1e-4)
    assert outcome.validated_all


def test_reported_loss_is_of_the_whole_validation_text(train, tmp_path, text_path, monkeypatch):
    monkeypatch.setattr("model.training.run.CHARACTERS_PER_CHECK", 32)
    run = train(tmp_path, steps=5)
    whole = loss_by_transformers(tmp_path, text_path.read_text("utf-8"), 16)
    assert run.outcome().validation_loss == pytest.approx(whole, abs=1e-4)
    assert run.checks[-1].validation_loss != pytest.approx(whole, abs=1e-3)

    monkeypatch.setattr("model.training.run.CHARACTERS_AT_THE_END", 64)
    assert (run.outcome().validated_all, run.outcome().validated_characters) == (False, 64)


@pytest.mark.parametrize(
    ("steps", "lengths"),
    [(10, [4] * 3 + [8] * 3 + [16] * 4), (1000, [4] * 3 + [8] * 3 + [16])],
    ids=["by the schedule", "by passes over a small text"],
)
def test_windows_grow_to_the_whole_context(open_run, tmp_path, text_path, steps, lengths):
    a_pass = (int(len(text_path.read_text("utf-8")) * 0.9) // 16 - 1) * 16
    seen = []
    with open_run(tmp_path, steps=steps, batch_characters=256 if steps == 10 else a_pass) as run:
        run.learner.network.embedding.register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0].shape[1]) if torch.is_grad_enabled() else None
        )
        take(run, len(lengths))
    assert seen == lengths


def test_seed_decides_the_weights(train, finished, tmp_path):
    train(tmp_path / "same")
    train(tmp_path / "other", seed=1)
    assert weights(tmp_path / "same") == weights(finished) != weights(tmp_path / "other")


def test_resumed_run_equals_an_unbroken_one(open_run, finished, tmp_path):
    with open_run(tmp_path) as run:
        take(run, 14)
    with open_run(tmp_path, resume=True) as run:
        assert [progress.step for progress in run.steps()] == list(range(11, 31))
    assert weights(tmp_path) == weights(finished)
    assert losses(tmp_path) == losses(finished)


def test_resume_refuses_another_text(train, finished, tmp_path, text_path):
    shutil.copytree(finished, tmp_path / "out")
    (tmp_path / "other.txt").write_text(text_path.read_text("utf-8")[::-1], "utf-8")
    with pytest.raises(ModelError, match=r"other\.txt is not the text"):
        train(tmp_path / "out", corpus=tmp_path / "other.txt", resume=True)
    assert contents(tmp_path / "out") == contents(finished)


def test_kill_in_mid_save_leaves_the_last_best_model(train, finished, tmp_path, text_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_MID_SAVE, text_path, tmp_path, finished / STATE])
    assert killed.returncode == -signal.SIGKILL
    assert (tmp_path / f".{WEIGHTS}.partial").exists()
    first_loss = losses(finished)[0][2]
    assert loss_by_transformers(tmp_path, text_path.read_text("utf-8"), 16) == pytest.approx(first_loss, abs=1e-4)

    train(tmp_path, resume=True)
    assert weights(tmp_path) == weights(finished)
    assert set(contents(tmp_path)) == set(OWN_FILES)


@pytest.mark.parametrize("rename", range(len(OWN_FILES)))
def test_kill_between_the_renames_of_the_last_save_loses_nothing(open_run, train, finished, tmp_path, rename):
    assert best_of(read_state(finished / STATE).checks).step == 30
    with open_run(tmp_path) as run, pytest.MonkeyPatch.context() as patch:
        take(run, 20)
        before = weights(tmp_path)
        die_at_rename(patch, rename)
        with pytest.raises(Killed):
            take(run, 10)
    assert weights(tmp_path) in (before, weights(finished))
    train(tmp_path, resume=True)
    assert weights(tmp_path) == weights(finished)
    assert (tmp_path / "loss.png").read_bytes() == (finished / "loss.png").read_bytes()


@pytest.mark.parametrize("rename", range(1, len(OWN_FILES)))
def test_kill_while_overwriting_never_mixes_two_models(train, finished, tmp_path, rename):
    out, other = tmp_path / "out", {"corpus": tmp_path / "other.txt", "steps": 1}
    shutil.copytree(finished, out)
    other["corpus"].write_text("xyz " * 100)
    with pytest.MonkeyPatch.context() as patch:
        die_at_rename(patch, rename)
        with pytest.raises(Killed):
            train(out, overwrite=True, **other)
    assert contents(out).get(WEIGHTS) != weights(finished)

    train(out, resume=True, **other)
    checkpoint = Checkpoint(str(out))
    assert Vocabulary(checkpoint).encode("z y") == [3, 0, 2]
    assert len(load_network(checkpoint, "float32", torch.device("cpu")).embedding.weight) == 4


@pytest.mark.parametrize("files_that_fit", [0, 4, 5])
def test_full_disk_changes_nothing_even_when_overwriting(train, finished, tmp_path, monkeypatch, files_that_fit):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    written = itertools.count()

    def fsync(descriptor):
        if next(written) >= files_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ModelError, match="No space left on device"):
        train(tmp_path, overwrite=True, steps=1)
    assert contents(tmp_path) == contents(finished)


def test_divergence_stops_the_run_and_keeps_the_best_model(open_run, tmp_path):
    with open_run(tmp_path) as run:
        take(run, 10)
        before = contents(tmp_path)
        run.learner.network.norm.weight.data.fill_(torch.nan)
        with pytest.raises(ModelError, match=r"diverged.*keeps the best model"):
            take(run, 10)
    assert contents(tmp_path) == before


def test_minutes_fit_the_whole_schedule_also_across_a_resume(open_run, tmp_path, monkeypatch):
    class Clock:  # a step takes two seconds
        monotonic = itertools.count(1000, 2).__next__

    monkeypatch.setattr("model.training.run.time", Clock)
    with open_run(tmp_path, minutes=0.5, steps=3) as run:
        shares = [progress.share for progress in take(run, 10)]
    with open_run(tmp_path, minutes=0.5, steps=3, resume=True) as run:
        shares += [progress.share for progress in run.steps()]
    assert shares == pytest.approx([step / 15 for step in range(1, 16)])
    assert run.checks[-1].step == 15


def test_memory_estimate_refuses_no_run_that_would_fit(open_run, tmp_path):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with open_run(tmp_path, layers=2) as run, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        take(run, 1)
    momenta = sum(weight.nbytes for weight in run.learner.network.parameters())
    used = sum(kept.values()) + momenta
    assert used / 2 < run.recipe.least_memory(len(run.corpus.characters)) <= used


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_run_on_a_gpu_learns_as_on_the_cpu_and_resumes_there(open_run, train, finished, tmp_path):
    with open_run(tmp_path, device="cuda") as run:
        take(run, 20)
    assert train(tmp_path, resume=True).outcome().validation_loss == pytest.approx(losses(finished)[-1][2], abs=0.05)
