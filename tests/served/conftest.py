"""One `bridle serve` of the default model, for the tests that speak real HTTP."""

import httpx
import pytest

from tests.checkpoints import SMOL
from tests.servers import bridle

KEY = "open-sesame"


@pytest.fixture(scope="package")
def list_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "list.txt"
    path.write_text("Tchaikovsky\n")
    return path


@pytest.fixture(scope="package")
def running(list_file):
    arguments = [SMOL, "--precision=float32", "--device=cpu", "--blocklist=list.txt", "--max-tokens=512"]
    with bridle(*arguments, env={"BRIDLE_API_KEY": KEY}, cwd=list_file.parent) as running:
        yield running


@pytest.fixture(scope="package")
def client(running):
    with httpx.Client(base_url=running.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120) as client:
        yield client
