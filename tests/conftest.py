import gc
from functools import partial

import pytest

from decoding.sampling import shortlist
from decoding.steering import sureness
from deployments.model import outbox
from deployments.model.engine import run_ahead
from tests.scripted import Stage, write_vocabulary


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests run in one process. So do all in served/, which share a server. The longest groups go first."""
    first = ["cluster", "served", "install"]

    def group_of(item):
        return "served" if item.nodeid.startswith("tests/served") else item.nodeid.partition("::")[0]

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=lambda item: next((at for at, name in enumerate(first) if f"/{name}/" in item.nodeid), len(first)))
    # torch, transformers and Ray leave a million objects that each full collection would walk again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def rewinding(monkeypatch):
    """For tests of rewinds. Scripts are sure of what they say, so the default action would redact it."""
    monkeypatch.setattr(Stage, "usual_fields", {"on_block": "rewind", "match": "words"})


@pytest.fixture(params=["inline", "hops"])
def either_stage(request, stage, monkeypatch):
    """Runs a test with the sampler inline, and again through shortlists and pickling, as the default graph does."""
    # The scripted vocabulary is small, so with the real margin no row would be shortened.
    if request.param == "hops":
        monkeypatch.setattr(shortlist, "SPARE", 5)
        monkeypatch.setattr(sureness, "COMPARED", 5)
    return partial(stage, hops=request.param == "hops")


@pytest.fixture
def stage(tmp_path_factory, monkeypatch):
    """Makes stages. Every page of each must be free when the test ends."""
    made = []
    # An item for each decision, and a decision only when a task cannot run on, so that no clock matters.
    monkeypatch.setattr(outbox, "MOST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(run_ahead, "LEAST_WAIT_SECONDS", 60)
    monkeypatch.setattr(run_ahead, "MOST_WAIT_SECONDS", 60)

    def make(script=None, folder=None, config=None, **settings):
        if folder is None:
            folder = tmp_path_factory.mktemp("scripted")
            write_vocabulary(folder, **config or {})
        made.append(Stage(folder, script, **settings))
        return made[-1]

    yield make
    ended_well = [each.is_idle and not each.model.task.done() for each in made]
    for each in made:
        each.loop.close()
    assert all(ended_well)
