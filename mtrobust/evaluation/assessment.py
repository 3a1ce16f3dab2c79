"""A model's metrics on a data set: overall, by group, and under shifts of growing size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtrobust.console import say
from mtrobust.core.batch import Batch, ceil_div
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.grid import Grid, make_grid
from mtrobust.core.modes import call_model, evaluating
from mtrobust.core.tasks import Task
from mtrobust.data.encoded import EncodedDataset
from mtrobust.data.opening import UNNAMED, Collates, Sources, open_sources
from mtrobust.data.reader import Layout
from mtrobust.data.seeding import keeping_generators
from mtrobust.data.source import Loaded, Loading
from mtrobust.errors import InputError, require_count, require_number
from mtrobust.evaluation.metrics import Measured, Metrics, Tally
from mtrobust.evaluation.seen_shift import describe_shift
from mtrobust.evaluation.stress import Autocast, Shift, Stress
from mtrobust.robust.costs import Cost, NormCost
from mtrobust.robust.mahalanobis import MahalanobisCost
from mtrobust.robust.site import Site
from mtrobust.robust.stored_costs import costs_of_export
from mtrobust.robust.threat import costs_for_each

__all__ = ["SHIFTS", "Assessor", "Groups", "assess", "left_out_note", "mean_error"]

SHIFTS: dict[Shift, str] = {"random": "random noise", "worst": "worst-case shift"}
Groups = tuple[np.ndarray, Sequence[str]]


def mean_error(metrics: Metrics) -> float:
    """The mean over tasks of an error without units: the error rate, the RMSE in training units, or the loss."""
    return float(np.mean([values["error"] for values in metrics.values()]))


@keeping_generators()
def assess(
    model: nn.Module,
    tasks: Sequence[Task],
    dataset: Any,
    *,
    radii: Sequence[float] = (),
    groups: Groups | None = None,
    stress_rows: int = 4096,
    batch_size: int = 512,
    inputs: str | Sequence[str] | None = None,
    collate: Collates = None,
    cost: str | Cost | Sequence[str | Cost] | None = None,
    perturb: str | None = None,
    fixed: Any = None,
    bounds: tuple[Any, Any] | None = None,
) -> dict[str, Any]:
    """Each task's metrics, as JSON: overall, by group, and with every row shifted by each of `radii`.

    Args:
        groups: Each row's group number, and the groups' names. Data sets given by name are the groups themselves.
        stress_rows: About how many rows, drawn with a fixed seed, are shifted.
        inputs, collate: As for `Trainer`.
        cost: What the radii are lengths in. None is what a model from `load` was trained with, or else Euclidean.
        perturb, fixed, bounds: As for `RobustLoss`.
    """
    for radius in radii:
        require_number("each radius", radius, allow_zero=True)
    require_count("stress_rows", stress_rows)
    weight = next(model.parameters())
    site = Site(perturb, dataset.fixed if fixed is None and isinstance(dataset, EncodedDataset) else fixed, bounds)
    criterion = TaskCriterion(tasks)
    sources = open_sources(dataset, Layout(model.forward, criterion, weight.dtype, inputs, perturb), collate)
    if groups and UNNAMED not in sources:
        raise InputError("give either groups, or data sets by name")
    assessor = Assessor(model, criterion, sources, Loading(batch_size, Grid(), weight.device))
    if cost is None:
        trained = costs_of_export(getattr(model, "mtrobust_record", {}))
        cost = [trained.get(task.name, NormCost()) for task in tasks]
    result = assessor.report(site, costs_for_each(len(tasks), cost), radii, ceil_div(stress_rows, batch_size), groups)
    if result["left_out"]:
        say(left_out_note(result["left_out"]))
    return result


def left_out_note(n_rows: int) -> str:
    return (
        f"the metrics leave out {n_rows:,} row(s) whose loss is not finite because of a NaN or infinity in their data"
    )


@dataclass(frozen=True)
class Assessor:
    """All ranks of the grid must make the same calls."""

    model: nn.Module
    criterion: TaskCriterion
    sources: Sources
    loading: Loading
    parts: int = 1  # that each batch is taken in
    most_batches: int | None = None  # of each set
    autocast: Autocast = nullcontext  # for the stress test's search

    def measure(self) -> Measured:
        """Also by set, where the sets have names."""
        return self._measured(groups=None)[0]

    def sampled_batches(self, most: int) -> Iterator[Loaded]:
        """Some from each set, the same on every call."""
        for source in self.sources.values():
            yield from source.one_pass(self.loading, most, shuffled=True)

    def report(
        self,
        site: Site,
        costs: Sequence[Cost],
        radii: Sequence[float],
        stress_batches: int,
        groups: Groups | None = None,
    ) -> dict[str, Any]:
        measured, n_rows = self._measured(groups)
        result: dict[str, Any] = {"rows": n_rows, "left_out": measured.n_left_out, "tasks": measured.overall}
        if measured.by_group:
            result["groups"] = dict(zip(self._group_names(groups), measured.by_group, strict=True))
            result["worst_group"] = {task: _worst(result["groups"], task) for task in result["tasks"]}
        if radii:
            grid = make_grid(self.loading.grid.ranks, sample=1)
            stress = Stress(self.model, self.criterion, site, costs, grid, self.autocast)
            result |= self._stressed(stress, sorted({0.0, *radii}), stress_batches)
        return result

    def _stressed(self, stress: Stress, radii: Sequence[float], n_batches: int) -> dict[str, Any]:
        def point(shift: Shift, radius: float) -> dict[str, Any]:
            generator = torch.Generator().manual_seed(self.loading.grid.rank)
            add = partial(stress.add, shift=shift, radius=radius, generator=generator)
            return {"radius": radius, "tasks": self._under(add, n_batches)}

        def at_offset(offset: Tensor) -> Metrics:
            return self._under(partial(stress.add_offset, offset=offset), n_batches)

        result: dict[str, Any] = {
            "stress": {shift: [point(shift, radius) for radius in radii] for shift in SHIFTS},
            "stress_costs": dict(zip(self.criterion.names, map(str, stress.balls), strict=True)),
        }
        if learned := [cost.seen for cost in stress.costs if isinstance(cost, MahalanobisCost) and cost.seen]:
            result["shift"] = describe_shift(learned[0], at_offset)
        return result

    def _measured(self, groups: Groups | None) -> tuple[Measured, int]:
        """By `groups`, or else by set; with the number of rows."""
        device, n_rows = self.loading.device, 0
        tally = Tally(self.criterion, device, len(self._group_names(groups)))
        with torch.no_grad(), evaluating(self.model):
            for number, source in enumerate(self.sources.values()):
                for batch, share in source.one_pass(self.loading, self.most_batches):
                    rows = n_rows + np.arange(share.own.start, share.own.stop)
                    codes = torch.from_numpy(
                        groups[0].take(rows, mode="wrap") if groups else np.full_like(rows, number)
                    )
                    for own in batch.micro_batches(self.parts):
                        part = batch[own].to(device)
                        tally.add(call_model(self.model, part.x), part, codes[own].to(device))
                    n_rows += share.n_rows
        return tally.result(self.loading.grid), n_rows

    def _under(self, add_shifted: Callable[[Tally, Batch], None], n_batches: int) -> Metrics:
        tally = Tally(self.criterion, self.loading.device)
        for batch, _ in self.sampled_batches(n_batches):
            for own in batch.micro_batches(self.parts):
                add_shifted(tally, batch[own].to(self.loading.device))
        return tally.result(self.loading.grid).overall

    def _group_names(self, groups: Groups | None) -> Sequence[str]:
        return groups[1] if groups else [name for name in self.sources if name != UNNAMED]


def _worst(groups: Mapping[str, Metrics], task: str) -> str:
    return max((name for name in groups if task in groups[name]), key=lambda name: groups[name][task]["error"])
