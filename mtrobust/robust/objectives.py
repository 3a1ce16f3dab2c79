"""What an adversary maximises, from the model's output at its points."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, map_tensors, repeat_rows
from mtrobust.core.criteria import Criterion, TaskCriterion

__all__ = ["LabelChange", "Objective", "Scored", "SharedObjective"]


class Scored(NamedTuple):
    value: Tensor  # [rows, adversaries, samples]
    losses: Tensor  # [rows, tasks, samples], the tasks' ordinary losses
    label_cost: Tensor | None = None  # like `value`


@dataclass
class Objective:
    """One adversary for each of `tasks`, after that task's loss."""

    criterion: Criterion
    tasks: list[int]

    @property
    def n_adversaries(self) -> int:
        return len(self.tasks)

    def labelled(self, batch: Batch) -> Tensor:
        """[rows, tasks]"""
        return batch.labelled if len(self.tasks) == self.criterion.n_tasks else batch.labelled[:, self.tasks]

    def attacked(self, batch: Batch) -> Tensor:
        """[rows, adversaries]"""
        return self.labelled(batch)

    def score(self, output: Any, batch: Batch, target_moves: Tensor, stiffness: Tensor) -> Scored:
        """`target_moves` is [rows, adversaries, samples, values], with no values where targets stay."""
        losses = self.criterion.own_losses(output, batch.y, self.tasks, target_moves)
        return Scored(losses, losses)

    def log_mass(self, least_stiffness: float) -> float:
        """What the value lacks of being an expectation under ν, in units of ε."""
        return 0.0


@dataclass
class LabelChange(Objective):
    """The adversary may also change the class, at cost κ. The sum over classes is exact, from the same logits."""

    criterion: TaskCriterion
    kappa: float
    power: float
    epsilon: float

    def score(self, output: Any, batch: Batch, target_moves: Tensor, stiffness: Tensor) -> Scored:
        n_rows, n_adversaries, n_samples, _ = target_moves.shape
        parts = self.criterion.split_output(output)
        logits = [parts[task].view(n_rows, n_adversaries, n_samples, -1)[:, own] for own, task in enumerate(self.tasks)]
        by_class = -torch.stack(logits, dim=1).log_softmax(-1)
        labels = torch.stack([batch.y[task].reshape(n_rows) for task in self.tasks], dim=1)
        stays = labels[..., None, None] == torch.arange(by_class.shape[-1], device=labels.device)
        losses = torch.where(stays, by_class, 0).sum(-1)
        penalty = (stiffness * self.kappa / self.power)[:, None, None]
        scores = torch.where(stays, 0, (by_class - losses[..., None] - penalty) / self.epsilon)
        changed = torch.where(stays, 0, scores.detach().softmax(-1)).sum(-1)
        return Scored(losses + self.epsilon * scores.logsumexp(-1), losses, self.kappa * changed)

    def log_mass(self, least_stiffness: float) -> float:
        others = self.criterion.tasks[self.tasks[0]].width - 1
        return -math.log1p(others * math.exp(-least_stiffness * self.kappa / (self.power * self.epsilon)))


@dataclass
class SharedObjective(Objective):
    """One adversary, after the weighted sum of all tasks."""

    weights: Tensor  # [tasks]

    @property
    def n_adversaries(self) -> int:
        return 1

    def attacked(self, batch: Batch) -> Tensor:
        return batch.labelled.any(1, keepdim=True)

    def score(self, output: Any, batch: Batch, target_moves: Tensor, stiffness: Tensor) -> Scored:
        n_rows, _, n_samples, _ = target_moves.shape
        y = map_tensors(lambda target: repeat_rows(target, n_samples), batch.y)
        losses = self.criterion.all_losses(output, y, n_rows * n_samples).reshape(n_rows, n_samples, -1)
        losses = torch.where(batch.labelled[:, None], losses, 0)
        return Scored((losses * self.weights).sum(-1)[:, None], losses.mT)
