"""Calibrating 4-bit weights, and keeping them on disk."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.kernels import calibration, saved
from model.kernels.machine import Machine
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk
from tests.checkpoints import write_checkpoint

pytestmark = pytest.mark.usefixtures("single_threaded_torch")

BATCH = Batch([Chunk(list(range(40)), 0, (0, 1, 2), wants_next=40)], fresh_pages=[0, 1, 2])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "model")
    return tmp_path / "model"


def logits(folder, precision="int4"):
    return Runner(Checkpoint(str(folder)), precision, "cpu", 512, 2**20, threads=2).run(BATCH).next_logits


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        change(name, tensor)
    save_file(tensors, folder / "model.safetensors")


def test_calibration_spares_the_weights_that_meet_large_inputs(folder, cache, monkeypatch):
    def add_outliers(name, tensor):
        if name.endswith("layernorm.weight"):
            tensor /= 5
            tensor[::32] *= 30

    edit(folder, add_outliers)
    exact, calibrated = logits(folder, "float32"), logits(folder)
    next(cache.iterdir()).unlink()
    monkeypatch.setattr(calibration, "gains_for", np.ones_like)
    assert np.linalg.norm(calibrated - exact) < 0.7 * np.linalg.norm(logits(folder) - exact)


@pytest.mark.parametrize("squares", [[0, 0, 1], [1, np.nan, 1], [np.inf] * 3, [0, 1, np.inf], [1e-30, 1e-30, 1e30]])
def test_odd_inputs_get_usable_gains(squares):
    gains = calibration.gains_for(np.array(squares, np.float32))
    assert ((gains >= calibration.LEAST_GAIN) & (gains < 2)).all()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_second_start_does_not_quantise_again(tmp_path, monkeypatch, family):
    write_checkpoint(tmp_path, family)
    first = logits(tmp_path)
    monkeypatch.delattr(Machine, "pack")
    assert logits(tmp_path).tobytes() == first.tobytes()


@pytest.mark.parametrize(
    "spoil",
    [lambda _: b"", lambda data: data[:-9], lambda data: data + b"0", lambda data: bytes([data[0] ^ 1]) + data[1:]],
    ids=["empty", "cut short", "too long", "one bit"],
)
def test_a_damaged_file_is_made_again(folder, cache, spoil):
    first, (path,) = logits(folder), cache.iterdir()
    path.write_bytes(spoil(data := path.read_bytes()))
    assert logits(folder).tobytes() == first.tobytes()
    assert path.read_bytes() == data


def test_other_weights_get_their_own_file_and_other_code_replaces_it(folder, cache, monkeypatch):
    first = logits(folder)
    monkeypatch.setattr(saved, "digest", lambda _: "newer")
    logits(folder)
    edit(folder, lambda name, tensor: "down_proj" in name and tensor.neg_())
    assert not np.allclose(logits(folder), first)
    assert [path.name.endswith("-newer.bin") for path in cache.iterdir()] == [True, True]


@pytest.mark.parametrize("changed", ["kernels/pack.h", "networks/weights.py"])
def test_a_file_is_not_read_by_code_that_could_lay_it_out_otherwise(folder, tmp_path, monkeypatch, changed):
    sources = shutil.copytree(saved.SOURCES.parent, tmp_path / "sources")
    monkeypatch.setattr(saved, "SOURCES", sources / "kernels")
    saved.SavedWeights(Checkpoint(str(folder))).write([])
    assert saved.SavedWeights(Checkpoint(str(folder))).read_into([])
    (sources / changed).write_text("")
    assert not saved.SavedWeights(Checkpoint(str(folder))).read_into([])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_tensors_in_pages_of_their_own_are_read_alike(tmp_path, monkeypatch, family, precision):
    write_checkpoint(tmp_path, family)
    usual = logits(tmp_path, precision)
    monkeypatch.setattr("model.networks.weights.LEAST_MAPPED_BYTES", 0)
    assert logits(tmp_path, precision).tobytes() == usual.tobytes()


def test_a_cache_that_cannot_be_written_costs_only_a_warning(folder, cache, caplog):
    cache.touch()
    assert np.isfinite(logits(folder)).all()
    assert "the next start will quantise them again" in caplog.text


def test_int4_is_refused_where_it_would_save_nothing(folder, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "olmo2")
    with pytest.raises(ModelError, match="int4 needs one of Bridle's own networks"):
        logits(tmp_path)
    monkeypatch.setattr("model.runner.find_library", lambda: None)
    with pytest.raises(ModelError, match="int4 needs the CPU kernels"):
        logits(folder)
