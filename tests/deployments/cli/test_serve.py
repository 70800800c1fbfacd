"""Mistakes that are found before Ray starts, and those of `bridle bench`."""

import os
from pathlib import Path

import pytest
import ray

from deployments.cli import private_ray
from deployments.cli.main import main
from tests.scripted import write_vocabulary
from tests.servers import free_port

MODEL = Path(__file__).parents[2] / "released/8fe4cd9/character-model"


def complaint(arguments, capsys):
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 2
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./nowhere"], "./nowhere is not a folder"),
        (["."], "has no model.safetensors"),
        ([".", "--revision", "main"], "a revision applies only to a model on the hub"),
        ([".", "--max-tokens", "0"], "--max-tokens is '0'"),
        ([".", "--kv-cache-memory", "lots"], "--kv-cache-memory is 'lots'"),
        ([".", "--max-model-len", "257"], "this model's context is 256"),
        ([".", "--precision", "int4"], "invalid choice"),
        ([".", "--precision", "int8", "--device", "cuda"], "int8 runs only on the CPU"),
        ([".", "--max-replicas", "0"], "--max-replicas must be at least 1"),
        ([".", "--port", "70000"], "--port is 70000"),
        ([".", "--blocklist", "missing.txt"], "missing.txt"),
        ([".", "--blocklist", "empty.txt"], "empty.txt"),
        ([".", "--block-list", "empty.txt"], "unrecognized arguments"),
    ],
)
def test_a_mistake_in_serve_gets_one_line(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_vocabulary(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert cause in complaint(["serve", "--port", str(free_port()), *arguments], capsys)


def test_a_ray_that_is_slow_to_start_gets_one_line(monkeypatch, capsys):
    def time_out(**_):
        raise Exception("The current node timed out during startup.\nThis could happen because of a busy machine.")

    monkeypatch.setattr(ray, "init", time_out)
    # What `bridle serve` does to its own process must not reach the other tests.
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(private_ray.signal, "signal", lambda *_: None)
    monkeypatch.setattr(private_ray, "_end", lambda _: None)
    line = complaint(["serve", str(MODEL), "--port", str(free_port())], capsys)
    assert "Ray did not start" in line
    assert "timed out during startup" in line


def test_an_empty_key_is_a_mistake(monkeypatch, capsys):
    monkeypatch.setenv("BRIDLE_API_KEY", "")
    assert "BRIDLE_API_KEY is set and empty" in complaint(["serve"], capsys)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "failed: Cannot connect"),
        (["localhost:8000"], "is not a URL"),
        (["--clients", "1,none"], "'none' is not a positive whole number"),
        (["--fields", "[1]"], "--fields must be a JSON object"),
        (["--plot", "out.txt"], "--plot must end in"),
        (["--json", "nowhere/out.json"], "nowhere is not a folder"),
    ],
)
def test_a_mistake_in_bench_gets_one_line(capsys, arguments, cause):
    assert cause in complaint(["bench", f"http://127.0.0.1:{free_port()}", *arguments], capsys)
