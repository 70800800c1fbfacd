"""One `bridle serve` of the default model, for the tests that speak real HTTP."""

import httpx
import pytest

from tests.checkpoints import SMOL
from tests.servers import bridle

KEY = "open-sesame"


@pytest.fixture(scope="package")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "list.txt").write_text("Tchaikovsky\n")
    arguments = [SMOL, "--precision=float32", "--device=cpu", "--blocklist=list.txt", "--max-tokens=512"]
    with bridle(*arguments, env={"BRIDLE_API_KEY": KEY}, cwd=folder) as running:
        yield running


@pytest.fixture(scope="package")
def client(running):
    with httpx.Client(base_url=running.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120) as client:
        yield client
