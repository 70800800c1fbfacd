"""Mistakes that are found before Ray starts, and those of `bridle bench`."""

import os
from inspect import signature
from pathlib import Path

import pytest
import ray
from ray._private import services

from deployments.cli import private_ray
from deployments.cli.main import main
from tests.scripted import write_vocabulary
from tests.servers import free_port, wait_for

MODEL = Path(__file__).parents[2] / "released/8fe4cd9/character-model"
TIMED_OUT = Exception("The current node timed out during startup.\nThis could happen because of a busy machine.")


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
        ([".", "--precision", "int2"], "invalid choice"),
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


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "required: URL"),
        (["localhost:11434"], "URL is not usable: the API's URL begins with http://"),
        (["https://me:hunter2@127.0.0.1/v1"], "URL is not usable: the API's URL may hold no password"),
        (["http://127.0.0.1:9/v1", "--policy", "missing.yaml"], "missing.yaml"),
        (["http://127.0.0.1:9/v1", "--audit-context"], "--audit-context adds to"),
        (["http://127.0.0.1:9/v1", "--precision", "int8"], "unrecognized arguments"),
    ],
)
def test_a_mistake_in_proxy_gets_one_line(capsys, arguments, cause):
    assert cause in complaint(["proxy", "--port", str(free_port()), *arguments], capsys)


@pytest.fixture
def starts(monkeypatch, tmp_path):
    """`ray.init` raises each of the errors in the list, and then starts. Gives the agent's port at each start."""

    def start_raylet(node_id, session_dir, **options):
        ports.append(options["runtime_env_agent_port"])

    def init(**_):
        services.start_raylet("node", str(tmp_path), **dict.fromkeys(private_ray.AGENT_PORTS, 0))
        if errors:
            raise errors.pop(0)

    errors, ports = [], []
    monkeypatch.setattr(ray, "init", init)
    assert {"node_id", "session_dir", *private_ray.AGENT_PORTS} <= {*signature(services.start_raylet).parameters}
    monkeypatch.setattr(services, "start_raylet", start_raylet)
    # What `bridle serve` does to its own process must not reach the other tests.
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(private_ray.signal, "signal", lambda *_: None)
    monkeypatch.setattr(private_ray, "_end", lambda _: None)
    return errors, ports


@pytest.mark.parametrize(("error", "tries"), [(TIMED_OUT, private_ray.MOST_STARTS), (OSError("the disk is full"), 1)])
def test_a_ray_that_never_starts_gets_one_line(starts, capsys, error, tries):
    errors, ports = starts
    errors += [error] * 9
    line = complaint(["serve", str(MODEL), "--port", str(free_port())], capsys)
    assert "Ray did not start" in line
    assert str(error).splitlines()[0] in line
    assert len(ports) == tries


def test_a_ray_that_is_slow_to_start_is_tried_again_with_its_ports_chosen(starts, capsys):
    errors, ports = starts
    errors += [TIMED_OUT] * 2
    with private_ray.private_ray(1, None):
        assert [bool(port) for port in ports] == [False, True, True]
    assert capsys.readouterr().out.count("trying again") == 2


def test_a_long_wait_for_ray_is_announced(monkeypatch, capsys):
    monkeypatch.setattr(private_ray, "NOTICE_SECONDS", 0.01)
    private_ray._patiently(lambda _: wait_for(lambda: "still waiting for Ray" in capsys.readouterr().out, 20))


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
