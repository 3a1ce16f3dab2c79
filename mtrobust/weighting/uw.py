"""Uncertainty weighting."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtrobust.core.stateful import FullPrecision, Stateful, at_least_float32
from mtrobust.errors import InputError

__all__ = ["UW"]

# A loss of 0 drives s down for ever. At this floor (σ² ≈ 1e-13) Adam can still square the gradients in float32.
LOG_VAR_FLOOR = -30.0


class UW(FullPrecision, Stateful):
    """Weighs losses by learned variances: Σ ½ exp(−s) L + ½ s, with s = log σ² starting at 0.

    From Kendall, Gal and Cipolla, "Multi-Task Learning Using Uncertainty to Weigh Losses for Scene Geometry and
    Semantics", CVPR 2018. The optimum is σ² = L, so the total may be negative and says nothing about model quality.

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
        floored = self.log_var.clamp(min=LOG_VAR_FLOOR)
        # 2·floored − s is s above the floor, and below it pushes s back, where a bare clamp would leave it stuck.
        return 0.5 * (torch.exp(-floored) * at_least_float32(losses) + (2 * floored - self.log_var)).sum()

    @property
    def weights(self) -> Tensor:
        """Each loss's factor in the total, 1 / 2σ², outside autograd."""
        return 0.5 * torch.exp(-self.log_var.detach().clamp(min=LOG_VAR_FLOOR))

    def reset(self) -> None:
        with torch.no_grad():
            self.log_var.zero_()

    def extra_repr(self) -> str:
        return f"shape={tuple(self.log_var.shape)}"
