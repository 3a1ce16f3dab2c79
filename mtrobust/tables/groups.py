"""Which group each row of a table belongs to."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from mtrobust.errors import InputError
from mtrobust.tables.chunk import Reading
from mtrobust.tables.files import read_chunks
from mtrobust.tables.jobs import LetterCase
from mtrobust.tables.spellings import merged_spellings, require_clear_case

__all__ = ["read_groups"]

BY_FILE = "file"
MAX_GROUPS = 1000


def read_groups(
    data: Any,
    column: str,
    known: tuple[str, ...] = (),
    reading: Reading = Reading(),  # noqa: B008 (it is frozen)
    letter_case: LetterCase = "auto",
) -> tuple[np.ndarray, list[str]]:
    """Each row's group number, and the names in order. "file" groups by table, unless a column has that name.

    `known` are other column names, which help to find the header.
    """
    numbers: dict[str, int] = {}
    parts, are_files = [], False
    needed = known if column == BY_FILE else (column, *known)
    for chunk in read_chunks(data, needed, reading, optional=[column]):
        if are_files := column == BY_FILE and chunk.find(BY_FILE) is None:
            parts.append(np.full(len(chunk), numbers.setdefault(chunk.source, len(numbers))))
            continue
        cells = pc.dictionary_encode(chunk.labels(column).fill_null("(missing)"))
        codes = [numbers.setdefault(name, len(numbers)) for name in cells.dictionary.to_pylist()]
        if len(numbers) > MAX_GROUPS:
            raise InputError(f"column {column!r} has more than {MAX_GROUPS:,} groups")
        parts.append(np.array(codes)[cells.indices.to_numpy()])
    rows = np.concatenate(parts)
    counts = dict(zip(numbers, np.bincount(rows).tolist(), strict=True))
    spellings = merged_spellings(counts, "keep" if are_files else letter_case)
    require_clear_case(column, spellings, letter_case)
    groups = sorted(spellings.values(), key=lambda found: (len(found[0]) if found[0].isdigit() else np.inf, found[0]))
    places = {name: place for place, found in enumerate(groups) for name in found}
    return np.array([places[name] for name in numbers])[rows], [found[0] for found in groups]
