"""A task: a name, a per-example loss and the metrics that judge it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from mtrobust.core.objectives import (
    ERROR_LOSSES,
    MISSING_CLASS,
    Average,
    Binary,
    Classification,
    Objective,
    Regression,
)
from mtrobust.errors import InputError, require_choice, require_count, require_number

__all__ = ["Metric", "Task"]

PerExample = Callable[[Tensor, Tensor], Tensor]
RowWeight = Callable[[Tensor], Tensor]
Kind = Literal["regression", "classification", "binary", "multilabel", "custom"]

_LARGEST_EXPONENT = 700  # of a float


class Metric(NamedTuple):
    """`finish` applied to the mean of `per_example(output, target)` over the labelled rows."""

    per_example: PerExample
    finish: Callable[[float], float] = float
    higher_is_better: bool | None = None
    row_weight: RowWeight | None = None  # from the target, how much each row counts in that mean


@dataclass(frozen=True)
class Task:
    """One thing that the model predicts.

    Args:
        name: Names the task in logs, and in a model output or a target that is a dict.
        loss: Maps the task's output and target to one loss a row.
        width: How many columns the task takes when the model returns one tensor for all tasks.
        metrics: What validation reports besides the loss. Each is a `Metric`, a metric of torchmetrics, or a pair of
            such a one and a function from the output and target to the arguments of its `update`.
        row_weight: Maps the target to how much each row counts in the task's mean, such as its number of tokens.

    >>> task = Task("count", lambda output, target: (output[:, 0] - target).abs())
    >>> task.loss(torch.tensor([[1.0], [5.0]]), torch.tensor([2.0, 2.0]))
    tensor([1., 3.])

    The built-in tasks take a row's loss as the mean over its known labels. With `average="rows"` every labelled row
    then counts alike, and with "labels" every label does: each token, or each pixel.
    """

    name: str
    loss: PerExample
    width: int = field(default=1, kw_only=True)
    metrics: Mapping[str, Any] = field(default_factory=dict, kw_only=True, hash=False)
    row_weight: RowWeight | None = field(default=None, kw_only=True)
    kind: Kind = field(default="custom", kw_only=True)
    error_loss: str | None = field(default=None, kw_only=True)  # a regression task's key in ERROR_LOSSES
    objective: Objective = field(default_factory=Objective, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"a task's name must be a non-empty string, found {self.name!r}")
        require_count(f"the width of task {self.name!r}", self.width)
        require_choice("average", self.objective.average, get_args(Average))
        for name, (metric, _) in self.whole_set_metrics.items():
            if not all(hasattr(metric, method) for method in ("update", "compute", "clone")):
                raise InputError(f"metric {name!r} must be a Metric or one of torchmetrics, found {metric!r}")
            if name in ("loss", "error", "rows"):
                raise InputError(f"the name {name!r} is taken; give that metric of task {self.name!r} another")

    @property
    def mean_metrics(self) -> dict[str, Metric]:
        """With the loss, and an "error" that can be averaged over tasks, which is the loss unless `metrics` has one."""
        loss = Metric(self.loss, higher_is_better=False, row_weight=self.row_weight)
        own = {name: metric for name, metric in self.metrics.items() if isinstance(metric, Metric)}
        return {"loss": loss, "error": loss, **own}

    @property
    def whole_set_metrics(self) -> dict[str, tuple[Any, Any]]:
        """Each metric of torchmetrics, with the user's function for its arguments or None."""
        others = {name: metric for name, metric in self.metrics.items() if not isinstance(metric, Metric)}
        return {name: metric if isinstance(metric, tuple) else (metric, None) for name, metric in others.items()}

    @property
    def growth(self) -> int:
        """The power with which the loss is known to grow."""
        return 2 if self.error_loss == "squared" else 1

    @classmethod
    def regression(
        cls,
        name: str,
        width: int = 1,
        *,
        loss: str = "squared",
        unit: float = 1.0,
        average: Average = "rows",
        metrics: Mapping[str, Any] | None = None,
    ) -> Task:
        """The "squared", "huber" (δ = 1) or "absolute" error of the target's entries that are not NaN.

        `unit` is the size of one target unit in yours (the standard deviation, for a standardised target). It scales
        the RMSE and MAE, not the loss.
        """
        require_choice("loss", loss, tuple(ERROR_LOSSES))
        objective = Regression(name, average)
        errors = {key: partial(objective.mean_error, size) for key, size in ERROR_LOSSES.items()}
        count = _label_count(objective)
        own = {
            "error": Metric(errors["squared"], math.sqrt, False, count),
            "rmse": Metric(errors["squared"], lambda mean: unit * mean**0.5, False, count),
            "mae": Metric(errors["absolute"], lambda mean: unit * mean, False, count),
        }
        return cls(
            name,
            errors[loss],
            width=width,
            metrics=own | dict(metrics or {}),
            row_weight=count,
            kind="regression",
            error_loss=loss,
            objective=objective,
        )

    @classmethod
    def classification(
        cls,
        name: str,
        n_classes: int,
        *,
        class_weights: Any = None,
        ignore_index: int = MISSING_CLASS,
        class_axis: Literal[1, -1] = 1,
        average: Average = "rows",
        metrics: Mapping[str, Any] | None = None,
    ) -> Task:
        """Cross-entropy of logits [rows, n_classes, ...], or with `class_axis=-1` of [rows, ..., n_classes].

        A label of −100 or `ignore_index` is missing. With `class_weights` the mean is weighted, as PyTorch's is.
        """
        require_count(f"n_classes of task {name!r}", n_classes, minimum=2)
        require_choice("class_axis", class_axis, (1, -1))
        weights = _weights(class_weights, f"class_weights of task {name!r}", (n_classes,))
        objective = Classification(
            name, average, weights, ignore_index=ignore_index, n_classes=n_classes, class_axis=class_axis
        )
        row_weight = _label_count(objective) if weights is None else objective.weighted_count
        return cls.of_labels(objective, "classification", n_classes, row_weight, metrics)

    @classmethod
    def next_token(cls, name: str, n_tokens: int, *, metrics: Mapping[str, Any] | None = None) -> Task:
        """A causal language model's: logits [rows, tokens, n_tokens] against the unshifted ids, over all tokens."""
        require_count(f"n_tokens of task {name!r}", n_tokens, minimum=2)
        objective = Classification(name, "labels", n_classes=n_tokens, class_axis=-1, predicts_next=True)
        return cls.of_labels(objective, "classification", n_tokens, objective.count, metrics)

    @classmethod
    def binary(
        cls,
        name: str,
        *,
        pos_weight: Any = None,
        ignore_index: int = MISSING_CLASS,
        average: Average = "rows",
        metrics: Mapping[str, Any] | None = None,
    ) -> Task:
        """Binary cross-entropy of one logit for each label. `pos_weight` multiplies the loss of a positive label."""
        weights = _weights(pos_weight, f"pos_weight of task {name!r}", (1,))
        objective = Binary(name, average, weights, ignore_index=ignore_index)
        return cls.of_labels(objective, "binary", 1, _label_count(objective), metrics)

    @classmethod
    def multilabel(
        cls,
        name: str,
        n_labels: int,
        *,
        pos_weight: Any = None,
        ignore_index: int = MISSING_CLASS,
        average: Average = "rows",
        metrics: Mapping[str, Any] | None = None,
    ) -> Task:
        """As `binary`, for logits and targets [rows, n_labels, ...]. `pos_weight` may have a value for each label."""
        weights = _weights(pos_weight, f"pos_weight of task {name!r}", (1, n_labels))
        objective = Binary(name, average, weights, ignore_index=ignore_index)
        return cls.of_labels(objective, "multilabel", n_labels, _label_count(objective), metrics)

    @classmethod
    def of_labels(
        cls,
        objective: Classification | Binary,
        kind: Kind,
        width: int,
        row_weight: RowWeight | None,
        metrics: Mapping[str, Any] | None,
    ) -> Task:
        count, loss, correct = _label_count(objective), objective.loss, objective.correct
        own = {
            "error": Metric(correct, lambda accuracy: 1 - accuracy, False, count),
            "accuracy": Metric(correct, float, True, count),
        }
        if isinstance(objective, Classification) and objective.predicts_next:
            own["perplexity"] = Metric(loss, lambda mean: math.exp(min(mean, _LARGEST_EXPONENT)), False, count)
        own |= metrics or {}
        return cls(
            objective.name, loss, width=width, metrics=own, row_weight=row_weight, kind=kind, objective=objective
        )


def _label_count(objective: Objective) -> RowWeight | None:
    return objective.count if objective.average == "labels" else None


def _weights(given: Any, name: str, counts: tuple[int, ...]) -> tuple[float, ...] | None:
    if given is None:
        return None
    weights = tuple(torch.as_tensor(given, dtype=torch.float64).flatten().tolist())
    if len(weights) not in counts:
        raise InputError(f"{name} must have {' or '.join(map(str, counts))} value(s), found {len(weights)}")
    for weight in weights:
        require_number(f"each value of {name}", weight, allow_zero=True)
    return weights
