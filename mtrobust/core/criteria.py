"""From a model's output and the user's targets to one loss for each row and task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, map_tensors, tensors_in
from mtrobust.core.stateful import at_least_float32
from mtrobust.core.tasks import ERROR_LOSSES, Kind, Task, is_missing
from mtrobust.errors import InputError, require_count

__all__ = ["Criterion", "JointCriterion", "TaskCriterion", "widen"]


class Criterion(ABC):
    kinds: list[Kind]
    tasks: list[Task]  # empty for a criterion that is one function

    @property
    def n_tasks(self) -> int:
        return len(self.kinds)

    @abstractmethod
    def all_losses(self, output: Any, y: Any, n_rows: int) -> Tensor:
        """[rows, tasks] from the output for those rows."""

    def with_moved_targets(self, y: Any, tasks: Sequence[int], moves: Tensor) -> Any:
        """`y` with `moves` [rows, values] added to the target of each of `tasks`."""
        targets = list(self.targets(y))
        for task in tasks:
            targets[task] = targets[task] + moves.reshape(targets[task].shape)
        return self._join_targets(targets, y)

    def split_output(self, output: Any) -> list[Tensor]:
        raise InputError("only a list of Tasks says which part of the output is whose")

    def targets(self, y: Any) -> Sequence[Any]:
        """Each task's target in a batch's `y`."""
        return self.split_targets(y)

    def read(self, x: Any, y: Any) -> Batch:
        """Find the missing labels, and put in their place a value that no loss turns into NaN."""
        inputs = tensors_in(x) if isinstance(x, Tensor | Mapping) else []
        if not inputs or any(t.dim() == 0 or t.numel() == 0 or len(t) != len(inputs[0]) for t in inputs):
            found = " and ".join(f"shape {tuple(tensor.shape)}" for tensor in inputs) or type(x).__name__
            raise InputError(
                f"x must be a tensor [rows, ...] with at least one value, or a dict of such, found {found}"
            )
        n_rows = len(inputs[0])
        if isinstance(y, Tensor) and y.shape == (n_rows, self.n_tasks) and self.takes_columns:
            missing = is_missing(y, self.kinds[0])
            return Batch(x, y.masked_fill(missing, int(y.is_floating_point())), ~missing)
        everywhere = torch.ones(n_rows, dtype=torch.bool, device=inputs[0].device)
        targets, labelled = [], []
        for target, kind in zip(self.split_targets(y), self.kinds, strict=True):
            known = everywhere
            if target is not None:
                if not isinstance(target, Tensor) or target.shape[:1] != (n_rows,):
                    found = f"shape {tuple(target.shape)}" if isinstance(target, Tensor) else type(target).__name__
                    raise InputError(f"each target must be a tensor with {n_rows} rows, as x has, found {found}")
                known = ~is_missing(target, kind).reshape(n_rows, -1).all(1)
                target = target.masked_fill(~known.view(-1, *[1] * (target.dim() - 1)), int(target.is_floating_point()))
            targets.append(target)
            labelled.append(known)
        return Batch(x, self._join_targets(targets, y), torch.stack(labelled, dim=1))

    @property
    def takes_columns(self) -> bool:
        """Whether y [rows, tasks] can stay one tensor, so that many tasks cost no more calls than one."""
        return True

    def split_targets(self, y: Any) -> Sequence[Tensor | None]:
        if y is None:
            return [None] * self.n_tasks
        if isinstance(y, Tensor):
            if self.n_tasks == 1:
                return [y]
            if y.shape[1:2] != (self.n_tasks,):
                raise InputError(f"y must have shape [rows, {self.n_tasks}], a column a task, found {tuple(y.shape)}")
            return y.unbind(1)
        if not isinstance(y, list | tuple) or len(y) != self.n_tasks:
            found = f"{len(y)} items" if isinstance(y, list | tuple) else type(y).__name__
            raise InputError(f"y must be a tensor, None or a sequence of {self.n_tasks} targets, found {found}")
        return y

    def _join_targets(self, targets: list[Any], given: Any) -> Any:
        return targets


class JointCriterion(Criterion):
    """The user's one function for all tasks, which gets `y` in the form in which it was given."""

    def __init__(self, function: Callable[[Any, Any], Tensor], n_tasks: int | None) -> None:
        if n_tasks is None:
            raise InputError("n_tasks is needed with a criterion; or give a list of Tasks in its place")
        require_count("n_tasks", n_tasks)
        self.function, self.tasks = function, []
        self.kinds = ["custom"] * n_tasks

    def all_losses(self, output: Any, y: Any, n_rows: int) -> Tensor:
        losses = self.function(map_tensors(widen, output), y)
        return _checked(losses, (n_rows, self.n_tasks), "the criterion must return one loss for each row and task")

    def _join_targets(self, targets: list[Any], given: Any) -> Any:
        if isinstance(given, Tensor):
            return targets[0] if self.n_tasks == 1 else torch.stack(targets, dim=1)
        replacements = (target for target in targets if target is not None)
        return map_tensors(lambda _: next(replacements), given)


class TaskCriterion(Criterion):
    """Named tasks, each with its own part of the output."""

    def __init__(self, tasks: Sequence[Task], n_tasks: int | None = None) -> None:
        self.tasks = list(tasks)
        if not self.tasks or not all(isinstance(task, Task) for task in self.tasks):
            raise InputError(f"expected a list of at least one Task, found {tasks!r}")
        self.names = [task.name for task in self.tasks]
        if len(set(self.names)) < len(self.names):
            raise InputError(f"each task needs its own name, found {self.names}")
        if n_tasks not in (None, len(self.tasks)):
            raise InputError(f"n_tasks is {n_tasks}, but there are {len(self.tasks)} tasks")
        self.kinds = [task.kind for task in self.tasks]
        first = self.tasks[0].error_loss
        alike = (
            first and len(self.tasks) > 1 and all((task.error_loss, task.width) == (first, 1) for task in self.tasks)
        )
        self._column_loss = ERROR_LOSSES[first] if first and alike else None

    def split_output(self, output: Any) -> list[Tensor]:
        """Each task's output, from a dict by name, a sequence in order, or one tensor's columns."""
        if isinstance(output, Mapping):
            output = self._by_name(output, "the model's output")
        elif isinstance(output, Tensor):
            widths = [task.width for task in self.tasks]
            if len(widths) > 1 and output.shape[1:2] != (sum(widths),):
                raise InputError(
                    f"the tasks take {' + '.join(map(str, widths))} = {sum(widths)} output columns, "
                    f"but the model returns shape {tuple(output.shape[1:])} for each row"
                )
            output = output.split(widths, dim=1) if len(widths) > 1 else [output]
        if len(output) != self.n_tasks:
            raise InputError(f"the model must return {self.n_tasks} outputs, one a task, found {len(output)}")
        return [widen(part) for part in output]

    def all_losses(self, output: Any, y: Any, n_rows: int) -> Tensor:
        if self._column_loss and isinstance(y, Tensor) and getattr(output, "shape", None) == y.shape:
            return self._column_loss(widen(output) - y)
        parts = zip(self.tasks, self.split_output(output), self.targets(y), strict=True)
        return torch.stack([_task_loss(task, part, target, n_rows) for task, part, target in parts], dim=1)

    def targets(self, y: Any) -> Sequence[Any]:
        return y.unbind(1) if isinstance(y, Tensor) else y

    @property
    def takes_columns(self) -> bool:
        return self._column_loss is not None

    def split_targets(self, y: Any) -> Sequence[Tensor | None]:
        targets = super().split_targets(self._by_name(y, "y") if isinstance(y, Mapping) else y)
        for task, target in zip(self.tasks, targets, strict=True):
            if target is None and task.kind != "custom":
                raise InputError(f"task {task.name!r} needs a target, found None")
        return targets

    def _by_name(self, values: Mapping[str, Any], what: str) -> list[Any]:
        if absent := [name for name in self.names if name not in values]:
            raise InputError(f"{what} has no entry for task {absent[0]!r}, found {list(values)}")
        return [values[name] for name in self.names]


def widen(output: Tensor) -> Tensor:
    return at_least_float32(output) if output.is_floating_point() else output


def _task_loss(task: Task, output: Tensor, target: Any, n_rows: int) -> Tensor:
    return _checked(task.loss(output, target), (n_rows,), f"the loss of task {task.name!r} must return one value a row")


def _checked(losses: Any, shape: tuple[int, ...], rule: str) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != shape:
        found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(f"{rule}: expected shape {shape}, found {found}")
    return at_least_float32(losses)
