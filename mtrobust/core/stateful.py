"""Bases for whatever holds learned or running state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

__all__ = ["FullPrecision", "Stateful", "at_least_float32"]


class Stateful(ABC):
    """A mixin for objects that learn or keep running state."""

    @abstractmethod
    def reset(self) -> None:
        """Return to the state of a new object."""


class FullPrecision(nn.Module):
    """A module that stays float32 when it, or a parent, is cast to 16 bits: its small updates would round away."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            too_narrow = converted.is_floating_point() and converted.itemsize < 4
            return tensor.to(converted.device) if too_narrow else converted

        return super()._apply(convert, recurse)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
