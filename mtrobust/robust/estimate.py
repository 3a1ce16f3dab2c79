"""A scored batch: its readings, and the weighted points through which the gradient flows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, map_tensors
from mtrobust.core.modes import Model
from mtrobust.robust.adversary import Adversaries
from mtrobust.robust.multiplier import Spending
from mtrobust.robust.noise import Noise
from mtrobust.robust.objectives import SharedObjective
from mtrobust.robust.passes import in_data_units
from mtrobust.robust.proposals.base import Aim, Samples

__all__ = ["Draws", "Estimate", "Readings"]


class Readings(NamedTuple):
    """One value a task over the global batch, the same on every rank. All 0 for a task with no label, but for λ."""

    robust_loss: Tensor
    loss: Tensor
    lam: Tensor
    budget_used: Tensor
    ess: Tensor
    n_labelled: Tensor


@dataclass(frozen=True)
class Draws:
    """Enough to make some adversaries' points again, a micro-batch at a time."""

    adversaries: Adversaries
    stiffness: Tensor
    batch: Batch
    aim: Aim
    noise: Noise
    samples: Samples
    weights: Tensor  # [rows, tasks, samples]

    def moves(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        samples = self.samples if isinstance(self.samples, range) else self.samples[rows]
        aim, place = tuple(part[rows] for part in self.aim), self.adversaries.place(batch, self.stiffness.dtype)
        with torch.no_grad():
            draw = self.adversaries.proposal.draw(aim, place, self.noise[rows], samples, self.stiffness)
        return in_data_units(self.adversaries, draw.delta.detach())


@dataclass(frozen=True)
class Estimate:
    readings: Readings
    spending: Spending
    least_stiffness: Tensor | float
    draws: list[Draws]
    task_order: list[int] | None  # each task's place when the draws' tasks are put end to end

    @property
    def batch(self) -> Batch:
        return self.draws[0].batch

    def surrogate(self, model: Model, batch: Batch, rows: slice) -> Tensor:
        """One value a task, from one model call on `batch[rows]`. Summed over rows and ranks, its gradient is ∇R."""
        batch = batch[rows]
        features, targets = zip(*(draws.moves(batch, rows) for draws in self.draws), strict=True)
        site = self.draws[0].adversaries.site
        output = site.call(model, batch.x, features[0] if len(features) == 1 else torch.cat(features, dim=1))
        totals, start = [], 0
        for draws, target_moves in zip(self.draws, targets, strict=True):
            own = slice(start, start := start + target_moves.shape[1] * target_moves.shape[2])
            part = output if len(self.draws) == 1 else _copies(output, len(batch), own)
            objective = draws.adversaries.objective
            scored = objective.score(part, batch, target_moves, draws.stiffness)
            values = scored.losses if isinstance(objective, SharedObjective) else scored.value
            totals.append((values * draws.weights[rows]).sum((0, 2)))
        return totals[0] if self.task_order is None else torch.cat(totals)[self.task_order]


def _copies(output: object, n_rows: int, copies: slice) -> object:
    return map_tensors(lambda tensor: tensor.unflatten(0, (n_rows, -1))[:, copies].flatten(0, 1), output)
