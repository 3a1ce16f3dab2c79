"""What each kind of task knows about its labels: which are missing or wrong, their loss, and how much each counts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mtrobust.errors import InputError

__all__ = ["ERROR_LOSSES", "MISSING_CLASS", "Average", "Binary", "Classification", "Objective", "Regression"]

MISSING_CLASS = -100

ERROR_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "squared": torch.square,
    "huber": lambda error: F.huber_loss(error, torch.zeros_like(error), reduction="none"),
    "absolute": torch.abs,
}

Average = Literal["rows", "labels"]


@dataclass(frozen=True)
class Objective:
    """That of a task with a loss of its own. In the others, a row's loss is the mean over its known labels."""

    name: str = ""
    average: Average = "rows"
    weights: tuple[float, ...] | None = None  # of classes
    _weights_by_device: dict[torch.device, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def missing(self, target: Tensor) -> Tensor:
        is_integer = not target.is_floating_point() and target.dtype.is_signed
        return target == MISSING_CLASS if is_integer else target.isnan()

    def checked(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        """The target in the type that the loss takes, where the model works in `dtype`."""
        return target.to(dtype) if target.is_floating_point() else target

    def for_metric(self, output: Tensor, target: Tensor, metric: Any) -> tuple[Tensor, Tensor]:
        """What a metric of torchmetrics is given."""
        return output, target

    def count(self, target: Tensor) -> Tensor:
        """The known labels in each row."""
        return _row_count(~self.missing(target))

    def _weights_beside(self, tensor: Tensor) -> Tensor:
        """Copied to each device once, as a copy would make the host wait."""
        if tensor.device not in self._weights_by_device:
            self._weights_by_device[tensor.device] = torch.tensor(self.weights, device=tensor.device)
        return self._weights_by_device[tensor.device]

    def _like_target(self, output: Tensor, target: Tensor) -> Tensor:
        if output.squeeze().shape != target.squeeze().shape:
            raise self._mismatch(f"the target's shape {tuple(target.shape[1:])}", output)
        return output.reshape(target.shape)

    def _mismatch(self, expected: str, output: Tensor) -> InputError:
        found = tuple(output.shape[1:])
        return InputError(f"task {self.name!r} expects an output with {expected}, found shape {found} for each row")


@dataclass(frozen=True)
class Regression(Objective):
    def missing(self, target: Tensor) -> Tensor:
        return target.isnan()

    def checked(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        return target.to(dtype)

    def mean_error(self, size: Callable[[Tensor], Tensor], output: Tensor, target: Tensor) -> Tensor:
        known = ~target.isnan()
        return _row_mean(size(torch.where(known, self._like_target(output, target) - target, 0)), known)

    def for_metric(self, output: Tensor, target: Tensor, metric: Any) -> tuple[Tensor, Tensor]:
        output, known = self._like_target(output, target), ~target.isnan()
        if getattr(metric, "num_outputs", 1) > 1:
            whole = known.flatten(1).all(1)
            return output[whole], target[whole]
        return output[known], target[known]


@dataclass(frozen=True)
class _Labelled(Objective):
    ignore_index: int = MISSING_CLASS

    def missing(self, target: Tensor) -> Tensor:
        values = target if target.is_floating_point() else target.long()  # a byte cannot be compared with −100
        missing = values == MISSING_CLASS
        if self.ignore_index != MISSING_CLASS:
            missing = missing | (values == self.ignore_index)
        return missing | values.isnan() if values.is_floating_point() else missing

    def _refuse(self, target: Tensor, is_wrong: Tensor, allowed: str) -> None:
        if is_wrong.any():
            raise InputError(
                f"task {self.name!r} takes labels {allowed}, or {self.ignore_index} for a missing one, "
                f"found {target[is_wrong][0].item()}"
            )


@dataclass(frozen=True)
class Classification(_Labelled):
    n_classes: int = 2
    class_axis: int = 1
    predicts_next: bool = False  # the logits at each position are for the label at the next

    def missing(self, target: Tensor) -> Tensor:
        missing = super().missing(target)
        return F.pad(missing[:, 1:], (1, 0), value=True) if self.predicts_next else missing

    def checked(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        if self.predicts_next and target.dim() != 2:
            raise InputError(f"task {self.name!r} takes token ids [rows, tokens], found shape {tuple(target.shape)}")
        classes = target.nan_to_num(MISSING_CLASS).long()
        is_wrong = classes.clamp(0, self.n_classes - 1) != target
        self._refuse(target, is_wrong & ~self.missing(target), f"0 to {self.n_classes - 1}")
        return classes

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        logits, labels = self._paired(logits, target)
        losses = F.cross_entropy(logits, labels, ignore_index=MISSING_CLASS, reduction="none").view(len(target), -1)
        if losses.shape[1] == 1:
            return losses[:, 0]
        if self.weights is None:
            return _row_mean(losses, (labels != MISSING_CLASS).view_as(losses))
        weights = self._label_weights(labels).view_as(losses)
        total = weights.sum(1)
        return (losses * weights).sum(1) / torch.where(total > 0, total, 1)

    def correct(self, logits: Tensor, target: Tensor) -> Tensor:
        logits, labels = self._paired(logits, target)
        is_right, known = (logits.argmax(1) == labels).to(logits.dtype), labels != MISSING_CLASS
        return _row_mean(is_right.reshape(len(target), -1), known.reshape(len(target), -1))

    def weighted_count(self, target: Tensor) -> Tensor:
        """How much each row counts under class weights."""
        weights = self._label_weights(self._labels(target))
        return _row_sum(weights) / (1 if self.average == "labels" else self.count(target).clamp(min=1))

    def for_metric(self, output: Tensor, target: Tensor, metric: Any) -> tuple[Tensor, Tensor]:
        logits, labels = self._paired(output, target)
        known = labels != MISSING_CLASS
        chances = logits.movedim(1, -1)[known].softmax(1)
        is_binary = type(metric).__name__.startswith("Binary")  # some take a column for each class without a word
        if is_binary and self.n_classes > 2:
            raise InputError(f"it is for two classes, and the task has {self.n_classes}")
        return chances[:, 1] if is_binary else chances, labels[known]

    def _labels(self, target: Tensor) -> Tensor:
        labels = target.nan_to_num(MISSING_CLASS).long()
        if self.ignore_index != MISSING_CLASS:
            labels = labels.masked_fill(labels == self.ignore_index, MISSING_CLASS)
        return F.pad(labels[:, 1:], (0, 1), value=MISSING_CLASS) if self.predicts_next else labels

    def _label_weights(self, labels: Tensor) -> Tensor:
        return torch.where(labels == MISSING_CLASS, 0, self._weights_beside(labels)[labels.clamp(min=0)])

    def _paired(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """As `cross_entropy` takes them, without a copy of the logits."""
        fits = logits.dim() > 1 and logits.shape[self.class_axis] == self.n_classes
        if not fits or logits.numel() != self.n_classes * target.numel():
            hint = (
                " (with the classes last, pass class_axis=-1)"
                if logits.shape[-1] == self.n_classes and not fits
                else ""
            )
            raise self._mismatch(f"{self.n_classes} logits for each label{hint}", logits)
        logits = logits if self.class_axis == 1 else logits.flatten(0, -2)
        return logits, self._labels(target).reshape(len(logits), *logits.shape[2:])


@dataclass(frozen=True)
class Binary(_Labelled):
    """Each output is the logit of a label of its own. `weights` are those of positive labels, along axis 1."""

    def checked(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        self._refuse(target, ((target < 0) | (target > 1)) & ~self.missing(target), "from 0 to 1")
        return target.to(dtype)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        logits, known = self._like_target(logits, target), ~self.missing(target)
        positive = torch.where(known, target, 0).to(logits.dtype)
        weighted = positive
        if self.weights is not None:
            weighted = positive * self._weights_beside(logits).view(-1, *[1] * (logits.dim() - 2))
        losses = weighted * F.softplus(-logits) + (1 - positive) * F.softplus(logits)
        return _row_mean(torch.where(known, losses, 0), known)

    def correct(self, logits: Tensor, target: Tensor) -> Tensor:
        logits, known = self._like_target(logits, target), ~self.missing(target)
        return _row_mean((((logits > 0) == (target > 0.5)) & known).to(logits.dtype), known)

    def for_metric(self, output: Tensor, target: Tensor, metric: Any) -> tuple[Tensor, Tensor]:
        # Given logits, torchmetrics would take any batch of them that lies between 0 and 1 for probabilities.
        chances, labels, missing = (
            self._like_target(output, target).sigmoid(),
            (target > 0.5).long(),
            self.missing(target),
        )
        if not hasattr(metric, "num_labels"):
            return chances[~missing], labels[~missing]
        metric.ignore_index = MISSING_CLASS
        return chances, labels.masked_fill(missing, MISSING_CLASS)


def _row_sum(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)


def _row_count(mask: Tensor) -> Tensor:
    return mask.reshape(len(mask), -1).sum(1, dtype=torch.int32)


def _row_mean(values: Tensor, known: Tensor) -> Tensor:
    return values if values.dim() == 1 else _row_sum(values) / _row_count(known).clamp(min=1)
