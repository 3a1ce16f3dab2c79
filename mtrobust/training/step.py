"""One training step: attack, weigh, learn, keep the books. The host never waits for the device here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, ceil_div
from mtrobust.core.grid import Grid, Share
from mtrobust.core.modes import Model, evaluating
from mtrobust.data.seeding import seed_for
from mtrobust.robust.estimator import Estimate, Readings
from mtrobust.robust.loss import RobustLoss
from mtrobust.training.balancer import Balancer, Weighed
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import Engine
from mtrobust.training.meter import Meter

__all__ = ["Step"]


@dataclass
class Step:
    engine: Engine
    robust: RobustLoss
    balancer: Balancer
    meter: Meter
    grid: Grid
    config: TrainConfig
    least_rows: int = 1  # in a micro-batch

    def __call__(self, number: int, batch: Batch, share: Share) -> None:
        """`batch` is still on the host, where counting its labels is free."""
        rate = self.config.learning_rate_share(number)
        self.balancer.learning_rate.fill_(rate * self.config.weighting_learning_rate)
        if not self.balancer.is_linear:
            self._seed(number, stream=0)  # a weighting may be random, and must then be so alike on every rank
        on_device = self.robust.weighted(batch.to(self.engine.launch.device), self.grid)
        if self.robust.is_plain:
            self._plain(number, on_device)
        else:
            self._robust(number, on_device, share, batch.labelled)

    def _robust(self, number: int, batch: Batch, share: Share, labelled_on_host: Tensor) -> None:
        engine, robust = self.engine, self.robust
        with engine.scorer() as scorer, engine.autocast():
            plan = robust.plan(scorer, batch, self.grid, labelled_on_host)
            estimate = robust.estimate(scorer, batch, self.grid, share.own.start, plan)
        readings = estimate.readings
        weighed = self._weigh(readings.robust_loss, readings.n_labelled)
        # Each task's points are learned from, which may be too many at once. As many as in a plain step must fit.
        # Learning keeps more for its backward pass than the search, which was measured.
        most_points = max(plan.affordable // 2, ceil_div(len(batch), engine.accumulation))
        n_parts = estimate.n_parts(max(engine.accumulation, ceil_div(estimate.n_points, most_points)))
        weighted = robust.learning_kernel(_weighted_surrogate, self.grid)
        parts = [partial(weighted, estimate, engine.learner, batch, weighed, part, n_parts) for part in range(n_parts)]
        applied = self._learn(number, parts)
        robust.advance(estimate, applied)
        robust.kernel(Step._keep_books)(self, readings, weighed, applied)

    def _plain(self, number: int, batch: Batch) -> None:
        count = self.grid.sum(batch.labelled.sum(0))
        divisor, totals = count.clamp(min=1), torch.zeros_like(self.balancer.losses)
        n_parts = min(self.engine.accumulation, len(batch) // self.least_rows)
        micro_batches = [batch[rows] for rows in batch.micro_batches(n_parts)] if n_parts > 1 else [batch]
        # A linear weighting's weights are known before the losses are. Any other costs a pass to find them.
        if self.balancer.is_linear:
            weights = self.balancer.weighting.weights / divisor
        else:
            with self.engine.scorer() as scorer, self.engine.autocast(), torch.no_grad(), evaluating(scorer):
                found = torch.stack([self.robust.plain_total(scorer, part) for part in micro_batches]).sum(0)
            weighed = self._weigh(self.grid.sum(found) / divisor, count)
            weights = weighed.weights / divisor

        def weighted(part: Batch) -> Tensor:
            total = self.robust.learning_kernel(RobustLoss.plain_total, self.grid)(
                self.robust, self.engine.learner, part
            )
            totals.add_(total.detach())
            return total @ weights

        applied = self._learn(number, [partial(weighted, part) for part in micro_batches])
        losses = self.grid.sum(totals) / divisor
        if self.balancer.is_linear:
            weighed = self._weigh(losses, count)
        self.robust.kernel(Step._keep_books)(self, Readings.of_plain(losses, count), weighed, applied)

    def _weigh(self, losses: Tensor, n_labelled: Tensor) -> Weighed:
        weigh = self.robust.kernel(Balancer.weigh) if self.balancer.is_linear else Balancer.weigh
        return weigh(self.balancer, losses, n_labelled)

    def _learn(self, number: int, losses: Sequence[Callable[[], Tensor]]) -> Tensor:
        """Returns whether the step was finite and so applied, which is the same on every rank."""
        self._seed(number, stream=1 + self.grid.rank)  # for dropout
        return self.engine.learn(losses)

    @torch.no_grad()
    def _keep_books(self, readings: Readings, weighed: Weighed, applied: Tensor) -> None:
        self.balancer.learn(weighed, applied & (readings.n_labelled > 0))
        self.meter.add(readings, applied)
        if self.robust.is_shared:
            self.robust.remember_weights(torch.where(applied, weighed.weights, torch.nan))

    def _seed(self, number: int, stream: int) -> None:
        """With the generators seeded by step, a checkpoint needs no generator state, and fits any number of ranks."""
        seed, device = seed_for(self.config.seed, number, stream), self.engine.launch.device
        torch.default_generator.manual_seed(seed)
        if device.type not in ("cpu", "meta"):
            torch.get_device_module(device).manual_seed(seed)


def _weighted_surrogate(
    estimate: Estimate, model: Model, batch: Batch, weighed: Weighed, part: int, n_parts: int
) -> Tensor:
    # A robust loss that is not finite must spoil the step, even if the points that were drawn are harmless.
    weights = torch.where(estimate.readings.robust_loss.isfinite(), weighed.weights, torch.nan)
    return (estimate.surrogate(model, batch, part, n_parts) * weights).sum()
