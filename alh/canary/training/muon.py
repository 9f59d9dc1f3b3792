"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

torch's own works in bfloat16, which takes longer than the whole model on a CPU that has to emulate it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.03
_ITERATIONS = 5
_QUINTIC = 3.4445, -4.775, 2.0315  # pushes singular values towards 1


class Muon:
    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self._momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in self._momenta.items():
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = matrix.grad.lerp(momentum, _MOMENTUM)  # Nesterov's look-ahead
            rows, columns = matrix.shape
            update = _orthogonalise(update.T).T if rows > columns else _orthogonalise(update)
            matrix.mul_(1 - rate * _WEIGHT_DECAY).sub_(update, alpha=rate * max(1, rows / columns) ** 0.5)


def _orthogonalise(wide: Tensor) -> Tensor:
    """Newton-Schulz iteration."""
    linear, cubic, quintic = _QUINTIC
    wide = wide / wide.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = wide.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide
