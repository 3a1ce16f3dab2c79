"""Turns the tasks' losses into weights, and trains the weighting's own parameters outside the engine."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtrobust.core.stateful import Stateful
from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.weighting import UW, UWSO, EqualWeights, FixedWeights

__all__ = ["Balancer", "Weighed", "configured_weighting"]

_BETAS = (0.9, 0.999)


def configured_weighting(config: TrainConfig, n_tasks: int) -> nn.Module:
    if config.weighting == "fixed":
        if len(config.task_weights) != n_tasks:
            raise InputError(f"task_weights must have {n_tasks} values, one a task, found {len(config.task_weights)}")
        return FixedWeights(config.task_weights)
    if config.weighting == "uw-so":
        return UWSO(config.weighting_temperature)
    return UW(n_tasks) if config.weighting == "uw" else EqualWeights(n_tasks)


class Weighed(NamedTuple):
    losses: Tensor
    weights: Tensor  # d total / d losses
    gradients: list[Tensor]  # of the weighting's own parameters


class Balancer(nn.Module, Stateful):
    """Every rank feeds this the same losses, so its state stays identical everywhere with no communication.

    It has its own Adam, which counts steps for each element: a task with no label in a batch must keep its
    log-variance and momentum, and torch's optimisers move a whole tensor or none of it.
    """

    moments: Tensor  # [3, elements]: Adam's two means, and the count of steps
    losses: Tensor  # the latest of each task, to stand in while it has no label: 0 would mislead a non-linear weighting
    weights: Tensor
    learning_rate: Tensor

    def __init__(self, weighting: nn.Module, n_tasks: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weighting: Any = weighting.to(dtype)
        self._trained = [parameter for parameter in weighting.parameters() if parameter.requires_grad]
        self.register_buffer("moments", torch.zeros(3, sum(map(torch.numel, self._trained)), dtype=dtype))
        self.register_buffer("losses", torch.ones(n_tasks, dtype=dtype))
        self.register_buffer("weights", torch.ones(n_tasks, dtype=dtype))
        self.register_buffer("learning_rate", torch.zeros((), dtype=dtype), persistent=False)
        self.is_linear = type(weighting) in (UW, FixedWeights, EqualWeights)

    def reset(self) -> None:
        self.moments.zero_()
        self.losses.fill_(1)
        self.weights.fill_(1)
        if isinstance(self.weighting, Stateful):
            self.weighting.reset()

    def weigh(self, losses: Tensor, n_labelled: Tensor) -> Weighed:
        latest = torch.where(n_labelled > 0, losses.detach(), self.losses)
        if self.is_linear:
            return Weighed(latest, self.weighting.weights, self.weighting.gradients(latest) if self._trained else [])
        total = self.weighting(latest.requires_grad_())
        if total.dim():
            raise InputError(f"the weighting must return one number, found shape {tuple(total.shape)}")
        weights, *gradients = torch.autograd.grad(total, [latest, *self._trained], materialize_grads=True)
        return Weighed(latest.detach(), weights, gradients)

    def current(self) -> dict[str, Tensor]:
        """What is logged for each task."""
        log_var = getattr(self.weighting, "log_var", None)
        return {"weight": self.weights} | ({} if log_var is None else {"sigma2": log_var.detach().exp()})

    @torch.no_grad()
    def learn(self, weighed: Weighed, active: Tensor) -> None:
        """Step the parameters of the `active` tasks; one that is not per task moves if any task is active."""
        self.losses.copy_(torch.where(active, weighed.losses, self.losses))
        self.weights.copy_(torch.where(active, weighed.weights, self.weights))
        if not self._trained:
            return
        masks = [active if p.shape == active.shape else active.any().expand(p.numel()) for p in self._trained]
        moving, gradient = torch.cat(masks), torch.cat([gradient.flatten() for gradient in weighed.gradients])
        mean, square, count = self.moments
        moved = [mean.lerp(gradient, 1 - _BETAS[0]), square.lerp(gradient.square(), 1 - _BETAS[1]), count + 1]
        self.moments.copy_(torch.where(moving, torch.stack(moved), self.moments))
        step = mean / (1 - _BETAS[0] ** count) / ((square / (1 - _BETAS[1] ** count)).sqrt() + 1e-8)
        steps = torch.where(moving, self.learning_rate * step, 0).split(
            [parameter.numel() for parameter in self._trained]
        )
        for parameter, part in zip(self._trained, steps, strict=True):
            parameter.sub_(part.view_as(parameter))
