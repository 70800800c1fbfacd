from contextlib import ExitStack

import pytest

from tests.deployments.proxy.rig import POLICY, rig

STOPPING = POLICY + "  - {name: advice, phrases: [you should buy], action: stop, message: I can't advise.}\n"


@pytest.fixture(scope="session")
def proxy(tmp_path_factory):
    with rig(tmp_path_factory.mktemp("proxy")) as made:
        yield made


@pytest.fixture(scope="session")
def stopping(tmp_path_factory):
    with rig(tmp_path_factory.mktemp("stopping"), STOPPING) as made:
        yield made


@pytest.fixture
def own(tmp_path):
    """Makes a proxy with other rules, given as YAML lines, or other settings."""

    def make(*rules, head="", **settings):
        policy = f"format: 1\n{head}\nrules: [{', '.join(f'{{{rule}}}' for rule in rules)}]\n"
        return stack.enter_context(rig(tmp_path, policy, **settings))

    with ExitStack() as stack:
        yield make
