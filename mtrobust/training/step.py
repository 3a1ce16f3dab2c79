"""One training step: score, weigh, learn. The host never waits for the device here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mtrobust.core.batch import Batch
from mtrobust.core.grid import Grid, Share
from mtrobust.data.loader import seed_for
from mtrobust.robust.estimate import Readings
from mtrobust.robust.loss import RobustLoss
from mtrobust.robust.scoring import for_scoring
from mtrobust.training.balancer import Balancer
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import Engine

__all__ = ["Step"]


@dataclass
class Step:
    engine: Engine
    robust: RobustLoss
    balancer: Balancer
    grid: Grid
    config: TrainConfig

    def __call__(self, number: int, batch: Batch, share: Share) -> tuple[Readings, Tensor]:
        """Returns the batch's readings, and whether the step was finite and so applied: the same on every rank."""
        self._number = number
        rate = self.config.learning_rate_share(number)
        run = self._plain if self.robust.is_plain else self._robust
        readings, applied = run(batch, share, partial(self._learn, rate * self.config.learning_rate))
        self.balancer.learn(applied & (readings.n_labelled > 0), rate * self.config.weighting_learning_rate)
        return readings, applied

    def _robust(self, batch: Batch, share: Share, learn: Callable[..., Tensor]) -> tuple[Readings, Tensor]:
        with self.engine.scorer() as scorer:
            estimate = self.robust.estimate(scorer, batch, self.grid, share)
        losses = estimate.readings.robust_loss
        weights = (
            self._weigh(losses, estimate.readings.n_labelled) + 0 * losses
        )  # a non-finite loss must spoil the step
        applied = learn(
            estimate.batch, lambda rows: estimate.surrogate(self.engine.learner, estimate.batch, rows) @ weights
        )
        self.robust.advance(estimate, applied)
        if self.robust.is_shared:
            self.robust.remember_weights(torch.where(applied, weights, torch.nan))
        return estimate.readings, applied

    def _plain(self, batch: Batch, share: Share, learn: Callable[..., Tensor]) -> tuple[Readings, Tensor]:
        count = self.grid.sum(batch.labelled.sum(0))
        divisor, totals = count.clamp(min=1), torch.zeros_like(self.balancer.losses)
        # A linear weighting's weights are known before the losses are. Any other costs a pass to find them.
        if self.balancer.is_linear:
            weights = self.balancer.weighting.weights / divisor
        else:
            weights = self._weigh(self._plain_totals(batch) / divisor, count) / divisor

        def weighted(rows: slice) -> Tensor:
            total = self.robust.plain_total(self.engine.learner, batch[rows])
            totals.add_(total.detach())
            return total @ weights

        applied = learn(batch, weighted)
        losses = self.grid.sum(totals) / divisor
        if self.balancer.is_linear:
            self.balancer.weigh(losses, count)
        return self.robust.plain_readings(losses, count), applied

    def _plain_totals(self, batch: Batch) -> Tensor:
        with self.engine.scorer() as scorer, for_scoring(scorer, self.engine.launch.device):
            parts = [
                self.robust.plain_total(scorer, batch[rows]) for rows in batch.micro_batches(self.engine.accumulation)
            ]
        return self.grid.sum(torch.stack(parts).sum(0))

    def _weigh(self, losses: Tensor, n_labelled: Tensor) -> Tensor:
        if not self.balancer.is_linear:
            self._seed(stream=0)  # a weighting may be random, and must then be so alike on every rank
        return self.balancer.weigh(losses, n_labelled)

    def _learn(self, learning_rate: float, batch: Batch, loss_of: Callable[[slice], Tensor]) -> Tensor:
        self._seed(stream=1 + self.grid.rank)  # for dropout
        micro_batches = batch.micro_batches(self.engine.accumulation)
        return self.engine.learn([partial(loss_of, rows) for rows in micro_batches], learning_rate)

    def _seed(self, stream: int) -> None:
        """With the generators seeded by step, a checkpoint needs no generator state, and fits any number of ranks."""
        seed, device = seed_for(self.config.seed, self._number, stream), self.engine.launch.device
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
