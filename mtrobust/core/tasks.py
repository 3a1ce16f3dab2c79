"""A task: a name, a per-example loss and the metrics that judge it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtrobust.errors import InputError, require_choice, require_count

__all__ = ["ERROR_LOSSES", "MISSING_CLASS", "Metric", "Task", "is_missing"]

MISSING_CLASS = -100

ERROR_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "squared": torch.square,
    "huber": lambda error: F.huber_loss(error, torch.zeros_like(error), reduction="none"),
    "absolute": torch.abs,
}

PerExample = Callable[[Tensor, Tensor], Tensor]
Kind = Literal["regression", "classification", "custom"]


class Metric(NamedTuple):
    """`finish` applied to the mean of `per_example(output, target)` over the labelled rows."""

    per_example: PerExample
    finish: Callable[[float], float] = float


@dataclass(frozen=True)
class Task:
    """One thing that the model predicts.

    Args:
        name: Names the task in logs, and in a model output or a target that is a dict.
        loss: Maps the task's output and target to one loss a row.
        width: How many columns the task takes when the model returns one tensor for all tasks.
        metrics: What validation reports besides the loss.

    >>> task = Task("count", lambda output, target: (output[:, 0] - target).abs())
    >>> task.loss(torch.tensor([[1.0], [5.0]]), torch.tensor([2.0, 2.0]))
    tensor([1., 3.])
    """

    name: str
    loss: PerExample
    width: int = field(default=1, kw_only=True)
    metrics: Mapping[str, Metric] = field(default_factory=dict, kw_only=True, hash=False)
    kind: Kind = field(default="custom", kw_only=True)
    error_loss: str | None = field(default=None, kw_only=True)  # a regression task's key in ERROR_LOSSES

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"a task's name must be a non-empty string, found {self.name!r}")
        require_count(f"the width of task {self.name!r}", self.width)

    @property
    def all_metrics(self) -> dict[str, Metric]:
        """With the loss, and an "error" that can be averaged over tasks, which is the loss unless `metrics` has one."""
        return {"loss": Metric(self.loss), "error": Metric(self.loss), **self.metrics}

    @property
    def growth(self) -> int:
        """The power with which the loss is known to grow."""
        return 2 if self.error_loss == "squared" else 1

    @classmethod
    def regression(cls, name: str, width: int = 1, *, loss: str = "squared", unit: float = 1.0) -> "Task":
        """The "squared", "huber" (δ = 1) or "absolute" error, averaged over the target's entries that are not NaN.

        `unit` is the size of one target unit in yours (the standard deviation, for a standardised target). It scales
        the RMSE and MAE, not the loss.
        """

        def mean_error(size: Callable[[Tensor], Tensor]) -> PerExample:
            def per_example(output: Tensor, target: Tensor) -> Tensor:
                if output.squeeze().shape != target.squeeze().shape:
                    raise InputError(_mismatch(name, f"the target's shape {tuple(target.shape[1:])}", output))
                known = ~target.isnan()
                return _row_mean(size(torch.where(known, output.reshape(target.shape) - target, 0)), known)

            return per_example

        require_choice("loss", loss, tuple(ERROR_LOSSES))
        metrics = {
            "error": Metric(mean_error(torch.square), math.sqrt),
            "rmse": Metric(mean_error(torch.square), lambda mean: unit * mean**0.5),
            "mae": Metric(mean_error(torch.abs), lambda mean: unit * mean),
        }
        return cls(
            name, mean_error(ERROR_LOSSES[loss]), width=width, metrics=metrics, kind="regression", error_loss=loss
        )

    @classmethod
    def classification(cls, name: str, n_classes: int) -> "Task":
        """Cross-entropy of logits [rows, n_classes, ...], averaged over the labels that are not −100."""
        require_count(f"n_classes of task {name!r}", n_classes, minimum=2)

        def labels_for(logits: Tensor, target: Tensor) -> Tensor:
            if logits.shape[1:2] != (n_classes,) or logits.numel() != n_classes * target.numel():
                raise InputError(_mismatch(name, f"{n_classes} logits for each label", logits))
            return target.nan_to_num(MISSING_CLASS).long().reshape(len(logits), *logits.shape[2:])

        def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
            labels = labels_for(logits, target)
            losses = F.cross_entropy(logits, labels, ignore_index=MISSING_CLASS, reduction="none")
            return _row_mean(losses, labels != MISSING_CLASS)

        def correct(logits: Tensor, target: Tensor) -> Tensor:
            labels = labels_for(logits, target)
            return _row_mean((logits.argmax(1) == labels).to(logits.dtype), labels != MISSING_CLASS)

        metrics = {"error": Metric(correct, lambda accuracy: 1 - accuracy), "accuracy": Metric(correct)}
        return cls(name, cross_entropy, width=n_classes, metrics=metrics, kind="classification")


def is_missing(target: Tensor, kind: Kind) -> Tensor:
    """NaN is missing, and so is −100 where it is a class: in a classification task, or any other's integer target."""
    missing = target.isnan()
    integer = not target.is_floating_point() and target.dtype.is_signed
    if (kind == "classification" and target.dtype.is_signed) or (kind == "custom" and integer):
        missing |= target == MISSING_CLASS
    return missing


def _row_mean(values: Tensor, known: Tensor) -> Tensor:
    if values.dim() == 1:
        return values
    return values.flatten(1).sum(1) / known.flatten(1).sum(1).clamp(min=1)


def _mismatch(name: str, expected: str, output: Tensor) -> str:
    return f"task {name!r} expects an output with {expected}, found shape {tuple(output.shape[1:])} for each row"
