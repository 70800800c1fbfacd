"""Starts and stops real servers, for the benchmarks and the tests."""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

BIN = Path(sys.executable).parent
T = TypeVar("T")
# Each is given once, and lies below those that the system hands to whoever asks for any port.
_UNUSED_PORTS = iter(random.SystemRandom().sample(range(22_000, 32_000), 10_000))


@dataclass(frozen=True)
class Running:
    url: str
    process: "subprocess.Popen[bytes]"
    log: Path
    seconds_to_ready: float

    @property
    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def replica(self, deployment: str) -> psutil.Process:
        return next(p for p in self.processes if f"ServeReplica:bridle:{deployment}" in "".join(p.cmdline()))


def free_port() -> int:
    for port in _UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("", port)):
            return port
    raise RuntimeError("no port is free")


def wait_for(find: Callable[[], T | None], seconds: float = 120, pause: float = 0.05) -> T:
    deadline = time.monotonic() + seconds
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(pause)
    return found


def peak_mib(process: psutil.Process) -> float:
    """Of resident memory, on Linux."""
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def kill_all(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def server(
    command: Sequence[object], is_ready: str, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Running]:
    """Gives the command a `--port`, and waits for `is_ready` in its output."""
    port, began = free_port(), time.monotonic()
    with tempfile.NamedTemporaryFile(prefix="bridle-server-") as output:
        arguments = [*map(str, command), "--port", str(port)]
        environment = {**os.environ, **(env or {})}
        process = subprocess.Popen(arguments, stdout=output, stderr=output, env=environment, cwd=cwd, process_group=0)
        log = Path(output.name)
        try:
            wait_for(lambda: process.poll() is not None or is_ready in log.read_text(), 180)
            if process.poll() is not None:
                raise RuntimeError(f"the server ended with status {process.returncode}:\n{log.read_text()}")
            yield Running(f"http://127.0.0.1:{port}", process, log, time.monotonic() - began)
        finally:
            process.terminate()
            process.wait(60)


@contextmanager
def bridle(*arguments: object, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> Iterator[Running]:
    with server([BIN / "bridle", "serve", *arguments], "ready at http://", env, cwd) as running:
        yield running
