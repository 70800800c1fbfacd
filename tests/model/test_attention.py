"""Paged attention against its obvious twin, and the limits on what a step may cost."""

import random
from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model.checkpoint import Checkpoint
from model.scheduling.batch import PAGE_SIZE, Batch, Chunk, pages_for
from model.torch_backend.attention import PagedAttention, Scoring
from model.torch_backend.cache import KvCache, LayerShape
from model.torch_backend.stepper import TorchStepper
from model.torch_backend.tiles import CPU_LIMITS, GPU_LIMITS, Limits, Packed
from tests.checkpoints import write_checkpoint
from tests.model.comparing import LIMITS, attention_error

pytestmark = pytest.mark.usefixtures("single_threaded_torch")

CPU = torch.device("cpu")


@pytest.mark.parametrize("limits", LIMITS.values(), ids=LIMITS)
@pytest.mark.parametrize("window", [None, 1, 21, 100])
@pytest.mark.parametrize("is_unusual", [False, True], ids=["usual scores", "scaled, capped and with sinks"])
def test_paged_attention_equals_whole_attention(limits, window, is_unusual):
    assert attention_error(limits, window, is_unusual, CPU, torch.float32) < 1e-5


def test_a_long_row_among_short_ones_is_as_exact_in_bfloat16_as_it_is_alone():
    torch.manual_seed(0)
    chunks, shape = rows_of([2000] + [20] * 30), LayerShape(4, 2, 64, 64, None)
    queries, keys, values = (gain * torch.randn(31, heads, 64) for gain, heads in ((6, 4), (1, 2), (1, 2)))
    stored = [torch.randn(chunks[-1].pages[-1] + 2, 2, PAGE_SIZE, 64).bfloat16() for _ in range(2)]

    def long_row(rows, dtype):
        cache = KvCache([shape], len(stored[0]) - 1, dtype, CPU)
        for pages, content in zip(cache.layers[0], stored, strict=True):
            pages.copy_(content)
        inputs = (each[:rows].bfloat16().to(dtype) for each in (queries, keys, values))
        return PagedAttention(cache, Packed(chunks[:rows]), GPU_LIMITS)(0, *inputs)[0].float()

    alone, among = ((long_row(rows, torch.bfloat16) - long_row(1, torch.float32)).norm() for rows in (1, 31))
    assert among < 2 * alone


class Operators(TorchDispatchMode):
    """Records each operator with the shapes of its results, and the largest tensor that any of them allocates."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        made = [each for each in tree_leaves(result) if torch.is_tensor(each)]
        self.calls.append((operator, [each.shape for each in made]))
        sizes = [each.numel() for each in made if each.untyped_storage().data_ptr() not in given]
        self.largest = max(self.largest, *sizes, 0)
        return result


def rows_of(lengths, count=1):
    """For each length, a chunk of the last `count` tokens of a row with pages of its own."""
    edges = [0, *accumulate(map(pages_for, lengths))]
    return [
        Chunk([5] * count, length - count, tuple(range(edges[row], edges[row + 1])), True)
        for row, length in enumerate(lengths)
    ]


def attend(chunks, shape, limits):
    cache = KvCache([shape], max(chunk.pages[-1] for chunk in chunks) + 1, torch.float32, CPU)
    packed = Packed(chunks)
    queries, keys = (torch.ones(len(packed.tokens), heads, shape.key_size) for heads in (shape.heads, shape.kv_heads))
    with Operators() as operators:
        PagedAttention(cache, packed, limits)(0, queries, keys, keys, Scoring())
    return operators


@pytest.mark.parametrize(
    "chunks",
    [rows_of([4096], count=512), rows_of([100_000]), rows_of([2000] * 50), rows_of([50_000] + [20] * 100)],
    ids=["a long prompt", "a long row", "many rows", "one long row among short ones"],
)
def test_no_tensor_is_as_large_as_the_scores_or_the_pages(chunks):
    limits = Limits(gathered=2**16, masked=2**16, queries=128, segment_pages=16, fixes_shapes=False)
    assert attend(chunks, LayerShape(4, 2, 8, 8, None), limits).largest <= 2**16


@pytest.mark.parametrize("count", [1, 40])
def test_a_sliding_layer_reads_only_the_pages_in_its_window(count):
    operators = attend(rows_of([8000], count), LayerShape(2, 2, 64, 64, 32), GPU_LIMITS)
    assert operators.largest <= (32 + count + 2 * PAGE_SIZE) * 2 * 64


@pytest.fixture(scope="module")
def stepper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen2", use_sliding_window=True, sliding_window=512, max_window_layers=1)
    stepper = TorchStepper(Checkpoint(str(folder)), "bfloat16", CPU)
    assert stepper.limits == CPU_LIMITS
    stepper.limits = GPU_LIMITS
    stepper.allocate(2000)
    stepper.next_logits(Batch(rows_of([1]), fresh_pages=list(range(2000))), [])
    return stepper


def step(stepper, chunks, **pages):
    with Operators() as operators:
        assert len(stepper.next_logits(Batch(chunks, **pages), list(range(len(chunks))))) == len(chunks)
    return operators.calls


@pytest.mark.parametrize("longest", [100, 3000], ids=["similar rows", "split rows"])
def test_a_step_has_as_many_operators_for_many_rows_and_pages_as_for_few(stepper, longest):
    def operators(rows):
        chunks = rows_of([longest, *random.Random(0).choices(range(60, 100), k=rows - 1)])
        fresh, copies = list(range(1000, 1000 + rows)), [(0, page) for page in range(1500, 1500 + rows)]
        return [operator for operator, _ in step(stepper, chunks, fresh_pages=fresh, page_copies=copies)]

    assert operators(100) == operators(15)


def test_decoding_steps_of_similar_sizes_have_the_same_shapes(stepper):
    # The last operator drops the rows that were padding.
    assert step(stepper, rows_of([100] * 13))[:-1] == step(stepper, rows_of([*range(114, 129)]))[:-1]
    assert step(stepper, rows_of([3000] + [30] * 13))[:-1] == step(stepper, rows_of([3100] + [50] * 14))[:-1]
