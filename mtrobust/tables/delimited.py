"""CSV, TSV and columns aligned by spaces, as people save them. Arrow parses whatever it can."""

import atexit
import csv
import io
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mtrobust.errors import InputError
from mtrobust.tables.cells import decimal_mark
from mtrobust.tables.chunk import Chunk
from mtrobust.tables.header import HEADER_ROWS, Header, find_header, require_plain_header
from mtrobust.tables.text_rows import Block, as_blocks, as_chunks, wrong_width

__all__ = ["open_text", "read_delimited"]

_BLOCK_BYTES = 2**22  # also the longest row
_MOST_BLOCK_BYTES = 2**25
_DELIMITERS = ",;\t| "
_HELD_BY_ARROW: weakref.WeakSet[object] = weakref.WeakSet()


class _Layout(NamedTuple):
    delimiter: str
    header: Header
    header_lines: int  # up to the header's last
    is_spaced: bool  # runs of spaces, or one before a quote, which Arrow would take for text


@atexit.register
def _wait_for_arrow() -> None:
    """One of Arrow's threads lets go of a reader's callback. If Python is already shutting down, that aborts it."""
    deadline = time.monotonic() + 1
    while _HELD_BY_ARROW and time.monotonic() < deadline:
        time.sleep(0.001)


def open_text(path: Path, encoding: str) -> TextIO:
    """Decompressed, and without a byte-order mark."""
    return io.TextIOWrapper(pa.input_stream(path), "utf-8-sig" if encoding == "utf-8" else encoding, newline="")


def read_delimited(path: Path, wanted: Collection[str], encoding: str, keeps_gaps: bool) -> Iterator[Chunk]:
    layout = _find_layout(path, wanted, encoding)
    require_plain_header(layout.header, str(path), wanted)
    with open_text(path, encoding) as file:
        rows = enumerate(_rows(islice(file, layout.header_lines, None), layout.delimiter), layout.header_lines + 1)
        if layout.is_spaced:
            blocks, is_row_of_gaps = as_blocks(rows, layout.header.names, str(path)), lambda _: True
        else:
            blocks, is_row_of_gaps = _parsed_by_arrow(path, layout, encoding), _has_cells(rows)
        decimal_of = partial(decimal_mark, delimiter=layout.delimiter)
        yield from as_chunks(blocks, str(path), decimal_of, is_row_of_gaps if keeps_gaps else None)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_layout(path: Path, wanted: Collection[str], encoding: str) -> _Layout:
    with open_text(path, encoding) as file:
        lines = io.StringIO(file.read(_BLOCK_BYTES), newline="").readlines()[: 10 * HEADER_ROWS]
    layouts = []
    for delimiter in _DELIMITERS:
        reader, rows, last_lines = _rows(lines, delimiter), [], []
        with suppress(csv.Error):  # not this delimiter's file, from this line on
            for row in islice(reader, HEADER_ROWS):
                rows.append(row)
                last_lines.append(reader.line_num)  # type: ignore[attr-defined]
        if header := find_header(rows, wanted):
            is_spaced = delimiter == " " or any(_has_space_before_quote(line, delimiter) for line in lines)
            layouts.append(_Layout(delimiter, header, last_lines[header.row], is_spaced))
    if not "".join(lines).strip(f"\r\n{_DELIMITERS}"):
        raise InputError(f"{path} is empty")
    if not layouts:
        raise InputError(f"{path} has no header row")
    # Any text has spaces in it, so they separate only where nothing else does as well.
    return max(layouts, key=lambda layout: (layout.header.merit, layout.delimiter != " ", len(layout.header.names)))


def _has_space_before_quote(line: str, delimiter: str) -> bool:
    return f'{delimiter} "' in line


def _has_cells(rows: Iterator[tuple[int, list[str]]]) -> Callable[[int], bool]:
    """Arrow reads a blank line as it does a row of separators. The file is read again only as far as it is asked."""
    return lambda number: next((len(row) > 0 for found, row in rows if found == number), False)


def _parsed_by_arrow(path: Path, layout: _Layout, encoding: str) -> Iterator[Block]:
    names, skipped = layout.header.names, list[int]()
    malformed: list[pyarrow.csv.InvalidRow] = []

    def on_invalid(row: pyarrow.csv.InvalidRow) -> str:
        is_blank = not row.text.strip(f' \t\x1a"{layout.delimiter}')
        skipped.append(row.number) if is_blank else malformed.append(row)
        return "skip" if is_blank else "error"

    _HELD_BY_ARROW.add(on_invalid)
    # Each column of each block costs a few calls, so a wide table needs larger blocks.
    block_bytes = min(_BLOCK_BYTES * (1 + len(names) // 256), _MOST_BLOCK_BYTES)
    try:
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=block_bytes,
                skip_rows=layout.header_lines,
                column_names=names,
                encoding="utf8" if encoding in ("utf-8", "utf-8-sig") else encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_invalid,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
        first = layout.header_lines + 1
        for cells in reader:
            skipped[:] = [number for number in skipped if number >= first]
            numbers = np.arange(first, first + cells.num_rows + len(skipped))
            numbers = np.setdiff1d(numbers, skipped, assume_unique=True)[: cells.num_rows]
            first = numbers[-1] + 1 if cells.num_rows else first
            yield Block(cells, numbers)
    except pa.ArrowInvalid as error:
        if malformed:
            row = malformed[0]
            raise wrong_width(str(path), row.number, row.expected_columns, row.actual_columns) from None
        if "straddl" in str(error):
            raise InputError(f"{path} has an unclosed quote, or a row longer than {_BLOCK_BYTES >> 20} MiB") from None
        if "Empty CSV" not in str(error) and "skip initial" not in str(error):
            raise
