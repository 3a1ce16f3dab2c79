"""Which model is the best so far, by validation metrics. The UW total is never read: it falls as σ² does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtrobust.core.tasks import Task
from mtrobust.errors import InputError
from mtrobust.evaluation.audit import Audit
from mtrobust.evaluation.metrics import Metrics

__all__ = ["Best", "audit_row", "require_metric", "validation_row"]

_MEANS = ("loss", "error")


def validation_row(metrics: Metrics) -> dict[str, float]:
    """Keys like "val_rmse/<task>", and "val_loss" and "val_error" for the means over tasks."""
    row = {f"val_{key}/{task}": value for task, values in metrics.items() for key, value in values.items()}
    means = _MEANS if metrics else ()
    return row | {f"val_{key}": sum(values[key] for values in metrics.values()) / len(metrics) for key in means}


def audit_row(names: Sequence[str], metrics: Metrics, audit: Audit) -> dict[str, float]:
    """The premium is from a sample of the rows, and is added to the loss on all of them."""
    row: dict[str, float] = {}
    robust = []
    for name, premium, quality in zip(names, audit.premium.tolist(), audit.quality.tolist(), strict=True):
        if name in metrics and not math.isnan(quality):
            robust.append(metrics[name]["loss"] + premium)
            row |= {f"val_robust_loss/{name}": robust[-1], f"search_quality/{name}": quality}
    return row | ({"val_robust_loss": sum(robust) / len(robust)} if robust else {})


def require_metric(name: str, tasks: Sequence[Task], is_audited: bool) -> None:
    known = [f"val_{key}" for key in _MEANS] + [f"val_{key}/{task.name}" for task in tasks for key in task.all_metrics]
    if is_audited:
        known += ["val_robust_loss", *(f"val_robust_loss/{task.name}" for task in tasks)]
    if name not in known:
        raise InputError(f"best_metric must be one of {known}, found {name!r}")


@dataclass
class Best:
    value: float | None = None
    step: int | None = None
    validations_since: int = 0

    def consider(self, row: Mapping[str, float], metric: str, step: int) -> bool:
        """Whether `row` is the new best."""
        if metric not in row:
            raise InputError(f"the validation data has no label for {metric}")
        value, sign = row[metric], -1 if metric.startswith("val_accuracy/") else 1
        if math.isfinite(value) and (self.value is None or sign * value < sign * self.value):
            self.value, self.step, self.validations_since = value, step, 0
            return True
        self.validations_since += 1
        return False
