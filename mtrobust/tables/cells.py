"""Reading a column's cells as numbers or as labels."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtrobust.errors import InputError

__all__ = ["MISSING_TEXTS", "DecimalMark", "as_labels", "as_numbers", "decimal_mark", "guess_kind", "is_text"]

DecimalMark = Literal[".", ",", "?"]

MISSING_TEXTS = ["", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null"]
_MISSING_NUMBERS = pa.array(["none", "-", "–", "—", "?", "."])  # among labels, each of these could be a class
_LARGEST = 1e30  # beyond it, float32 and squares in float64 are near overflow

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+({decimal}\d*)?$"
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1,234 and 1.234
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?i)^(\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})|\d{4}[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ]{_MONTH}[- ,]+\d+|{_MONTH} \d\d?, \d+)(\D|$)"
)
_AMOUNT = r"^[-+−(]?[$€£¥]?\s?[-+−]?[.,]?\d[\d.,'’ \x{a0}\x{202f}]*([eE][+-]?\d+)?\s?([%$€£)]|[\pL°/²³]{1,6})?$"


def is_text(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def as_labels(column: pa.Array) -> pa.Array:
    """Trimmed text, with nulls for missing cells. 2.0 and 2 are one label."""
    text = pc.utf8_normalize(pc.utf8_trim_whitespace(pc.utf8_rtrim(column.cast(pa.string()), "\0")), "NFC")
    text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0{1,2}$", r"\1")
    return pc.if_else(pc.is_in(text, pa.array(MISSING_TEXTS)), None, text)


def as_numbers(column: pa.Array, decimal: DecimalMark) -> tuple[np.ndarray, np.ndarray]:
    """The values, NaN where missing or bad, and which cells are bad."""
    if decimal == "." or not is_text(column):
        try:
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return values, np.abs(values) > _LARGEST
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass  # some cell needs the slower reading below
    text = pc.replace_substring(as_labels(column), "−", "-")
    present = pc.and_not(text.is_valid(), pc.is_in(pc.utf8_lower(text), _MISSING_NUMBERS))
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
    return values, present.to_numpy(zero_copy_only=False) & ~(np.abs(values) <= _LARGEST)


def decimal_mark(columns: list[pa.Array], delimiter: str) -> DecimalMark:
    """The mark that most of the telling cells use. With none, "?" where 1.234 or 1,234 could be read both ways."""
    text = pc.utf8_trim_whitespace(pa.chunked_array([column[:5000] for column in columns], pa.string()))
    telling = text.filter(pc.invert(pc.match_substring_regex(text, _EITHER)))
    dots, commas = (
        _count(
            telling, rf"^[-+−]?([1-9]\d{{0,2}}([{group}'’ \x{{a0}}\x{{202f}}]\d{{3}})+|\d*)[{mark}]\d+([eE][+-]?\d+)?$"
        )
        for mark, group in (".,", ",.")
    )
    if dots or commas:
        return "," if commas > dots else "."
    return "." if delimiter == "," or (delimiter != ";" and not _count(text, r"\d,\d")) else "?"


def guess_kind(column: pa.Array, name: str) -> Literal["number", "date", "text"] | None:
    """What most cells are, or None if all are missing."""
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        raise InputError(
            f"column {name!r} holds {column.type}, and a table's cells must be numbers or text; --ignore it"
        )
    text = as_labels(column.drop_null()[:5000]).drop_null()
    text = text.filter(pc.invert(pc.is_in(pc.utf8_lower(text), _MISSING_NUMBERS)))
    if not len(text):
        return None
    if _count(text, _DATE) > len(text) / 2:
        return "date"
    # Amounts such as 45% or 3 kg count as numbers here, so that they are refused by name and not taken for categories.
    return "number" if _count(text, _AMOUNT) >= len(text) / 2 else "text"


def _count(text: pa.Array, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(text, pattern)).as_py() or 0
