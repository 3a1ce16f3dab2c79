"""A model's metrics on a data set: overall, by group, and under shifts of growing size."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtrobust.core.batch import ceil_div
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.grid import Grid
from mtrobust.core.tasks import Task
from mtrobust.data.encoded import EncodedDataset
from mtrobust.data.loader import Loader
from mtrobust.data.order import BatchOrder
from mtrobust.data.sources import open_source
from mtrobust.errors import require_count, require_number
from mtrobust.evaluation.metrics import Metrics, Tally
from mtrobust.evaluation.stress import Shift, Stress
from mtrobust.robust.site import Site

__all__ = ["SHIFTS", "Groups", "assess", "assess_loaded", "mean_error"]

SHIFTS: dict[Shift, str] = {"random": "random noise", "worst": "worst-case shift"}
Groups = tuple[np.ndarray, Sequence[str]]


def mean_error(metrics: Metrics) -> float:
    """The mean over tasks of an error without units: the error rate, the RMSE in training units, or the loss."""
    return float(np.mean([values["error"] for values in metrics.values()]))


def assess(
    model: nn.Module,
    tasks: Sequence[Task],
    dataset: Any,
    *,
    radii: Sequence[float] = (),
    groups: Groups | None = None,
    stress_rows: int = 4096,
    batch_size: int = 512,
    inputs: Sequence[str] = ("x",),
    perturb: str | None = None,
    fixed: Any = None,
    bounds: tuple[Any, Any] | None = None,
) -> dict[str, Any]:
    """Each task's metrics, as JSON: overall, by group, and with every row shifted by each of `radii`.

    Args:
        groups: Each row's group number, and the groups' names.
        stress_rows: About how many rows, drawn with a fixed seed, are shifted.
        inputs: As for `Trainer`.
        perturb, fixed, bounds: As for `RobustLoss`.
    """
    for radius in radii:
        require_number("each radius", radius, allow_zero=True)
    require_count("stress_rows", stress_rows)
    weight = next(model.parameters())
    site = Site(perturb, dataset.fixed if fixed is None and isinstance(dataset, EncodedDataset) else fixed, bounds)
    source = open_source(dataset, TaskCriterion(tasks), inputs, weight.dtype, by_name=site.name is not None)
    loader = Loader(source, BatchOrder(len(source), batch_size, None), Grid(), weight.device)
    return assess_loaded(model, site, loader, radii, ceil_div(stress_rows, batch_size), groups)


def assess_loaded(
    model: nn.Module,
    site: Site,
    loader: Loader,
    radii: Sequence[float],
    stress_batches: int,
    groups: Groups | None = None,
    parts: int = 1,
) -> dict[str, Any]:
    """All ranks of the loader's grid must call this. Each batch is taken in `parts`."""
    criterion, n_rows = loader.source.criterion, len(loader.source)
    stress, tally = Stress(model, criterion, site), Tally(criterion)

    def sums(loader: Loader, n_batches: int, shift: Shift = "random", radius: float = 0.0) -> Tensor:
        """[groups, 2, columns]"""
        total = torch.zeros(
            len(groups[1]) if groups else 1, 2, len(tally.columns), dtype=torch.float64, device=loader.device
        )
        generator = torch.Generator().manual_seed(loader.grid.rank)
        for step, (batch, share) in enumerate(loader.batches(n_batches)):
            values = torch.cat(
                [stress.per_row(batch[rows], shift, radius, generator) for rows in batch.micro_batches(parts)]
            )
            rows = loader.order.rows(step).take(share.own, mode="wrap")
            total.index_add_(
                0, torch.from_numpy(groups[0][rows] if groups else 0 * rows).to(loader.device), values.double()
            )
        return loader.grid.sum(total)

    by_group = sums(loader, n_rows)
    result: dict[str, Any] = {"rows": n_rows, "tasks": tally.result(by_group.sum(0))}
    if groups:
        result["groups"] = {name: tally.result(part) for name, part in zip(groups[1], by_group, strict=True)}
        result["worst_group"] = {task: _worst(result["groups"], task) for task in result["tasks"]}
    if radii:
        shuffled = loader.shuffled()
        result["stress"] = {
            shift: [
                {"radius": radius, "tasks": tally.result(sums(shuffled, stress_batches, shift, radius).sum(0))}
                for radius in sorted({0.0, *radii})
            ]
            for shift in SHIFTS
        }
    return result


def _worst(groups: Mapping[str, Metrics], task: str) -> str:
    return max((name for name in groups if task in groups[name]), key=lambda name: groups[name][task]["error"])
