import pytest

from tests.scripted import Stage, write_vocabulary


@pytest.fixture
def stage(tmp_path_factory):
    """Makes stages. Every page of each must be free when the test ends."""
    made = []

    def make(script=None, folder=None, config=None, **settings):
        if folder is None:
            folder = tmp_path_factory.mktemp("scripted")
            write_vocabulary(folder, **config or {})
        made.append(Stage(folder, script, **settings))
        return made[-1]

    yield make
    ended_well = [each.is_idle and not each.engine.task.done() for each in made]
    for each in made:
        each.loop.close()
    assert all(ended_well)
