"""Wasserstein-robust multi-task training with learned uncertainty weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtrobust.core.stateful import Stateful
    from mtrobust.core.tasks import Metric, Task
    from mtrobust.evaluation.assessment import assess
    from mtrobust.robust import Cost, HalfSphereCost, MahalanobisCost, NormCost, RobustLoss, Sampler, parse_cost
    from mtrobust.shift.fitting import fit_cost
    from mtrobust.tables.encoder import Encoder
    from mtrobust.tables.loading import load
    from mtrobust.tables.mlp import MLP
    from mtrobust.tables.table import Table
    from mtrobust.training.callbacks import Callback
    from mtrobust.training.config import TrainConfig
    from mtrobust.training.launch import join_launch
    from mtrobust.training.trainer import Trainer
    from mtrobust.training.tuning.any_model import tune
    from mtrobust.training.tuning.config import TuneConfig
    from mtrobust.weighting import UW, UWSO, EqualWeights, FixedWeights

__all__ = [
    "MLP",
    "UW",
    "UWSO",
    "Callback",
    "Cost",
    "Encoder",
    "EqualWeights",
    "FixedWeights",
    "HalfSphereCost",
    "MahalanobisCost",
    "Metric",
    "NormCost",
    "RobustLoss",
    "Sampler",
    "Stateful",
    "Table",
    "Task",
    "TrainConfig",
    "Trainer",
    "TuneConfig",
    "assess",
    "fit_cost",
    "join_launch",
    "load",
    "parse_cost",
    "tune",
]

# Imported on first use, lightest first: the losses need only torch, and `mtrobust --help` not even that.
_HOMES = (
    "training.config",
    "training.tuning.config",
    "core.stateful",
    "core.tasks",
    "training.callbacks",
    "weighting",
    "robust",
    "shift.fitting",
    "tables.mlp",
    "tables.loading",
    "tables.encoder",
    "tables.table",
    "evaluation.assessment",
    "training.launch",
    "training.trainer",
    "training.tuning.any_model",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if name in (module := import_module(f"mtrobust.{home}")).__all__:
            return getattr(module, name)
    raise AttributeError(f"module 'mtrobust' has no attribute {name!r}")
