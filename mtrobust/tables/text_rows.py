"""From the cells below a header, as text, to chunks. Delimited files and spreadsheets share this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtrobust.console import say
from mtrobust.errors import InputError
from mtrobust.tables.cells import DecimalMark
from mtrobust.tables.chunk import Chunk, fold

__all__ = ["Block", "as_blocks", "as_chunks", "chunk_rows", "wrong_width"]

_CHUNK_CELLS = 2**20
_TOTALS = ("total", "totals", "grand total", "sum")


class Block(NamedTuple):
    cells: pa.RecordBatch  # text, and null where empty
    row_numbers: np.ndarray


def chunk_rows(n_columns: int) -> int:
    return min(max(_CHUNK_CELLS // max(n_columns, 1), 256), 2**16)


def wrong_width(source: str, row: int, expected: int, found: int) -> InputError:
    return InputError(f"{source}, row {row}: expected {expected} cells, as in the header, found {found}")


def as_blocks(rows: Iterable[tuple[int, Sequence[str]]], names: list[str], source: str) -> Iterator[Block]:
    """From rows with their numbers."""
    filled = ((number, row) for number, row in rows if len(row) == len(names) or "".join(row).strip(" \t\x1a"))
    while part := dict(islice(filled, chunk_rows(len(names)))):
        for number, row in part.items():
            if len(row) != len(names):
                raise wrong_width(source, number, len(names), len(row))
        columns = [
            pa.array([cell or None for cell in column], pa.string()) for column in zip(*part.values(), strict=True)
        ]
        yield Block(pa.RecordBatch.from_arrays(columns, names), np.array(list(part)))


def as_chunks(
    blocks: Iterable[Block],
    source: str,
    decimal_of: Callable[[list[pa.Array]], DecimalMark],
    is_row_of_gaps: Callable[[int], bool] | None,
) -> Iterator[Chunk]:
    """Without empty rows, but for those among the data that `is_row_of_gaps` keeps, by their number."""
    decimal, chunk, held = None, None, list[int]()
    for cells, numbers in blocks:
        is_filled = _filled_rows(cells)
        if is_row_of_gaps is not None:
            held += filter(is_row_of_gaps, numbers[~is_filled].tolist())
        if not is_filled.any():
            continue
        if not is_filled.all():
            cells, numbers = cells.filter(is_filled), numbers[is_filled]
        if gaps := [number for number in held if number < numbers[-1]]:
            cells, numbers = _with_gaps(cells, numbers, gaps)
            held = held[len(gaps) :]
        decimal = decimal or decimal_of(cells.columns)
        yield (chunk := Chunk(source, cells, numbers, decimal, is_typed=False))
    if chunk is not None:
        _refuse_totals(chunk)
        if held:
            say(f"{source} ends with {len(held):,} empty row(s), which get no prediction")


def _filled_rows(cells: pa.RecordBatch) -> np.ndarray:
    filled = pa.repeat(False, cells.num_rows)
    for place in range(cells.num_columns):
        filled = pc.or_(filled, pc.invert(pc.utf8_is_space(cells.column(place))).fill_null(False))
        if not filled.false_count:
            break
    return filled.to_numpy(zero_copy_only=False)


def _with_gaps(cells: pa.RecordBatch, numbers: np.ndarray, gaps: list[int]) -> Block:
    every = np.union1d(numbers, gaps)
    return Block(cells.take(pa.array(np.searchsorted(numbers, every), mask=np.isin(every, gaps))), every)


def _refuse_totals(last: Chunk) -> None:
    for name, column in zip(last.names, last.cells.columns, strict=True):
        cell = column[-1].as_py()
        if cell and fold(cell).rstrip(":") in _TOTALS and pc.equal(column, cell).true_count == 1 < len(last):
            raise last.bad_cell(name, len(last) - 1, "marks a row of totals, which is not data; remove the row")
