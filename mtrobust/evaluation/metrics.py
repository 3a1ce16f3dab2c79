"""Each task's metrics over a data set, with every row counted once."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, take, tensors_in
from mtrobust.core.criteria import ABSENT, TaskCriterion, on_device
from mtrobust.core.grid import Grid
from mtrobust.core.tasks import Metric
from mtrobust.evaluation.whole_set import WholeSetMetrics

__all__ = ["Measured", "Metrics", "Tally", "headline", "without_broken_rows"]

Metrics = dict[str, dict[str, float]]  # by task, then by metric. A task with no labelled row is left out.


class Measured(NamedTuple):
    overall: Metrics
    by_group: list[Metrics]
    n_left_out: int  # rows, by `without_broken_rows`


class _Column(NamedTuple):
    task: int
    name: str
    metric: Metric | None  # None counts the rows


class Tally:
    """Running sums of every metric, over all rows and in each of `n_groups`."""

    def __init__(self, criterion: TaskCriterion, device: torch.device, n_groups: int = 0) -> None:
        self.criterion, self.n_groups = criterion, n_groups
        self.columns = [
            _Column(index, name, metric)
            for index, task in enumerate(criterion.tasks)
            for name, metric in {"rows": None, **task.mean_metrics}.items()
        ]
        # For each group: the weighted sums, and the sums of the weights.
        self._sums = torch.zeros(max(n_groups, 1), 2, len(self.columns), dtype=torch.float64, device=device)
        self._n_left_out = torch.zeros((), dtype=torch.int64, device=device)
        # Those of all rows come last.
        self._whole_set = [[WholeSetMetrics(task) for task in criterion.tasks] for _ in range(n_groups + 1)]

    def add(self, output: Any, batch: Batch, groups: Tensor | None = None, share: float = 1.0) -> None:
        """`groups` has each row's number. A row that is added n times, under n shifts, has the `share` 1/n."""
        outputs, targets = self.criterion.split_output(output), self.criterion.targets(batch.y)
        losses = self.criterion.all_losses(output, batch.y, len(batch))
        labelled = without_broken_rows(batch, losses).labelled
        self._n_left_out += (labelled != batch.labelled).any(1).sum()

        sums = share * self._row_sums(outputs, targets, losses, labelled)
        self._sums.index_add_(0, labelled.new_zeros(len(batch), dtype=torch.int64) if groups is None else groups, sums)

        for task in (index for index, own in enumerate(self._whole_set[-1]) if own.metrics):
            members = {-1: labelled[:, task]}
            if groups is not None and self.n_groups:
                members |= {group: labelled[:, task] & (groups == group) for group in groups.unique().tolist()}
            for group, is_member in members.items():
                if is_member.any():
                    self._whole_set[group][task].add(*take((outputs[task], targets[task]), is_member.nonzero()[:, 0]))

    def result(self, grid: Grid) -> Measured:
        """All ranks of `grid` must call this, once."""
        sums = grid.sum(self._sums)
        by_group = [self._metrics(sums[group], group, grid) for group in range(self.n_groups)]
        return Measured(self._metrics(sums.sum(0), -1, grid), by_group, int(grid.sum(self._n_left_out)))

    def _row_sums(self, outputs: list[Tensor], targets: Sequence[Any], losses: Tensor, labelled: Tensor) -> Tensor:
        """[rows, 2, columns]"""
        shape = (len(losses), len(self.columns))
        values, weights = losses.new_zeros(shape, dtype=torch.float64), losses.new_ones(shape, dtype=torch.float64)
        # Several metrics are often means of one thing.
        computed = {(index, id(task.loss)): losses[:, index] for index, task in enumerate(self.criterion.tasks)}
        for place, (task, _, metric) in enumerate(self.columns):
            if metric is None or targets[task] is ABSENT:
                continue
            if (key := (task, id(metric.per_example))) not in computed:
                computed[key] = on_device(metric.per_example, losses.device)(outputs[task], targets[task])
            values[:, place] = computed[key]
            if metric.row_weight is not None:
                weights[:, place] = metric.row_weight(targets[task])
        counted = labelled[:, [column.task for column in self.columns]]
        return torch.where(counted[:, None], torch.stack([values * weights, weights], dim=1), 0)

    def _metrics(self, sums: Tensor, group: int, grid: Grid) -> Metrics:
        metrics: Metrics = {}
        for (task, name, metric), total, weight in zip(self.columns, *sums.tolist(), strict=True):
            task_name = self.criterion.names[task]
            if metric is None and weight:
                metrics[task_name] = {name: round(weight)}
            elif metric is not None and task_name in metrics:
                metrics[task_name][name] = metric.finish(total / weight) if weight else float("nan")
        for whole_set in self._whole_set[group]:
            if whole_set.task.name in metrics:
                metrics[whole_set.task.name] |= whole_set.result(grid.ranks)
        return metrics


def without_broken_rows(batch: Batch, losses: Tensor) -> Batch:
    """Take the labels from rows whose loss is not finite because their own data is not, as training skips them."""
    is_broken = torch.zeros(len(batch), dtype=torch.bool, device=losses.device)
    for flaws in [*(~tensor.isfinite() for tensor in tensors_in(batch.x)), *map(Tensor.isinf, tensors_in(batch.y))]:
        is_broken |= flaws.reshape(len(batch), -1).any(1)
    return batch.with_labelled(batch.labelled & (losses.isfinite() | ~is_broken[:, None]))


def headline(metrics: Container[str]) -> str:
    """The metric that people know the task by."""
    return next(name for name in ("rmse", "perplexity", "accuracy", "loss") if name in metrics)
