"""A step's logits. They stay on the model's device until a caller asks for some of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Shortlists(NamedTuple):
    ids: NDArray[np.int32]  # [rows, count], best first; equal logits come in no fixed order
    logits: NDArray[np.float32]  # [rows, count]
    log_totals: NDArray[np.float32]  # [rows]: the log-sum-exp of each whole row; not finite if the row holds NaN


@dataclass(frozen=True)
class Output:
    """The rows follow the batch's chunks, and each chunk has `wants_next` of them in the order of its tokens."""

    on_device: Tensor  # [rows, vocab]
    all_logits: list[Iterator[NDArray[np.float32]]]  # for each chunk with `wants_all`: lazily, one row per token

    @cached_property
    def next_logits(self) -> NDArray[np.float32]:
        """Every row, whole. From a GPU this is a large copy, which `shortlists` and `rows` avoid."""
        return to_host(self.on_device)

    def shortlists(self, count: int) -> Shortlists:
        """Each row's `count` likeliest tokens, or all of them if the vocabulary is smaller."""
        logits = self.on_device.float()
        best, ids = logits.topk(min(count, logits.shape[1]))
        return Shortlists(ids.to(torch.int32).cpu().numpy(), to_host(best), to_host(logits.logsumexp(1)))

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """These rows, whole: [stop - start, vocab]."""
        return to_host(self.on_device[start:stop])


def to_host(logits: Tensor) -> NDArray[np.float32]:
    # Widened after the copy, which halves the bytes that leave a GPU.
    return logits.cpu().float().numpy()
