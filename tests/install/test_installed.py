"""Installs Bridle outside the checkout in each way that users do, and serves a model from there."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import httpx
import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from deployments.cli.main import main
from tests.scripted import read_events
from tests.servers import server

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
# `make setup` stages the pinned build tools in one, and what pip picks with no constraints file in the other.
WHEELS, NEWEST = Path(sys.prefix, "wheels"), Path(sys.prefix, "newest")


def installed(requirements, extras=("",), seen=None):
    """The distributions that meet these requirements here, with all that they need."""
    seen = {} if seen is None else seen
    for requirement in map(Requirement, requirements):
        is_wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras)
        if is_wanted and (key := (requirement.name, *sorted(requirement.extras))) not in seen:
            seen[key] = distribution(requirement.name)
            installed(seen[key].requires or (), ("", *requirement.extras), seen)
    return seen.values()


def link(distributions, folder):
    """Much faster than installing them again."""
    folder.mkdir(parents=True, exist_ok=True)
    for dependency in (*distributions, distribution("pip")):
        for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
            if name.endswith(".dist-info"):
                shutil.copytree(dependency.locate_file(name), folder / name, dirs_exist_ok=True)
            elif not (folder / name).exists():
                (folder / name).symlink_to(dependency.locate_file(name))


def path_of(python, name):
    script = f"import sysconfig; print(sysconfig.get_path({name!r}))"
    return Path(subprocess.check_output([python, "-c", script], text=True).strip())


def offline(python, wheels):
    """The environment variables of a shell that has this Python and its pip, and these wheels for an index."""
    assert wheels.is_dir(), "run `make setup`, which stages what this test installs offline"
    pip = python.with_name("pip")
    pip.write_text(f'#!/bin/sh\nexec {python} -m pip "$@"\n')
    pip.chmod(0o755)
    path = os.pathsep.join(map(str, [python.parent, path_of(python, "scripts"), os.environ["PATH"]]))
    no_settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_CONSTRAINT": ""}
    return no_settings | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "UV_OFFLINE": "1", "PATH": path}


def virtual_python(folder, distributions):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    python = folder / "venv/bin/python"
    # The links lie outside the environment, so that pip never writes through one into the real packages.
    link(distributions, folder / "linked")
    (path_of(python, "purelib") / "linked.pth").write_text(f"{folder / 'linked'}\n")
    return python


def system_python(prefix):
    """A copy of the interpreter that is no virtual environment, as in an image."""
    python, stdlib = prefix / "bin/python", Path(sysconfig.get_path("stdlib"))
    python.parent.mkdir(parents=True)
    shutil.copy(Path(sys.executable).resolve(), python)
    (own_stdlib := prefix / stdlib.relative_to(sys.base_prefix)).mkdir(parents=True)
    for entry in stdlib.iterdir():
        if entry.name not in ("site-packages", "EXTERNALLY-MANAGED"):
            (own_stdlib / entry.name).symlink_to(entry)
    for library in stdlib.parent.glob("libpython*"):
        (own_stdlib.parent / library.name).symlink_to(library)
    site = path_of(python, "purelib")
    assert site.is_relative_to(prefix), "the copy would install into the real Python"
    link(installed(DEPENDENCIES), site)  # uv looks only here.
    return python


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
    return result.stdout.decode()


def check_serves(command, environment, workplace, stop_with, health_check=None):
    command = [*command, "chars", "--blocklist", "list.txt", "--on-block", "rewind"]
    with server(command, "ready at http://", environment, workplace) as running:
        reply = httpx.post(f"{running.url}/generate", json={"prompt": "the", "max_tokens": 60}, timeout=60).json()
        assert len(reply["text"]) == 60
        assert "e" not in reply["text"].lower()
        assert httpx.get(f"{running.url}/playground.js").status_code == 200
        if health_check:
            probe = [part.replace("http://127.0.0.1:8000", running.url) for part in health_check]
            subprocess.run(probe, env=os.environ | environment, check=True)
        processes = running.processes
        fields = {"prompt": "the", "max_tokens": 600, "stream": True}
        with httpx.stream("POST", f"{running.url}/generate", json=fields, timeout=60) as response:
            os.killpg(running.process.pid, stop_with)
            assert len(read_events(response.read().decode())[-1]["text"]) == 600
        assert running.process.wait(60) == 0
        log = running.log.read_text()
    assert not [p for p in psutil.wait_procs(processes, 5)[1] if p.status() != psutil.STATUS_ZOMBIE]
    assert "Traceback" not in log
    assert "INFO" not in log
    assert not shutil.which("c++") or "kernels are unavailable" not in log


def test_every_range_has_both_ends():
    others = PYPROJECT["build-system"]["requires"] + PYPROJECT["project"]["optional-dependencies"]["dev"]
    for requirement in map(Requirement, DEPENDENCIES + others):
        assert {each.operator for each in requirement.specifier} in ({">=", "<"}, {"~="}, {"=="}), requirement


def test_from_a_wheel(tmp_path, source, workplace):
    environment = offline(virtual_python(tmp_path, installed(DEPENDENCIES)), WHEELS)
    shell("pip wheel --no-deps --wheel-dir .. . && pip install ../bridle-*.whl", environment, source)
    shutil.rmtree(source)
    check_serves(["bridle", "serve"], environment, workplace, signal.SIGTERM)


def test_from_a_git_url_with_the_newest_versions_that_the_ranges_allow(tmp_path, source, workplace):
    """With no constraints file, as users install. A release that breaks Bridle fails here first."""
    newest = dict(parse_wheel_filename(wheel.name)[:2] for wheel in NEWEST.glob("*.whl"))
    assert {canonicalize_name(Requirement(each).name) for each in DEPENDENCIES} - newest.keys() == {"torch"}

    def is_newest(dependency):
        return newest.get(canonicalize_name(dependency.name)) in (None, Version(dependency.version))

    # pip would keep an older version that it finds installed, so only the newest are linked.
    python = virtual_python(tmp_path, filter(is_newest, installed(DEPENDENCIES)))
    environment = offline(python, NEWEST)
    commit = "git init -q && git add . && git -c user.name=Bridle -c user.email= commit -qm Release"
    shell(f"{commit} && pip install git+{source.as_uri()}", environment, source)
    listed = json.loads(shell("pip list --format json", environment, tmp_path))
    versions = {canonicalize_name(each["name"]): Version(each["version"]) for each in listed}
    assert not {name: version for name, version in versions.items() if newest.get(name, version) != version}
    shutil.rmtree(source)
    check_serves(["bridle", "serve"], environment, workplace, signal.SIGINT)


@pytest.mark.parametrize("torch", ["", "cpu"])
def test_make_serve_installs_the_chosen_build_of_torch_first(torch):
    plan = shell(f"make --dry-run --always-make serve TORCH={torch}", {}, ROOT)
    (line,) = [line for line in plan.splitlines() if "torch==" in line]
    assert re.findall(r"--torch-backend (\S+)", line) == torch.split()
    assert plan.index(line) < plan.index("--editable")


def test_by_the_dockerfiles_commands(tmp_path, workplace, monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    environment = offline(system_python(tmp_path / "usr"), WHEELS)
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
