"""Each kernel against its torch twin, built for each instruction set that this CPU can run."""

import platform
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.kernels.build import THIS_CPU, build_library
from model.kernels.machine import Machine, open_library
from model.kernels.matrix import PackedMatrix
from model.kernels.memory import Arena
from model.kernels.rounding import BLOCK, round_inputs, round_weights
from model.kernels.stepper import NativeStepper
from model.kernels.survey import survey_natively
from model.networks.linear import RoundedLinear
from model.networks.network import Block
from model.output import Output
from model.runner import Runner
from model.scheduling.batch import Batch, Chunk
from model.torch_backend.stepper import TorchStepper
from tests.checkpoints import write_checkpoint
from tests.model.comparing import check_surveys

pytestmark = pytest.mark.usefixtures("single_threaded_torch", "unsaved_weights")

TARGETS = {"this CPU": THIS_CPU, "any CPU": ("-march=x86-64",) if platform.machine() == "x86_64" else ()}
if torch.backends.cpu.get_cpu_capability() == "AVX512":
    TARGETS["AVX2"] = ("-march=haswell",)
SHAPES = [(1, 1), (7, 5), (32, 32), (65, 128), (100, 77), (48, 600)]  # outputs, inputs
ROW_COUNTS = [0, 1, 2, 3, 4, 5, 6, 7, 16, 97, 200]
NETWORKS = {
    "llama": {},
    "odd sizes": {"hidden_size": 42, "intermediate_size": 51, "head_dim": 22, "mlp_bias": True, "hidden_act": "relu"},
    "wide heads, one key head": {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 80},
    "mistral": {"model_type": "mistral", "sliding_window": 21},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "hidden_act": "gelu"},
    "gpt2": {"model_type": "gpt2"},
}


@pytest.fixture(scope="module", params=TARGETS)
def library(request):
    return open_library(build_library(TARGETS[request.param]))


def pack(library, weight, dtype, bias=None, is_gated=False):
    return PackedMatrix(Machine(library, 2), Arena(), weight, bias, dtype, is_gated)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_float_products_equal_torch(library, dtype, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    matrix = pack(library, weight, dtype, bias)
    for rows in map(torch.randn, [(count, inputs) for count in ROW_COUNTS]):
        expected = F.linear(rows.double(), weight.to(dtype).double(), bias.double()).float()
        torch.testing.assert_close(matrix(rows), expected, atol=2e-4, rtol=0)


def test_every_finite_float16_is_read_exactly(library):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    values = values[values.isfinite()].float()
    assert torch.equal(pack(library, values[:, None], torch.float16)(torch.ones(1, 1))[0], values)


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_int8_products_equal_their_twin(library, outputs, inputs):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    matrix, twin = pack(library, weight, torch.int8, bias), RoundedLinear(weight, bias)
    batches = [torch.randn(count, inputs) for count in ROW_COUNTS]
    errors = (torch.cat([matrix(rows) for rows in batches]) - twin(torch.cat(batches))).abs().amax(1)
    # The two may round an input that lies halfway differently, which is worth one step of it.
    assert (errors < 2e-4).float().mean() > 0.98
    assert errors.max() < round_inputs(torch.cat(batches))[1].max() * torch.mul(*round_weights(weight)).abs().max()


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES[2:])
def test_int4_is_as_accurate_as_its_levels_allow_and_multiplies_as_int8_does(library, outputs, inputs):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs)
    matrix = pack(library, weight, torch.int4)
    rounded = matrix(torch.eye(inputs)).T
    assert (rounded - weight).norm() < 0.077 * weight.norm()  # Plain rounding gives 0.086 at best.
    for rows in map(torch.randn, [(count, inputs) for count in ROW_COUNTS[1:]]):
        assert (matrix(rows) - rows @ rounded.T).norm() < 0.015 * (rows @ weight.T).norm()


@pytest.mark.parametrize("gain", [1e-12, 1, 1e9])
def test_int4_does_not_overflow_when_inputs_align_with_weights(library, gain):
    blocks = hardest_blocks()
    norms = blocks.norm(dim=1)
    errors = pack(library, blocks * gain, torch.int4)(blocks * gain) / gain**2 - blocks @ blocks.T
    assert (errors / norms / norms[:, None]).abs().max() < 0.15


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4])
def test_a_weight_of_zero_stays_zero_and_a_nan_is_not_hidden(library, dtype):
    weight = torch.zeros(3, 40)
    weight[1, 7] = torch.nan
    outputs = pack(library, weight, dtype)(torch.randn(2, 40))
    assert outputs[:, 1].isnan().all()
    assert not outputs[:, [0, 2]].any()


def test_int8_stays_accurate_when_huge_inputs_meet_flat_columns(library):
    torch.manual_seed(0)
    weight, rows = torch.randn(200, 70), torch.randn(9, 70)
    weight[:, 3], weight[:, 40], weight[:, 69] = 2 + weight[:, 3] / 100, weight[:, 40] / 100, -1
    rows[:, [3, 40, 69]] *= 100
    exact = rows @ weight.T
    for product in (pack(library, weight, torch.int8), RoundedLinear(weight, None)):
        assert (product(rows) - exact).std() < 0.02 * exact.std(1).mean()


def test_gated_products_multiply_gates_by_values(library):
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(2 * 37, 20), torch.randn(2 * 37), torch.randn(9, 20)
    gates, values = F.linear(rows, weight, bias).chunk(2, -1)
    gated = pack(library, weight, torch.float32, bias, is_gated=True)
    torch.testing.assert_close(gated(rows), gates * values, atol=2e-4, rtol=0)


def hardest_blocks():
    """Blocks that the transform turns into level runs, level halves, spikes, pairs and noise."""
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(BLOCK)] for i in range(BLOCK)])
    generator = torch.Generator().manual_seed(0)
    runs = torch.ones(BLOCK, BLOCK).tril()
    half = torch.tensor([1.0, 1, 0, 0] * 8)
    noise = torch.randn(200, BLOCK, generator=generator)
    blocks = torch.cat((runs, runs * half, torch.eye(BLOCK), noise, noise.sign() + noise / 50, noise**3))
    return torch.cat((blocks, -blocks)) @ hadamard


def test_rounding_keeps_sums_within_16_bits():
    weights, inputs = round_weights(hardest_blocks())[0], round_inputs(hardest_blocks())[0]
    for values in (weights, inputs):
        assert values.abs().max() == 127
        assert values.view(-1, 8, 2, 2).square().sum((1, 3)).max() <= 32767
    assert (inputs[..., ::2] + inputs[..., 1::2]).abs().max() <= 128


@pytest.mark.parametrize("gain", [1e-12, 1, 1e9])
def test_int8_does_not_overflow_when_inputs_align_with_weights(library, gain):
    blocks = hardest_blocks()
    norms = blocks.norm(dim=1)
    errors = pack(library, blocks * gain, torch.int8)(blocks * gain) / gain**2 - blocks @ blocks.T
    assert (errors / norms / norms[:, None]).abs().max() < 0.025


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.int4])
def test_zeros_stay_zero_and_a_nan_stays_in_its_row(library, dtype):
    rows = torch.zeros(3, 40)
    rows[1, 35] = torch.nan
    outputs = pack(library, torch.randn(20, 40), dtype)(rows)
    assert outputs[1].isnan().all()
    assert not outputs[[0, 2]].any()


def test_surveys_are_true_of_their_rows(library):
    check_surveys(lambda logits: Output(logits, [], partial(survey_natively, Machine(library, 2))))


def logits_of_three_steps(stepper):
    """Two prompts on scattered pages; more of them; then a fork from a copied page, beside both."""
    rng = random.Random(0)
    first, second = (9, 2, 7, 4), (0, 5)

    def chunk(start, count, pages):
        return Chunk(rng.choices(range(300), k=count), start, pages, wants_next=True)

    batches = [
        Batch([chunk(0, 37, first[:3]), chunk(0, 1, second[:1])], fresh_pages=list(range(10))),
        Batch([chunk(1, 17, second), chunk(37, 14, first)]),
        Batch([chunk(51, 1, first), chunk(51, 1, (*first[:3], 8)), chunk(18, 2, second)], page_copies=[(4, 8)]),
    ]
    stepper.allocate(10)
    counts = [sum(len(chunk.tokens) for chunk in batch.chunks) for batch in batches]
    return np.concatenate(
        [stepper.next_logits(batch, list(range(n))) for batch, n in zip(batches, counts, strict=True)]
    )


@pytest.fixture(scope="module", params=NETWORKS)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, **NETWORKS[request.param])
    return Checkpoint(str(folder))


# At int8 a last-bit difference can tip a rounding, so the twins drift apart by as much as int8 itself errs.
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("auto", 3e-3), ("int8", 0.05)])
def test_a_step_equals_its_twin(library, checkpoint, precision, tolerance):
    native = logits_of_three_steps(NativeStepper(library, checkpoint, precision, threads=2))
    twin = logits_of_three_steps(TorchStepper(checkpoint, precision, torch.device("cpu")))
    assert np.linalg.norm(native - twin) < tolerance * np.linalg.norm(twin)


@pytest.mark.parametrize("precision", ["float32", "auto", "int8", "int4"])
def test_every_instruction_set_gives_the_same_bits(checkpoint, precision):
    libraries = [open_library(build_library(target)) for target in TARGETS.values()]
    steppers = [NativeStepper(library, checkpoint, precision, threads=2) for library in libraries]
    assert len({logits_of_three_steps(stepper).tobytes() for stepper in steppers}) == 1


def test_a_product_is_added_with_one_rounding(library):
    """The second product is a hair over half of 1's last bit. Rounded to double first, the sum would be a tie."""
    weight, row = torch.tensor([[1, 641 * 2.0**-30]]), torch.tensor([[1, 6700417 * 2.0**-26]])
    assert pack(library, weight, torch.float32)(row).item() == 1 + 2**-23


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_stored_type_is_quantised(library, dtype):
    weight, rows = torch.randn(40, 50).to(dtype), torch.randn(3, 50)
    assert torch.equal(pack(library, weight, torch.int8)(rows), pack(library, weight.float(), torch.int8)(rows))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_every_stored_type_is_read(library, tmp_path, dtype):
    write_checkpoint(tmp_path, "gpt2")
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensor.to(dtype) for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    native = logits_of_three_steps(NativeStepper(library, Checkpoint(str(tmp_path)), "float32", threads=1))
    twin = logits_of_three_steps(TorchStepper(Checkpoint(str(tmp_path)), "float32", torch.device("cpu")))
    np.testing.assert_allclose(native, twin, atol=2e-4)


@pytest.mark.parametrize(("name", "part"), [("gate", torch.nn.Sigmoid()), ("key_norm", torch.nn.Identity())])
def test_a_layer_that_the_kernels_do_not_know_is_refused(library, tmp_path, monkeypatch, name, part):
    class Extended(Block):
        def __init__(self, shape, layer):
            super().__init__(shape, layer)
            self.add_module(name, part)

    write_checkpoint(tmp_path)
    monkeypatch.setattr("model.networks.network.Block", Extended)
    with pytest.raises(ModelError, match=f"do not implement the layer {name}"):
        NativeStepper(library, Checkpoint(str(tmp_path)), "auto", threads=1)


def test_a_network_that_the_kernels_do_not_know_is_refused(library, tmp_path):
    write_checkpoint(tmp_path, "olmo2")
    with pytest.raises(ModelError, match="no network of its own"):
        NativeStepper(library, Checkpoint(str(tmp_path)), "auto", threads=1)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    write_checkpoint(folder, "gpt2")
    return Checkpoint(str(folder))


@pytest.mark.parametrize(
    ("batch", "named"),
    [
        (Batch([Chunk([300], 0, (0,), True)]), "token id"),
        (Batch([Chunk([-1], 0, (0,), True)]), "token id"),
        (Batch([Chunk([1], 512, (0,) * 33, True)]), "position"),
        (Batch([Chunk([1], 16, (0,), True)]), "cannot hold 17 tokens"),
        (Batch([Chunk([1], 0, (10**6,), True)]), "page is outside"),
        (Batch([Chunk([1], 0, (0,), True)], page_copies=[(0, -1)]), "page is outside"),
    ],
)
def test_a_bad_batch_never_reaches_native_code(gpt2, batch, named):
    with pytest.raises(IndexError, match=named):
        Runner(gpt2, "auto", "cpu", 512, 2**20).run(batch)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"precision": "int2"}, "precision is 'int2'"),
        ({"precision": "int4", "device": "cuda"}, "int4 runs only on the CPU"),
        ({"precision": "int8", "device": "cuda"}, "int8 runs only on the CPU"),
        ({"threads": 0}, "threads is 0"),
        ({"cache_bytes": 100}, "one page of this model takes"),
        ({"cache_bytes": 2**60}, "more than this machine will give"),
        ({"cache_bytes": 2**60, "precision": "bfloat16"}, "more than this machine will give"),
        ({"cache_bytes": 2**90, "precision": "bfloat16"}, "more than this machine will give"),
    ],
)
def test_bad_settings_are_refused_by_name(gpt2, settings, named):
    with pytest.raises(ModelError, match=named):
        Runner(gpt2, **{"precision": "auto", "device": "cpu", "context_length": 512} | settings)
