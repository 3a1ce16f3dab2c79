"""The learning-rate schedule."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from mtrobust.core.sketch import near
from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.optimizers import settings_of

__all__ = ["Schedule", "SchedulerFactory"]

SchedulerFactory = Callable[[Any, int], Any]
_SKETCHED_STEPS = 20_000
_SCHEDULED = ("lr", "momentum", "betas")


class Schedule:
    """A scheduler is stepped once after each step, skipped or not; `ReduceLROnPlateau` after each validation.

    A resume steps a new one up to its place. Its `state_dict` could hold code, and would undo an extension.
    """

    def __init__(self, optimizer: Optimizer, factory: SchedulerFactory | None, config: TrainConfig) -> None:
        self.optimizer, self.steps, self._step = optimizer, config.steps, 0
        self.scheduler: Any
        if factory is None:
            self.scheduler = LambdaLR(optimizer, config.learning_rate_share)
        else:
            self.scheduler = factory(optimizer, config.steps) if callable(factory) else None
        if getattr(self.scheduler, "optimizer", None) is not optimizer:
            raise InputError(
                "scheduler must be a function from the optimiser and the number of steps to a scheduler of that "
                "optimiser, such as lambda optimizer, steps: PolynomialLR(optimizer, steps)"
            )
        self.follows_validation = isinstance(self.scheduler, ReduceLROnPlateau)

    @property
    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def move_to(self, step: int) -> None:
        """Set the rates for the step of that number."""
        if self._step == 0 and step and not self.follows_validation:
            with warnings.catch_warnings():  # that the optimiser has not stepped: it was skipped, or is resumed
                warnings.simplefilter("ignore", UserWarning)
                self.scheduler.step()
            self._step = 1
        for _ in range(0 if self.follows_validation else step - self._step):
            self.scheduler.step()
        self._step = step

    def after_validation(self, value: float) -> None:
        if self.follows_validation:
            self.scheduler.step(value)

    def sketch(self) -> dict[str, Any]:
        """Of its early course. This uses the schedule up."""
        rates = []
        for step in torch.linspace(0, min(self.steps, _SKETCHED_STEPS) - 1, 12).long().tolist():
            self.move_to(step)
            rates += self.learning_rates
        return near(torch.tensor(rates, dtype=torch.float64), rounding=1e-6)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "steps": self.steps,
            "groups": [settings_of(group) for group in self.optimizer.param_groups],
            "plateau": self.scheduler.state_dict() if self.follows_validation else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.move_to(state["step"])
        if self.follows_validation:
            self.scheduler.load_state_dict(state["plateau"])
        # The groups hold what a callback or the optimiser itself has changed. An extension has its own rates.
        ignored = _SCHEDULED if state["steps"] != self.steps and not self.follows_validation else ()
        for group, stored in zip(self.optimizer.param_groups, state["groups"], strict=False):
            for key in stored.keys() - set(ignored):
                is_tensor = isinstance(group.get(key), torch.Tensor)
                group[key] = stored[key].to(group[key].device) if is_tensor else stored[key]
