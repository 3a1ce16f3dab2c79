"""Each task's metrics over a data set, with every row counted once."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.batch import Batch
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.grid import Grid
from mtrobust.core.modes import Model, call_model, evaluating

__all__ = ["Metrics", "Tally", "headline", "measure"]

Metrics = dict[str, dict[str, float]]  # by task, then by metric


class Tally:
    """Running sums of every metric. A task with no labelled row is left out of the result."""

    def __init__(self, criterion: TaskCriterion) -> None:
        self.criterion = criterion
        self.columns = [
            (index, name, metric)
            for index, task in enumerate(criterion.tasks)
            for name, metric in task.all_metrics.items()
        ]
        self.sums: Any = 0

    def per_row(self, output: Any, batch: Batch) -> Tensor:
        """[rows, 2, columns]: each metric's value, and whether the row counts for it."""
        outputs, targets = self.criterion.split_output(output), self.criterion.targets(batch.y)
        values = torch.stack([metric.per_example(outputs[i], targets[i]) for i, _, metric in self.columns], dim=1)
        counted = batch.labelled[:, [index for index, _, _ in self.columns]]
        return torch.stack([torch.where(counted, values, 0), counted], dim=1)

    def add(self, output: Any, batch: Batch) -> None:
        self.sums = self.sums + self.per_row(output, batch).sum(0, dtype=torch.float64)

    def result(self, sums: Tensor) -> Metrics:
        metrics: Metrics = {}
        for (index, name, metric), total, count in zip(self.columns, *sums.tolist(), strict=True):
            if count:
                metrics.setdefault(self.criterion.names[index], {"rows": round(count)})[name] = metric.finish(
                    total / count
                )
        return metrics


def headline(metrics: Container[str]) -> str:
    """The metric that people know the task by."""
    return next(name for name in ("rmse", "accuracy", "loss") if name in metrics)


def measure(model: Model, criterion: TaskCriterion, batches: Iterable[Batch], grid: Grid) -> Metrics:
    """All ranks of `grid` must call this, each with its own rows."""
    tally = Tally(criterion)
    with torch.no_grad(), evaluating(model):
        for batch in batches:
            tally.add(call_model(model, batch.x), batch)
    return tally.result(grid.sum(tally.sums))
