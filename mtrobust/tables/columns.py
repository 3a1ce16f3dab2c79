"""How one column turns into a number for the model, and back."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtrobust.tables.cells import as_labels
from mtrobust.tables.chunk import Chunk, fold
from mtrobust.tables.dates import Part, part_of
from mtrobust.tables.findings import Findings
from mtrobust.tables.jobs import DateOrder

__all__ = ["Categories", "Column", "DatePart", "LabelType", "Numbers", "column_from_json", "column_to_json"]

LabelType = Literal["text", "integer", "real", "truth"]

_LARGEST_CODE = 1e18  # so that a model with no limits still gives finite outputs


@dataclass(frozen=True)
class Numbers:
    """A value v becomes (v − mean) / std. With a bend (c, w), asinh((v − c) / w) takes the place of v.

    That is linear within about w of c and a logarithm beyond, so a long tail cannot squeeze the other rows together.
    """

    name: str
    mean: float
    std: float
    has_gaps: bool = False  # in the training rows, where a stray value or a word counts as one
    bend: list[float] | None = None
    limits: list[float] | None = None  # a value beyond them is held there
    stray_below: float | None = None  # only on a side where the training rows had stray values
    stray_above: float | None = None
    is_code: bool = False  # or a count: it cannot move by a little
    edges: list[float] | None = None  # of bins that hold equal shares of the training rows

    def encode(self, chunk: Chunk, findings: Findings) -> np.ndarray:
        """NaN where missing."""
        values, is_bad = chunk.measurements(self.name)
        findings.add(chunk, self.name, is_bad, "that are no numbers", "read as missing")
        values = self._without_strays(values, chunk, findings)
        if self.limits is not None:
            is_far = (values < self.limits[0]) | (values > self.limits[1])
            outcome = "held at a limit. Predictions for these rows are not to be trusted"
            findings.add(chunk, self.name, is_far, "far outside the training range", outcome)
        return self.scaled(values)

    def encode_target(self, chunk: Chunk, findings: Findings) -> np.ndarray:
        return self.scaled(self._without_strays(chunk.numbers(self.name), chunk, findings))

    def scaled(self, values: np.ndarray) -> np.ndarray:
        if self.limits is not None:
            values = values.clip(self.limits[0], self.limits[1])
        if self.bend is not None:
            centre, width = self.bend
            values = np.arcsinh((values - centre) / width)
        return ((values - self.mean) / self.std).clip(-_LARGEST_CODE, _LARGEST_CODE)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(np.float64) * self.std + self.mean

    def _without_strays(self, values: np.ndarray, chunk: Chunk, findings: Findings) -> np.ndarray:
        if self.stray_below is None and self.stray_above is None:
            return values
        is_stray = values < (-np.inf if self.stray_below is None else self.stray_below)
        is_stray |= values > (np.inf if self.stray_above is None else self.stray_above)
        findings.add(chunk, self.name, is_stray, "far from all the others", "read as missing")
        return np.where(is_stray, np.nan, values)


@dataclass(frozen=True, kw_only=True)
class DatePart(Numbers):
    """A later date is held at the last of training, without a word: it is what a model is for."""

    part: Part
    order: DateOrder | None = None  # of the training files, if they wrote the year last
    is_first_part: bool = False  # which speaks for the column

    def encode(self, chunk: Chunk, findings: Findings) -> np.ndarray:
        seconds, is_bad = chunk.seconds(self.name, self.order)
        if is_bad.all():
            raise chunk.bad_cell(self.name, 0, "is not a date")
        if self.is_first_part:
            findings.add(chunk, self.name, is_bad, "that are no dates", "read as missing")
        return self.scaled(part_of(seconds, self.part))


@dataclass(frozen=True)
class Categories:
    name: str
    labels: list[str] = field(hash=False)
    label_type: LabelType = "text"
    is_partial: bool = False  # only the commonest of many

    UNSEEN = -1

    def encode(self, chunk: Chunk, findings: Findings) -> np.ndarray:
        """Each cell's place in `labels`, UNSEEN, or NaN where missing."""
        codes = self._encode(chunk, findings)
        if not self.is_partial:
            findings.add(chunk, self.name, codes == self.UNSEEN, "unseen in training", "read as missing")
        return codes

    def encode_target(self, chunk: Chunk, findings: Findings) -> np.ndarray:
        codes = self._encode(chunk, findings)
        what = "of a class that no training row has"
        findings.add(chunk, self.name, codes == self.UNSEEN, what, "each counts as an error")
        return codes

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        return self._typed_labels[outputs.argmax(1)]

    def _encode(self, chunk: Chunk, findings: Findings) -> np.ndarray:
        """Each different cell is looked at once."""
        cells = pc.dictionary_encode(chunk.column(self.name))
        labels, rows = as_labels(cells.dictionary, chunk.reading.missing), cells.indices
        rows = rows.fill_null(len(labels)).to_numpy()
        if labels.null_count:
            is_marked = pc.and_not(as_labels(cells.dictionary, ()).is_valid(), labels.is_valid())
            is_marked = np.append(is_marked.to_numpy(zero_copy_only=False), False)[rows]
            outcome = "read as missing. If that is a label, give --missing without it"
            findings.add(chunk, self.name, is_marked, "that mark a gap", outcome)
        if self.is_partial:  # too many to fold one by one
            codes = pc.index_in(pc.utf8_lower(labels), pc.utf8_lower(pa.array(self.labels))).fill_null(self.UNSEEN)
        else:
            texts = labels.fill_null("").to_pylist()
            codes = [self._codes.get(text, self._codes.get(fold(text), self.UNSEEN)) for text in texts]
        return np.append(np.where(labels.is_null().to_numpy(zero_copy_only=False), np.nan, codes), np.nan)[rows]

    @cached_property
    def _codes(self) -> dict[str, int]:
        folded = [fold(label) for label in self.labels]
        is_foldable = len(set(folded)) == len(folded)
        return {key: code for keys in (folded if is_foldable else [], self.labels) for code, key in enumerate(keys)}

    @cached_property
    def _typed_labels(self) -> np.ndarray:
        if self.label_type == "truth":
            return np.array([fold(label) == "true" for label in self.labels])
        if self.label_type == "text":
            return np.array(self.labels, dtype=object)
        return np.array([(int if self.label_type == "integer" else float)(label) for label in self.labels])


Column = Numbers | Categories


def column_to_json(column: Column) -> dict[str, Any]:
    """Without the fields that are at their defaults, so that a run of an earlier format finds its own record."""
    return {
        about.name: getattr(column, about.name)
        for about in fields(column)
        if about.default is MISSING or about.name == "has_gaps" or getattr(column, about.name) != about.default
    }


def column_from_json(record: Mapping[str, Any]) -> Any:
    return (Categories if "labels" in record else DatePart if "part" in record else Numbers)(**record)
