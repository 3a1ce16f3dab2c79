"""Uncertainty weighting."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtrobust.core.stateful import FullPrecision, Stateful, at_least_float32
from mtrobust.errors import InputError

__all__ = ["UW"]

# A vanishing loss drives s down for ever. At this floor (σ² ≈ 1e-13) Adam can still square the gradients in float32.
LOG_VAR_FLOOR = -30.0
# The most that L / σ² counts for in the gradient of s. Adam would remember a far larger one for 10,000s of steps.
_MOST_SURPRISE = 100.0


class UW(FullPrecision, Stateful):
    """Weighs losses by learned variances: Σ ½ exp(−s) L + ½ s, with s = log σ² starting at 0.

    From Kendall, Gal and Cipolla, "Multi-Task Learning Using Uncertainty to Weigh Losses for Scene Geometry and
    Semantics", CVPR 2018. The optimum is σ² = L, so the total may be negative and says nothing about model quality.

    A loss of exactly 0, which `RobustLoss` gives for a task with no label, adds nothing and gives its s no gradient.

    Args:
        shape: The shape of the losses, an int or a sequence of ints.

    Give the optimiser the parameters of both the model and the weighting:

    >>> _ = torch.manual_seed(0)
    >>> x = torch.randn(256, 4)
    >>> y = x[:, :2] + torch.randn(256, 2) * torch.tensor([0.5, 2.0])
    >>> model, uw = nn.Linear(4, 2), UW(2)
    >>> optimizer = torch.optim.Adam([*model.parameters(), *uw.parameters()], lr=0.05)
    >>> for _ in range(200):
    ...     optimizer.zero_grad()
    ...     uw((model(x) - y).square().mean(0)).backward()
    ...     optimizer.step()
    >>> [round(2 * sigma) / 2 for sigma in (uw.log_var / 2).exp().tolist()]  # each task's noise
    [0.5, 2.0]
    """

    def __init__(self, shape: int | Sequence[int]) -> None:
        super().__init__()
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if any(size < 0 for size in sizes):
            raise InputError(f"shape must have no negative size, found {sizes}")
        self.log_var = nn.Parameter(torch.zeros(sizes, dtype=torch.float32))

    def forward(self, losses: Tensor) -> Tensor:
        if losses.shape != self.log_var.shape:
            raise InputError(f"expected losses of shape {tuple(self.log_var.shape)}, found {tuple(losses.shape)}")
        losses, log_var = at_least_float32(losses), self.log_var
        offsets = torch.where(losses == 0, 0, log_var.detach().clamp(min=LOG_VAR_FLOOR) / 2)
        (gradient,) = self.gradients(losses)
        return (self.weights * losses + offsets + gradient * (log_var - log_var.detach())).sum()

    def gradients(self, losses: Tensor) -> list[Tensor]:
        """Of the total, for each parameter: ½ (1 − L / σ²). Below the floor it pushes s back."""
        surprise = (2 * self.weights * losses.detach()).clamp(max=_MOST_SURPRISE)
        gradient = torch.where(self.log_var.detach() < LOG_VAR_FLOOR, -0.5, (1 - surprise) / 2)
        return [torch.where(losses == 0, 0, gradient)]

    @property
    def weights(self) -> Tensor:
        """Each loss's factor in the total, 1 / 2σ², outside autograd."""
        return 0.5 * torch.exp(-self.log_var.detach().clamp(min=LOG_VAR_FLOOR))

    def reset(self) -> None:
        with torch.no_grad():
            self.log_var.zero_()

    def extra_repr(self) -> str:
        return f"shape={tuple(self.log_var.shape)}"
