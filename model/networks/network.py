"""What the Llama and GPT-2 networks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from model.networks.architecture import OwnArchitecture

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""(layer, queries, keys, values), each [..., tokens, heads, head size], to [..., tokens, heads * head size]."""

ACTIVATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Stored(NamedTuple):
    """Where a checkpoint keeps one module's weight and bias."""

    names: tuple[str, ...]  # several are fused into one matrix, in this order
    rows: tuple[int, ...] = ()  # the number of rows in each part, if there are several
    transposed: bool = False


class Network(nn.Module, ABC):
    """A decoder that keeps no cache: the caller's `attend` decides what a token sees."""

    embedding: nn.Embedding
    head: nn.Linear
    checkpoint_prefix: str  # begins most tensor names, except in a checkpoint of the decoder without its head

    def __init__(self, architecture: OwnArchitecture) -> None:
        super().__init__()
        self.architecture = architecture

    @abstractmethod
    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[..., tokens] to hidden states [..., tokens, width], which `head` turns into logits."""

    @abstractmethod
    def stored_modules(self) -> dict[str, Stored]:
        """Every module that has parameters, by its name here."""
