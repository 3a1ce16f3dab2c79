"""One pass over the training rows that decides what each column is."""

import math
from collections import Counter
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from mtrobust.errors import InputError
from mtrobust.tables.cells import as_labels, guess_kind
from mtrobust.tables.chunk import Chunk, fold
from mtrobust.tables.columns import Categories, Column, Numbers

__all__ = ["LetterCase", "Survey", "Unusable"]

LetterCase = Literal["auto", "ignore", "keep"]

MAX_CATEGORIES = 256  # of an input whose kind is guessed
MAX_CLASSES = 10_000  # of a target, or of an input that is declared categorical


class Unusable(Exception):
    """A column has nothing to learn from. The message completes "the column ..."."""


class Survey:
    """Running statistics of one column. `kind` is None until its cells show it."""

    def __init__(self, name: str, kind: Literal["number", "date", "text"] | None) -> None:
        self.name, self.kind, self.is_declared = name, kind, kind is not None
        self.rows = self.count = 0
        self.mean = self.squares = 0.0
        self.lowest, self.highest = np.inf, -np.inf
        self.labels: Counter[str] = Counter()
        self.label_limit = MAX_CLASSES if self.is_declared else MAX_CATEGORIES

    def add(self, chunk: Chunk) -> None:
        self.rows += len(chunk)
        self.kind = self.kind or guess_kind(chunk.column(self.name), self.name)
        if self.kind == "number":
            advice = "" if self.is_declared else "; correct it, or give the column to --categorical or --ignore"
            values = chunk.numbers(self.name, advice)
            self._add_numbers(values[~np.isnan(values)])
        elif self.kind == "text" and len(self.labels) <= 4 * self.label_limit:  # room for spellings that will merge
            counts = pc.value_counts(as_labels(chunk.column(self.name)).drop_null())
            self.labels.update(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))

    def result(self, letter_case: LetterCase) -> Column:
        if self.kind == "date":
            raise Unusable("holds dates; give the year, month or hour as a column of numbers to use it")
        if not self.count and not self.labels:
            raise Unusable("is empty")
        if self.kind == "number":
            if self.lowest == self.highest and (self.is_declared or self.count == self.rows):
                raise Unusable(f"is {self.lowest:g} in every row")
            std = float(np.sqrt(self.squares / self.count)) if self.lowest < self.highest else 1.0
            # Rounded, as the last bits of a sum depend on the processor, and a resumed run must find the same values.
            digits = 9 - math.floor(math.log10(std or 1))
            return Numbers(
                self.name, round(self.mean, digits), round(std, digits) or 1.0, has_gaps=self.count < self.rows
            )
        spellings: dict[str, list[str]] = {}
        for label, _ in sorted(self.labels.items(), key=lambda item: (-item[1], item[0])):
            spellings.setdefault(label if letter_case == "keep" else fold(label), []).append(label)
        if len(spellings) > self.label_limit:
            raise Unusable(f"has more than {self.label_limit:,} different texts")
        if not self.is_declared and len(spellings) > max(20, self.labels.total() / 2):
            raise Unusable("looks like an ID, with another text in most rows")
        for key, found in spellings.items():
            # "Male" and "male" are one word, but short codes such as the genotypes "Aa" and "aa" may differ.
            if letter_case == "auto" and len(found) > 1 and len(key) <= 2 and key != "no":
                raise InputError(
                    f"column {self.name!r} has both {found[0]!r} and {found[1]!r}; "
                    "say whether they differ with --letter-case keep or --letter-case ignore"
                )
        if len(spellings) == 1 and (self.is_declared or self.labels.total() == self.rows):
            raise Unusable(f"is {next(iter(self.labels))!r} in every row")
        return Categories(
            self.name, sorted((found[0] for found in spellings.values()), key=lambda text: (fold(text), text))
        )

    def _add_numbers(self, values: np.ndarray) -> None:
        """Chan's update, which keeps its digits when the mean dwarfs the spread."""
        if not len(values):
            return
        mean, count = float(values.mean()), self.count + len(values)
        self.squares += (
            float(np.square(values - mean).sum()) + (mean - self.mean) ** 2 * self.count * len(values) / count
        )
        self.mean += (mean - self.mean) * (len(values) / count)
        self.count = count
        self.lowest, self.highest = min(self.lowest, values.min()), max(self.highest, values.max())
