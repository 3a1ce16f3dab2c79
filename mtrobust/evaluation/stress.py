"""Metrics under random and worst-case shifts of a given size, whatever the cost that the model was trained with."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, repeat_rows
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.grid import Grid
from mtrobust.core.modes import Model, call_model, eagerly, evaluating
from mtrobust.core.precision import Precision
from mtrobust.evaluation.metrics import Tally
from mtrobust.robust.costs import NormCost
from mtrobust.robust.loss import RobustLoss
from mtrobust.robust.search import unit
from mtrobust.robust.site import Site

__all__ = ["Shift", "Stress"]

Shift = Literal["random", "worst"]
_SEARCH_STEPS = 12


@dataclass
class Stress:
    """Moves every row by a Euclidean distance, within the `site`'s bounds and leaving its fixed features."""

    model: Model
    criterion: TaskCriterion
    site: Site
    _balls: dict[float, RobustLoss] = field(default_factory=dict)

    def per_row(self, batch: Batch, shift: Shift, radius: float, generator: torch.Generator) -> Tensor:
        """`Tally.per_row`, with each task's metrics taken at the shift that is meant for that task."""
        tally = Tally(self.criterion)
        with torch.no_grad(), evaluating(self.model), eagerly():
            if not radius:
                return tally.per_row(call_model(self.model, batch.x), batch)
            ball = self._ball(radius)
            (adversary,) = ball.adversaries(self.model, batch)

            def metrics(rows: Batch, moves: Tensor) -> Tensor:
                return tally.per_row(self.site.call(self.model, rows.x, moves, adversary.limits), rows)

            if shift == "random":
                noise = torch.randn(len(batch), adversary.proposal.size, generator=generator)
                noise = noise.to(batch.labelled.device, Precision.of(self.model, batch.x).dtype)
                mask = adversary.feature_mask(batch)
                moves = radius * unit(noise if mask is None else noise * mask)
                # Noise comes in ± pairs, or its first-order luck would swamp the effect of a small radius.
                return (metrics(batch, moves) + metrics(batch, -moves)) / 2
            (attack,) = ball.estimate(self.model, batch, Grid(), Grid().share(len(batch)), n_pairs=None).attacks
            n_tasks = self.criterion.n_tasks
            values = metrics(repeat_rows(batch, n_tasks), attack.points.move).unflatten(0, (-1, n_tasks))
        return torch.stack([values[:, task, :, column] for column, (task, _, _) in enumerate(tally.columns)], dim=-1)

    def _ball(self, radius: float) -> RobustLoss:
        if radius not in self._balls:
            self._balls[radius] = RobustLoss(
                self.criterion.tasks,
                rho=radius,
                cost=NormCost(2, math.inf),
                search_steps=_SEARCH_STEPS,
                perturb=self.site.name,
                fixed=self.site.fixed,
                bounds=self.site.bounds,
            )
        return self._balls[radius]
