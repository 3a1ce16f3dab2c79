"""Data sets that carry their own preprocessing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

__all__ = ["EncodedDataset"]


class EncodedDataset(Dataset[tuple[Tensor, Tensor]], ABC):
    @abstractmethod
    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The features and targets of many rows at once, the same on every call."""

    @abstractmethod
    def features_with_gaps(self, rows: np.ndarray) -> Tensor:
        """With NaN for a number that is missing, and all over a row that has no input."""

    @property
    @abstractmethod
    def feature_names(self) -> list[str]: ...

    @abstractmethod
    def stored_blocks(self) -> Iterator[Tensor]:
        """All that it holds, as runs of rows, read as cheaply as it can be."""

    @property
    @abstractmethod
    def fixed(self) -> Tensor | None:
        """The features that no shift can move."""

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """JSON from which an exported model can repeat the preprocessing."""

    @abstractmethod
    def continue_with(self, description: Mapping[str, Any]) -> None:
        """Told the `description` of the run that is being resumed, before any row is read."""
