"""Batches straight from a Hugging Face data set's Arrow columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import ClassLabel, Dataset
from torch import Tensor

from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.tasks import MISSING_CLASS
from mtrobust.data.sources import Source
from mtrobust.errors import InputError

__all__ = ["ArrowSource"]


class ArrowSource(Source):
    """A null is a missing label. Its own formatters are not used: their types depend on the nulls in the batch."""

    may_be_random = False
    fingerprint_rows = 2**15

    def __init__(
        self, dataset: Dataset, criterion: TaskCriterion, inputs: Sequence[str], dtype: torch.dtype, by_name: bool
    ) -> None:
        required = [*inputs, *(task.name for task in criterion.tasks if task.kind != "custom")]
        if absent := [name for name in required if name not in dataset.column_names]:
            hint = "; name the input columns with `inputs=`" if absent[0] in inputs else ""
            raise InputError(f"the data has no column {absent[0]!r}, found {dataset.column_names}{hint}")
        names = [name for name in dataset.column_names if name in inputs or name in criterion.names]
        super().__init__(dataset.select_columns(names).with_format("arrow"), criterion, inputs, dtype, by_name)
        self.row_shapes = {name: _row_shape(self.dataset.data.column(name), name) for name in names}
        self.null_is_nan = {
            *([] if by_name else inputs),
            *(task.name for task in criterion.tasks if task.kind == "regression"),
        }

    def _collate(self, rows: np.ndarray) -> Any:
        table = self.dataset[rows.tolist()]
        return {name: self._tensor(table.column(name).combine_chunks(), name) for name in self.row_shapes}

    def _tensor(self, column: pa.Array, name: str) -> Tensor:
        shape, values = self.row_shapes[name], _flattened(column.drop_null())
        if len(values) != (len(column) - column.null_count) * np.prod(shape):
            raise InputError(f"every row of column {name!r} must have shape {shape}; pad them to one size")
        is_float = pa.types.is_floating(values.type) or name in self.null_is_nan
        missing, arrow_type = (np.nan, pa.float64()) if is_float else (MISSING_CLASS, pa.int64())
        numbers = values.cast(arrow_type, safe=False).fill_null(missing).to_numpy().reshape(-1, *shape)
        result = np.full((len(column), *shape), missing, dtype=numbers.dtype)
        result[column.is_valid().to_numpy(zero_copy_only=False)] = numbers
        if isinstance(self.dataset.features[name], ClassLabel):
            result[result == -1] = missing  # its own mark for an unlabelled row
        return torch.from_numpy(result)


def _flattened(array: pa.Array) -> pa.Array:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    while isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        array = array.flatten()
    return array


def _row_shape(column: pa.ChunkedArray, name: str) -> tuple[int, ...]:
    """The shape of the first row that is not null."""
    leaf = _flattened(column.chunk(0).slice(0, 0)).type
    if not any(
        test(leaf) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    ):
        raise InputError(f"column {name!r} must hold numbers, found {leaf}; encode it with `map` or `with_transform`")
    chunk = next((chunk for chunk in column.chunks if chunk.null_count < len(chunk)), None)
    return () if chunk is None else np.shape(chunk.drop_null().slice(0, 1).to_pylist()[0])
