"""Windows of text, each one token longer than what the network reads: the targets are shifted by one."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.training.corpus import Tokens
from model.training.recipe import Recipe


class TrainingBatches:
    """Each pass cuts the text at a new offset and shuffles it. A batch depends only on the seed and the step."""

    def __init__(self, tokens: Tokens, recipe: Recipe) -> None:
        self._tokens, self._recipe = tokens, recipe
        self._windows_per_pass = len(tokens) // recipe.context - 1  # one fewer leaves room for any offset
        self._shuffled: dict[int, NDArray[np.int64]] = {}

    @property
    def steps_per_pass(self) -> int:
        return self._windows_per_pass // self._recipe.batch_windows

    def passes_before(self, step: int) -> float:
        return step * self._recipe.batch_windows / self._windows_per_pass

    def at(self, step: int, length: int) -> Tensor:
        """[windows, length + 1]. A length below the context cuts the same text into more windows."""
        first = step * self._recipe.batch_windows
        places = (divmod(window, self._windows_per_pass) for window in range(first, first + self._recipe.batch_windows))
        starts = np.array([self._starts(pass_number)[place] for pass_number, place in places])
        return _windows(self._tokens, starts, self._recipe.context).unfold(1, length + 1, length).flatten(0, 1)

    def _starts(self, pass_number: int) -> NDArray[np.int64]:
        if pass_number not in self._shuffled:
            random, context = np.random.default_rng((self._recipe.seed, pass_number)), self._recipe.context
            offset = random.integers(context)
            self._shuffled = {pass_number: offset + context * random.permutation(self._windows_per_pass)}
        return self._shuffled[pass_number]


def validation_windows(tokens: Tokens, context: int, most_characters: int) -> Tensor:
    """[windows, context + 1]: every full window of the text, or an evenly spaced subset if there are too many."""
    available = (len(tokens) - 1) // context
    taken = min(available, max(1, most_characters // context))
    return _windows(tokens, np.arange(taken) * available // taken * context, context)


def _windows(tokens: Tokens, starts: NDArray[np.int64], context: int) -> Tensor:
    return torch.from_numpy(tokens[starts[:, None] + np.arange(context + 1)].astype(np.int64))
