"""Tables from files, folders, the Hugging Face Hub or memory, a chunk of rows at a time."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from mtrobust.errors import InputError
from mtrobust.tables.chunk import Chunk
from mtrobust.tables.delimited import read_delimited
from mtrobust.tables.json_lines import read_json_lines

__all__ = ["as_list", "read_chunks", "version_of"]

MAX_COLUMNS = 10_000
_CHUNK_ROWS = 2**16
# A split may have slices, as in train[:10%].
_HUB_NAME = re.compile(r"hf:(?P<name>[^:]+)(:(?P<split>([^:\[]|\[[^\]]*\])+))?(:(?P<config>.+))?")


def as_list(data: Any) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def read_chunks(data: Any, wanted: Collection[str]) -> Iterator[Chunk]:
    """`data` is one table or a list of them. `wanted` are column names that each is expected to have."""
    for table in as_list(data):
        source = str(table) if isinstance(table, str | os.PathLike) else "the table"
        is_empty = True
        try:
            for chunk in _read(table, source, wanted):
                if len(chunk.names) > MAX_COLUMNS:
                    raise InputError(f"{source} has {len(chunk.names):,} columns, and the limit is {MAX_COLUMNS:,}")
                is_empty = False
                yield chunk
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            if isinstance(error, UnicodeDecodeError) or "invalid UTF8" in str(error):
                raise InputError(f'{source} is not UTF-8 text; save it as "CSV UTF-8"') from None
            raise InputError(f"cannot read {source}: {error}") from None
        if is_empty:
            raise InputError(f"{source} has no rows")


def version_of(table: Any) -> Any:
    """JSON that is the same in every process, until the table's files change. None for one that has no files."""
    if isinstance(table, str | os.PathLike):
        if Path(table).is_file():
            return _state_of(table)
        table = _open_dataset(str(table))
    files = [_state_of(entry["filename"]) for entry in getattr(table, "cache_files", ())]
    return [table._fingerprint, files] if files else None


def _state_of(file: str | os.PathLike[str]) -> tuple[str, int, int]:
    return str(Path(file).resolve()), os.stat(file).st_size, os.stat(file).st_ctime_ns


def _read(table: Any, source: str, wanted: Collection[str]) -> Iterator[Chunk]:
    if not isinstance(table, str | os.PathLike):
        is_dataset = hasattr(table, "with_format") and not isinstance(table, Mapping)
        return _numbered(source, _dataset_batches(table) if is_dataset else pa.table(table).to_batches(_CHUNK_ROWS))
    path = Path(table)
    suffixes = path.name.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".zst")
    if path.is_dir() or (not path.exists() and _HUB_NAME.fullmatch(source)):
        return _numbered(source, _dataset_batches(_open_dataset(source)))
    if not path.is_file():
        cause = "is not a regular file, and is read more than once" if path.exists() else "does not exist"
        raise InputError(f"{source} {cause}")
    if suffixes.endswith((".xlsx", ".xls", ".ods")):
        raise InputError(f'{source} is a spreadsheet; save it as "CSV UTF-8"')
    if suffixes.endswith((".parquet", ".pq")):
        return _numbered(source, pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches(_CHUNK_ROWS))
    if suffixes.endswith((".jsonl", ".ndjson", ".json")):
        return read_json_lines(path)
    return read_delimited(path, wanted)


def _open_dataset(source: str) -> Any:
    import datasets

    hub = None if Path(source).is_dir() else _HUB_NAME.fullmatch(source)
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


def _dataset_batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    """With each ClassLabel's numbers turned back into its names."""
    classes = {
        name: pa.array(feature.names) for name, feature in dataset.features.items() if hasattr(feature, "int2str")
    }
    for table in dataset.with_format("arrow").iter(_CHUNK_ROWS):
        for name, labels in classes.items():
            codes = pc.if_else(pc.less(table[name], 0), None, table[name])
            table = table.set_column(table.schema.get_field_index(name), name, pc.take(labels, codes))
        yield from table.combine_chunks().to_batches()


def _numbered(source: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
    first = 1
    for cells in batches:
        if cells.num_rows:
            yield Chunk(source, cells, np.arange(first, first + cells.num_rows))
        first += cells.num_rows
