"""Reading dates and times, and the parts of them that a model can use."""

import re
import warnings
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from mtrobust.tables.cells import count_matches, plain_numbers
from mtrobust.tables.jobs import DateOrder

__all__ = [
    "PARTS",
    "Part",
    "as_seconds",
    "has_either_order",
    "holds_dates",
    "numbers_are_dates",
    "orders_shown",
    "part_of",
]

Part = Literal["date", "day of the year", "day of the month", "weekday", "time of day"]

# The days that the training rows must span for each. A cycle that they show only once would just repeat the date.
PARTS: dict[Part, int] = {"date": 1, "day of the year": 500, "day of the month": 60, "weekday": 14, "time of day": 0}

_DAY = 86_400
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?( ?[ap]m)?"
_YEAR_LAST = r"^(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?:\d{4}|\d\d)(?:\D|$)"
_DATE = (
    rf"(?i)^((\d\d?[-/.]\d\d?[-/.](\d\d|\d{{4}})|\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[- ]{_MONTH}[- ,]+\d+"
    rf"|{_MONTH} \d\d?,? \d+)(,?[ T]+\d\d?[:.].*)?|(19|20)\d\d-(0[1-9]|1[0-2])|{_CLOCK})$"
)
_ZONE = r"(:\d\d(\.\d+)?) ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$"
_NAMED_AS_DATE = re.compile(r"(?i)date$|stamp$|(^|[\W_])(date|day$|time$|at$)")


class _Counted(NamedTuple):
    """Dates as numbers: about 1980 to 2060, in steps of `seconds` from `origin`."""

    lowest: float
    highest: float
    seconds: float
    origin: float = 0


_COUNTS = [
    _Counted(29_000, 59_000, _DAY, origin=-25_569 * _DAY),  # a spreadsheet's
    _Counted(3e8, 3e9, 1),  # Unix time
    _Counted(3e11, 3e12, 1e-3),  # as pandas and JavaScript write it
]


def holds_dates(text: pa.Array) -> bool:
    return count_matches(text, _DATE) > len(text) / 2


def numbers_are_dates(values: np.ndarray, name: str) -> bool:
    """20240131 shows it by itself. A count of days or seconds needs the column's name to say so."""
    if not np.isnan(_from_compact(values)).any():
        return True
    return bool(_NAMED_AS_DATE.search(name)) and not np.isnan(_from_counts(values)).any()


def has_either_order(text: pa.Array) -> bool:
    """Whether some dates are written like 01/02/2024."""
    return count_matches(text, _YEAR_LAST) > 0


def orders_shown(text: pa.Array) -> set[DateOrder]:
    """By a number that cannot be a month. Those who write 01.02.2024 put the day first."""
    fields = pc.extract_regex(text, _YEAR_LAST).drop_null()
    first, second = (pc.max(fields.field(name).cast(pa.int8())).as_py() or 0 for name in ("first", "second"))
    shown: set[DateOrder] = {"month-first"} if second > 12 else set()
    if first > 12 or (not shown and count_matches(text, r"^\d\d?\.\d\d?\.")):
        shown.add("day-first")
    return shown


def as_seconds(text: pa.Array, order: DateOrder | None) -> np.ndarray:
    """Since 1970 on the clock as it is written, whatever its zone. NaN where a cell is no date."""
    if (values := plain_numbers(text)) is not None:
        return np.fmax(_from_compact(values), _from_counts(values))
    with suppress(pa.ArrowInvalid):
        return _from_iso(text)
    distinct = pc.dictionary_encode(text)
    local = pc.replace_substring_regex(distinct.dictionary, _ZONE, r"\1")
    local = pc.replace_substring_regex(local, rf"(?i)^({_CLOCK})$", r"1970-01-01 \1")
    try:
        seconds = _from_iso(local)
    except pa.ArrowInvalid:
        seconds = _from_any_spelling(local, order)
    return np.append(seconds, np.nan)[distinct.indices.fill_null(len(seconds)).to_numpy()]


def part_of(seconds: np.ndarray, part: Part) -> np.ndarray:
    days = np.floor(seconds / _DAY)
    if part == "date":
        return days
    if part == "time of day":
        return (seconds - days * _DAY) / 3600
    if part == "weekday":
        return (days + 3) % 7
    dates = days.astype("datetime64[D]")
    starts = dates.astype("datetime64[Y]" if part == "day of the year" else "datetime64[M]")
    return (dates - starts) / np.timedelta64(1, "D")


def _from_iso(text: pa.Array) -> np.ndarray:
    return np.round(_in_seconds(text.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)))


def _from_any_spelling(text: pa.Array, order: DateOrder | None) -> np.ndarray:
    """By the first date's format, which is quick, and then the rest one by one."""
    seconds = np.full(len(text), np.nan)
    is_date = pc.match_substring_regex(text, _DATE).to_numpy(zero_copy_only=False)
    # Told that the day comes first, pandas would read 2024/01/02 as the first of February.
    is_year_last = pc.match_substring_regex(text, _YEAR_LAST).to_numpy(zero_copy_only=False)
    for chosen, is_day_first in [(is_year_last, order == "day-first"), (~is_year_last, False)]:
        for spelling in (None, "mixed"):
            unread = is_date & chosen & np.isnan(seconds)
            with warnings.catch_warnings(action="ignore"):
                cells = text.filter(unread).to_pandas()
                found = pd.to_datetime(cells, format=spelling, dayfirst=is_day_first, errors="coerce", utc=True)
            seconds[unread] = np.round(_in_seconds(found.dt.tz_localize(None).to_numpy()))
    return seconds


def _in_seconds(moments: np.ndarray) -> np.ndarray:
    return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def _from_compact(values: np.ndarray) -> np.ndarray:
    """As in 20240131."""
    year, month, day = values // 10_000, values // 100 % 100, values % 100
    is_date = (year >= 1900) & (year < 2100) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31) & (day % 1 == 0)
    if not is_date.any():
        return np.full(len(values), np.nan)
    months = np.where(is_date, (year - 1970) * 12 + month - 1, np.nan).astype("datetime64[M]")
    return _in_seconds(months.astype("datetime64[D]")) + (day - 1) * _DAY


def _from_counts(values: np.ndarray) -> np.ndarray:
    fits = [(count.lowest <= values) & (values <= count.highest) for count in _COUNTS]
    return np.round(np.select(fits, [count.origin + values * count.seconds for count in _COUNTS], np.nan))
