"""Which model is the best so far, by validation metrics. The UW total is never read: it falls as σ² does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from mtrobust.core.tasks import Task
from mtrobust.errors import InputError
from mtrobust.evaluation.audit import Audit
from mtrobust.evaluation.metrics import Metrics
from mtrobust.robust.estimator import Readings
from mtrobust.training.config import TrainConfig

__all__ = ["Best", "audit_row", "balanced_row", "is_maximised", "loss_floor", "premium_shares", "validation_row"]

_MEANS = ("loss", "error")
_BALANCED = {"val_balanced_loss": "val_loss", "val_balanced_robust_loss": "val_robust_loss"}
_BY_NAME = {"loss": False, "error": False, "accuracy": True}


def validation_row(overall: Metrics, by_set: Mapping[str, Metrics]) -> dict[str, float]:
    """Keys like "val_rmse/<task>" and "val_rmse/<task>/<set>"; and "val_loss" and "val_error", the means over tasks."""
    row = {
        f"val_{key}/{task}{suffix}": value
        for suffix, metrics in {"": overall, **{f"/{name}": metrics for name, metrics in by_set.items()}}.items()
        for task, values in metrics.items()
        for key, value in values.items()
    }
    means = _MEANS if overall else ()
    return row | {f"val_{key}": sum(values[key] for values in overall.values()) / len(overall) for key in means}


def audit_row(names: Sequence[str], metrics: Metrics, audit: Audit) -> dict[str, float]:
    """The premium is from a sample of the rows, and is added to the loss on all of them."""
    row: dict[str, float] = {}
    robust = []
    for name, premium, quality in zip(names, audit.premium.tolist(), audit.quality.tolist(), strict=True):
        if name in metrics and not math.isnan(quality):
            robust.append(metrics[name]["loss"] + premium)
            row |= {f"val_robust_loss/{name}": robust[-1], f"search_quality/{name}": quality}
    return row | ({"val_robust_loss": sum(robust) / len(robust)} if robust else {})


def loss_floor(task: Task) -> float:
    """Added to a loss before a ratio is taken. A few labels that are all right can make it nearly 0, and say little."""
    return 1e-9 if task.kind in ("regression", "custom") else 0.1


def premium_shares(tasks: Sequence[Task], batches: Sequence[Readings]) -> dict[str, float]:
    """Each labelled task's premium over its plain loss."""
    shares = {}
    for index, task in enumerate(tasks):
        counts = [float(readings.n_labelled[index]) for readings in batches]
        if any(counts):
            loss = fmean([float(readings.loss[index]) for readings in batches], counts)
            robust_loss = fmean([float(readings.robust_loss[index]) for readings in batches], counts)
            shares[task.name] = (robust_loss - loss) / (abs(loss) + loss_floor(task))
    return shares


def balanced_row(row: Mapping[str, float], tasks: Sequence[Task], name: str) -> dict[str, float]:
    """The geometric mean of the tasks' losses, if `name` asks for it. In a plain mean a precise task has no say."""
    keys = {f"{_BALANCED.get(name)}/{task.name}": task for task in tasks}
    logs = [math.log(max(row[key], 0) + loss_floor(task)) for key, task in keys.items() if key in row]
    return {name: math.exp(sum(logs) / len(logs))} if logs else {}


def is_maximised(
    config: TrainConfig, tasks: Sequence[Task], sets: Sequence[str], is_audited: bool, has_callbacks: bool
) -> bool:
    """Whether a higher `best_metric` is better. One that no validation gives, or that does not say, is refused."""
    name, known = config.best_metric, _directions(tasks, sets, is_audited)
    # A metric of torchmetrics that has several values gives keys like "val_f1_3/<task>".
    metric, _, owner = name.partition("/")
    wider = [key for key in known if key.endswith(f"/{owner}") and metric.startswith(f"{key.partition('/')[0]}_")]
    has_whole_set = any(task.whole_set_metrics for task in tasks)
    key = name if name in known else wider[0] if wider and has_whole_set else None
    if key is None and not (has_callbacks and config.best_is):
        hint = "; for a value that a callback logs, also give best_is" if has_callbacks else ""
        raise InputError(f"best_metric must be one of {list(known)}, found {name!r}{hint}")
    if config.best_is is not None:
        return config.best_is == "highest"
    if key is None or (higher_is_better := known[key]) is None:
        raise InputError(
            f"best_metric {name} does not say which way it improves: "
            "give the metric higher_is_better, or set best_is to 'highest' or 'lowest'"
        )
    return higher_is_better


def _directions(tasks: Sequence[Task], sets: Sequence[str], is_audited: bool) -> dict[str, bool | None]:
    """Whether higher is better, for each key of a validation row."""
    known: dict[str, bool | None] = {f"val_{key}": False for key in (*_MEANS, "balanced_loss")}
    for task in tasks:
        metrics = task.mean_metrics | {name: metric for name, (metric, _) in task.whole_set_metrics.items()}
        for name, metric in metrics.items():
            direction = getattr(metric, "higher_is_better", None)
            for suffix in ("", *(f"/{set_name}" for set_name in sets)):
                known[f"val_{name}/{task.name}{suffix}"] = _BY_NAME.get(name) if direction is None else direction
    if is_audited:
        known |= dict.fromkeys(["val_robust_loss", *(f"val_robust_loss/{task.name}" for task in tasks)], False)
        known["val_balanced_robust_loss"] = False
    return known


@dataclass
class Best:
    value: float | None = None
    step: int | None = None
    validations_since: int = 0

    def consider(self, value: float, is_maximised: bool, step: int) -> bool:
        """Whether the finite `value` is the new best."""
        if self.value is None or (value > self.value if is_maximised else value < self.value):
            self.value, self.step, self.validations_since = value, step, 0
            return True
        self.validations_since += 1
        return False
