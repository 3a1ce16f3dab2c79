"""A log-sum-exp over samples that can be taken in parts, over chunks or ranks, and merged."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import refill

__all__ = ["NO_WEIGHT", "LogSumExp", "softmax_weights"]

# The score of a sample that must not count. Finite, so that a part made only of such samples still merges.
NO_WEIGHT = -1e30


def softmax_weights(scores: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax of `scores` [rows, n] at each row's temperature, and ε log Σ exp(scores / ε). ε may be 0."""
    top, temperature = scores.amax(1, keepdim=True), epsilon[:, None].clamp(min=torch.finfo(epsilon.dtype).tiny)
    weights = ((scores - top) / temperature).exp()
    total = weights.sum(1, keepdim=True)
    return weights / total, (top + temperature * total.log())[:, 0]


class LogSumExp(NamedTuple):
    """All that a step needs to know about a set of scored samples. Every field starts with the rows."""

    value: Tensor  # ε log Σ exp(score / ε)
    means: Tensor  # [rows, quantities], under the softmax of the scores
    cheapest: Tensor  # the least of the samples' costs
    concentration: Tensor  # the sum of squared softmax weights: 1 / effective sample size
    best_key: Tensor  # the largest score + ε · Gumbel noise
    choice: Tensor  # the sample that has it, which is a draw from the softmax

    def merged(self, epsilon: Tensor) -> LogSumExp:
        """Join parts that hold different samples of the same rows, which lie along a second axis of every field.

        A single sample is such a part: its value is its score, and its concentration 1.
        """
        if self.value.shape[1] == 1:
            return refill(self, [field[:, 0] for field in self])
        shares, value = softmax_weights(self.value, epsilon)
        best_key, winner = self.best_key.max(1)
        return LogSumExp(
            value=value,
            means=(self.means * shares[..., None]).sum(1),
            cheapest=self.cheapest.amin(1),
            concentration=(self.concentration * shares.square()).sum(1),
            best_key=best_key,
            choice=self.choice.gather(1, winner[:, None])[:, 0],
        )

    def including(self, other: LogSumExp, epsilon: Tensor) -> LogSumExp:
        return refill(self, [torch.stack(pair, dim=1) for pair in zip(self, other, strict=True)]).merged(epsilon)
