"""Building, caching and doing without the kernels, and the threads that run them."""

import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from model.checkpoint import Checkpoint
from model.cores import usable_cores
from model.kernels import build
from model.kernels.build import BuildError, build_library, cache_folder
from model.kernels.machine import find_library
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk
from tests.checkpoints import write_checkpoint

pytestmark = pytest.mark.usefixtures("single_threaded_torch")

# Writes its output slowly, and notes each run.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && echo "$COMPILER_VERSION" && exit
for output; do :; done
echo run >> "$0.log"
printf 'first half, ' > "$output"; sleep 0.05; printf 'second half' >> "$output"
"""
TWIN_TOLERANCES = {"float32": 1e-5, "auto": 3e-3, "int8": 0.05}
BATCH = Batch([Chunk(list(range(20)), 0, (0, 1), wants_next=True)], fresh_pages=[0, 1])


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    path = tmp_path / "compiler"
    path.write_text(COMPILER)
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))
    monkeypatch.setenv("BRIDLE_KERNEL_CACHE", str(tmp_path / "cache"))
    find_library.cache_clear()
    yield path
    find_library.cache_clear()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder)
    return Checkpoint(str(folder))


@pytest.fixture(scope="module")
def native_logits(checkpoint):
    runners = {precision: Runner(checkpoint, precision, "cpu", 512, 2**20) for precision in TWIN_TOLERANCES}
    assert all(runner.description.kernels == "native" for runner in runners.values())
    return {precision: runner.run(BATCH).next_logits for precision, runner in runners.items()}


def test_the_cache_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("BRIDLE_KERNEL_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "bridle" / "kernels"
    monkeypatch.setenv("BRIDLE_KERNEL_CACHE", str(tmp_path / "own"))
    assert cache_folder() == tmp_path / "own"


def test_a_library_is_built_once_for_each_source_cpu_and_compiler(compiler, tmp_path, monkeypatch):
    built = {build_library(), build_library()}
    monkeypatch.setenv("COMPILER_VERSION", "2")
    built.add(build_library())
    monkeypatch.setattr(build, "_cpu_identity", lambda: ["another"])
    built.add(build_library())
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    built.add(build_library())
    assert len(built) == compiler.with_suffix(".log").read_text().count("run") == 4


def test_replicas_that_build_at_once_each_get_a_whole_library(compiler):
    with ThreadPoolExecutor(4) as replicas:
        assert set(replicas.map(lambda _: build_library().read_text(), range(8))) == {"first half, second half"}
    assert list(cache_folder().iterdir()) == [build_library()]


def test_a_built_library_outlives_its_compiler(compiler):
    built = build_library()
    compiler.unlink()
    assert build_library() == built


def test_a_failed_build_leaves_nothing_behind(compiler):
    compiler.write_text(COMPILER + "exit 3")
    with pytest.raises(BuildError, match="exit status 3"):
        build_library()
    assert not list(cache_folder().iterdir())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda compiler: compiler.unlink(), "no C++ compiler was found"),
        (lambda compiler: compiler.write_text("#!/bin/sh\necho 'error: too old' >&2; exit 1"), "error: too old"),
        (lambda compiler: cache_folder().touch(), "cannot be written"),
        (lambda compiler: None, "delete that file"),
    ],
    ids=["no compiler", "failing compiler", "unwritable cache", "damaged library"],
)
def test_without_kernels_torch_runs_after_one_warning(native_logits, checkpoint, compiler, caplog, spoil, cause):
    spoil(compiler)
    for precision, tolerance in TWIN_TOLERANCES.items():
        runner = Runner(checkpoint, precision, "cpu", 512, 2**20, threads=1)
        assert runner.description.kernels == "torch"
        native = native_logits[precision]
        assert np.linalg.norm(runner.run(BATCH).next_logits - native) < tolerance * np.linalg.norm(native)
    (warning,) = caplog.messages
    assert cause in warning


@pytest.mark.skipif(sys.platform != "linux", reason="reads threads' states")
def test_threads_sleep_between_steps_and_end_with_their_runner(checkpoint):
    Runner(checkpoint, "auto", "cpu", 512, 2**20, threads=1)  # Starts whatever threads torch loads with.
    before = set(os.listdir("/proc/self/task"))
    runner = Runner(checkpoint, "auto", "cpu", 512, 2**20, threads=4)
    runner.run(BATCH)
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 3
    # A spinning thread never sleeps, and one that was joined is gone a moment later.
    assert any(all(psutil.Process(int(id)).status() == "sleeping" for id in workers) for _ in pauses())
    del runner
    gc.collect()
    assert any(not workers & set(os.listdir("/proc/self/task")) for _ in pauses())


def pauses():
    for _ in range(1000):
        yield time.sleep(0.01)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_usable_cores_heed_a_containers_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path) == cores
