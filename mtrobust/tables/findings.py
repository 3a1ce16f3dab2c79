"""What was odd about a table's cells, counted over all its chunks and told once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mtrobust.tables.chunk import Chunk

__all__ = ["Findings", "listed"]

_MOST_COLUMNS = 8  # that are named for each kind of finding


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_COLUMNS:,} more" if len(names) > _MOST_COLUMNS else ""
    return ", ".join(map(repr, names[:_MOST_COLUMNS])) + more


@dataclass
class _Finding:
    example: str
    count: int = 0


class Findings:
    def __init__(self) -> None:
        self._by_kind: dict[tuple[str, str], dict[str, _Finding]] = {}
        self._blank_rows: _Finding | None = None

    def add(self, chunk: Chunk, name: str, cells: np.ndarray, what: str, outcome: str) -> None:
        """`cells` is a mask over the column `name`."""
        if cells.any():
            by_column = self._by_kind.setdefault((what, outcome), {})
            if name not in by_column:
                row = int(cells.argmax())
                by_column[name] = _Finding(f"{chunk.cell(name, row)!r} in {chunk.place(row)}")
            by_column[name].count += int(cells.sum())

    def add_blank_rows(self, chunk: Chunk, rows: np.ndarray) -> None:
        if rows.any():
            self._blank_rows = self._blank_rows or _Finding(chunk.place(int(rows.argmax())))
            self._blank_rows.count += int(rows.sum())

    def tell(self, report: Callable[[str], None]) -> None:
        if self._blank_rows:
            report(f"{self._blank_rows.count:,} row(s) have no input at all, such as {self._blank_rows.example}")
        for (what, outcome), by_column in self._by_kind.items():
            for name, found in list(by_column.items())[:_MOST_COLUMNS]:
                report(f"column {name!r} has {found.count:,} cell(s) {what}, such as {found.example}; {outcome}")
            if others := list(by_column)[_MOST_COLUMNS:]:
                report(f"{listed(others)} also have cells {what}")
