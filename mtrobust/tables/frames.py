"""Tables whose columns have types: data frames, Parquet files and Hugging Face data sets."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
lazy import datasets
lazy import pandas as pd

from mtrobust.errors import InputError
from mtrobust.tables.chunk import Chunk
from mtrobust.tables.text_rows import chunk_rows

__all__ = ["HUB_NAME", "open_dataset", "read_in_memory", "read_parquet"]

# A split may have slices, as in train[:10%].
HUB_NAME = re.compile(r"hf:(?P<name>[^:]+)(:(?P<split>([^:\[]|\[[^\]]*\])+))?(:(?P<config>.+))?")


def read_in_memory(table: Any, source: str) -> Iterator[Chunk]:
    if hasattr(table, "with_format") and not isinstance(table, Mapping):
        return _numbered(source, _dataset_batches(table))
    index = {}
    if hasattr(table, "items"):
        levels = [name for name in getattr(getattr(table, "index", None), "names", []) if name is not None]
        index = {str(name): table.index.get_level_values(name) for name in levels if name not in table}
        columns = [*((str(name), values) for name, values in table.items()), *index.items()]
        table = pa.table([_as_array(name, values) for name, values in columns], [name for name, _ in columns])
    try:
        whole = pa.table(table)
    except TypeError, ValueError:
        found = type(table).__name__
        raise InputError(f"a table is a file, a data frame or a dict of columns, found {found}") from None
    return _numbered(source, whole.to_batches(chunk_rows(whole.num_columns)), list(index))


def read_parquet(path: Path) -> Iterator[Chunk]:
    file = pyarrow.parquet.ParquetFile(path, pre_buffer=False)
    index_names = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    return _numbered(str(path), file.iter_batches(chunk_rows(len(file.schema_arrow))), index_names)


def open_dataset(source: str) -> Any:
    hub = None if Path(source).is_dir() else HUB_NAME.fullmatch(source)
    try:
        if hub:
            return datasets.load_dataset(hub["name"], hub["config"], split=hub["split"] or "train")
        dataset = datasets.load_from_disk(source)
    except (ValueError, OSError) as error:
        raise InputError(f"cannot open the data set {source}: {error}") from None
    if isinstance(dataset, datasets.DatasetDict):
        raise InputError(
            f"{source} holds the splits {list(dataset)}; name one, as in {Path(source, next(iter(dataset)))}"
        )
    return dataset


def _as_array(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"column {name!r} must be a list of cells, found {values!r}")
    try:
        array = pa.array(values, from_pandas=True)
        if not isinstance(array.type, pa.BaseExtensionType):
            return array
    except pa.ArrowException, OverflowError:
        pass  # mixed types, which are read as the cells of a CSV file are
    return pa.array([None if pd.isna(cell) is True else str(cell) for cell in values], pa.string())


def _dataset_batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    """With each ClassLabel's numbers turned back into its names."""
    classes = {
        name: pa.array(feature.names) for name, feature in dataset.features.items() if hasattr(feature, "int2str")
    }
    for table in dataset.with_format("arrow").iter(chunk_rows(len(dataset.features))):
        for name, labels in classes.items():
            codes = pc.if_else(pc.less(table[name], 0), None, table[name])
            table = table.set_column(table.schema.get_field_index(name), name, pc.take(labels, codes))
        yield from table.combine_chunks().to_batches()


def _numbered(source: str, batches: Iterable[pa.RecordBatch], index_names: Collection[str] = ()) -> Iterator[Chunk]:
    first = 1
    for cells in batches:
        if cells.num_rows:
            yield Chunk(source, cells, np.arange(first, first + cells.num_rows), index_names=index_names)
        first += cells.num_rows
