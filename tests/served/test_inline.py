"""A second server, with the sampler inline. Its last test ends it."""

import httpx
import psutil
import pytest

from tests.checkpoints import GPT2
from tests.served.reference import check_alone_and_mixed
from tests.servers import bridle, wait_for


@pytest.fixture(scope="module")
def inline():
    with bridle(GPT2, "--precision=float32", "--device=cpu", "--sampler=inline", "--max-replicas=2") as running:
        yield running


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_distilgpt2_tokens_equal_transformers(inline):
    check_alone_and_mixed(httpx.Client(base_url=inline.url, timeout=120), GPT2)
    with pytest.raises(StopIteration):
        inline.replica("sampler")


def test_the_server_exits_with_an_error_when_its_raylet_is_killed(inline):
    processes = inline.processes
    next(process for process in processes if process.name() == "raylet").kill()
    assert inline.process.wait(60) == 2
    assert "bridle serve: Ray's raylet process has ended" in inline.log.read_text()
    wait_for(lambda: not any(map(is_alive, processes)), 30)
