"""Dynamic loss scaling for fp16, the same under every engine."""

import torch
from torch import Tensor, nn

from mtrobust.core.stateful import Stateful

__all__ = ["LossScale"]

_START = 2.0**14
_GROWTH_INTERVAL = 2000


class LossScale(nn.Module, Stateful):
    """Halves after a step that overflowed, and doubles after a long run of steps that did not."""

    scale: Tensor
    good_steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(_START, dtype=torch.float32))
        self.register_buffer("good_steps", torch.tensor(0))

    def update(self, applied: Tensor) -> None:
        self.good_steps.add_(1).mul_(applied)
        grow = self.good_steps % _GROWTH_INTERVAL == 0
        self.scale.mul_(torch.where(applied, 1.0 + grow, 0.5))

    def reset(self) -> None:
        self.scale.fill_(_START)
        self.good_steps.zero_()
