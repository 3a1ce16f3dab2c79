"""A run of rows from one file, and the errors that point into it."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mtrobust.errors import InputError
from mtrobust.tables.cells import DecimalMark, as_numbers, decimal_mark, is_text

__all__ = ["Chunk", "fold"]


def fold(name: str) -> str:
    """What is left of a name or a label without letter case, width, spacing, underscores and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold().removesuffix(".")


@dataclass(frozen=True)
class Chunk:
    source: str
    cells: pa.RecordBatch
    row_numbers: np.ndarray  # as a spreadsheet or an editor shows them
    decimal: DecimalMark = "."

    def __len__(self) -> int:
        return self.cells.num_rows

    @property
    def names(self) -> Sequence[str]:
        return self.cells.schema.names

    def index(self, name: str) -> int:
        """The column spelled exactly so, or else the one that differs only in letter case or spacing."""
        matches = self.cells.schema.get_all_field_indices(name)
        matches = matches or [index for index, found in enumerate(self.names) if fold(found) == fold(name)]
        if len(matches) > 1:
            raise InputError(f"{self.source} has {len(matches)} columns called {name!r}; rename or remove one")
        if not matches:
            more = f" and {len(self.names) - 40} more" if len(self.names) > 40 else ""
            raise InputError(
                f"{self.source} has no column {name!r}; it has {', '.join(map(repr, self.names[:40]))}{more}"
            )
        return matches[0]

    def column(self, name: str) -> pa.Array:
        column = self.cells.column(self.index(name))
        return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def numbers(self, name: str, advice: str = "") -> np.ndarray:
        values, bad = as_numbers(self.column(name), self.decimal)
        if bad.any() and is_text(self.column(name)):  # one column may have been pasted in with the other decimal mark
            own = decimal_mark([self.column(name)], ";")
            values, bad = (values, bad) if own == "?" else as_numbers(self.column(name), own)
        if bad.any():
            row = int(bad.argmax())
            if self.decimal == "?" and not as_numbers(self.column(name)[row : row + 1], ".")[1].any():
                raise self.bad_cell(
                    name, row, "may have a decimal or a thousands mark; save the file with commas between cells"
                )
            raise self.bad_cell(name, row, f"is not a finite number{advice}")
        return values

    def bad_cell(self, name: str, row: int, complaint: str) -> InputError:
        cell = str(self.column(name)[row].as_py())[:60]
        return InputError(f"{self.source}, row {self.row_numbers[row]}, column {name!r}: {cell!r} {complaint}")
