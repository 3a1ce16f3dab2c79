"""The one estimator of the robust loss: shift, score and merge, for any grid of ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, slices
from mtrobust.core.grid import Grid, Share
from mtrobust.robust.estimate import Draws, Readings
from mtrobust.robust.lse import NO_WEIGHT, LogSumExp
from mtrobust.robust.multiplier import Spending
from mtrobust.robust.noise import Noise
from mtrobust.robust.objectives import LabelChange, SharedObjective
from mtrobust.robust.passes import Passes
from mtrobust.robust.proposals.base import Aim

__all__ = ["Estimator", "Outcome"]


class Outcome(NamedTuple):
    readings: Readings  # for the adversaries' tasks
    spending: Spending  # for each adversary
    draws: Draws


@dataclass
class Estimator:
    """Estimates the robust losses of one global batch, of which `batch` is this rank's own rows, at any λ."""

    passes: Passes
    batch: Batch
    grid: Grid
    share: Share
    noise: Noise  # of the rows from the group's first to this rank's last, or the group's last
    n_samples: int
    exact_gradient: bool
    compiled: bool

    def __post_init__(self) -> None:
        self.adversaries = self.passes.adversaries
        self.proposal, self.objective = self.adversaries.proposal, self.adversaries.objective
        self.place = self.adversaries.place(self.batch, self.passes.dtype)
        self.attacked = self.objective.attacked(self.batch)
        self._probed: tuple[Tensor, Tensor, Tensor] | None = None

    def first_stiffness(self) -> Tensor:
        """A first guess, at which a linear loss would spend the budget if the cost were 2-2. NaN with no label."""
        rigid = self.attacked.new_full(self.attacked.shape[1:], 1e20, dtype=self.passes.dtype)
        count, total = self._totals(self.attacked, self.proposal.slope(self._probe(rigid)[2]).square())
        rho, power, least = self.proposal.rho, self.proposal.power, self.proposal.least_stiffness
        return (least + (least**2 + 4 * total / count / rho ** (2 * power - 2)).sqrt()) / 2

    def at(self, lam: Tensor) -> Outcome:
        proposal = self.proposal
        stiffness = proposal.power * lam + proposal.least_stiffness
        base, plain, gradient = self._probe(stiffness)
        aim = self._kernel(Estimator._aim)(self, gradient, base, stiffness)
        group_batch, group_aim, group_base = self._share_rows(aim, base)
        group_lse, scores = self._score(group_batch, group_aim, group_base, stiffness)
        if self.grid.sample > 1:
            group_lse = LogSumExp.merge(self.grid.gather(group_lse))
        lse = self._own_rows(group_lse)
        readings, spending = self._read(lam, stiffness, lse, aim[0], base, plain)

        divisor = readings.n_labelled.clamp(min=1)[:, None]
        draws = partial(Draws, self.adversaries, stiffness)
        if scores is None:
            weights = self.objective.labelled(self.batch)[..., None] / divisor
            own_noise = self.noise[self._offset : self._offset + len(self.batch)]
            return Outcome(readings, spending, draws(self.batch, aim, own_noise, lse.choice, weights))
        weights = self._softmax(scores, group_lse.value[..., None]) / divisor
        weights = weights.masked_fill(~self.objective.labelled(group_batch)[..., None], 0)
        samples = self.grid.samples(self.n_samples)
        return Outcome(readings, spending, draws(group_batch, group_aim, self.noise, samples, weights))

    def _softmax(self, scores: Tensor, log_total: Tensor) -> Tensor:
        """A row whose samples are all forbidden has them all at ξ, and they share its weight."""
        return torch.where(
            log_total < NO_WEIGHT / 2, 1 / (scores.shape[-1] * self.grid.sample), (scores - log_total).exp()
        )

    @property
    def _offset(self) -> int:
        return self.share.own.start - self.share.group.start

    def _kernel(self, method: Callable[..., Any]) -> Callable[..., Any]:
        return _compiled(method) if self.compiled else method

    def _aim(self, gradient: Tensor, base: Tensor, stiffness: Tensor) -> Aim:
        def rise(move: Tensor) -> Tensor:
            return self.passes.values(self.batch, move, stiffness) - base

        return self.proposal.aim(gradient, self.place, rise, stiffness)

    def _probe(self, stiffness: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The objective and the losses at ξ, and the gradient in the directions that are free."""
        if self._probed is None or isinstance(self.objective, LabelChange):  # which alone depends on λ
            base, plain, gradient = self.passes.gradients(self.batch, stiffness)
            if self.place.mask is not None:
                gradient *= self.place.mask
            features = gradient[..., : self.proposal.n_features]
            if (blocked := self.adversaries.site.blocked(self.batch.x, features)) is not None:
                features.masked_fill_(blocked, 0)
            self._probed = base, plain, gradient
        return self._probed

    def _share_rows(self, aim: Aim, base: Tensor) -> tuple[Batch, Aim, Tensor]:
        """Hand rows and aims along the sample axis, so that no rank repeats another's loading or shift."""
        if self.grid.sample == 1:
            return self.batch, aim, base
        gathered = self.grid.gather([base, *aim, *self.batch.tensors()])
        tensors = (tensor.flatten(0, 1)[: len(self.share.group)] for tensor in gathered)
        base, aim = next(tensors), tuple(next(tensors) for _ in aim)
        return self.batch.refilled(tensors), aim, base

    def _score(self, batch: Batch, aim: Aim, base: Tensor, stiffness: Tensor) -> tuple[LogSumExp, Tensor | None]:
        """This rank's samples of the group's rows. The scores are kept only for the exact gradient."""
        own = self.grid.samples(self.n_samples)
        runs = slices(len(own), self.passes.chunk_size // len(stiffness))
        kept = base.new_empty(*base.shape, len(own)) if self.exact_gradient else None
        parts = []
        for rows in slices(len(batch), self.passes.block_size // (len(stiffness) * len(own[runs[-1]]))):
            running, block = None, (batch[rows], tuple(part[rows] for part in aim), base[rows], self.noise[rows])
            for columns in runs:
                part, scores = self._kernel(Estimator._score_block)(self, *block, own[columns], stiffness)
                if kept is not None:
                    kept[rows, :, columns] = scores
                running = part if running is None else running.including(part)
            parts.append(running)
        return LogSumExp(*map(torch.cat, zip(*parts, strict=True))), kept

    def _score_block(
        self, batch: Batch, aim: Aim, base: Tensor, noise: Noise, samples: range, stiffness: Tensor
    ) -> tuple[LogSumExp, Tensor]:
        draw = self.proposal.draw(aim, self.adversaries.place(batch, base.dtype), noise, samples, stiffness)
        scored = self.passes.score_in_chunks(batch, draw.delta, stiffness)
        # Taking the value at ξ off first keeps the scores small, and their differences sharp in float32.
        scores = draw.log_weight.add(scored.value - base[..., None], alpha=1 / self.proposal.epsilon)
        if samples.stop > self.n_samples:
            scores[..., max(self.n_samples - samples.start, 0) :] = 2 * NO_WEIGHT
        quantities = (draw.cost if scored.label_cost is None else draw.cost + scored.label_cost)[:, :, None]
        if isinstance(self.objective, SharedObjective):
            quantities = torch.cat([quantities, scored.losses[:, None]], dim=2)
        return LogSumExp.of(
            scores, quantities, noise.gumbel(samples)[:, None], samples.start, self.proposal.needs_origin
        ), scores

    def _own_rows(self, group: LogSumExp) -> LogSumExp:
        if self.grid.sample == 1:
            return group
        rows = torch.arange(self._offset, self._offset + len(self.batch), device=group.value.device)
        return LogSumExp(*(field[rows.clamp(max=len(self.share.group) - 1)] for field in group))

    def _read(
        self, lam: Tensor, stiffness: Tensor, lse: LogSumExp, elasticity: Tensor, base: Tensor, plain: Tensor
    ) -> tuple[Readings, Spending]:
        """Average over the global batch."""
        proposal, budget = self.proposal, self.proposal.rho**self.proposal.power
        log_mass = proposal.log_mass(stiffness, self.place) + self.objective.log_mass(proposal.least_stiffness)
        log_mean = torch.where(lse.value < NO_WEIGHT / 2, 0, lse.value - math.log(self.n_samples))
        robust = base + proposal.epsilon * (log_mean + log_mass) + lam * budget
        cost = lse.means[..., 0] / budget
        by_row = [
            cost,
            cost * elasticity**proposal.elasticity_power,
            lse.cheapest.nan_to_num(posinf=0) / budget,
            1 / lse.concentration,
        ]
        if isinstance(self.objective, SharedObjective):
            count, plain, robust = self._totals(self.batch.labelled, plain, lse.means[:, 0, 1:])
            attacked, cost, sensitivity, cheapest, ess = self._totals(self.attacked, *by_row)
        else:
            count, plain, robust, cost, sensitivity, cheapest, ess = self._totals(self.attacked, plain, robust, *by_row)
            attacked = count
        divisor, share = count.clamp(min=1), (count > 0) / attacked.clamp(min=1)
        readings = Readings(robust / divisor, plain / divisor, lam.expand_as(count), cost * share, ess * share, count)
        pooled = torch.where(cost > 0, sensitivity / cost, 1) ** proposal.elasticity_power
        return readings, Spending(cost / attacked, pooled, cheapest / attacked, attacked)

    def _totals(self, counted: Tensor, *values: Tensor) -> Tensor:
        """[1 + values, columns]: the number of `counted` rows in the global batch, then each value's sum over them."""
        stacked = torch.stack([torch.ones_like(values[0]), *values])
        return self.grid.sum(torch.where(counted, stacked, 0).sum(1))


@cache
def _compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(method, dynamic=False)
