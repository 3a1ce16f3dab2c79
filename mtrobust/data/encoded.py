"""Data sets that carry their own preprocessing."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

__all__ = ["EncodedDataset"]


class EncodedDataset(Dataset[tuple[Tensor, Tensor]], ABC):
    @abstractmethod
    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The features and targets of many rows at once, the same on every call."""

    @property
    @abstractmethod
    def fixed(self) -> Tensor | None:
        """The features that no shift can move."""

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """JSON from which an exported model can repeat the preprocessing."""
