"""Metrics under random and worst-case shifts of a given size, whatever the cost that the model was trained with."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from mtrobust.core.batch import Batch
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
    grid: Grid  # with no sample axis
    _balls: dict[float, RobustLoss] = field(default_factory=dict)

    def add(self, tally: Tally, batch: Batch, shift: Shift, radius: float, generator: torch.Generator) -> None:
        """Each task's metrics are taken at the shift that is meant for that task. All ranks must call this."""
        with torch.no_grad(), evaluating(self.model), eagerly():
            if not radius:
                tally.add(call_model(self.model, batch.x), batch)
                return
            ball = self._ball(radius)
            plan = ball.plan(self.model, batch, self.grid, batch.labelled)
            (adversary,) = ball.adversaries(self.model, batch)

            def add(rows: Batch, moves: Tensor, share: float) -> None:
                tally.add(self.site.call(self.model, rows.x, moves, adversary.limits), rows, share=share)

            if shift == "random":
                noise = torch.randn(len(batch), adversary.proposal.size, generator=generator)
                noise = noise.to(batch.labelled.device, Precision.of(self.model, batch.x).dtype)
                mask = adversary.feature_mask(batch)
                moves = radius * unit(noise if mask is None else noise * mask)
                # Noise comes in ± pairs, or its first-order luck would swamp the effect of a small radius.
                add(batch, moves, share=0.5)
                add(batch, -moves, share=0.5)
            else:
                (attack,) = ball.estimate(self.model, batch, self.grid, 0, plan).attacks
                add(batch[attack.points.row].with_labelled(attack.points.labelled), attack.points.move, share=1.0)

    def _ball(self, radius: float) -> RobustLoss:
        if radius not in self._balls:
            self._balls[radius] = RobustLoss(
                self.criterion.tasks,
                rho=radius,
                cost=NormCost(2, math.inf),
                search_steps=_SEARCH_STEPS,
            )
            self._balls[radius].site = self.site  # with the shapes that it has measured
        return self._balls[radius]
