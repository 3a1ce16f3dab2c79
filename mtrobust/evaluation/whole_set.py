"""Metrics of torchmetrics, which are not means over rows, joined over ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.batch import map_tensors
from mtrobust.core.ranks import Ranks
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError

__all__ = ["WholeSetMetrics"]


class WholeSetMetrics:
    """One task's, over the rows that it is given. The user's own objects are never updated."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.metrics = {name: metric.clone() for name, (metric, _) in task.whole_set_metrics.items()}
        self._has_rows = False
        for metric in self.metrics.values():
            metric.reset()
        for part in self._stateful_parts():
            # Its own exchange hangs, or changes a state's type, where a rank has had no rows.
            part.distributed_available_fn = lambda: False

    def add(self, output: Tensor, target: Any) -> None:
        for name, metric in self.metrics.items():
            _, feed = self.task.whole_set_metrics[name]
            try:
                arguments = feed(output, target) if feed else self.task.objective.for_metric(output, target, metric)
                metric.to(output.device).update(*arguments)
            except (ValueError, RuntimeError, IndexError) as error:
                raise InputError(f"metric {name!r} does not suit task {self.task.name!r}: {error}") from error
        self._has_rows = True

    def result(self, ranks: Ranks) -> dict[str, float]:
        """All ranks must call this, once. A metric with several values gives a key for each."""
        if self.metrics and ranks.n_ranks > 1:
            self._join(ranks)
        if not self._has_rows:
            return {}
        return {key: value for name, metric in self.metrics.items() for key, value in _flat(name, metric.compute())}

    def _join(self, ranks: Ranks) -> None:
        parts = self._stateful_parts()
        own = [map_tensors(Tensor.cpu, part.metric_state) for part in parts] if self._has_rows else None
        with_rows = [states for states in ranks.exchange(own) if states is not None]
        self._has_rows = bool(with_rows)
        for part, states in zip(parts, zip(*with_rows, strict=True), strict=False):
            part.cpu()
            part._update_count = 1  # or a rank with no rows of its own is warned
            for name, reduce in part._reductions.items():
                values = [state[name] for state in states]
                if isinstance(values[0], list):
                    setattr(part, name, [item for value in values for item in value])
                else:
                    setattr(part, name, reduce(torch.stack(values)) if reduce else torch.stack(values))

    def _stateful_parts(self) -> list[Any]:
        return [part for metric in self.metrics.values() for part in metric.modules() if hasattr(part, "metric_state")]


def _flat(name: str, value: Any) -> list[tuple[str, float]]:
    if isinstance(value, Mapping):
        return [pair for key, item in value.items() for pair in _flat(f"{name}_{key}", item)]
    if isinstance(value, Tensor) and value.numel() == 1:
        return [(name, float(value))]
    if isinstance(value, Tensor | list | tuple):
        return _flat(name, dict(enumerate(value)))
    return [(name, float(value))]
