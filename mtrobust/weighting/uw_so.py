"""Soft optimal uncertainty weighting."""

import torch
from torch import Tensor, nn

from mtrobust.core.stateful import at_least_float32
from mtrobust.errors import require_number

__all__ = ["UWSO"]


class UWSO(nn.Module):
    """Σ w L with w = softmax(1 / (L · temperature)), and no gradient through w.

    From Kirchdorfer et al., "Analytical Uncertainty-Based Loss Weighting in Multi-Task Learning", arXiv 2408.07985.
    1 / L is the weight at which UW would settle. A higher temperature makes the weights more even; it has to be tuned
    to the size of 1 / L.

    >>> round(UWSO(temperature=1.0)(torch.tensor([1.0, 0.5])).item(), 4)  # (1 + e/2) / (1 + e)
    0.6345
    """

    def __init__(self, temperature: float) -> None:
        super().__init__()
        require_number("temperature", temperature)
        self.temperature = temperature

    def forward(self, losses: Tensor) -> Tensor:
        losses = at_least_float32(losses).flatten()
        scores = 1 / (self.temperature * losses.detach()).clamp(min=1e-30)
        # A loss of exactly 0 is a task with no label, which must not take all the weight.
        return (torch.softmax(torch.where(losses == 0, -1e30, scores), 0) * losses).sum()

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
