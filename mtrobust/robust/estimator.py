"""The one estimator of the robust loss: every adversary's attack on a batch, and what is read and learned from it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, concatenate, even_slices, take
from mtrobust.core.grid import Grid
from mtrobust.core.modes import Model
from mtrobust.core.precision import Precision
from mtrobust.robust.adversary import Adversary
from mtrobust.robust.attack import Attack, Effort, Totals, attack_pairs
from mtrobust.robust.noise import Noise
from mtrobust.robust.passes import Passes

__all__ = ["Estimate", "Estimator", "Plan", "Readings"]


class Plan(NamedTuple):
    """The sizes that decide how often the model is called. They are the same on every rank, so all call it alike."""

    n_pairs: list[int]  # for each adversary, the most on any rank
    width: int  # the most coordinates of a row
    chunk_size: int  # the most points in one call while searching and scoring
    affordable: int  # the most points in one pass with a gradient that the free memory allows


class Readings(NamedTuple):
    """One value a task over the global batch, the same on every rank. All 0 for a task with no label, but for λ."""

    robust_loss: Tensor
    loss: Tensor
    lam: Tensor
    budget_used: Tensor
    ess: Tensor
    n_labelled: Tensor
    epsilon: Tensor

    @classmethod
    def of_plain(cls, losses: Tensor, count: Tensor) -> Readings:
        zero, has_labels = torch.zeros_like(losses), (count > 0).to(losses.dtype)
        return cls(losses, losses, zero, zero, ess=has_labels, n_labelled=count.to(losses.dtype), epsilon=zero)


@dataclass(frozen=True)
class Estimate:
    readings: Readings
    totals: Totals
    adversaries: list[Adversary]
    attacks: list[Attack]
    new_widening: int | None = None  # if rounding was looked at

    @property
    def n_points(self) -> int:
        """That the model learns from."""
        return sum(len(attack.points.row) for attack in self.attacks)

    def n_parts(self, most: int) -> int:
        """How many micro-batches the points can be split into. BatchNorm needs two in each."""
        return max(min(most, max(len(attack.points.row) for attack in self.attacks) // 2), 1)

    def surrogate(self, model: Model, batch: Batch, part: int = 0, n_parts: int = 1) -> Tensor:
        """One value a task, from one model call on a `part` of the points. Summed over parts and ranks, it has ∇R."""
        active, batches, moves = [], [], []
        for adversary, attack in zip(self.adversaries, self.attacks, strict=True):
            points, own = attack.points, even_slices(len(attack.points.row), n_parts)[part]
            if own.start < own.stop:
                points = points if n_parts == 1 else take(points, own)
                rows = (batch if attack.source is None else attack.source)[points.row]
                active.append((adversary, points))
                batches.append(rows.with_labelled(points.labelled))
                moves.append(adversary.feature_moves(points.move, rows))
        first = self.adversaries[0]
        output = first.site.call(model, concatenate([rows.x for rows in batches]), concatenate(moves), first.limits)

        totals, start = [], 0
        for (adversary, points), rows in zip(active, batches, strict=True):
            own_output = output if len(active) == 1 else take(output, slice(start, start + len(rows)))
            losses = adversary.losses(own_output, rows, points.move, points.terms)
            totals.append((losses.by_task * points.weight[:, None]).sum(0))
            start += len(rows)
        return torch.stack(totals).sum(0) / self.readings.n_labelled.clamp(min=1)


@dataclass(frozen=True)
class Estimator:
    """This rank's rows of a global batch, with all that an estimate depends on but λ."""

    precision: Precision
    adversaries: list[Adversary]
    batch: Batch
    plan: Plan
    grid: Grid
    first_row: int  # in the global batch
    seed: int
    step: Tensor
    task_weights: Tensor | None  # for a shared adversary
    effort: Effort
    widening: int

    def at(self, lam: Tensor) -> Estimate:
        """It reads nothing back from the device, and its shapes are fixed."""
        rows = torch.arange(self.first_row, self.first_row + len(self.batch), device=lam.device)
        noise, weights, attacks = Noise.at(self.seed, self.step, rows, lam.dtype), self.shared_weights(), []
        for adversary, n_pairs in zip(self.adversaries, self.plan.n_pairs, strict=True):
            passes = Passes(self.precision, adversary, weights, self.plan.chunk_size, self.plan.width, self.widening)
            attacks.append(attack_pairs(passes, self.batch, n_pairs, noise, self.grid, self.effort, lam))
        stacked = torch.stack([total for attack in attacks for total in attack.totals])
        totals = Totals(*self.grid.sum(stacked.view(len(attacks), -1, len(lam)).sum(0)).unbind())
        divisor, share = totals.n_labelled.clamp(min=1), (totals.n_labelled > 0) / totals.n_priced.clamp(min=1)
        readings = Readings(
            robust_loss=totals.robust_loss / divisor,
            loss=totals.loss / divisor,
            lam=lam,
            budget_used=totals.budget_used * share,
            ess=totals.ess * share,
            n_labelled=totals.n_labelled,
            epsilon=totals.epsilon * share,
        )
        return Estimate(readings, totals, self.adversaries, attacks)

    def shared_weights(self) -> Tensor | None:
        """Weights that sum to 1 over the labelled tasks, with each task counted as a mean over its own rows."""
        if self.task_weights is None:
            return None
        labelled = self.batch.labelled
        counts = self.grid.sum(torch.cat([labelled.any(1, keepdim=True), labelled], dim=1).sum(0))
        weights = self.task_weights * (counts[1:] > 0)
        return weights / weights.sum().clamp(min=1e-30) * counts[0] / counts[1:].clamp(min=1)
