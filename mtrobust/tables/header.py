"""Which of a file's first rows names the columns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from mtrobust.errors import InputError
from mtrobust.tables.cells import NO_NUMBER
from mtrobust.tables.chunk import fold
from mtrobust.tables.jobs import USUAL_MISSING

__all__ = ["HEADER_ROWS", "Header", "find_header", "require_plain_header"]

_MOST_ABOVE, _ROWS_BELOW = 100, 20
HEADER_ROWS = _MOST_ABOVE + _ROWS_BELOW  # that are looked at
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_GAP_WORDS = set(map(fold, [*USUAL_MISSING, *NO_NUMBER.to_pylist()]))

Row = list[str]


class Header(NamedTuple):
    row: int  # counted from 0
    names: Row  # one for each cell of the rows below, if it fits
    below: list[Row]  # the next few that are not empty
    n_found: int  # of the wanted names
    fits: bool

    @property
    def merit(self) -> tuple[int, bool]:
        return self.n_found, self.fits and len(self.names) > 1


def find_header(rows: Sequence[Row], wanted: Collection[str]) -> Header | None:
    """The first row that names the columns below it, or a later row of words that heads numbers.

    The `wanted` names only choose among those, so a row of data is not taken for the header for what it says.
    """
    filled = [(number, [cell.strip() for cell in row]) for number, row in enumerate(rows) if "".join(row).strip()]
    folded, candidates, is_past_titles = set(map(fold, wanted)), list[Header](), False
    for place, (number, row) in enumerate(filled[:_MOST_ABOVE]):
        below = [cells for _, cells in filled[place + 1 : place + 1 + _ROWS_BELOW]]
        if is_past_titles and not (below and _are_words(row) and not _are_words(below[0])):
            continue
        names, n_found = _names_for(row, below), len(folded.intersection(map(fold, row)))
        candidates.append(Header(number, names or row, below, n_found, fits=names is not None))
        # A header whose rows are ragged is still the header, and the first such row gets the error.
        is_past_titles |= names is not None or (n_found > 0 and len(row) > 1 and all(row))
    return max(candidates, key=lambda header: (header.merit, header.fits), default=None)


def require_plain_header(header: Header, source: str, wanted: Collection[str]) -> None:
    """Refuse a file whose first row is data, or whose header goes on in a row of units."""
    if not header.below or not wanted:
        return
    if _is_data(header):
        shown = ", ".join(header.names[:5])
        raise InputError(f"{source} seems to have no header: it starts with {shown[:80]}. Add a row of column names")
    if _starts_with_units(header.below):
        shown = ", ".join(filter(None, header.below[0]))
        raise InputError(f"{source} seems to have a row of units below its header ({shown[:80]}); remove the row")


def _is_data(header: Header) -> bool:
    """Numbers can be names, where they rise as years or wavelengths do."""
    numbers = [float(name.replace(",", ".").replace("−", "-")) for name in header.names if _NUMBER.fullmatch(name)]
    pairs = zip(header.names, header.below[0], strict=False)
    is_like_next = all(_are_words([name]) == _are_words([cell]) for name, cell in pairs if name and cell)
    are_rising = all(low < high for low, high in pairwise(numbers))
    return bool(numbers) and is_like_next and not (header.n_found and are_rising)


def _starts_with_units(rows: Sequence[Row]) -> bool:
    """Words that no other row has, over numbers."""
    first, *others = rows
    if not _are_words(first) or len(others) < 3:
        return False
    columns = [set(cells) - {""} for cells in zip(*others, strict=False)]
    words = [(cell, column) for cell, column in zip(first, columns, strict=False) if cell]
    is_new = not any(cell in column for cell, column in words)
    over_numbers = [cell for cell, column in words if column and all(map(_NUMBER.fullmatch, column))]
    return is_new and any(fold(cell) not in _GAP_WORDS for cell in over_numbers)


def _names_for(row: Row, below: Sequence[Row]) -> Row | None:
    """The row as names for the rows below it, or None if it does not cover them."""
    if not below:
        return row
    ((width, _),) = Counter(map(len, below)).most_common(1)
    whole, names = [cells for cells in below if len(cells) == width], row
    if width == len(row) + 1 and not any(cells[-1] for cells in whole):
        names = [*row, ""]
    elif width == len(row) + 1 and len(row) > 1 and _are_row_names([cells[0] for cells in whole]):
        names = ["", *row]  # as R writes it
    if len(names) != width:
        return None
    n_unnamed_first = next(place for place, name in enumerate(names) if name)  # a data frame's index
    has_data = [any(column) for column in zip(*whole, strict=True)]
    n_nameless = sum(has_data[place] and not names[place] for place in range(n_unnamed_first, width))
    n_named = sum(map(bool, names))
    return names if n_nameless <= n_named / 4 and n_named >= min(2, sum(has_data[n_unnamed_first:])) else None


def _are_row_names(cells: Sequence[str]) -> bool:
    return len(set(cells)) == len(cells) and all(cell.isdigit() or not _NUMBER.fullmatch(cell) for cell in cells)


def _are_words(row: Row) -> bool:
    return not any(map(_NUMBER.fullmatch, row))
