import pytest

from tests.dialects import FAMILIES, Speaker


@pytest.fixture
def speaker(stage, tmp_path_factory):
    made = []

    def make(family="hermes", **settings):
        family = FAMILIES[family] if isinstance(family, str) else family
        made.append(Speaker(stage, tmp_path_factory.mktemp("speaker"), family, **settings))
        return made[-1]

    yield make
    for each in made:
        each.served.translator.checker.close()
