"""From a model's output and the user's targets to one loss for each row and task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.batch import Batch, map_tensors, tensors_in
from mtrobust.core.grid import Grid
from mtrobust.core.objectives import ERROR_LOSSES, Objective
from mtrobust.core.stateful import at_least_float32
from mtrobust.core.tasks import Kind, Task
from mtrobust.errors import InputError, require_count

__all__ = ["ABSENT", "Criterion", "JointCriterion", "TaskCriterion", "on_device", "widen"]


class _Absent(Enum):
    ABSENT = 0


ABSENT = _Absent.ABSENT  # the target of a task that a data set does not label. None is that of a task that needs none.


class Criterion(ABC):
    kinds: list[Kind]
    objectives: list[Objective]
    tasks: list[Task]  # empty for a criterion that is one function

    @property
    def n_tasks(self) -> int:
        return len(self.kinds)

    @abstractmethod
    def all_losses(self, output: Any, y: Any, n_rows: int) -> Tensor:
        """[rows, tasks] from the output for those rows."""

    def losses(self, output: Any, batch: Batch, y: Any) -> Tensor:
        """With the batch's weights, so that each task's loss is their mean over its labelled rows."""
        losses = self.all_losses(output, y, len(batch))
        return losses if batch.weight is None else losses * batch.weight

    def weighted(self, batch: Batch, grid: Grid, dtype: torch.dtype) -> Batch:
        """The batch with its rows' weights, which average 1 over each task's labelled rows on all ranks."""
        if not any(task.row_weight for task in self.tasks):
            return batch
        alike = torch.ones(len(batch), dtype=dtype, device=batch.labelled.device)
        columns = [
            alike if task.row_weight is None or target is ABSENT else _row_weights(task, target, len(batch)).to(dtype)
            for task, target in zip(self.tasks, self.targets(batch.y), strict=True)
        ]
        weight = torch.where(batch.labelled, torch.stack(columns, dim=1), 0)
        total, count = grid.sum(torch.stack([weight.sum(0), batch.labelled.sum(0, dtype=dtype)]))
        return Batch(batch.x, batch.y, batch.labelled, weight * count / torch.where(total > 0, total, 1))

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
            missing = self.objectives[0].missing(y)
            return Batch(x, y.masked_fill(missing, int(y.is_floating_point())), ~missing)
        everywhere = torch.ones(n_rows, dtype=torch.bool, device=inputs[0].device)
        targets, labelled = [], []
        for target, objective in zip(self.split_targets(y), self.objectives, strict=True):
            known = ~everywhere if target is ABSENT else everywhere
            if target is not None and target is not ABSENT:
                if not isinstance(target, Tensor) or target.shape[:1] != (n_rows,):
                    found = f"shape {tuple(target.shape)}" if isinstance(target, Tensor) else type(target).__name__
                    raise InputError(f"each target must be a tensor with {n_rows} rows, as x has, found {found}")
                known = objective.count(target) > 0
                target = target.masked_fill(~known.view(-1, *[1] * (target.dim() - 1)), int(target.is_floating_point()))
            targets.append(target)
            labelled.append(known)
        return Batch(x, self._join_targets(targets, y), torch.stack(labelled, dim=1))

    @property
    def takes_columns(self) -> bool:
        """Whether y [rows, tasks] can stay one tensor, so that many tasks cost no more calls than one."""
        return True

    def split_targets(self, y: Any) -> Sequence[Any]:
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
        self.kinds, self.objectives = ["custom"] * n_tasks, [Objective()] * n_tasks

    def all_losses(self, output: Any, y: Any, n_rows: int) -> Tensor:
        outputs = tensors_in(output)
        function = on_device(self.function, outputs[0].device) if outputs else self.function
        losses = function(map_tensors(widen, output), y)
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
        self.kinds, self.objectives = [task.kind for task in self.tasks], [task.objective for task in self.tasks]
        first = self.tasks[0].error_loss
        alike = (
            first and len(self.tasks) > 1 and all((task.error_loss, task.width) == (first, 1) for task in self.tasks)
        )
        self._column_loss = ERROR_LOSSES[first] if first and alike else None

    def split_output(self, output: Any) -> list[Tensor]:
        """Each task's output, from a dict by name, a sequence in order, or one tensor's columns."""
        if isinstance(output, Mapping) and "logits" in output and not any(name in output for name in self.names):
            output = output["logits"]  # as a Hugging Face model returns it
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
        return [widen(part["logits"] if isinstance(part, Mapping) else part) for part in output]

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

    def split_targets(self, y: Any) -> Sequence[Any]:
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


def on_device(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`function`, with the tensors that it holds as a module or a `partial` moved to `device`, once."""
    if isinstance(function, nn.Module):
        if any(tensor.device != device for tensor in chain(function.buffers(), function.parameters())):
            with torch.inference_mode(False):
                function.to(device)
    elif isinstance(function, partial):
        for key, value in function.keywords.items():
            if isinstance(value, Tensor) and value.device != device:
                with torch.inference_mode(False):
                    function.keywords[key] = value.to(device)
    return function


def _task_loss(task: Task, output: Tensor, target: Any, n_rows: int) -> Tensor:
    if target is ABSENT:
        # Zeros that depend on the output. With no gradient at all, some engines would step this head and some not.
        return at_least_float32(output[..., None][:, :0].flatten(1).sum(1))
    losses = on_device(task.loss, output.device)(output, target)
    return _checked(losses, (n_rows,), f"the loss of task {task.name!r} must return one value a row")


def _row_weights(task: Task, target: Any, n_rows: int) -> Tensor:
    assert task.row_weight is not None
    return _checked(task.row_weight(target), (n_rows,), f"row_weight of task {task.name!r} must return one value a row")


def _checked(losses: Any, shape: tuple[int, ...], rule: str) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != shape:
        found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(f"{rule}: expected shape {shape}, found {found}")
    return at_least_float32(losses)
