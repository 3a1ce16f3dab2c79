"""Wasserstein-robust multi-task training with learned uncertainty weights."""

# The losses need only torch, and `mtrobust --help` not even that.
lazy from mtrobust.core.stateful import Stateful
lazy from mtrobust.core.tasks import Metric, Task
lazy from mtrobust.evaluation.assessment import assess
lazy from mtrobust.robust import Cost, HalfSphereCost, MahalanobisCost, NormCost, RobustLoss, Sampler, parse_cost
lazy from mtrobust.shift.fitting import fit_cost
lazy from mtrobust.tables.encoder import Encoder
lazy from mtrobust.tables.loading import load
lazy from mtrobust.tables.mlp import MLP
lazy from mtrobust.tables.table import Table
lazy from mtrobust.training.callbacks import Callback
lazy from mtrobust.training.config import TrainConfig
lazy from mtrobust.training.launch import join_launch
lazy from mtrobust.training.trainer import Trainer
lazy from mtrobust.training.tuning.any_model import tune
lazy from mtrobust.training.tuning.config import TuneConfig
lazy from mtrobust.weighting import UW, UWSO, EqualWeights, FixedWeights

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
