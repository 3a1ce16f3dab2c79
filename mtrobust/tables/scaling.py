"""From a sample of a column to its scale: which values are stray, whether it needs a bend, and its bins."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtrobust.tables.columns import Numbers

__all__ = ["Sample", "Summary", "fit_input", "fit_target", "strays_in"]

_GOLDEN = (5**0.5 - 1) / 2
_STRAY_GAP = 3  # times the range of the other values
_TAIL_ROWS, _TAIL_VARIANCE = (
    0.02,
    0.27,
)  # as shares. Those rows hold 0.14 of a normal column's, and 0.32 of an exponential's.
_WORTH_BENDING = 0.1  # in log-likelihood for each row
_WIDTHS = (0.005, 0.05, 0.25, 0.5, 0.9)  # quantiles of the distance from a bend's centre
_BEND_ROWS = 2048
_FEW_CODES = 32
_MOST_BINS, _ROWS_IN_A_BIN = 48, 10


class Sample:
    """At most `size` of a stream's values, evenly spread but never periodic, however the stream is cut into parts."""

    def __init__(self, size: int) -> None:
        self.size, self.share, self.count = size, 1.0, 0
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []  # values and their keys
        self._n_kept = 0

    def add(self, values: np.ndarray) -> None:
        keys = np.arange(self.count, self.count + len(values)) * _GOLDEN
        keys -= np.floor(keys)
        self.count += len(values)
        self._keep(values, keys)
        while self._n_kept > self.size:
            values, keys = (np.concatenate(part) for part in zip(*self._parts, strict=True))
            self.share, self._parts, self._n_kept = self.share / 2, [], 0
            self._keep(values, keys)

    @property
    def values(self) -> np.ndarray:
        return np.concatenate([values for values, _ in self._parts])

    def _keep(self, values: np.ndarray, keys: np.ndarray) -> None:
        kept = np.flatnonzero(keys < self.share)
        self._parts.append((values[kept], keys[kept]))
        self._n_kept += len(kept)


@dataclass
class Summary:
    """Of all the numbers in a column."""

    sample: Sample
    mean: float = 0.0
    squares: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf

    def add(self, values: np.ndarray) -> None:
        """Chan's update, which keeps its digits when the mean dwarfs the spread."""
        if not len(values):
            return
        mean, before = float(values.mean()), self.sample.count
        self.sample.add(values)
        share = len(values) / self.sample.count
        self.squares += float(np.square(values - mean).sum()) + (mean - self.mean) ** 2 * before * share
        self.mean += (mean - self.mean) * share
        self.lowest, self.highest = min(self.lowest, float(values.min())), max(self.highest, float(values.max()))

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.sample.count) if self.lowest < self.highest else 1.0

    def sorted_values(self) -> np.ndarray:
        """The sample, with the extremes that it may have missed."""
        extremes = [self.lowest, self.highest] if self.sample.share < 1 else []
        return np.sort(np.append(self.sample.values, extremes))


class Bulk(NamedTuple):
    """A column's sorted values less its strays, and the thresholds between the two."""

    values: np.ndarray
    stray_below: float | None = None
    stray_above: float | None = None

    @property
    def has_strays(self) -> bool:
        return self.stray_below is not None or self.stray_above is not None


def fit_input(name: str, summary: Summary, has_gaps: bool, is_measured: bool) -> Numbers:
    """`is_measured` is the user's word that whole numbers are no codes."""
    values = summary.sorted_values()
    bulk = _bulk_of(values)
    distinct = np.unique(bulk.values)
    column = replace(
        _standardised(name, summary, bulk, _bend_for(bulk.values) if len(distinct) > 2 else None),
        has_gaps=has_gaps or bulk.has_strays,
        is_code=not is_measured and _are_codes(distinct, len(values)),
        edges=_edges(bulk.values, distinct) if len(distinct) > 2 else None,
    )
    return replace(column, limits=_limits(column, float(distinct[0]), float(distinct[-1])))


def fit_target(name: str, summary: Summary, has_gaps: bool) -> Numbers:
    """A rare, huge label may be what matters most, so only what is plainly a marker, such as -999, is dropped."""
    values = summary.sorted_values()
    bulk = _bulk_of(values)
    if not all(_is_marker(stray, bulk.values) for stray in strays_in(summary)):
        bulk = Bulk(values)
    return replace(_standardised(name, summary, bulk, bend=None), has_gaps=has_gaps)


def strays_in(summary: Summary) -> list[float]:
    values = summary.sorted_values()
    bulk = _bulk_of(values).values
    return np.unique(values[(values < bulk[0]) | (values > bulk[-1])]).tolist()


def _are_codes(distinct: np.ndarray, n_rows: int) -> bool:
    """Two values; or a few whole ones that repeat, as years do; or some more that count up from 0 or 1, as weeks do."""
    most = 2 * _FEW_CODES if distinct[0] in (0, 1) else min(_FEW_CODES, n_rows / 3)
    return len(distinct) <= 2 or bool(len(distinct) <= most and not (distinct % 1).any())


def _standardised(name: str, summary: Summary, bulk: Bulk, bend: list[float] | None) -> Numbers:
    mean, std = summary.mean, summary.std
    if bend is not None or bulk.has_strays:
        values = Numbers(name, 0, 1, bend=bend).scaled(bulk.values)
        mean, std = float(values.mean()), float(values.std())
    mean, std = _rounded(mean, std), _rounded(std, std) or 1.0
    return Numbers(name, mean, std, bend=bend, stray_below=bulk.stray_below, stray_above=bulk.stray_above)


def _rounded(value: float, spread: float) -> float:
    """The last bits of a sum depend on the processor, and a resumed run must find the same values."""
    return round(value, 9 - math.floor(math.log10(spread or 1)))


def _bulk_of(values: np.ndarray) -> Bulk:
    """Strays are a few different values, however often repeated, beyond a gap that no tail explains."""
    distinct = np.unique(values)
    if len(distinct) < 5:
        return Bulk(values)
    n_below, n_above = _strays_at_start(distinct), _strays_at_start(-distinct[::-1])
    if not n_below and distinct[0] <= -9 and _is_marker(distinct[0], distinct[1:]) and distinct[1] >= 0:
        n_below = int(values[1] == values[0] or _is_all_nines(values[0]))
    low, high = distinct[n_below], distinct[-1 - n_above]
    bulk = values[(low <= values) & (values <= high)]
    if not (n_below or n_above) or len(bulk) < len(values) / 3:
        return Bulk(values)
    below, above = distinct[n_below - 1], distinct[-n_above]
    if bend := _bend_for(bulk):  # a long tail has gaps of its own
        start, end, before, after = Numbers("", 0, 1, bend=bend).scaled(np.array([low, high, below, above]))
        n_below *= start - before > (end - start) / 2 or _is_marker(below, bulk)
        n_above *= after - end > (end - start) / 2 or _is_marker(above, bulk)
    stray_below, stray_above = float(low + below) / 2 if n_below else None, float(high + above) / 2 if n_above else None
    return Bulk(values[(distinct[n_below] <= values) & (values <= distinct[-1 - n_above])], stray_below, stray_above)


def _strays_at_start(distinct: np.ndarray) -> int:
    most = max(min(len(distinct) // 8, max(3, len(distinct) // 100)), 1)
    gaps, ranges = np.diff(distinct[: most + 1]), distinct[-1 - most] - distinct[1 : most + 1]
    # Among few values, a wide gap can be chance.
    wide = np.flatnonzero(gaps > (_STRAY_GAP + 40 / len(distinct)) * ranges)
    return int(wide[-1]) + 1 if len(wide) else 0


def _is_marker(value: float, others: np.ndarray) -> bool:
    return _is_all_nines(value) or bool(value % 1 == 0 and value < 0 <= others.min())


def _is_all_nines(value: float) -> bool:
    return bool(re.fullmatch(r"-?99+(\.9+)?", f"{value:.7g}"))


def _bend_for(values: np.ndarray) -> list[float] | None:
    """The one under which the sorted values are likeliest as normal, about either end or the median."""
    values = values[np.linspace(0, len(values) - 1, min(len(values), _BEND_ROWS)).round().astype(int)]
    if not _has_long_tail(values):
        return None
    bends = []
    for centre in (values[0], values[len(values) // 2], values[-1]):
        distances = np.sort(np.abs(values[values != centre] - centre))
        bends += [[float(centre), float(distances[int(share * len(distances))])] for share in _WIDTHS]
    centres, widths = np.array(bends).T
    offsets = (values - centres[:, None]) / widths[:, None]
    costs = np.log(np.arcsinh(offsets).std(1) * widths) + np.log(np.hypot(1, offsets)).mean(1)
    best = int(costs.round(9).argmin())
    return bends[best] if costs[best] < np.log(values.std()) - _WORTH_BENDING - 3 / len(values) else None


def _has_long_tail(values: np.ndarray) -> bool:
    """A column that is only lopsided, as about a set point, keeps its scale: a bend would magnify a slight drift."""
    squares = np.sort(np.square(values - values.mean()))
    return bool(squares[-math.ceil(_TAIL_ROWS * len(values)) :].sum() > _TAIL_VARIANCE * squares.sum())


def _limits(column: Numbers, lowest: float, highest: float) -> list[float]:
    """Half the training range beyond each end, on the model's scale; in the user's, at most three times that range."""
    spread = highest - lowest
    limits = np.array([lowest - spread / 2, highest + spread / 2])
    if column.bend is not None:
        centre, width = column.bend
        low, high = np.arcsinh((np.array([lowest, highest]) - centre) / width)
        limits = centre + width * np.sinh([low - (high - low) / 2, high + (high - low) / 2])
    return [_rounded(limit, spread) for limit in limits.clip(lowest - 3 * spread, highest + 3 * spread).tolist()]


def _edges(values: np.ndarray, distinct: np.ndarray) -> list[float]:
    n_bins = min(max(len(values) // _ROWS_IN_A_BIN, 2), _MOST_BINS)
    if len(distinct) <= n_bins + 1:
        return distinct.tolist()
    return np.unique(values[np.linspace(0, len(values) - 1, n_bins + 1).round().astype(int)]).tolist()
