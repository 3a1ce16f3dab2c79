"""Classification where a row's class may be one that training never saw."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mtrobust.core.objectives import Classification
from mtrobust.core.tasks import Task
from mtrobust.tables.columns import Categories

__all__ = ["open_classification"]


@dataclass(frozen=True)
class _OpenClassification(Classification):
    """An unseen class is always an error. Its loss is that of an even guess, so it cannot sway the choice of model."""

    def checked(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        is_unseen = target == Categories.UNSEEN
        return super().checked(target.masked_fill(is_unseen, 0), dtype).masked_fill(is_unseen, Categories.UNSEEN)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        is_unseen = target == Categories.UNSEEN
        losses = super().loss(logits, target.masked_fill(is_unseen, 0))
        return losses.masked_fill(is_unseen.view_as(losses), math.log(self.n_classes + 1))


def open_classification(name: str, n_classes: int) -> Task:
    return Task.of_labels(_OpenClassification(name, n_classes=n_classes), "classification", n_classes, None, None)
