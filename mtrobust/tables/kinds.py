"""What a column's cells are, where the user has not said."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtrobust.tables.cells import CENSORED, NO_NUMBER, as_labels, as_numbers, count_matches
from mtrobust.tables.chunk import Chunk
from mtrobust.tables.dates import holds_dates, numbers_are_dates

__all__ = ["Kind", "guess_kind"]

Kind = Literal["number", "date", "text"]

_LOOKED_AT = 5000
_FEW_LABELS = 20
_BARE = r"^[-+−]?[.,]?\d[\d.,'’ \x{a0}\x{202f}]*([eE][+-]?\d+)?$"
_AMOUNT = (
    r"^[-+−(]?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’ \x{a0}\x{202f}]*(?:[eE][+-]?\d+)?\s?(?P<unit>[-%$€£)]|[\pL°/²³]{1,6})?$"
)


def guess_kind(chunk: Chunk, name: str) -> Kind | None:
    """None if all cells are missing."""
    cells = chunk.column(name).drop_null()[:_LOOKED_AT]
    if not len(cells):
        return None
    if pa.types.is_temporal(cells.type):
        return "date"
    if pa.types.is_boolean(cells.type):  # as it is in a text file
        return "text"
    values, is_bad = as_numbers(cells, chunk.decimal)
    if not is_bad.any():
        values = values[~np.isnan(values) & ~np.isin(values, chunk.reading.missing_numbers)]
        return None if not len(values) else "date" if numbers_are_dates(values, name) else "number"
    text = as_labels(cells, chunk.reading.missing).drop_null()
    text = text.filter(pc.invert(pc.is_in(pc.utf8_lower(text), NO_NUMBER)))
    if not len(text):
        return None
    return "date" if holds_dates(text) else "number" if _are_amounts(text) else "text"


def _are_amounts(text: pa.Array) -> bool:
    """Each spelling counts once, so that many a "<LOD" cannot outvote the measurements.

    45% and 3 kg count as numbers here, so that they are refused by name and not taken for categories.
    """
    distinct = text.unique()
    if count_matches(distinct, _BARE) == len(distinct):
        return True
    if len(distinct) <= min(_FEW_LABELS, len(text) / 2):  # 1st and 2nd, or 1, 2 and "more"
        return False
    units = pc.extract_regex(distinct, _AMOUNT).drop_null().field("unit")
    n_others = len(distinct) - len(units) - count_matches(distinct, CENSORED)
    are_codes = len(units.unique()) > 3 and count_matches(units, ".") > len(units) / 10  # the seats 12A to 14F
    return not are_codes and n_others < len(units) and n_others <= max(3, len(distinct) / 20)
