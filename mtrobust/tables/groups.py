"""Which group each row of a table belongs to."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from mtrobust.errors import InputError
from mtrobust.tables.cells import as_labels
from mtrobust.tables.chunk import fold
from mtrobust.tables.files import read_chunks

__all__ = ["read_groups"]

BY_FILE = "file"
MAX_GROUPS = 1000


def read_groups(data: Any, column: str, known: tuple[str, ...] = ()) -> tuple[np.ndarray, list[str]]:
    """Each row's group number, and the names in order. "file" groups by table, unless a column has that name.

    `known` are other column names, which help to find the header.
    """
    numbers: dict[str, int] = {}
    parts = []
    for chunk in read_chunks(data, [column, *known]):
        if column == BY_FILE and BY_FILE not in map(fold, chunk.names):
            parts.append(np.full(len(chunk), numbers.setdefault(chunk.source, len(numbers))))
            continue
        cells = pc.dictionary_encode(as_labels(chunk.column(column)).fill_null("(missing)"))
        codes = [numbers.setdefault(name, len(numbers)) for name in cells.dictionary.to_pylist()]
        if len(numbers) > MAX_GROUPS:
            raise InputError(f"column {column!r} has more than {MAX_GROUPS:,} groups")
        parts.append(np.array(codes)[cells.indices.to_numpy()])
    names = sorted(numbers, key=lambda name: (len(name) if name.isdigit() else np.inf, name))
    return np.argsort([numbers[name] for name in names])[np.concatenate(parts)], names
