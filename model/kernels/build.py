"""Compiles the kernels with the system's C++ compiler, once for each source, CPU and compiler."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
COMPILERS = ("c++", "g++", "clang++")
# -ffp-contract=off keeps batch invariance. The compiler might otherwise fuse a multiply and an add in only some tiles.
FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions", "-fvisibility=hidden"),
    *("-Wno-psabi", "-shared", "-fPIC", "-pthread"),
)
THIS_CPU = ("-march=native",) if platform.machine() in ("x86_64", "AMD64") else ("-mcpu=native",)
CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "cpu", "isa")


class BuildError(Exception):
    """The kernels could not be built or loaded. The message says why."""

    @property
    def warning(self) -> str:
        return (
            f"The CPU kernels are unavailable: {self}. "
            "Bridle runs on torch's operators instead, several times slower, and a seed's text may vary with load."
        )


def cache_folder() -> Path:
    if chosen := os.environ.get("BRIDLE_KERNEL_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bridle", "kernels").absolute()


def build_library(target: Sequence[str] = THIS_CPU) -> Path:
    """The shared library's path. `target` holds the compiler's flags for the instruction set."""
    sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    stem = f"kernels-{digest(sources, FLAGS, target, _cpu_identity())}"
    compiler = _find_compiler()
    if compiler is None:
        # An image may be built with a compiler and shipped without one.
        for built in sorted(cache_folder().glob(f"{stem}-*.so")):
            return built
        tried = os.environ.get("CXX") or ", ".join(COMPILERS)
        raise BuildError(f"no C++ compiler was found (tried {tried}); install g++, or name one in CXX")
    library = cache_folder() / f"{stem}-{digest(_run([*compiler, '--version']))}.so"
    try:
        if not library.is_file():
            library.parent.mkdir(parents=True, exist_ok=True)
            # Renamed into place, so that replicas which build at once never load half a file.
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                draft = Path(folder, library.name)
                _run([*compiler, *FLAGS, *target, str(SOURCES / "step.cpp"), "-o", str(draft)])
                draft.replace(library)
    except OSError as error:
        raise BuildError(
            f"{library.parent} cannot be written ({error.strerror}); set BRIDLE_KERNEL_CACHE to a folder that can"
        ) from None
    return library


def _find_compiler() -> list[str] | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    commands = [chosen] if chosen else [[name] for name in COMPILERS]
    return next((command for command in commands if shutil.which(command[0])), None)


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise BuildError(f"{command[0]} did not start ({error.strerror})") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise BuildError(f"{command[0]} failed ({next((line for line in lines if 'error' in line), lines[0])})")
    return result.stdout


def _cpu_identity() -> list[str]:
    """Part of the library's name: the cache may move to another CPU, where this one's instructions would crash."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = [f"model: {platform.node()}"]
    return [platform.machine(), *sorted({line for line in lines if line.partition(":")[0].strip() in CPU_FIELDS})]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
