import pytest

from deployments.upstream import decisions, line, server
from tests.deployments.upstream import tiny
from tests.upstream_stage import UpstreamStage


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(decisions, "MOST_WAIT_SECONDS", 0.005)
    monkeypatch.setattr(server, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(line, "RETRY_SECONDS", 0.001)
    monkeypatch.delenv(server.KEY_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_folder(tmp_path_factory):
    return tiny.write_folder(tmp_path_factory.mktemp("other"), tiny.swapped())


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture
def upstream(folder):
    """Makes stages for the tiny model. No engine may be left with work, or have been sent what would kill it."""
    made = []

    def make(**settings):
        made.append(UpstreamStage(folder, tiny.script, **settings))
        return made[-1]

    yield make
    ended_well = [each.is_idle and not each.model.task.done() for each in made]
    for each in made:
        each.loop.close()
    assert all(ended_well)
