import pytest
import torch

from model.device import choose_device
from model.errors import ModelError

ones = torch.ones


def no_driver(*size, device):
    raise RuntimeError("Found no NVIDIA driver on your system.\nPlease check...")


@pytest.fixture
def cuda(monkeypatch):
    def pretend(is_built=True, allocate=lambda *size, device: ones(*size)):
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
        monkeypatch.setattr(torch, "ones", allocate)

    return pretend


@pytest.mark.parametrize(
    ("wanted", "has_gpu", "chosen"),
    [("auto", True, "cuda"), ("cuda", True, "cuda"), ("cpu", True, "cpu"), ("auto", False, "cpu")],
)
def test_a_gpu_is_used_only_if_it_was_given(cuda, caplog, wanted, has_gpu, chosen):
    cuda()
    assert choose_device(wanted, "auto", has_gpu) == chosen
    assert not caplog.messages


def test_cuda_is_refused_without_a_gpu():
    with pytest.raises(ModelError, match="set num_gpus"):
        choose_device("cuda", "auto", has_gpu=False)


@pytest.mark.parametrize(
    ("torch_build", "precision", "cause"),
    [
        ({}, "int8", "precision int8"),
        ({"is_built": False}, "auto", "install a CUDA build"),
        ({"allocate": no_driver}, "auto", "Found no NVIDIA driver"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_a_warning_unless_it_was_asked_for(cuda, caplog, torch_build, precision, cause):
    cuda(**torch_build)
    assert choose_device("auto", precision, has_gpu=True) == "cpu"
    (warning,) = caplog.messages
    assert cause in warning
    with pytest.raises(ModelError, match=cause):
        choose_device("cuda", precision, has_gpu=True)
