"""One pass over a column of the training rows, which decides how it is encoded."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtrobust.errors import InputError
from mtrobust.tables.cells import as_labels, is_text
from mtrobust.tables.chunk import Chunk, fold
from mtrobust.tables.columns import Categories, Column, DatePart, LabelType, Numbers
from mtrobust.tables.dates import PARTS, as_seconds, has_either_order, orders_shown, part_of
from mtrobust.tables.jobs import DateOrder, LetterCase
from mtrobust.tables.kinds import Kind, guess_kind
from mtrobust.tables.scaling import Sample, Summary, fit_input, fit_target
from mtrobust.tables.spellings import merged_spellings, require_clear_case

__all__ = ["Survey", "Unusable"]

MAX_CATEGORIES = 256  # of an input whose kind is guessed: the commonest
MAX_CLASSES = 10_000  # of a target, or of an input that is declared categorical
_MOST_SPELLINGS = 4 * MAX_CLASSES  # that are counted, with room for those that will merge

_LABEL_TYPES: dict[LabelType, str] = {"truth": "(?i)true|false", "integer": r"0|-?[1-9]\d{0,17}"}


class Unusable(Exception):
    """A column has nothing to learn from. The message completes "the column ..."."""


class Survey:
    """`kind` is None until the cells show it. Numbers and dates are sampled, so memory does not grow with the rows."""

    def __init__(self, name: str, kind: Kind | None, sample_size: int, is_target: bool = False) -> None:
        self.name, self.kind, self.is_declared, self.is_target = name, kind, kind is not None, is_target
        self.numbers = Summary(Sample(sample_size))
        self._dates = Sample(sample_size)  # as text, since the last row may tell whether the day comes first
        self._orders: set[DateOrder] = set()
        self._needs_order = False
        self._labels: Counter[str] = Counter()
        self._types: set[pa.DataType] = set()  # of the files whose columns have one
        self._n_labels = 0

    def add(self, chunk: Chunk) -> None:
        self.kind = self.kind or guess_kind(chunk, self.name)
        if self.kind == "number":
            values = chunk.numbers(self.name) if self.is_target else chunk.measurements(self.name).values
            self.numbers.add(values[~np.isnan(values)])
        elif self.kind == "date":
            self._add_dates(chunk.labels(self.name).drop_null(), chunk.reading.date_order)
        elif self.kind == "text":
            self._add_labels(chunk)

    def columns(self, n_rows: int, letter_case: LetterCase) -> list[Column]:
        """One, or one for each part of a date."""
        n_cells = self.numbers.sample.count + self._dates.count + self._n_labels
        if not n_cells:
            raise Unusable("is empty")
        if n_cells == 1 < n_rows and not self.is_declared:
            raise Unusable("has a value in only one row")
        if self.kind == "date":
            return [*self._date_parts(has_gaps=n_cells < n_rows)]
        if self.kind == "text":
            return [self._categories(letter_case, has_gaps=n_cells < n_rows)]
        return [self._scaled_numbers(has_gaps=n_cells < n_rows)]

    def _add_dates(self, text: pa.Array, given_order: DateOrder | None) -> None:
        self._dates.add(text.to_numpy(zero_copy_only=False))
        if has_either_order(text):
            self._needs_order = True
            self._orders |= {given_order} if given_order else orders_shown(text)

    def _add_labels(self, chunk: Chunk) -> None:
        cells = chunk.column(self.name).drop_null()
        if chunk.is_typed and len(cells):
            self._types.add(cells.type)
        if len(self._labels) > _MOST_SPELLINGS:
            return
        counts = pc.value_counts(cells)
        labels = as_labels(counts.field("values"), chunk.reading.missing).to_pylist()
        for label, count in zip(labels, counts.field("counts").to_pylist(), strict=True):
            if label is not None:
                self._labels[label] += count
                self._n_labels += count

    def _scaled_numbers(self, has_gaps: bool) -> Numbers:
        if self.numbers.lowest == self.numbers.highest and (self.is_target or not has_gaps):
            raise Unusable(f"is {self.numbers.lowest:g} in every row")
        if self.is_target:
            return fit_target(self.name, self.numbers, has_gaps)
        return fit_input(self.name, self.numbers, has_gaps, is_measured=self.is_declared)

    def _date_parts(self, has_gaps: bool) -> list[DatePart]:
        if len(self._orders) > 1:
            raise InputError(f"column {self.name!r} has dates with the day first and others with the month first")
        if self._needs_order and not self._orders:
            raise Unusable("has dates that do not show whether the day or the month is first; give --date-order")
        order = next(iter(self._orders), None)
        seconds = as_seconds(pa.array(self._dates.values, pa.string()), order)
        has_gaps, seconds = has_gaps or bool(np.isnan(seconds).any()), seconds[~np.isnan(seconds)]
        parts: list[DatePart] = []
        for part, least_days in PARTS.items():
            values, summary = part_of(seconds, part), Summary(Sample(len(seconds)))
            summary.add(values)
            if summary.lowest < summary.highest and np.ptp(part_of(seconds, "date")) >= least_days:
                scale = fit_input(self.name, summary, has_gaps and not parts, is_measured=False)
                if scale.edges is not None:
                    scale = replace(scale, limits=[scale.edges[0], scale.edges[-1]])
                scale = replace(scale, is_code=True)
                parts.append(DatePart(**vars(scale), part=part, order=order, is_first_part=not parts))
        if not parts:
            raise Unusable("has no two different dates")
        return parts

    def _categories(self, letter_case: LetterCase, has_gaps: bool) -> Categories:
        spellings = merged_spellings(self._labels, letter_case)
        if self.is_declared and len(spellings) > MAX_CLASSES:
            raise Unusable(f"has more than {MAX_CLASSES:,} different texts")
        if not self.is_declared and len(spellings) > max(20, self._n_labels / 2):
            raise Unusable("looks like an ID, with another text in most rows")
        is_partial = not self.is_declared and len(spellings) > MAX_CATEGORIES
        if is_partial:
            spellings = dict(list(spellings.items())[:MAX_CATEGORIES])
            if sum(self._labels[found[0]] for found in spellings.values()) < self._n_labels / 5:
                raise Unusable(f"has more than {MAX_CATEGORIES} different texts, and none is common")
        else:
            require_clear_case(self.name, spellings, letter_case)
        if len(spellings) == 1 and (self.is_declared or not has_gaps):
            raise Unusable(f"is {next(iter(self._labels))!r} in every row")
        labels = sorted((found[0] for found in spellings.values()), key=lambda text: (fold(text), text))
        return Categories(self.name, labels, self._label_type(labels) if self.is_target else "text", is_partial)

    def _label_type(self, labels: list[str]) -> LabelType:
        """The column's own, or in a text file that of the cells. 007 stays text."""
        if any(is_text(pa.nulls(0, own)) for own in self._types):
            return "text"
        if self._types and all(map(pa.types.is_floating, self._types)):
            return "real"
        for label_type, pattern in _LABEL_TYPES.items():
            if all(re.fullmatch(pattern, label) for label in labels):
                return label_type
        # 1.10 beside 1.1 is a version.
        are_real = all(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", label) for label in labels)
        return "real" if are_real and len(set(map(float, labels))) == len(labels) else "text"
