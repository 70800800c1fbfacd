import pytest

from model.cores import one_torch_thread


@pytest.fixture(scope="module")
def single_threaded_torch():
    with one_torch_thread():
        yield
