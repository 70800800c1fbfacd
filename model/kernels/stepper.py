"""Runs each step as one native call."""

import ctypes
from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from model.checkpoint import Checkpoint
from model.cores import one_torch_thread
from model.errors import ModelError
from model.kernels import calibration, layout
from model.kernels.machine import Machine
from model.kernels.matrix import PackedMatrix
from model.kernels.memory import Arena, reserve
from model.kernels.rounding import INT4
from model.kernels.saved import SavedWeights
from model.networks.linear import weight_dtype
from model.networks.weights import find_tensors, read_network
from model.scheduling.batch import PAGE_SIZE, Batch, pages_for

NO_WINDOW = 2**31 - 1
CACHE_SLACK = 256  # spare bytes after the last page, because attention reads whole tiles and may overrun it


class NativeStepper:
    def __init__(self, library: ctypes.CDLL, checkpoint: Checkpoint, precision: str, threads: int) -> None:
        self.machine, arena = Machine(library, threads), Arena()
        matrices: dict[str, tuple[PackedMatrix, torch.Size]] = {}

        def pack(name: str, weight: Tensor, bias: Tensor | None) -> nn.Module:
            # The head's errors reach the logits with nothing to soften them, so int4 leaves it 8 bits.
            dtype = weight_dtype(weight, "int8" if (name, precision) == ("head", "int4") else precision)
            is_gated, is_blank = name.endswith("gate_up"), precision == "int4"
            matrices[name] = PackedMatrix(self.machine, arena, weight, bias, dtype, is_gated, is_blank), weight.shape
            return matrices[name][0]

        # The layout holds raw pointers, so these modules keep their tensors alive.
        with one_torch_thread():
            self._network = read_network(checkpoint, torch.float32, torch.device("cpu"), pack)
        self._shape = shape = self._network.architecture
        # A model whose weights outgrow float16 is likely to have keys and values that do too.
        is_wide = any(matrix.dtype == torch.float32 for matrix, _ in matrices.values())
        self._cache_dtype = cache_dtype = torch.float32 if is_wide else torch.float16
        self.page_bytes = shape.layers * 2 * PAGE_SIZE * shape.kv_heads * shape.head_size * cache_dtype.itemsize
        if precision == "int4":
            saved, contents = (
                SavedWeights(checkpoint),
                [part for each, _ in matrices.values() for part in each.contents],
            )
            if not saved.read_into(contents):
                with one_torch_thread():
                    self._quantise_to_int4(checkpoint, matrices)
                saved.write(contents)
        self._layout, self._pages = self._describe(), 0

    def _quantise_to_int4(self, checkpoint: Checkpoint, matrices: dict[str, tuple[PackedMatrix, torch.Size]]) -> None:
        """A rough copy of the network shows the sizes of the inputs, and is then overwritten with a careful one."""
        tensors, stored = find_tensors(checkpoint, self._shape)
        squares = {name: np.zeros(size[1], np.float32) for name, (_, size) in matrices.items()}
        for name, (matrix, size) in matrices.items():
            matrix.quantise(tensors.read(stored[name], "weight", size), is_rough=True)
            matrix.describe().squares = squares[name].ctypes.data
        self._layout = self._describe()
        self.allocate(calibration.PAGES)
        calibration.write_sample(self.next_logits, self._shape)
        del self._cache
        for name, (matrix, size) in matrices.items():
            matrix.describe().squares = None
            if matrix.dtype == INT4:
                gains = torch.from_numpy(calibration.gains_for(squares[name]))
                matrix.quantise(tensors.read(stored[name], "weight", size), gains)

    def allocate(self, pages: int) -> None:
        self._cache, self._pages = reserve(pages * self.page_bytes + CACHE_SLACK), pages
        self._layout.cache = self._cache.data_ptr()

    def next_logits(self, batch: Batch, kept: list[int]) -> Tensor:
        logits = np.empty((len(kept), self._shape.vocab_size), np.float32)
        self._step(batch, kept, logits.ctypes.data)
        return torch.from_numpy(logits)

    def hidden_states(self, batch: Batch, kept: list[int]) -> Tensor:
        return torch.from_numpy(self._step(batch, kept, None))

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._network.head(hidden)
        return logits

    def _step(self, batch: Batch, kept: list[int], logits: int | None) -> NDArray[np.float32]:
        self._check(batch)
        tokens, pages = array("i"), array("i")
        for chunk in batch.chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                tokens.extend((token, position, len(pages)))
            pages.extend(chunk.pages)
        copies, kept_rows = array("i", [page for copy in batch.page_copies for page in copy]), array("i", kept)
        hidden = np.empty((len(kept), self._shape.width), np.float32)
        addresses = [numbers.buffer_info()[0] for numbers in (tokens, pages, copies, kept_rows)]
        counts = len(tokens) // 3, len(batch.page_copies), len(kept)
        self.machine.step(self._layout, layout.Step(*addresses, hidden.ctypes.data, logits, *counts))
        return hidden

    def _check(self, batch: Batch) -> None:
        """Checks every index here, because the C++ code checks none."""
        for chunk in batch.chunks:
            if not 0 <= min(chunk.tokens) <= max(chunk.tokens) < self._shape.vocab_size:
                raise IndexError(f"a token id is outside the vocabulary of {self._shape.vocab_size}")
            if chunk.start < 0 or (self._shape.rope is None and chunk.end > self._shape.context_length):
                raise IndexError(f"a position is outside the context of {self._shape.context_length}")
            if len(chunk.pages) < pages_for(chunk.end):
                raise IndexError(f"{len(chunk.pages)} pages cannot hold {chunk.end} tokens")
        for pages in (*(chunk.pages for chunk in batch.chunks), *batch.page_copies):
            if not 0 <= min(pages) <= max(pages) < self._pages:
                raise IndexError(f"a page is outside the cache of {self._pages}")

    def _describe(self) -> layout.Network:
        shape, network = self._shape, self._network
        layers = [self._layer(block, index) for index, block in enumerate(network.blocks)]
        head = network.get_submodule("head")
        assert isinstance(head, PackedMatrix)
        described = layout.Network(
            embedding=_table(network.embedding),
            layers=(layout.Layer * shape.layers)(*layers),
            norm=self._norm(network.norm),
            head=head.describe(),
            activation=layout.ACTIVATIONS[shape.activation],
            layer_count=shape.layers,
            width=shape.width,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            cache_format=layout.FORMATS[self._cache_dtype],
        )
        if rotary := network.rotary:
            described.frequencies, described.rotary_gain = rotary.frequencies.data_ptr(), rotary.gain
            described.dynamic_factor, described.trained_length = rotary.dynamic_factor, rotary.trained_length
        else:
            described.position_embedding = _table(network.position_embedding)
        return described

    def _layer(self, block: nn.Module, index: int) -> layout.Layer:
        parts: dict[str, layout.Matrix | layout.Norm] = {}
        for name, part in block.named_children():
            field = name.removeprefix("gate_")
            # ctypes would accept a field that the structure lacks, and the kernels would then skip that part.
            if not hasattr(layout.Layer, field) or not isinstance(part, PackedMatrix | nn.RMSNorm | nn.LayerNorm):
                raise ModelError(f"the native kernels do not implement the layer {name} ({type(part).__name__})")
            parts[field] = part.describe() if isinstance(part, PackedMatrix) else self._norm(part)
        return layout.Layer(**parts, window=min(self._shape.attention_windows[index] or NO_WINDOW, NO_WINDOW))

    def _norm(self, norm: nn.Module) -> layout.Norm:
        addresses = {kind: parameter.data_ptr() for kind, parameter in norm.named_parameters()}
        return layout.Norm(**addresses, epsilon=self._shape.norm_epsilon)


def _table(embedding: nn.Embedding) -> layout.Table:
    if embedding.weight.dtype not in layout.FORMATS:
        embedding.float()
    return layout.Table(embedding.weight.data_ptr(), layout.FORMATS[embedding.weight.dtype])
