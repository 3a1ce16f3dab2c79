"""From what a user gives as data, one data set or several by name, to sources."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from mtrobust.data.encoded import EncodedDataset
from mtrobust.data.indexed import EncodedSource, IndexedSource, TensorSource, is_hugging_face
from mtrobust.data.reader import Collate, Layout, Reader
from mtrobust.data.source import Source
from mtrobust.data.stream import StreamSource
from mtrobust.errors import InputError
lazy from mtrobust.data.arrow_source import ArrowSource

__all__ = ["UNNAMED", "Collates", "Sources", "open_sources", "settle_tasks"]

UNNAMED = ""
Sources = dict[str, Source]
Collates = Collate | Mapping[str, Collate] | None


def open_sources(data: Any, layout: Layout, collate: Collates = None, seed: int = 0) -> Sources:
    if not isinstance(data, Mapping):
        if isinstance(collate, Mapping):
            raise InputError(f"collate is given by name, for {list(collate)}, so the data sets must be too")
        return {UNNAMED: _open(data, Reader(layout, None, collate), seed)}
    if is_hugging_face(data, "DatasetDict") or is_hugging_face(data, "IterableDatasetDict"):
        raise InputError(f"the data has the splits {list(data)}: pass one of them, or a plain dict of data sets")
    if not data or not all(isinstance(name, str) and name for name in data):
        raise InputError(f"a dict of data sets must have at least one, each under a name, found {list(data)}")
    collates = collate if isinstance(collate, Mapping) else dict.fromkeys(data, collate)
    return {name: _open(dataset, Reader(layout, name, collates.get(name)), seed) for name, dataset in data.items()}


def settle_tasks(layout: Layout, training: Sources, validation: Sources) -> None:
    """A task of the user's own that no training set has an entry for needs none, and learns from every set.

    Some rows of each set must have been read.
    """
    for task in layout.criterion.tasks:
        if not any(task.name in source.reader.seen for source in training.values()):
            if task.kind != "custom":
                raise InputError(f"none of the data sets {list(training)} has an entry for task {task.name!r}")
            layout.targetless.add(task.name)
    for source in [*training.values(), *validation.values()]:
        if not source.reader.seen and not layout.targetless:
            raise InputError(f"{source.reader.title} has no entry for any of the tasks {layout.criterion.names}")


def _open(dataset: Any, reader: Reader, seed: int) -> Source:
    if isinstance(dataset, DataLoader):
        raise InputError(
            "the trainer makes its own batches: in place of a DataLoader pass its `dataset`, with its `collate_fn` as "
            "Trainer(collate=...), and its `batch_size` and `num_workers` as TrainConfig(batch_size=..., workers=...)"
        )
    if isinstance(dataset, IterableDataset):
        return StreamSource(dataset, reader, seed)
    if isinstance(dataset, Mapping | str) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"{reader.title} must have a length and rows by number, or be an IterableDataset, "
            f"found {type(dataset).__name__}"
        )
    if len(dataset) == 0:
        raise InputError(f"{reader.title} has no rows")
    if reader.collate is not None:
        return IndexedSource(dataset, reader, seed)
    if type(dataset) is TensorDataset:
        return TensorSource(dataset, reader, seed)
    if isinstance(dataset, EncodedDataset):
        return EncodedSource(dataset, reader, seed)
    if is_hugging_face(dataset, "Dataset") and dataset.format["type"] != "custom":
        return ArrowSource(dataset, reader, seed)
    return IndexedSource(dataset, reader, seed)
