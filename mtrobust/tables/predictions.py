"""Predictions as CSV."""

import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mtrobust.console import printable
from mtrobust.tables.assessing import load_table_model

__all__ = ["write_predictions"]

# What a spreadsheet would run. Signs alone, as in the grade "-", and plain numbers are harmless.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![+-]*$|\d*\.?\d+([eE][+-]?\d+)?$)")


def write_predictions(folder: Path, data: Sequence[str], file: TextIO, **options: Any) -> None:
    """`options` are those of `TableModel.predict_in_parts`."""
    writer = csv.writer(file, lineterminator="\n")
    shown = printable if file.isatty() else str
    for index, part in enumerate(load_table_model(folder).predict_in_parts(data, **options)):
        if index == 0:
            writer.writerow(shown(_as_text(name)) for name in part)
        writer.writerows(zip(*(_cells(values, shown) for values in part.values()), strict=True))


def _cells(values: np.ndarray, shown: Callable[[str], str]) -> list[str]:
    if values.dtype.kind == "f":
        return [f"{value:.12g}" for value in values.tolist()]
    cells = values if values.dtype.kind == "M" else values.tolist()
    return ["" if cell is None else shown(_as_text(str(cell))) for cell in cells]


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text
