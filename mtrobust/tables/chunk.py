"""A run of rows from one file, how its cells are read, and the errors that point into it."""

import codecs
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtrobust.errors import InputError
from mtrobust.tables.cells import CENSORED, DecimalMark, Parsed, as_labels, as_numbers, decimal_mark, is_text
from mtrobust.tables.dates import as_seconds, has_either_order, orders_shown
from mtrobust.tables.jobs import USUAL_MISSING, DateOrder

__all__ = ["Chunk", "Reading", "fold", "no_such_column"]


@lru_cache(maxsize=2**15)
def fold(name: str) -> str:
    """What is left of a name or a label without letter case, width, spacing, underscores and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold().removesuffix(".")


def no_such_column(source: str, name: str, names: Sequence[str]) -> InputError:
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return InputError(f"{source} has no column {name!r}; it has {', '.join(map(repr, names[:40]))}{more}")


@dataclass(frozen=True)
class Reading:
    """What a file cannot tell about itself."""

    missing: tuple[str, ...] = USUAL_MISSING
    encoding: str = "utf-8"
    date_order: DateOrder | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
        except LookupError:
            raise InputError(f"there is no encoding {self.encoding!r}; try cp1252, latin-1 or utf-16") from None

    @cached_property
    def missing_numbers(self) -> np.ndarray:
        """So that -200 also marks -200.0 and -200,0."""
        values = as_numbers(pa.array([text.replace(",", ".") for text in self.missing], pa.string()), ".").values
        return values[~np.isnan(values)]


@dataclass(frozen=True)
class Chunk:
    source: str
    cells: pa.RecordBatch
    row_numbers: np.ndarray  # as a spreadsheet or an editor shows them
    decimal: DecimalMark = "."
    is_typed: bool = True  # False where every cell comes as text
    index_names: Collection[str] = ()  # columns that are a data frame's index
    reading: Reading = field(default_factory=Reading)

    def __len__(self) -> int:
        return self.cells.num_rows

    @cached_property
    def names(self) -> Sequence[str]:
        return self.cells.schema.names

    def find(self, name: str) -> int | None:
        """The column spelled exactly so, or else the one that differs only in letter case or spacing."""
        similar = self._places.get(fold(name), [])
        matches = [place for place in similar if self.names[place] == name] or similar
        if len(matches) > 1:
            raise InputError(f"{self.source} has {len(matches)} columns called {name!r}; rename or remove one")
        return matches[0] if matches else None

    def column(self, name: str) -> pa.Array:
        """All null if it has none of that name. `read_chunks` refuses a table that lacks a needed one."""
        if (place := self.find(name)) is None:
            return pa.nulls(len(self), pa.string())
        column = self.cells.column(place)
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if pa.types.is_nested(column.type) or pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            raise InputError(
                f"column {name!r} holds {column.type}, and a table's cells must be numbers or text; --ignore it"
            )
        return column.cast(pa.int64()) if pa.types.is_duration(column.type) else column

    def labels(self, name: str) -> pa.Array:
        return as_labels(self.column(name), self.reading.missing)

    def numbers(self, name: str) -> np.ndarray:
        """NaN where missing. Any other cell that is not a number is refused."""
        values, is_bad = self._parsed(name)
        self._refuse_numbers(name, is_bad, advice="")
        return values

    def measurements(self, name: str) -> Parsed:
        """As `numbers`, but a word, or a bound such as <0.5, is only bad. What may be a garbled number is refused."""
        values, is_bad = self._parsed(name)
        if is_bad.any():
            text = self.labels(name)
            may_be_number = pc.and_not(pc.match_substring_regex(text, r"\pN"), pc.match_substring_regex(text, CENSORED))
            is_wrong = pc.and_not(may_be_number, pc.starts_with(text, "#"))  # a spreadsheet's #DIV/0!
            is_wrong = pc.or_(is_wrong, pc.equal(text, name))  # the header again
            advice = "; correct it, or use --missing, --categorical or --ignore"
            self._refuse_numbers(name, is_bad & is_wrong.fill_null(False).to_numpy(zero_copy_only=False), advice)
        return Parsed(values, is_bad)

    def seconds(self, name: str, usual_order: DateOrder | None) -> Parsed:
        """Each date as seconds since 1970. `usual_order` is that of the training files."""
        if name not in self._seconds:
            text, order = self.labels(name), self.reading.date_order or usual_order
            if has_either_order(text):
                orders = orders_shown(text) | ({order} if order else set())
                if len(orders) != 1:
                    raise InputError(
                        f"{self.source}, column {name!r}: its dates "
                        f"{f'are not all {order}' if order else 'do not show whether the day or the month is first'}; "
                        "give --date-order day-first or month-first, or write them as 2024-01-31"
                    )
                (order,) = orders
            values = as_seconds(text, order)
            self._seconds[name] = Parsed(values, np.isnan(values) & text.is_valid().to_numpy(zero_copy_only=False))
        return self._seconds[name]

    def cell(self, name: str, row: int) -> str:
        return str(self.column(name)[row].as_py())[:60]

    def place(self, row: int) -> str:
        return f"{self.source}, row {self.row_numbers[row]}"

    def bad_cell(self, name: str, row: int, complaint: str) -> InputError:
        return InputError(f"{self.place(row)}, column {name!r}: {self.cell(name, row)!r} {complaint}")

    def _parsed(self, name: str) -> Parsed:
        column = self.column(name)
        values, is_bad = as_numbers(column, self.decimal)
        if is_bad.any() and is_text(column):
            column = pc.if_else(self.labels(name).is_valid(), column, None)
            values, is_bad = as_numbers(column, self.decimal)
            if is_bad.any() and (own := decimal_mark([column], ";")) != "?":  # pasted in with the other mark
                values, is_bad = as_numbers(column, own)
        if len(self.reading.missing_numbers):
            # A float32 column holds -99.9 only nearly.
            marks = self.reading.missing_numbers.astype(np.float32 if column.type == pa.float32() else np.float64)
            values = np.where(np.isin(values, marks), np.nan, values)
        return Parsed(values, is_bad)

    def _refuse_numbers(self, name: str, is_wrong: np.ndarray, advice: str) -> None:
        if not is_wrong.any():
            return
        row = int(is_wrong.argmax())
        if self.decimal == "?" and not as_numbers(self.column(name)[row : row + 1], ".").is_bad.any():
            raise self.bad_cell(
                name, row, "may have a decimal or a thousands mark; save the file with commas between cells"
            )
        raise self.bad_cell(name, row, f"is not a finite number{advice}")

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(fold(name), []).append(place)
        return places

    @cached_property
    def _seconds(self) -> dict[str, Parsed]:
        """Each part of a date is a column of its own, and all come from one reading."""
        return {}
