"""One way to fetch a batch of rows from tensors, a Hugging Face data set or a PyTorch data set."""

import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from mtrobust.core.batch import map_tensors, tensors_in
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.tasks import MISSING_CLASS, Task
from mtrobust.data.encoded import EncodedDataset
from mtrobust.errors import InputError

__all__ = ["Source", "open_source"]


class Source:
    """A map-style PyTorch data set whose items are (x, y), or dicts with the input and an entry for each task."""

    may_be_random = True  # as with augmentation
    fingerprint_rows = 256

    def __init__(
        self, dataset: Any, criterion: TaskCriterion, inputs: Sequence[str], dtype: torch.dtype, by_name: bool
    ) -> None:
        """Several `inputs` become a dict of the model's arguments if `by_name`, and else one tensor's columns."""
        self.by_name = by_name
        self._row_shapes: list[torch.Size] | None = None
        self.dataset, self.criterion, self.inputs, self.dtype = dataset, criterion, list(inputs), dtype

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, rows: np.ndarray) -> tuple[Any, Any]:
        """The input, and each task's target. Floats have the model's type, and class labels are checked."""
        collated = self._collate(rows)
        y: Any
        if isinstance(collated, Mapping):
            x = self._join_inputs([_entry(collated, name) for name in self.inputs])
            y = [
                collated.get(task.name) if task.kind == "custom" else _entry(collated, task.name) for task in self.tasks
            ]
        else:
            x, *rest = [collated] if isinstance(collated, Tensor) else collated
            y = rest[0] if len(rest) == 1 else rest or None
        x = map_tensors(self._with_model_type, x)
        shapes = [tensor.shape[1:] for tensor in tensors_in(x)]
        self._row_shapes = self._row_shapes or shapes
        if shapes != self._row_shapes:  # ranks would disagree on the number of features
            raise InputError(f"every row's input must have one shape, found {self._row_shapes} and {shapes}; pad them")
        if self.criterion.takes_columns and isinstance(y, Tensor) and y.shape[1:] == (len(self.tasks),):
            return x, y.to(self.dtype)
        targets = [
            self._target(task, target) for task, target in zip(self.tasks, self.criterion.split_targets(y), strict=True)
        ]
        if self.criterion.takes_columns and all(target is not None and target[0].numel() == 1 for target in targets):
            return x, torch.stack([target.flatten() for target in targets if target is not None], dim=1)
        return x, targets

    @property
    def tasks(self) -> list[Task]:
        return self.criterion.tasks

    def fingerprint(self) -> dict[str, int]:
        """The row count, and a checksum of evenly spaced rows."""
        rows = np.linspace(0, len(self) - 1, min(len(self), self.fingerprint_rows)).round().astype(np.int64)
        crc = 0
        for start in range(0, len(rows), block := 32 if self.may_be_random else 1024):
            for tensor in tensors_in(self.fetch(rows[start : start + block])):
                crc = zlib.crc32(tensor.cpu().contiguous().view(torch.uint8).numpy().data, crc)
        return {"rows": len(self), "checksum": crc}

    def _collate(self, rows: np.ndarray) -> Any:
        if hasattr(self.dataset, "__getitems__"):
            return default_collate(self.dataset.__getitems__(rows.tolist()))
        return default_collate([self.dataset[row] for row in rows.tolist()])

    def _join_inputs(self, columns: list[Tensor]) -> Any:
        if len(columns) == 1:
            return columns[0]
        if self.by_name:
            return dict(zip(self.inputs, columns, strict=True))
        return torch.cat([column.reshape(len(column), -1).to(self.dtype) for column in columns], dim=1)

    def _with_model_type(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _target(self, task: Task, target: Any) -> Tensor | None:
        if target is not None and not isinstance(target, Tensor):
            raise InputError(
                f"the target of task {task.name!r} must be numbers or tensors, found {type(target[0]).__name__}"
            )
        if target is None or task.kind == "custom":
            return map_tensors(self._with_model_type, target)
        if task.kind == "regression":
            return target.to(self.dtype)
        labels = target.nan_to_num(MISSING_CLASS)
        classes = labels.long()
        wrong = (classes != labels) | (classes >= task.width) | ((classes < 0) & (classes != MISSING_CLASS))
        if wrong.any():
            raise InputError(
                f"task {task.name!r} takes labels 0 to {task.width - 1}, or {MISSING_CLASS} for a missing one, "
                f"found {target[wrong][0].item()}"
            )
        return classes


class TensorSource(Source):
    may_be_random = False
    fingerprint_rows = 2**24

    def _collate(self, rows: np.ndarray) -> Any:
        index = torch.from_numpy(rows)
        return [tensor.index_select(0, index.to(tensor.device)) for tensor in self.dataset.tensors]


class EncodedSource(Source):
    may_be_random = False
    fingerprint_rows = 2**15

    def _collate(self, rows: np.ndarray) -> Any:
        return self.dataset.batch(rows)


def open_source(
    dataset: Any, criterion: TaskCriterion, inputs: Sequence[str], dtype: torch.dtype, *, by_name: bool = False
) -> Source:
    if isinstance(dataset, IterableDataset | Mapping) or not hasattr(dataset, "__len__"):
        raise InputError(f"expected a data set with a length and rows by number, found {type(dataset).__name__}")
    if len(dataset) == 0:
        raise InputError("the data set has no rows")
    kind = (
        TensorSource
        if type(dataset) is TensorDataset
        else EncodedSource
        if isinstance(dataset, EncodedDataset)
        else Source
    )
    # Whoever holds a Hugging Face data set has imported the library; nobody else should wait for it.
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
        from mtrobust.data.arrow_source import ArrowSource

        kind = ArrowSource
    return kind(dataset, criterion, inputs, dtype, by_name)


def _entry(collated: Mapping[str, Any], name: str) -> Any:
    if name not in collated:
        raise InputError(f"the data has no column {name!r}, found {list(collated)}")
    return collated[name]
