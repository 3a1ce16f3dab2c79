"""Reading a column's cells as numbers or as labels."""

from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtrobust.tables.jobs import USUAL_MISSING

__all__ = [
    "CENSORED",
    "NO_NUMBER",
    "DecimalMark",
    "Parsed",
    "as_labels",
    "as_numbers",
    "count_matches",
    "decimal_mark",
    "is_text",
    "plain_numbers",
]

DecimalMark = Literal[".", ",", "?"]

NO_NUMBER = pa.array(["none", "nat", "<na>", "-", "–", "—", "?", "."])  # among labels, each of these could be a class
CENSORED = r"^[<>≤≥]"  # as in <0.5
_LARGEST = 1e30  # beyond it, float32 and squares in float64 are near overflow
_USUAL_GAPS = pa.array(["", *USUAL_MISSING])
_TELLING_CELLS = 200_000

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+({decimal}\d*)?$"
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 and 1.234


class Parsed(NamedTuple):
    values: np.ndarray  # NaN where missing or bad
    is_bad: np.ndarray


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def as_labels(column: pa.Array, missing: Collection[str] = USUAL_MISSING) -> pa.Array:
    """Trimmed text, with nulls for missing cells. 2.0 and 2 are one label."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    text = _tidied(column)
    return pc.if_else(pc.is_in(text, _tidied(pa.array(["", *missing]))), None, text)


def plain_numbers(column: pa.Array) -> np.ndarray | None:
    """The quick reading, or None if some cell is neither a usual gap nor a number as programs write them."""
    try:
        if is_text(column):
            is_gap = pc.is_in(column, _USUAL_GAPS)
            column = pc.if_else(is_gap, None, column) if is_gap.true_count else column
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def as_numbers(column: pa.Array, decimal: DecimalMark) -> Parsed:
    if (decimal == "." or not is_text(column)) and (values := plain_numbers(column)) is not None:
        return _within_range(values, is_present=~np.isnan(values))
    text = pc.replace_substring(as_labels(column), "−", "-")
    present = pc.and_not(text.is_valid(), pc.is_in(pc.utf8_lower(text), NO_NUMBER))
    group = "[." if decimal == "," else "[,"
    group += r"'’ \x{a0}\x{202f}]"
    is_grouped = pc.match_substring_regex(text, _GROUPED.format(group=group, decimal="," if decimal == "," else r"\."))
    plain = pc.if_else(is_grouped, pc.replace_substring_regex(text, group, ""), text)
    if decimal == ",":
        plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
    readable = pc.match_substring_regex(plain, _NUMBER)
    if decimal == "?":
        readable = pc.and_not(readable, pc.match_substring_regex(text, "[.,]"))
    values = pc.if_else(readable, plain, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return _within_range(values, present.to_numpy(zero_copy_only=False))


def decimal_mark(columns: list[pa.Array], delimiter: str) -> DecimalMark:
    """The mark that most of the telling cells use. With none, "?" where 1.234 or 1,234 could be read both ways."""
    n_rows = min(5000, _TELLING_CELLS // len(columns))
    text = pc.utf8_trim_whitespace(pa.concat_arrays([column[:n_rows].cast(pa.string()) for column in columns]))
    telling = text.filter(pc.invert(pc.match_substring_regex(text, _EITHER)))
    dots, commas = (
        count_matches(
            telling, rf"^[-+−]?([1-9]\d{{0,2}}([{group}'’ \x{{a0}}\x{{202f}}]\d{{3}})+|\d*)[{mark}]\d+([eE][+-]?\d+)?$"
        )
        for mark, group in (".,", ",.")
    )
    if dots or commas:
        return "," if commas > dots else "."
    return "." if delimiter == "," or (delimiter != ";" and not count_matches(text, r"\d,\d")) else "?"


def count_matches(text: pa.Array, pattern: str) -> int:
    return pc.match_substring_regex(text, pattern).true_count


def _tidied(column: pa.Array) -> pa.Array:
    text = pc.utf8_normalize(pc.utf8_trim_whitespace(pc.utf8_rtrim(column.cast(pa.string()), "\0")), "NFC")
    return pc.replace_substring_regex(text, r"^(-?\d+)[.,]0{1,2}$", r"\1")


def _within_range(values: np.ndarray, is_present: np.ndarray) -> Parsed:
    is_bad = is_present & ~(np.abs(values) <= _LARGEST)
    return Parsed(np.where(is_bad, np.nan, values) if is_bad.any() else values, is_bad)
