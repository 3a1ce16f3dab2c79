"""CSV and TSV as people save them. Arrow parses; the column names that we look for tell where the header is."""

import atexit
import csv
import io
import time
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mtrobust.errors import InputError
from mtrobust.tables.cells import MISSING_TEXTS, decimal_mark
from mtrobust.tables.chunk import Chunk, fold

__all__ = ["read_delimited"]

_BLOCK_BYTES = 2**22  # also the longest row
_HEADER_LINES = 100
_TOTALS = ("total", "totals", "grand total", "sum")
_DELIMITERS = ",;\t|"
_HELD_BY_ARROW: weakref.WeakSet[object] = weakref.WeakSet()


@atexit.register
def _wait_for_arrow() -> None:
    """One of Arrow's threads lets go of a reader's callback. If Python is already shutting down, that aborts it."""
    deadline = time.monotonic() + 1
    while _HELD_BY_ARROW and time.monotonic() < deadline:
        time.sleep(0.001)


def read_delimited(path: Path, wanted: Collection[str]) -> Iterator[Chunk]:
    delimiter, header_lines, names = _find_header(path, wanted)
    blank_rows: list[int] = []
    malformed: list[pyarrow.csv.InvalidRow] = []

    def on_invalid(row: pyarrow.csv.InvalidRow) -> str:
        is_blank = not row.text.strip(f' \t\x1a"{delimiter}')
        blank_rows.append(row.number) if is_blank else malformed.append(row)
        return "skip" if is_blank else "error"

    _HELD_BY_ARROW.add(on_invalid)
    try:
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, skip_rows=header_lines, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_invalid
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        decimal, first, chunk = None, header_lines + 1, None
        for cells in reader:
            numbers = np.arange(first, first + cells.num_rows + len(blank_rows))
            numbers = np.setdiff1d(numbers, blank_rows, assume_unique=True)[: cells.num_rows]
            first = numbers[-1] + 1 if cells.num_rows else first
            cells, numbers = _without_empty_rows(cells, numbers)
            if cells.num_rows:
                decimal = decimal or decimal_mark(cells.columns, delimiter)
                yield (chunk := Chunk(str(path), _with_nulls(cells), numbers, decimal))
        if chunk is not None:
            _refuse_totals(chunk)
    except pa.ArrowInvalid as error:
        if malformed:
            row = malformed[0]
            counts = f"expected {row.expected_columns} cells, as in the header, found {row.actual_columns}"
            raise InputError(f"{path}, row {row.number}: {counts}") from None
        if "straddl" in str(error):
            raise InputError(f"{path} has an unclosed quote, or a row longer than {_BLOCK_BYTES >> 20} MiB") from None
        if "Empty CSV" not in str(error) and "skip initial" not in str(error):
            raise


def _refuse_totals(last: Chunk) -> None:
    for name, column in zip(last.names, last.cells.columns, strict=True):
        cell = column[-1].as_py()
        if cell and fold(cell).rstrip(":") in _TOTALS and pc.sum(pc.equal(column, cell)).as_py() == 1 < len(last):
            raise last.bad_cell(name, len(last) - 1, "marks a row of totals, which is not data; remove the row")


def _find_header(path: Path, wanted: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the lines up to the header's last, and its names: the reading that finds most `wanted` names."""
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig", newline="") as file:
        lines = file.read(_BLOCK_BYTES).splitlines(keepends=True)[:_HEADER_LINES]
    folded = set(map(fold, wanted))
    readings = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                found = len(folded.intersection(map(fold, row)))
                score = (found, sum(bool(cell.strip()) for cell in row))
                readings.append((score, delimiter, reader.line_num, [cell.strip() for cell in row]))
        except csv.Error:
            continue  # not this delimiter's file, from this line on
    if not any(score[1] for score, *_ in readings):
        raise InputError(
            f"{path} is empty" if not "".join(lines).strip(f" \r\n{_DELIMITERS}") else f"{path} has no header row"
        )
    return max(readings, key=lambda reading: reading[0])[1:]


def _without_empty_rows(cells: pa.RecordBatch, numbers: np.ndarray) -> tuple[pa.RecordBatch, np.ndarray]:
    filled = pa.repeat(False, cells.num_rows)
    for column in cells.columns:
        filled = pc.or_(filled, pc.invert(pc.utf8_is_space(column)).fill_null(False))
        if pc.all(filled).as_py():
            return cells, numbers
    return cells.filter(filled), numbers[filled.to_numpy(zero_copy_only=False)]


def _with_nulls(cells: pa.RecordBatch) -> pa.RecordBatch:
    """Null for "NA" and its like, so that a column of numbers with gaps can still be cast at once."""
    columns = []
    for column in cells.columns:
        missing = pc.is_in(column, pa.array(MISSING_TEXTS))
        columns.append(pc.if_else(missing, None, column) if pc.any(missing).as_py() else column)
    return pa.RecordBatch.from_arrays(columns, schema=cells.schema)
