"""Predictions as CSV."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from mtrobust.tables.assessing import load_table_model

__all__ = ["write_predictions"]

# What a spreadsheet would run. Signs alone, as in the grade "-", and plain numbers are harmless.
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![+-]*$|\d*\.?\d+([eE][+-]?\d+)?$)")


def write_predictions(folder: Path, data: Sequence[str], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for index, part in enumerate(load_table_model(folder).predict_in_parts(data)):
        if index == 0:
            writer.writerow(map(_as_text, part))
        writer.writerows(zip(*map(_cells, part.values()), strict=True))


def _cells(values: np.ndarray) -> list[str]:
    if values.dtype == object:
        return [_as_text(label) for label in values]
    return [f"{value:.12g}" for value in values.tolist()]


def _as_text(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text
