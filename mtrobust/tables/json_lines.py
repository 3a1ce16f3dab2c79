"""JSON Lines. Python's parser, unlike Arrow's, takes NaN and columns of mixed types, and tells the line of an error."""

import io
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mtrobust.errors import InputError
from mtrobust.tables.chunk import Chunk

__all__ = ["read_json_lines"]

_CHUNK_LINES = 2**14
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)  # cells stay text, as in a CSV file


def read_json_lines(path: Path) -> Iterator[Chunk]:
    names: dict[str, None] = {}
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        while rows := {number: _row(line, f"{path}, row {number}") for number, line in islice(lines, _CHUNK_LINES)}:
            names |= dict.fromkeys(name for row in rows.values() for name in row)
            columns = {name: pa.array([_cell(row.get(name)) for row in rows.values()], pa.string()) for name in names}
            yield Chunk(str(path), pa.record_batch(columns), np.array(list(rows)))


def _row(line: str, place: str) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{place}: each line must be one JSON object ({getattr(error, 'msg', 'nested too deeply')})"
        ) from None
    if not isinstance(row, dict):
        raise InputError(f"{place}: each line must be one JSON object, found {line.strip()[:40]!r}")
    return row


def _cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
