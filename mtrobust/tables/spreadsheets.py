"""Workbooks of Excel and LibreOffice."""

from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from mtrobust.errors import InputError
from mtrobust.tables.cells import DecimalMark, decimal_mark
from mtrobust.tables.chunk import Chunk
from mtrobust.tables.header import HEADER_ROWS, Header, find_header, require_plain_header
from mtrobust.tables.text_rows import as_blocks, as_chunks

__all__ = ["read_spreadsheet"]


def read_spreadsheet(path: Path, sheet: str | None, wanted: Collection[str], keeps_gaps: bool) -> Iterator[Chunk]:
    """The named `sheet`, or else the one that has the wanted columns."""
    source = str(path) if sheet is None else f"{path}:{sheet}"
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            chosen, header = _find_sheet(workbook, path, sheet, wanted)
    except CalamineError as error:
        raise InputError(f"cannot read {path} as a spreadsheet: {error}") from None
    require_plain_header(header, source, wanted)
    decimal = _typed_decimal_mark(chosen)
    rows = islice(enumerate(_rows(chosen, decimal), 1), header.row + 1, None)
    blocks = as_blocks(rows, header.names, source)
    yield from as_chunks(blocks, source, lambda _: decimal, (lambda _: True) if keeps_gaps else None)


def _find_sheet(
    workbook: CalamineWorkbook, path: Path, name: str | None, wanted: Collection[str]
) -> tuple[CalamineSheet, Header]:
    names = [about.name for about in workbook.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
    if name is not None and name not in names:
        raise InputError(f"{path} has no sheet {name!r}; it has {', '.join(map(repr, names))}")
    best: list[tuple[CalamineSheet, Header]] = []
    for own_name in names if name is None else [name]:
        sheet = workbook.get_sheet_by_name(own_name, load_merged_cells=False)
        header = find_header(list(islice(_rows(sheet), HEADER_ROWS)), wanted) if sheet.height else None
        if header is not None and (not best or header.merit > best[0][1].merit):
            best = [(sheet, header)]
        elif header is not None and header.n_found and header.merit == best[0][1].merit:
            best.append((sheet, header))
    if not best:
        raise InputError(f"{path} is empty")
    if len(best) > 1:
        first, second = (sheet.name for sheet, _ in best[:2])
        raise InputError(
            f"{path} has such a table on both {first!r} and {second!r}; name a sheet, as in {path}:{first}"
        )
    return best[0]


def _rows(sheet: CalamineSheet, decimal: DecimalMark = ".") -> Iterator[list[str]]:
    return ([_as_text(cell, decimal) for cell in row] for row in sheet.iter_rows(preserve_errors=True))


def _as_text(cell: Any, decimal: DecimalMark) -> str:
    """A whole number comes as a float, but as a name or a label it has no point."""
    if not isinstance(cell, float):
        return str(cell)
    return str(int(cell)) if cell.is_integer() else str(cell).replace(".", decimal)


def _typed_decimal_mark(sheet: CalamineSheet) -> DecimalMark:
    """That of the numbers that were typed as text."""
    typed = [cell for row in islice(sheet.iter_rows(), HEADER_ROWS) for cell in row if isinstance(cell, str)]
    return decimal_mark([pa.array(typed, pa.string())], ",")
