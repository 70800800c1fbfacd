"""Device placement without a GPU. Fake tensors have a device and a shape, and raise if devices mix or data is read."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk
from model.survey import Question
from model.transformers_backend.decoder import IMPLEMENTATION, use_attention
from tests.checkpoints import OWN_FAMILIES, TRANSFORMERS_FAMILIES, write_checkpoint

pytestmark = pytest.mark.usefixtures("single_threaded_torch")

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


class PretendedGpu(TorchFunctionMode):
    """Stands in for the few methods that ask for CUDA's driver before a fake tensor can answer them."""

    def __init__(self, fakes):
        super().__init__()
        self.fakes, self.copied_to_host = fakes, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        on_gpu = [each for each in tensors if isinstance(each, FakeTensor) and each.fake_device == CUDA]
        if name == "cpu" and on_gpu:
            self.copied_to_host.append(tuple(args[0].shape))
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device is not None and device.type == "cuda":
                return self.empty(args[0].shape, dtype or args[0].dtype)
        if (
            name in ("tensor", "empty", "arange", "linspace")
            and torch.device(kwargs.get("device") or CPU).type == "cuda"
        ):
            made = function(*args, **kwargs | {"device": "meta"})
            return self.empty(made.shape, made.dtype)
        if name not in ("__getitem__", "__setitem__", "contiguous", "__invert__") or not on_gpu:
            return function(*args, **kwargs)
        assert len(on_gpu) == len(tensors), f"{name} would copy a tensor to the GPU"
        for tensor in on_gpu:
            tensor.fake_device = CPU
        result = function(*args, **kwargs)
        for tensor in (*on_gpu, *tree_leaves(result if result is not None else ())):
            tensor.fake_device = CUDA
        return result

    def empty(self, shape, dtype):
        return FakeTensor(self.fakes, torch.empty(shape, dtype=dtype, device="meta"), CUDA)


FAMILIES = {name: OWN_FAMILIES[name] for name in ("qwen2, partly sliding", "qwen3", "dynamic rope", "gpt2")} | {
    name: TRANSFORMERS_FAMILIES[name] for name in ("gemma 3, multimodal", "phi-3", "granite", "gemma 2", "mixtral")
}
BATCHES = [
    Batch([Chunk([1] * 40, 0, (0, 1, 2), True), Chunk([2], 0, (3,), True)], fresh_pages=[0, 1, 2, 3]),
    Batch([Chunk([1], 40, (0, 1, page), True) for page in range(2, 7)], page_copies=[(2, 4), (2, 5)]),
    Batch([Chunk([1], 2000, tuple(range(126)), True), *(Chunk([2], 1, (page,), True) for page in range(126, 132))]),
]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**26, 2**27))
    card = SimpleNamespace(major=9, minor=0, memory_clock_rate=2_600_000, memory_bus_width=5120)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (card.major, card.minor))
    # The check compares values, and fake tensors have none.
    monkeypatch.setattr(
        "model.transformers_backend.stepper.check_network", lambda network, *_: use_attention(network, IMPLEMENTATION)
    )
    return PretendedGpu(FakeTensorMode(allow_non_fake_inputs=True))


@pytest.mark.parametrize("settings", FAMILIES.values(), ids=FAMILIES)
def test_a_step_stays_on_the_gpu_and_only_what_is_asked_for_leaves_it(tmp_path, gpu, settings):
    write_checkpoint(tmp_path, **settings)
    with gpu:
        runner = Runner(Checkpoint(str(tmp_path)), "auto", "cuda", 512, threads=1)
        assert runner.description[:2] == ("cuda", "bfloat16")
        assert runner.pages == 2**25 // runner.page_bytes
        for batch in BATCHES:
            output, rows = runner.run(batch), len(batch.chunks)
            assert (output.on_device.device, output.on_device.dtype) == (CUDA, torch.bfloat16)
            assert not gpu.copied_to_host
            output.surveys([Question(row, 7, 1.0, 2**64 - 1, True) for row in range(rows)])
            output.rows(1, 2)
            assert gpu.copied_to_host == [(rows, 52), (1, 300)]
            gpu.copied_to_host.clear()
        (scores,) = runner.run(Batch([Chunk([1] * 70, 0, (0, 1, 2, 3, 4), False, wants_all=True)])).all_logits
        assert len(list(scores)) == 70


@pytest.mark.parametrize(("capability", "dtype"), [((7, 0), "float16"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_auto_suits_the_card_and_cudnn_attention_is_off(tmp_path, gpu, monkeypatch, capability, dtype):
    write_checkpoint(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    torch.backends.cuda.enable_cudnn_sdp(True)
    with gpu:
        runner = Runner(Checkpoint(str(tmp_path)), "auto", "cuda", 512, threads=1)
        assert runner.description.precision == dtype
        assert runner.run(BATCHES[0]).on_device.dtype == getattr(torch, dtype)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_weights_too_large_for_the_gpu_get_one_line(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise torch.OutOfMemoryError

    write_checkpoint(tmp_path)
    monkeypatch.setattr("model.torch_backend.stepper.load_network", refuse)
    with pytest.raises(ModelError, match="do not fit in the GPU's free memory"):
        Runner(Checkpoint(str(tmp_path)), "auto", "cuda", 512, threads=1)
