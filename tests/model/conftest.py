import pytest

from model.cores import one_torch_thread


@pytest.fixture(scope="module")
def single_threaded_torch():
    with one_torch_thread():
        yield


@pytest.fixture
def unsaved_weights(monkeypatch):
    """Each load then quantises for itself, and leaves nothing in the user's cache."""
    monkeypatch.setattr("model.kernels.saved.SavedWeights.write", lambda self, tensors: None)
