"""Muon: momentum whose update is orthogonalised, so that every direction of a matrix learns at one pace."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
# Keller Jordan's quintic, which takes singular values to about 1 in five rounds.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
ROUNDS = 5


class Muon:
    """Muon in float32. Torch's own works in bfloat16, which most CPUs only emulate."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        self._matrices, self._weight_decay = list(matrices), weight_decay
        self.momenta = [torch.zeros_like(matrix) for matrix in self._matrices]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self.momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = orthogonalise(matrix.grad.lerp(momentum, MOMENTUM))  # Nesterov momentum
            outputs, inputs = matrix.shape
            matrix.mul_(1 - rate * self._weight_decay).sub_(update, alpha=rate * max(1, outputs / inputs) ** 0.5)


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T.contiguous()).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), matrix, beta=LINEAR)
    return matrix
