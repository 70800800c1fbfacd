from pathlib import Path

import psutil

from tests.servers import bridle, wait_for

MODEL = Path(__file__).parents[1] / "released/8fe4cd9/character-model"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_server_exits_with_an_error_when_its_raylet_is_killed():
    with bridle(MODEL, "--sampler=inline", "--device=cpu", "--max-replicas=2") as running:
        processes = running.processes
        next(process for process in processes if process.name() == "raylet").kill()
        assert running.process.wait(60) == 2
        assert "bridle serve: Ray's raylet process has ended" in running.log.read_text()
        wait_for(lambda: not any(map(is_alive, processes)), 30)
