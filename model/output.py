"""A step's logits. They stay on the model's device until a caller asks for some of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model.survey import Question, Survey

Surveyor = Callable[[Tensor, Sequence[Question]], list[Survey | None]]


@dataclass(frozen=True)
class Output:
    """The rows follow the batch's chunks, and each chunk has `wants_next` of them in the order of its tokens."""

    on_device: Tensor  # [rows, vocab]
    all_logits: list[Iterator[NDArray[np.float32]]]  # for each chunk with `wants_all`: lazily, one row per token
    surveyor: Surveyor | None = None  # none on a CPU without the native kernels

    @cached_property
    def next_logits(self) -> NDArray[np.float32]:
        """Every row, whole. From a GPU this is a large copy, which `surveys` and `rows` avoid."""
        return to_host(self.on_device)

    def surveys(self, questions: Sequence[Question]) -> list[Survey | None]:
        """None for a row that the caller must read whole, such as one with NaN."""
        return self.surveyor(self.on_device, questions) if self.surveyor and questions else [None] * len(questions)

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """These rows, whole: [stop - start, vocab]."""
        return to_host(self.on_device[start:stop])


def to_host(logits: Tensor) -> NDArray[np.float32]:
    # Widened after the copy, which halves the bytes that leave a GPU.
    return logits.cpu().float().numpy()
