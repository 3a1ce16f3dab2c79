"""From a table's columns to the model's inputs and targets, and from its outputs to the user's units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from mtrobust.console import say
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError
from mtrobust.records import read_description
from mtrobust.tables.chunk import Reading, fold
from mtrobust.tables.classes import open_classification
from mtrobust.tables.columns import Categories, Column, DatePart, Numbers, column_from_json, column_to_json
from mtrobust.tables.jobs import USUAL_MISSING, DateOrder, LetterCase
from mtrobust.tables.surveying import Roles, survey_tables

__all__ = ["Encoder", "as_texts"]

_GROUPS = ("numbers", "categories", "targets")


@dataclass
class Encoder:
    """Features are the numbers and the parts of dates, scaled; then a flag for each that had gaps; then the categories.

    A missing number becomes 0, the training mean. A category is one-hot, and all zeros if missing or unseen.
    """

    numbers: list[Numbers]
    categories: list[Categories]
    targets: list[Column]
    regression_loss: str = "squared"
    missing: Sequence[str] = USUAL_MISSING
    optional: Sequence[str] = ()  # inputs that a table may lack, as one in training did
    left_out: Sequence[str] = field(default=(), compare=False)  # as having nothing to learn from. It is not stored.
    is_standard_only: bool = False  # stored in formats 1 to 4, which knew only means and standard deviations

    @classmethod
    def fit(
        cls,
        data: Any,
        *,
        regression: Sequence[str] = (),
        classification: Sequence[str] = (),
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        numeric: Sequence[str] = (),
        letter_case: LetterCase = "auto",
        regression_loss: str = "squared",
        missing: Sequence[str | float] = USUAL_MISSING,
        encoding: str = "utf-8",
        date_order: DateOrder | None = None,
        report: Callable[[str], None] = say,
    ) -> Self:
        """Every column that is neither a target nor ignored is an input, unless it has nothing to learn from."""
        roles = Roles(*map(as_texts, (regression, classification, ignore, categorical, numeric)))
        found = survey_tables(data, roles, Reading(as_texts(missing), encoding, date_order), letter_case, report)
        return cls(
            numbers=[column for column in found.inputs if isinstance(column, Numbers)],
            categories=[column for column in found.inputs if isinstance(column, Categories)],
            targets=found.targets,
            regression_loss=regression_loss,
            missing=as_texts(missing),
            optional=tuple(found.optional),
            left_out=found.left_out,
        )

    @classmethod
    def of_run(cls, folder: str | PathLike[str]) -> Self:
        """The one that a run, finished or not, was started with."""
        if "table" not in (description := read_description(Path(folder))):
            raise InputError(f"{folder} holds no run on a table")
        return cls.from_json(description["table"])

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        numbers, categories, targets = (list(map(column_from_json, record[group])) for group in _GROUPS)
        missing, optional = tuple(record.get("missing", USUAL_MISSING)), tuple(record.get("optional", ()))
        is_standard_only = "missing" not in record
        return cls(numbers, categories, targets, record["regression_loss"], missing, optional, (), is_standard_only)

    def to_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {group: list(map(column_to_json, getattr(self, group))) for group in _GROUPS}
        record["regression_loss"] = self.regression_loss
        return record if self.is_standard_only else record | {"missing": self.missing, "optional": self.optional}

    def stands_in_for(self, new: Encoder) -> bool:
        """Whether this stored encoder reads the columns that `new` was asked to, and knows all of its classes."""
        own, asked = ({fold(column.name): column for column in encoder.inputs} for encoder in (self, new))
        return (
            (self.regression_loss, self.missing) == (new.regression_loss, new.missing)
            and [(c.name, type(c)) for c in self.targets] == [(c.name, type(c)) for c in new.targets]
            and all(_labels(wanted) <= _labels(known) for known, wanted in zip(self.targets, new.targets, strict=True))
            and own.keys() <= {*asked, *map(fold, new.left_out)}
            and all(self._would_read(column, own.get(name), new) for name, column in asked.items())
        )

    def become(self, stored: Encoder) -> None:
        """In place, so that every table that shares this encoder follows."""
        vars(self).clear()
        vars(self).update(vars(stored))

    @property
    def inputs(self) -> list[Column]:
        return [*self.numbers, *self.categories]

    @property
    def n_features(self) -> int:
        return self._category_starts[-1]

    @property
    def feature_names(self) -> list[str]:
        flags = [f"{self.numbers[place].name} is missing" for place in self._gapped]
        labels = [f"{column.name}={label}" for column in self.categories for label in column.labels]
        return [*(column.name for column in self.numbers), *flags, *labels]

    @property
    def fixed(self) -> Tensor | None:
        """The features that a shift leaves alone: a code, a category or a flag cannot move by a little."""
        fixed = torch.ones(self.n_features, dtype=torch.bool)
        fixed[: len(self.numbers)] = torch.tensor([column.is_code for column in self.numbers], dtype=torch.bool)
        return fixed if fixed.any() else None

    @property
    def can_shift(self) -> bool:
        return not all(column.is_code for column in self.numbers)

    @property
    def n_outputs(self) -> int:
        return sum(task.width for task in self.tasks)

    @cached_property
    def tasks(self) -> list[Task]:
        return [
            Task.regression(column.name, loss=self.regression_loss, unit=column.std)
            if isinstance(column, Numbers)
            else open_classification(column.name, len(column.labels))
            for column in self.targets
        ]

    def features(self, codes: Tensor) -> Tensor:
        """[rows, n_features] from [rows, inputs], as the columns encode them."""
        numbers, labels = codes[:, : len(self.numbers)], codes[:, len(self.numbers) :]
        features = codes.new_zeros(len(codes), self.n_features)
        features[:, : len(self.numbers)] = numbers.nan_to_num()
        if self._gapped:
            features[:, len(self.numbers) : self._category_starts[0]] = numbers[:, self._gapped].isnan()
        if self.categories:
            places = labels.nan_to_num().clamp(min=0).long() + torch.tensor(self._category_starts[:-1])
            features.scatter_(1, places, (labels >= 0).to(codes.dtype))
        return features

    def split(self, output: Any) -> list[Tensor]:
        """Each task's outputs [rows, width], on the host."""
        return [part.cpu().reshape(len(part), -1) for part in TaskCriterion(self.tasks).split_output(output)]

    def _would_read(self, asked: Column, own: Column | None, new: Encoder) -> bool:
        """Formats 1 to 4 left out some kinds of column, and took a number with many words for a category."""
        if own is None:
            was_left_out = isinstance(asked, DatePart) or getattr(asked, "is_partial", False)
            return self.is_standard_only and (was_left_out or asked.name in new.optional)
        if self.is_standard_only and not isinstance(asked, Categories):
            return not isinstance(own, Categories) or asked.has_gaps
        return type(own) is type(asked)

    @cached_property
    def _gapped(self) -> list[int]:
        return [index for index, column in enumerate(self.numbers) if column.has_gaps]

    @cached_property
    def _category_starts(self) -> list[int]:
        """And the end of the last."""
        widths = (len(column.labels) for column in self.categories)
        return list(accumulate(widths, initial=len(self.numbers) + len(self._gapped)))


def as_texts(values: Any) -> tuple[str, ...]:
    """A data frame's columns may be named by numbers, and one name needs no list."""
    return tuple(map(str, [values] if isinstance(values, str | int | float) else values))


def _labels(column: Column) -> set[str]:
    return set(map(fold, column.labels)) if isinstance(column, Categories) else set()
