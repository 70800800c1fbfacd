"""Installs Bridle outside the checkout in each way that users do, and serves a model from there."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import httpx
import psutil
import pytest
from packaging.requirements import Requirement

from deployments.cli.main import main
from tests.servers import server

ROOT = Path(__file__).parents[2]
WHEELS = Path(sys.prefix, "wheels")


def needed_by(name, extras=("",), seen=None):
    seen = {} if seen is None else seen
    for requirement in map(Requirement, distribution(name).requires or ()):
        is_wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras)
        if is_wanted and (key := (requirement.name, *sorted(requirement.extras))) not in seen:
            seen[key] = distribution(requirement.name)
            needed_by(requirement.name, ("", *requirement.extras), seen)
    return seen.values()


@pytest.fixture
def environment(tmp_path):
    """A new virtual environment with links to the declared dependencies, and nothing else."""
    assert WHEELS.is_dir(), "`make setup` stages the build tools that this test installs offline"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    for dependency in (*needed_by("bridle"), distribution("pip")):
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if name.endswith(".dist-info"):
                shutil.copytree(dependency.locate_file(name), site / name, dirs_exist_ok=True)
            elif not (site / name).exists():
                (site / name).symlink_to(dependency.locate_file(name))
    pip = tmp_path / "venv/bin/pip"
    pip.write_text(f'#!/bin/sh\nexec {tmp_path}/venv/bin/python -m pip "$@"\n')
    pip.chmod(0o755)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "UV_OFFLINE": "1"}
    return offline | {"PATH": f"{pip.parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*_cache", ".git", ".venv", "__pycache__", "tests")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """A user's folder, with a character model and modules named like Bridle's."""
    folder = tmp_path_factory.mktemp("workplace")
    sizes = ["--layers=1", "--heads=2", "--width=32", "--context=16", "--steps=20", "--device=cpu"]
    assert main(["train", str(ROOT / "tests/model/training/harbour.txt"), "--out", str(folder / "chars"), *sizes]) == 0
    for name in ("model", "decoding", "deployments"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    (folder / "list.txt").write_text("*e*\n")
    return folder


def shell(command, environment, folder):
    result = subprocess.run(command, shell=True, env=os.environ | environment, cwd=folder, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def check_serves(command, environment, workplace, stop_with, health_check=None):
    command = [*command, "chars", "--blocklist", "list.txt"]
    with server(command, "ready at http://", environment, workplace) as running:
        reply = httpx.post(f"{running.url}/generate", json={"prompt": "the", "max_tokens": 60}, timeout=60).json()
        assert len(reply["text"]) == 60
        assert "e" not in reply["text"].lower()
        assert httpx.get(f"{running.url}/playground.js").status_code == 200
        if health_check:
            probe = [part.replace("http://127.0.0.1:8000", running.url) for part in health_check]
            subprocess.run(probe, env=os.environ | environment, check=True)
        processes = running.processes
        running.process.send_signal(stop_with)
        assert running.process.wait(60) == 0
        log = running.log.read_text()
    assert not [p for p in psutil.wait_procs(processes, 5)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert "Traceback" not in log
    assert not shutil.which("c++") or "kernels are unavailable" not in log


def test_from_a_wheel(environment, source, workplace):
    shell("pip wheel --no-deps --wheel-dir .. . && pip install ../bridle-*.whl", environment, source)
    shutil.rmtree(source)
    check_serves(["bridle", "serve"], environment, workplace, signal.SIGTERM)


def test_from_a_git_url(environment, source, workplace):
    commit = "git init -q && git add . && git -c user.name=Bridle -c user.email= commit -qm Release"
    shell(f"{commit} && pip install git+{source.as_uri()}", environment, source)
    shutil.rmtree(source)
    check_serves(["bridle", "serve"], environment, workplace, signal.SIGINT)


def test_by_the_dockerfiles_commands(environment, tmp_path, workplace):
    lines = re.findall(r"^([A-Z]+) (.*)$", (ROOT / "Dockerfile").read_text().replace("\\\n", " "), re.MULTILINE)
    last, image = dict(lines), tmp_path / "image"
    image.mkdir()
    environment |= dict([last["ARG"].split("=")])
    for instruction, rest in lines:
        if instruction == "COPY":
            *names, target = rest.split()
            assert all(f"!{name}\n" in (ROOT / ".dockerignore").read_text() for name in names)
            subprocess.run(["cp", "-r", *(ROOT / name for name in names), target], cwd=image, check=True)
        elif instruction == "RUN" and not rest.startswith("apt-get"):  # That one needs root.
            shell(rest, environment, image)
    assert (last["USER"], last["EXPOSE"]) == ("1000", "8000")
    health_check = json.loads(last["HEALTHCHECK"].partition("CMD")[2])
    check_serves(json.loads(last["CMD"]), environment, workplace, signal.SIGTERM, health_check)
