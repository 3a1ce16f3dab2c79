"""JSON Lines, and tables in one JSON value.

Python's parser, unlike Arrow's, takes NaN and columns of mixed types, and tells the line of an error.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mtrobust.errors import InputError
from mtrobust.tables.chunk import Chunk
from mtrobust.tables.delimited import open_text
from mtrobust.tables.text_rows import chunk_rows

__all__ = ["read_json"]

_CHUNK_LINES = 2**14
_MOST_CHARACTERS = 2**28  # of one value, which is held whole
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)  # cells stay text, as in a CSV file

Record = dict[str, Any]


def read_json(path: Path, encoding: str, most_columns: int) -> Iterator[Chunk]:
    """Each chunk has the keys that its own rows have."""
    with open_text(path, encoding) as file:
        lines = iter(lambda: file.readline(_MOST_CHARACTERS), "")
        filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
        first = list(islice(filled, 2))
        if not first or _starts_json_lines([line for _, line in first]):
            rows = ((number, _row(line, f"{path}, row {number}")) for number, line in chain(first, filled))
            yield from _chunks(rows, path, most_columns)
            return
    with open_text(path, encoding) as file:
        text = file.read(_MOST_CHARACTERS + 1)
    yield from _chunks(enumerate(_records(_whole_value(text, path), path), 1), path, most_columns)


def _chunks(rows: Iterator[tuple[int, Record]], path: Path, most_columns: int) -> Iterator[Chunk]:
    for number, row in rows:
        part = {number: row, **dict(islice(rows, min(chunk_rows(len(row)), _CHUNK_LINES) - 1))}
        names = dict.fromkeys(name for record in part.values() for name in record)
        if len(names) > most_columns:
            raise InputError(f"{path} has {len(names):,} different keys, and the limit is {most_columns:,}")
        columns = {name: pa.array([_cell(record.get(name)) for record in part.values()], pa.string()) for name in names}
        cells = pa.record_batch(columns or {"": pa.nulls(len(part), pa.string())})
        yield Chunk(str(path), cells, np.array(list(part)), is_typed=False)


def _starts_json_lines(lines: list[str]) -> bool:
    with suppress(ValueError, RecursionError):
        value = _DECODER.decode(lines[0])
        is_flat = isinstance(value, dict) and not any(isinstance(cell, dict | list) for cell in value.values())
        return is_flat or len(lines) > 1
    return lines[0].lstrip().startswith("{") and lines[-1].lstrip().startswith("{")  # and its first line is bad


def _row(line: str, place: str) -> Record:
    try:
        row = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: each line must be one JSON object ({_cause(error)})") from None
    if not isinstance(row, dict):
        raise InputError(f"{place}: each line must be one JSON object, found {line.strip()[:40]!r}")
    return row


def _whole_value(text: str, path: Path) -> Any:
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{path} is one JSON value of over {_MOST_CHARACTERS >> 20} MiB; save it as JSON Lines")
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {getattr(error, 'lineno', 1)}: this is not JSON ({_cause(error)})") from None


def _records(value: Any, path: Path) -> Iterable[Record]:
    """From records, alone or under "data"; from "columns" and "data"; or from a list or dict for each column."""
    try:
        if isinstance(value, dict) and isinstance(value.get("columns"), list) and "data" in value:
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
        for records in (value, value.get("data") if isinstance(value, dict) else None):
            if isinstance(records, list) and all(isinstance(record, dict) for record in records):
                return records
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
        if isinstance(value, dict) and all(isinstance(column, dict) for column in value.values()):
            by_key: dict[str, Record] = {}
            for name, column in value.items():
                for key, cell in column.items():
                    by_key.setdefault(key, {})[name] = cell
            return by_key.values()
    except ValueError, TypeError:
        raise InputError(f"{path} has rows or columns of different lengths") from None
    if isinstance(value, dict) and not any(isinstance(cell, list) for cell in value.values()):
        return [value]
    raise InputError(f"{path} holds no table: give a list of objects, or one object on each line")


def _cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def _cause(error: Exception) -> str:
    return getattr(error, "msg", "nested too deeply")
