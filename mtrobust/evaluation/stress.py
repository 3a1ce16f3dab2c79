"""Metrics under shifts of a given size: random, worst-case, and along one that was seen."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from mtrobust.core.batch import Batch
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.grid import Grid
from mtrobust.core.modes import Model, call_model, eagerly, evaluating
from mtrobust.core.precision import Precision
from mtrobust.evaluation.metrics import Tally
from mtrobust.robust.adversary import Adversary
from mtrobust.robust.costs import Cost
from mtrobust.robust.loss import RobustLoss
from mtrobust.robust.site import Site

__all__ = ["Autocast", "Shift", "Stress"]

Shift = Literal["random", "worst"]
Autocast = Callable[[], AbstractContextManager[Any]]
_SEARCH_STEPS = 12


@dataclass
class Stress:
    """Moves every row by a distance in each task's cost, within the `site`'s bounds and leaving its fixed features."""

    model: Model
    criterion: TaskCriterion
    site: Site
    costs: Sequence[Cost]  # one for each task
    grid: Grid  # with no sample axis
    autocast: Autocast = nullcontext  # for the search alone
    _losses: dict[float, RobustLoss] = field(default_factory=dict)

    @cached_property
    def balls(self) -> list[Cost]:
        """Tasks that share a cost share its ball, and so one adversary."""
        different = {id(cost): cost for cost in self.costs}
        balls = {key: cost.as_ball() for key, cost in different.items()}
        return [balls[id(cost)] for cost in self.costs]

    def add(self, tally: Tally, batch: Batch, shift: Shift, radius: float, generator: torch.Generator) -> None:
        """Each task's metrics are taken at the shift that is meant for that task. All ranks must call this."""
        with torch.no_grad(), evaluating(self.model), eagerly():
            if not radius:
                tally.add(call_model(self.model, batch.x), batch)
                return
            loss = self._loss(radius)
            with self.autocast():
                plan = loss.plan(self.model, batch, self.grid, batch.labelled)
            adversaries = loss.adversaries(self.model, batch)
            if shift == "worst":
                with self.autocast():
                    estimate = loss.estimate(self.model, batch, self.grid, 0, plan)
                loss.advance(estimate)  # so that rounding is not looked at again in each batch
                for adversary, attack in zip(adversaries, estimate.attacks, strict=True):
                    points = attack.points
                    rows = batch[points.row].with_labelled(points.labelled)
                    self._add_moved(tally, rows, adversary, adversary.feature_moves(points.move, rows))
                return
            for adversary in adversaries:
                is_own = torch.isin(
                    torch.arange(self.criterion.n_tasks, device=batch.labelled.device), adversary.task_numbers
                )
                rows = batch.with_labelled(batch.labelled & is_own)
                moves = radius * self._random_direction(batch, adversary, generator)
                # Noise comes in ± pairs, or its first-order luck would swamp the effect of a small radius.
                for signed in (moves, -moves):
                    self._add_moved(tally, rows, adversary, adversary.feature_moves(signed, rows), share=0.5)

    def add_offset(self, tally: Tally, batch: Batch, offset: Tensor) -> None:
        """`offset` is added to each row, or to each run of as many values. All ranks must call this."""
        with torch.no_grad(), evaluating(self.model), eagerly():
            loss = self._loss(1.0)
            loss.plan(self.model, batch, self.grid, batch.labelled)
            adversary = loss.adversaries(self.model, batch)[0]
            offset = offset.to(batch.labelled.device, Precision.of(self.model, batch.x).dtype)
            moves = offset.repeat(len(batch), adversary.row_shape.numel() // len(offset))
            mask = adversary.feature_mask(batch)
            self._add_moved(tally, batch, adversary, moves if mask is None else moves * mask)

    def _add_moved(self, tally: Tally, rows: Batch, adversary: Adversary, moves: Tensor, share: float = 1.0) -> None:
        tally.add(self.site.call(self.model, rows.x, moves, adversary.limits), rows, share=share)

    def _random_direction(self, batch: Batch, adversary: Adversary, generator: torch.Generator) -> Tensor:
        """In the adversary's coordinates, of length 1 in its norm."""
        noise = torch.randn(len(batch), adversary.proposal.size, generator=generator)
        noise = noise.to(batch.labelled.device, Precision.of(self.model, batch.x).dtype)
        mask, cost = adversary.coordinate_mask(batch), adversary.threat.norm_cost
        assert cost is not None
        noise = noise if mask is None else noise * mask
        return (noise / torch.linalg.vector_norm(noise, cost.norm, dim=1, keepdim=True)).nan_to_num(0)

    def _loss(self, radius: float) -> RobustLoss:
        if radius not in self._losses:
            loss = RobustLoss(self.criterion.tasks, rho=radius, cost=self.balls, search_steps=_SEARCH_STEPS)
            loss.site = self.site  # with the shapes that it has measured
            self._losses[radius] = loss
        return self._losses[radius]
