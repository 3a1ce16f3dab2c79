"""Batches straight from a Hugging Face data set's Arrow columns."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import ClassLabel, Dataset
from torch import Tensor

from mtrobust.core.objectives import MISSING_CLASS
from mtrobust.data.indexed import BatchedSource
from mtrobust.data.reader import Reader
from mtrobust.errors import InputError

__all__ = ["ArrowSource", "stored_columns"]

_BLOCK_VALUES = 2**18


class ArrowSource(BatchedSource):
    """A null is a missing label. Its own formatters are not used: their types depend on the nulls in the batch."""

    def __init__(self, dataset: Dataset, reader: Reader, seed: int) -> None:
        numeric = [name for name in dataset.column_names if _holds_numbers(dataset.data.column(name))]
        inputs = reader.layout.input_names(numeric, is_collated=False)
        reader.require_columns(inputs, dataset.column_names)
        targets = reader.target_columns(dataset.column_names)
        names = [name for name in dataset.column_names if name in (*inputs, *targets.values())]
        super().__init__(dataset.select_columns(names).with_format("arrow"), reader, seed)
        self.row_shapes = {name: _row_shape(self.dataset.data.column(name), name) for name in names}
        self.null_is_nan = reader.regression_columns(targets)
        if not reader.layout.takes_ids(inputs):
            self.null_is_nan.update(inputs)

    def fetch(self, rows: np.ndarray, row_seeds: Iterable[int] = (), batch_seed: int = 0) -> tuple[Any, Any]:
        table = self.dataset[rows.tolist()]
        columns = {name: self._tensor(table.column(name).combine_chunks(), name) for name in self.row_shapes}
        return self.reader.read(columns)

    def _tensor(self, column: pa.Array, name: str) -> Tensor:
        shape, values = self.row_shapes[name], _flattened(column.drop_null())
        if len(values) != (len(column) - column.null_count) * np.prod(shape):
            raise InputError(f"every row of column {name!r} must have shape {shape}; pad them, here or in `collate=`")
        is_float = pa.types.is_floating(values.type) or name in self.null_is_nan
        missing, arrow_type = (np.nan, pa.float64()) if is_float else (MISSING_CLASS, pa.int64())
        numbers = values.cast(arrow_type, safe=False).fill_null(missing).to_numpy().reshape(-1, *shape)
        result = np.full((len(column), *shape), missing, dtype=numbers.dtype)
        result[column.is_valid().to_numpy(zero_copy_only=False)] = numbers
        if isinstance(self.dataset.features[name], ClassLabel):
            result[result == -1] = missing  # its own mark for an unlabelled row
        return torch.from_numpy(result)


def stored_columns(dataset: Dataset, names: Iterable[str]) -> dict[str, Iterable[Tensor]]:
    """All values of those that hold numbers."""
    columns = {name: dataset.data.column(name) for name in names}
    return {f"column {name}": _values(column) for name, column in columns.items() if _holds_numbers(column)}


def _values(column: pa.ChunkedArray) -> Iterator[Tensor]:
    for values in map(_flattened, column.chunks):
        wide, blank = (pa.float64(), np.nan) if pa.types.is_floating(values.type) else (pa.int64(), MISSING_CLASS)
        for start in range(0, len(values), _BLOCK_VALUES):
            yield torch.tensor(values.slice(start, _BLOCK_VALUES).cast(wide, safe=False).fill_null(blank).to_numpy())


def _holds_numbers(column: pa.ChunkedArray) -> bool:
    leaf = _flattened(column.chunk(0).slice(0, 0)).type
    return any(
        test(leaf) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    )


def _flattened(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    while isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        array = array.flatten()
    return array


def _row_shape(column: pa.ChunkedArray, name: str) -> tuple[int, ...]:
    """The shape of the first row that is not null."""
    if not _holds_numbers(column):
        raise InputError(
            f"column {name!r} must hold numbers, found {column.type}; encode it with `map` or `with_transform`"
        )
    chunk = next((chunk for chunk in column.chunks if chunk.null_count < len(chunk)), None)
    return () if chunk is None else np.shape(chunk.drop_null().slice(0, 1).to_pylist()[0])
