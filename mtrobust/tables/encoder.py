"""From a table's columns to the model's inputs and targets, and from its outputs to the user's units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mtrobust.console import say
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError
from mtrobust.tables.chunk import Chunk, fold
from mtrobust.tables.columns import Categories, Column, Numbers
from mtrobust.tables.files import read_chunks
from mtrobust.tables.survey import LetterCase, Survey, Unusable

__all__ = ["Encoder"]


@dataclass(frozen=True)
class Encoder:
    """Features are the numbers, standardised; then a flag for each that had gaps; then the categories, one-hot.

    A missing number becomes the training mean. A missing or unseen category is all zeros.
    """

    numbers: list[Numbers]
    categories: list[Categories]
    targets: list[Column]
    regression_loss: str = "squared"

    @classmethod
    def fit(
        cls,
        data: Any,
        *,
        regression: Sequence[str] = (),
        classification: Sequence[str] = (),
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        letter_case: LetterCase = "auto",
        regression_loss: str = "squared",
        report: Callable[[str], None] = say,
    ) -> Self:
        """Every column that is neither a target nor ignored is an input, unless it has nothing to learn from."""
        if not regression and not classification:
            raise InputError("name at least one target column with --regression or --classification")
        named = [*regression, *classification, *ignore, *categorical]
        targets = [*(Survey(name, "number") for name in regression), *(Survey(name, "text") for name in classification)]
        inputs: list[Survey] | None = None
        for chunk in read_chunks(data, named):
            if inputs is None:
                inputs = [*(Survey(name, "text") for name in categorical), *_other_columns(chunk, named, report)]
                # In order of name, so that the order of a file's columns cannot change the model.
                inputs.sort(key=lambda survey: (fold(survey.name), survey.name))
            for survey in (*targets, *inputs):
                survey.add(chunk)

        columns: dict[Survey, Column] = {}
        for survey in (*targets, *(inputs or ())):
            try:
                columns[survey] = survey.result(letter_case)
            except Unusable as reason:
                if survey in targets:
                    raise InputError(f"target column {survey.name!r} {reason}") from None
                report(f"column {survey.name!r} is left out: it {reason}")
        target_columns = [columns.pop(survey) for survey in targets]
        if not columns:
            raise InputError("no input column is left besides the targets")
        numbers = [column for column in columns.values() if isinstance(column, Numbers)]
        return cls(
            numbers,
            [column for column in columns.values() if isinstance(column, Categories)],
            target_columns,
            regression_loss,
        )

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        def column(fields: Mapping[str, Any]) -> Any:
            return (Categories if "labels" in fields else Numbers)(**fields)

        numbers, categories, targets = (
            list(map(column, record[group])) for group in ("numbers", "categories", "targets")
        )
        return cls(numbers, categories, targets, record["regression_loss"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def inputs(self) -> list[Column]:
        return [*self.numbers, *self.categories]

    @property
    def n_features(self) -> int:
        return len(self.numbers) + len(self._gapped) + sum(len(column.labels) for column in self.categories)

    @property
    def fixed(self) -> Tensor | None:
        """The features that a shift leaves alone: a category or a flag cannot move by a little."""
        return torch.arange(self.n_features) >= len(self.numbers) if self.n_features > len(self.numbers) else None

    @property
    def n_outputs(self) -> int:
        return sum(task.width for task in self.tasks)

    @cached_property
    def tasks(self) -> list[Task]:
        return [
            Task.regression(column.name, loss=self.regression_loss, unit=column.std)
            if isinstance(column, Numbers)
            else Task.classification(column.name, len(column.labels))
            for column in self.targets
        ]

    def features(self, codes: Tensor) -> Tensor:
        """[rows, n_features] from [rows, inputs], as the columns encode them."""
        numbers = codes[:, : len(self.numbers)]
        parts = [numbers.nan_to_num(), numbers[:, self._gapped].isnan()] if self._gapped else [numbers.nan_to_num()]
        for index, column in enumerate(self.categories, start=len(self.numbers)):
            parts.append(codes[:, index, None] == torch.arange(len(column.labels)))
        return torch.cat(parts, dim=1)

    def decode(self, output: Any) -> dict[str, np.ndarray]:
        parts = (part.cpu().reshape(len(part), -1).numpy() for part in TaskCriterion(self.tasks).split_output(output))
        return {column.name: column.decode(part) for column, part in zip(self.targets, parts, strict=True)}

    @cached_property
    def _gapped(self) -> list[int]:
        return [index for index, column in enumerate(self.numbers) if column.has_gaps]


def _other_columns(chunk: Chunk, named: Sequence[str], report: Callable[[str], None]) -> list[Survey]:
    taken: set[int] = set()
    for name in named:
        if (index := chunk.index(name)) in taken:
            raise InputError(f"column {name!r} is named twice among the targets, --ignore and --categorical")
        taken.add(index)
    surveys = []
    for index, name in enumerate(chunk.names):
        # Data frames save their row index under no name, or under one of these.
        if not name or name == "Unnamed: 0" or name.startswith("__index_level_"):
            if index not in taken and chunk.cells.column(index).null_count < len(chunk):
                report(f"column {index + 1} is left out: it has no name")
        elif index not in taken:
            surveys.append(Survey(name, None))
    return surveys
