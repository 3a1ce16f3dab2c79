"""How one column turns into a number for the model, and back."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from mtrobust.tables.cells import as_labels
from mtrobust.tables.chunk import Chunk, fold

__all__ = ["Categories", "Column", "Numbers"]


@dataclass(frozen=True)
class Numbers:
    """Standardised on the training rows."""

    name: str
    mean: float
    std: float
    has_gaps: bool = False  # in the training rows

    def encode(self, chunk: Chunk) -> np.ndarray:
        """NaN where missing."""
        return (chunk.numbers(self.name) - self.mean) / self.std

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(np.float64) * self.std + self.mean


@dataclass(frozen=True)
class Categories:
    name: str
    labels: list[str] = field(hash=False)

    UNSEEN = -1

    @cached_property
    def _codes(self) -> dict[str, int]:
        folded = [fold(label) for label in self.labels]
        is_foldable = len(set(folded)) == len(folded)
        return {key: code for keys in (folded if is_foldable else [], self.labels) for code, key in enumerate(keys)}

    def encode(self, chunk: Chunk) -> np.ndarray:
        """Each cell's place in `labels`, UNSEEN, or NaN where missing."""
        cells = pc.dictionary_encode(as_labels(chunk.column(self.name)))
        codes = [
            self._codes.get(text, self._codes.get(fold(text), self.UNSEEN)) for text in cells.dictionary.to_pylist()
        ]
        return np.array([*codes, np.nan])[cells.indices.fill_null(len(codes)).to_numpy()]

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return np.array(self.labels, dtype=object)[outputs.argmax(1)]


Column = Numbers | Categories
