import logging

import pytest

from deployments.policy import sources


@pytest.fixture
def logged(caplog, monkeypatch):
    """Ray's logger does not pass its records up, once Ray has been imported."""
    monkeypatch.setattr(sources, "logger", logging.getLogger("rules"))
    return caplog
