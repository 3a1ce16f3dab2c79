"""Weights that are not learned: the baselines for UW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtrobust.core.stateful import FullPrecision
from mtrobust.errors import InputError, require_number

__all__ = ["EqualWeights", "FixedWeights"]


class FixedWeights(FullPrecision):
    """Σ w L.

    >>> FixedWeights([1, 0.5])(torch.tensor([2.0, 4.0]))
    tensor(4.)
    """

    weights: Tensor

    def __init__(self, weights: Sequence[float]) -> None:
        super().__init__()
        for weight in weights:
            require_number("each task's weight", weight, allow_zero=True)
        self.register_buffer("weights", torch.tensor(list(weights), dtype=torch.float32))

    def forward(self, losses: Tensor) -> Tensor:
        if losses.shape != self.weights.shape:
            raise InputError(f"expected losses of shape {tuple(self.weights.shape)}, found {tuple(losses.shape)}")
        return (self.weights * losses).sum()

    def extra_repr(self) -> str:
        return str(self.weights.tolist())


class EqualWeights(FixedWeights):
    """The mean of the losses."""

    def __init__(self, n_tasks: int) -> None:
        super().__init__([1 / n_tasks] * n_tasks)
