import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from deployments.cli.main import main
from model.training.learner import Learner
from model.training.recipe import Recipe
from model.training.state import read_state

TEXT = Path(__file__).parents[2] / "model" / "training" / "harbour.txt"
TINY = shlex.split("--layers 1 --heads 2 --width 16 --context 16 --batch-characters 256 --device cpu")


def train(out, *flags, corpus=TEXT):
    try:
        return main(["train", str(corpus), "--out", str(out), *flags])
    except SystemExit as stop:
        return stop.code


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def only_line(capsys):
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("bridle train: ")
    return line


def fail_at_step(patch, step, error):
    learn, taken = Learner.learn, []

    def learn_or_fail(*arguments):
        taken.append(None)
        if len(taken) == step:
            raise error
        return learn(*arguments)

    patch.setattr(Learner, "learn", learn_or_fail)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert train(out, *TINY, "--steps", "20") == 0
    return out


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_run_shows_progress_then_the_loss_a_sample_and_how_to_serve(tmp_path, capsys):
    out = tmp_path / "new folder" / "model"
    assert train(out, *TINY, "--steps", "10", "--seed", "7", "--learning-rate", "0.02", "--weight-decay", "0") == 0
    printed, state = capsys.readouterr(), read_state(out / "training_state.pt")
    assert state.recipe == Recipe(1, 2, 16, 16, 10, None, 256, learning_rate=0.02, weight_decay=0, seed=7)
    assert re.search(r"100%.* left, step 10, loss \d\.\d+, validation \d\.\d+", printed.err)
    loss = re.search(r"Best validation loss: (\S+) over the whole validation text", printed.out)[1]
    assert float(loss) == pytest.approx(state.checks[-1].validation_loss, abs=1e-4)
    sample, command = re.search(r"Sample:\n(.*)\n\nServe it with: (.*)\n", printed.out, re.DOTALL).groups()
    assert len(sample) == 200
    assert set(sample) <= set(TEXT.read_text("utf-8"))
    assert shlex.split(command) == ["bridle", "serve", str(out)]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_interrupted_run_resumes_with_its_own_settings(finished, tmp_path, capsys):
    with pytest.MonkeyPatch.context() as patch:
        fail_at_step(patch, 15, KeyboardInterrupt)
        assert train(tmp_path, *TINY, "--steps", "20") == 130
    assert "--resume goes on" in capsys.readouterr().err
    assert train(tmp_path, "--resume", "--device", "cpu") == 0
    assert "Resuming after step 10" in capsys.readouterr().err
    assert contents(tmp_path)["model.safetensors"] == contents(finished)["model.safetensors"]


def test_resuming_a_finished_run_changes_nothing(finished, copy, capsys):
    assert train(copy, *TINY, "--steps", "20", "--resume") == 0
    assert "already finished" in capsys.readouterr().err
    assert contents(copy) == contents(finished)


def test_minutes_end_the_run(tmp_path):
    assert train(tmp_path, *TINY, "--minutes", "1e-9") == 0
    assert [check.step for check in read_state(tmp_path / "training_state.pt").checks] == [1]


def test_overwrite_replaces_the_model(copy):
    assert train(copy, *TINY, "--steps", "1", "--overwrite") == 0
    assert [check.step for check in read_state(copy / "training_state.pt").checks] == [1]


def test_guessed_encoding_is_told_and_a_named_one_is_used(tmp_path, capsys):
    corpus = tmp_path / "legacy.txt"
    corpus.write_bytes(("un café au lait\n" * 30).encode("windows-1252"))
    train(tmp_path / "guessed", *TINY, "--steps", "1", corpus=corpus)
    assert "was read as Windows-1252" in capsys.readouterr().err
    corpus.write_bytes(("мир и море\n" * 30).encode("windows-1251"))
    train(tmp_path / "named", *TINY, "--steps", "1", "--encoding", "windows-1251", corpus=corpus)
    assert "м" in capsys.readouterr().out.partition("Sample:")[2]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "too short"),
        ("--steps 0", "--steps must be above 0"),
        ("--steps many", "--steps: invalid int value"),
        ("--minutes nan", "--minutes must be above 0"),
        ("--minutes 1 --steps 1", "not allowed with"),
        ("--seed -1", "--seed must be 0 or more"),
        ("--width 100 --heads 3", "multiple of twice --heads"),
        ("--context 16 --width 8000000", "GiB of memory"),
        ("--context 16 --batch-characters 99999999999", "GiB of memory"),
        ("--encoding klingon", "'klingon' is unknown"),
        ("--resume", "nothing to resume"),
        pytest.param(
            "--device cuda", "no GPU", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
        ),
    ],
)
def test_mistake_gets_one_line_and_makes_no_folder(tmp_path, capsys, flags, cause):
    assert train(tmp_path / "out", *flags.split()) == 2
    assert cause in only_line(capsys)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("corpus", "out", "cause"),
    [
        ("missing.txt", "out", "missing.txt cannot be read"),
        (".", "out", "is a folder"),
        ("text.txt", "text.txt", "is a file"),
        ("text.txt", "text.txt/out", "cannot make the folder"),
    ],
)
def test_wrong_path_gets_one_line(tmp_path, capsys, corpus, out, cause):
    shutil.copy(TEXT, tmp_path / "text.txt")
    assert train(tmp_path / out, *TINY, corpus=tmp_path / corpus) == 2
    assert cause in only_line(capsys)
    assert contents(tmp_path) == {"text.txt": TEXT.read_bytes()}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--context 16", "already holds a model"),
        ("--resume --steps 40", "did not begin with --steps 40"),
        ("--resume --minutes 1", "did not begin with --minutes 1"),
    ],
)
def test_refusal_leaves_the_model_as_it_was(finished, copy, capsys, flags, cause):
    assert train(copy, *flags.split()) == 2
    assert cause in only_line(capsys)
    assert contents(copy) == contents(finished)


def test_damaged_or_missing_state_cannot_be_resumed(finished, copy, capsys):
    state = copy / "training_state.pt"
    state.write_bytes(state.read_bytes()[:1000])
    assert train(copy, "--resume") == 2
    assert "is damaged" in only_line(capsys)
    state.unlink()
    assert train(copy, "--resume") == 2
    assert "has no training_state.pt" in only_line(capsys)
    assert contents(copy)["model.safetensors"] == contents(finished)["model.safetensors"]


def test_gpu_out_of_memory_names_the_flags_to_lower(tmp_path, capsys, monkeypatch):
    fail_at_step(monkeypatch, 1, torch.OutOfMemoryError)
    assert train(tmp_path, *TINY) == 2
    assert "ran out of memory; free some, or lower --width" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_device_cuda_trains_on_the_gpu(finished, tmp_path, capsys):
    assert train(tmp_path, *TINY, "--steps", "20", "--device", "cuda") == 0
    assert "on cuda" in capsys.readouterr().out
    on_gpu, on_cpu = (read_state(out / "training_state.pt").checks[-1] for out in (tmp_path, finished))
    assert on_gpu.validation_loss == pytest.approx(on_cpu.validation_loss, abs=0.05)
