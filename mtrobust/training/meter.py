"""Averages the steps' readings on the device, until a row of metrics is due."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtrobust.core.stateful import Stateful
from mtrobust.errors import TrainingError
from mtrobust.robust.estimator import Readings

__all__ = ["MAX_SKIPPED_IN_A_ROW", "Meter"]

MAX_SKIPPED_IN_A_ROW = 25  # enough for fp16's loss scale to come down from any height that it reaches
_AVERAGED = ("robust_loss", "loss", "budget_used", "ess")


class Meter(nn.Module, Stateful):
    sums: Tensor  # [averaged + 1, tasks], over the applied steps in which the task had a label; last, their count
    epsilon: Tensor  # as of the latest such step
    skipped: Tensor  # steps skipped in all, and since the last applied one
    non_finite: Tensor  # the tasks whose loss was not finite in the latest step

    def __init__(self, names: Sequence[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.names = names
        self.register_buffer("sums", torch.zeros(len(_AVERAGED) + 1, len(names), dtype=dtype))
        self.register_buffer("epsilon", torch.zeros(len(names), dtype=dtype))
        self.register_buffer("skipped", torch.zeros(2, dtype=torch.int64))
        self.register_buffer("non_finite", torch.zeros(len(names), dtype=torch.bool))

    def reset(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()

    def add(self, readings: Readings, applied: Tensor) -> None:
        values = torch.stack([*(getattr(readings, name) for name in _AVERAGED), torch.ones_like(readings.loss)])
        counts, (in_all, in_a_row) = applied & (readings.n_labelled > 0), self.skipped
        self.sums.add_(torch.where(counts, values, 0))
        self.epsilon.copy_(torch.where(counts, readings.epsilon, self.epsilon))
        self.skipped.copy_(torch.stack([in_all + ~applied, torch.where(applied, 0, in_a_row + 1)]))
        self.non_finite.copy_(~readings.robust_loss.isfinite())

    def take_row(self, current: dict[str, Tensor]) -> dict[str, float]:
        """The means since the last row, and the `current` values, under keys like "loss/<task>"."""
        columns = dict(zip(_AVERAGED, self.sums[:-1] / self.sums[-1].clamp(min=1), strict=True))
        columns |= current | {"epsilon": self.epsilon}
        self.sums.zero_()
        return {
            f"{key}/{name}": value
            for key, values in columns.items()
            for name, value in zip(self.names, values.tolist(), strict=True)
        } | {"skipped_steps": int(self.skipped[0])}

    def require_progress(self, step: int, total_steps: int) -> None:
        """Stop a run whose steps keep being skipped, and say why."""
        streak = int(self.skipped[1])
        if streak < min(MAX_SKIPPED_IN_A_ROW, total_steps):
            return
        tasks = [repr(name) for name, bad in zip(self.names, self.non_finite.tolist(), strict=True) if bad]
        cause = f"the loss of {', '.join(tasks)}" if tasks else "the model's gradient"
        raise TrainingError(
            f"the {streak} steps up to step {step} were all skipped, because {cause} was not finite. "
            "Look for NaN or infinite inputs and targets, a loss undefined near them, or too high a learning rate"
        )
