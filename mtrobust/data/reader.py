"""From a user's rows to the model's input and each task's target."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from mtrobust.core.batch import map_tensors, tensors_in
from mtrobust.core.criteria import ABSENT, TaskCriterion
from mtrobust.core.objectives import MISSING_CLASS
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError

__all__ = ["LABEL_NAMES", "Collate", "Layout", "Reader"]

Collate = Callable[[list[Any]], Any]
LABEL_NAMES = ("labels", "label")  # as Hugging Face calls the target


@dataclass
class Layout:
    """What the model and the tasks take from any data set."""

    forward: InitVar[Callable[..., Any]]  # the model's
    criterion: TaskCriterion
    dtype: torch.dtype
    inputs: Sequence[str] | None = None  # None is "x", or else the entries that the model takes
    perturb: str | None = None
    # The tasks of the user's own that no training set has an entry for.
    targetless: set[str] = field(default_factory=set)

    def __post_init__(self, forward: Callable[..., Any]) -> None:
        self.inputs = [self.inputs] if isinstance(self.inputs, str) else self.inputs
        is_traced = isinstance(forward, torch.ScriptMethod)  # and so has no signature
        parameters = [] if is_traced else list(inspect.signature(forward).parameters.values())
        self.arguments = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)

    def input_names(self, numeric: Iterable[str], is_collated: bool) -> list[str]:
        """Among the entries that hold numbers."""
        if self.inputs is not None:
            return list(self.inputs)
        others = [name for name in numeric if name not in (*self.criterion.names, *LABEL_NAMES)]
        named = [name for name in others if name in self.arguments]
        if "x" in others and not (is_collated and "x" in named):
            return ["x"]
        if (self.takes_any_keyword and named) or (is_collated and not named):
            named = others
        return sorted(named) or ["x"]  # ranks that pool rows need one order

    def joined(self, entries: dict[str, Any]) -> Any:
        """One tensor, or a dict of the model's keyword arguments."""
        if len(entries) == 1:
            ((name, value),) = entries.items()
            return entries if name == self.perturb or name in self.arguments[1:] else value
        if self.perturb is not None or self.inputs is None or all(name in self.arguments for name in entries):
            return entries
        return torch.cat([column.reshape(len(column), -1).to(self.dtype) for column in entries.values()], dim=1)

    def takes_ids(self, names: Sequence[str]) -> bool:
        """Whether whole numbers in these inputs stay whole, as token ids must, and are not features."""
        if self.inputs is None:
            return self.perturb is not None or list(names) != ["x"]
        return self.perturb is not None or (len(names) > 1 and all(name in self.arguments for name in names))


@dataclass
class Reader:
    """For one data set. One that has a `name` labels only the tasks that it has entries for."""

    layout: Layout
    name: str | None = None
    collate: Collate | None = None
    seen: set[str] = field(default_factory=set)  # the tasks that it has had an entry for
    _row_shapes: list[torch.Size] | None = None

    @property
    def title(self) -> str:
        return "the data" if self.name is None else f"data set {self.name!r}"

    def read_rows(self, rows: list[Any]) -> tuple[Any, Any]:
        if self.collate is None:
            return self.read(self._stacked(rows))
        if getattr(self.collate, "__module__", "").startswith("transformers.") and isinstance(rows[0], Mapping):
            kept = self._names_for_hugging_face(rows[0])
            rows = [{name: row[name] for name in kept} for row in rows]
        x, y = self.read(self.collate(rows))
        if any(tensor.shape[:1] != (len(rows),) for tensor in tensors_in(x)):
            found = [tuple(tensor.shape) for tensor in tensors_in(x)]
            raise InputError(f"collate must return tensors with a row for each of the {len(rows)} given, found {found}")
        return x, y

    def read(self, collated: Any) -> tuple[Any, Any]:
        """The input, and each task's target. Floats have the model's type, and class labels are checked."""
        x, y = self._split(collated)
        dtype, criterion = self.layout.dtype, self.layout.criterion
        x = map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, x)
        if self.collate is None:
            shapes = [tensor.shape[1:] for tensor in tensors_in(x)]
            self._row_shapes = self._row_shapes or shapes
            if shapes != self._row_shapes:
                raise self._uneven(f"{self._row_shapes} and {shapes}")
        if criterion.takes_columns and isinstance(y, Tensor) and y.shape[1:] == (criterion.n_tasks,):
            return x, y.to(dtype)
        pairs = zip(criterion.tasks, criterion.split_targets(y), strict=True)
        targets = [self._checked(task, target) for task, target in pairs]
        if criterion.takes_columns and all(isinstance(target, Tensor) and target[0].numel() == 1 for target in targets):
            return x, torch.stack([target.flatten() for target in targets], dim=1)
        return x, targets

    def target_columns(self, names: Iterable[str]) -> dict[str, str]:
        """The entry of each task that has one. "labels" is that of the set's own task, or of the only one left."""
        names, tasks = list(names), self.layout.criterion.names
        columns = {task: task for task in tasks if task in names}
        lacking = [task for task in tasks if task not in names]
        labels = [name for name in LABEL_NAMES if name in names and name not in (*tasks, *(self.layout.inputs or ()))]
        if labels and self.name in lacking:
            columns[self.name] = labels[0]
        elif labels and len(lacking) == 1 and (self.name is None or len(tasks) == 1):
            columns[lacking[0]] = labels[0]
        return columns

    def regression_columns(self, columns: Mapping[str, str]) -> set[str]:
        """Those of `target_columns` in which −100 is a number like any other."""
        tasks = self.layout.criterion.tasks
        return {columns[task.name] for task in tasks if task.kind == "regression" and task.name in columns}

    def require_columns(self, inputs: Sequence[str], names: Sequence[str]) -> None:
        if absent := [name for name in inputs if name not in names]:
            hint = "name the input columns with `inputs=`"
            raise InputError(f"{self.title} has no column {absent[0]!r}, found {list(names)}; {hint}")
        if self.name is None:
            self._require_targets(names)

    def _names_for_hugging_face(self, row: Mapping[str, Any]) -> list[str]:
        """Its collators try to make a tensor of every entry, so its own Trainer also drops those that go unused."""
        layout, names = self.layout, _numeric_names(row)
        taken = layout.inputs or layout.arguments
        if not set(taken) & set(names):
            return names
        tokens = getattr(getattr(self.collate, "tokenizer", None), "model_input_names", ())
        used = {*taken, *tokens, *layout.criterion.names, *LABEL_NAMES, "special_tokens_mask"}
        return [name for name in names if name in used]

    def _require_targets(self, names: Sequence[str]) -> None:
        columns = self.target_columns(names)
        for task in self.layout.criterion.tasks:
            if task.kind != "custom" and task.name not in columns:
                raise InputError(f"{self.title} has no column {task.name!r}, found {list(names)}")

    def _split(self, collated: Any) -> tuple[Any, Any]:
        if isinstance(collated, Mapping):
            tensors = [name for name, value in collated.items() if tensors_in(value)]
            inputs = self.layout.input_names(tensors, is_collated=self.collate is not None)
            self.require_columns(inputs, list(collated))
            return self.layout.joined({name: collated[name] for name in inputs}), self._targets(collated)
        x, *rest = [collated] if isinstance(collated, Tensor) else collated
        y = rest[0] if len(rest) == 1 else rest or None
        if self.name in self.layout.criterion.names and isinstance(y, Tensor):
            y = {self.name: y}
        if isinstance(y, Mapping) and self.name is None:
            self._require_targets(list(y))
        if isinstance(y, Mapping) or (y is None and self.name is not None):
            return x, self._targets(y or {})
        self.seen.update(self.layout.criterion.names)
        return x, y

    def _targets(self, entries: Mapping[str, Any]) -> list[Any]:
        columns = self.target_columns(entries)
        self.seen.update(columns)

        def lacking(task: str) -> Any:
            return None if self.name is None or task in self.layout.targetless else ABSENT

        return [entries[columns[task]] if task in columns else lacking(task) for task in self.layout.criterion.names]

    def _checked(self, task: Task, target: Any) -> Any:
        if target is None or target is ABSENT:
            return target
        if not isinstance(target, Tensor):
            found = type(target[0] if isinstance(target, list | tuple) else target).__name__
            raise InputError(f"the target of task {task.name!r} must be tensors or numbers, found {found}")
        return task.objective.checked(target, self.layout.dtype)

    def _stacked(self, rows: list[Any]) -> Any:
        try:
            if not isinstance(rows[0], Mapping):
                return default_collate(rows)
            names = list(dict.fromkeys(name for row in rows for name in row))
            inputs = self.layout.input_names(_numeric_names(rows[0]), is_collated=False)
            if absent := [name for name in inputs if any(row.get(name) is None for row in rows)]:
                self.require_columns(absent, [name for name in names if name not in absent])
            columns = self.target_columns(names)
            return {
                name: _stacked_column([row.get(name) for row in rows], name in self.regression_columns(columns))
                for name in (*inputs, *columns.values())
            }
        except RuntimeError as error:
            if "equal size" not in str(error):
                raise
            raise self._uneven(str(error)) from None

    def _uneven(self, found: str) -> InputError:
        return InputError(f"the rows of {self.title} must have one shape, or `collate=` must pad them: found {found}")


def _numeric_names(row: Mapping[str, Any]) -> list[str]:
    return [name for name, value in row.items() if not _is_text(value)]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list | tuple) and bool(value) and _is_text(value[0]))


def _stacked_column(values: list[Any], is_regression: bool) -> Any:
    """None is a missing label. A list is one row's values, which `default_collate` would take for many columns."""
    values = [np.asarray(value) if isinstance(value, list) and not _is_text(value) else value for value in values]
    known = [value for value in values if value is not None]
    if not known:
        return ABSENT
    column = default_collate(known)
    if len(known) == len(values) or not isinstance(column, Tensor):
        return column
    filled = torch.full((len(values), *column.shape[1:]), torch.nan, dtype=torch.float64)
    filled[[value is not None for value in values]] = column.double()
    return filled if is_regression or column.is_floating_point() else filled.nan_to_num(MISSING_CLASS).long()
