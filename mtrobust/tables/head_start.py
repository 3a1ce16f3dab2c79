"""What the default network is given before its first step, from quick fits to a sample of the training rows."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold
from torch import Tensor

from mtrobust.core.tasks import Task
from mtrobust.tables.network import TableNetwork
from mtrobust.tables.table import Table

__all__ = ["start_network"]

_RIDGE_ROWS, _ROWS, _LEAST_LABELS = 8192, 4096, 10
_TREES, _MOST_CLASSES = 30, 32
_LEAST_RELEVANCE, _MOST_RELEVANCE = 0.05, 2
_PENALTIES, _LOGISTIC_PENALTIES = np.logspace(-6, 4, 21), np.logspace(2, -2, 5)
_LOGIT_SCALE = 0.15
_STRAIGHT_HANDICAP = 1.1


class _Linear(NamedTuple):
    weight: np.ndarray  # [inputs, outputs]
    bias: np.ndarray
    error: float  # on rows that it was not fitted to
    left: float  # the size of what it leaves to the network


def start_network(
    network: TableNetwork, train: Table, radii: Sequence[float], seed: int, drift: Tensor | None = None
) -> None:
    """By itself, a network finds neither a linear law nor the few columns that matter in a small or wide table.

    `drift` is [features, rank]. The fits see rows that have moved along it, so they do not lean on what will drift.
    """
    tasks, (features, targets) = train.encoder.tasks, train.sample(_RIDGE_ROWS, seed)
    if drift is not None:
        normal = torch.randn(len(features), drift.shape[1], generator=torch.Generator().manual_seed(seed))
        features = features + normal @ drift.T.to(normal)
    inputs, n_features = network.linear_inputs(features).double().numpy(), features.shape[1]
    labelled = {}
    for index, labels in enumerate(targets.double().numpy().T):
        if (is_known := ~np.isnan(labels)).sum() >= _LEAST_LABELS and np.ptp(labels[is_known]) > 0:
            labelled[index] = is_known, labels[is_known]

    n_trees = max(round(_TREES / math.sqrt(len(tasks))), 4)
    gains = [
        _gains(inputs[rows, :n_features][:_ROWS], labels[:_ROWS], tasks[index], n_trees, seed)
        for index, (rows, labels) in labelled.items()
    ]
    relevance = np.sqrt(np.max(gains or [np.ones(n_features)], axis=0)).clip(_LEAST_RELEVANCE, _MOST_RELEVANCE)
    network.focus(relevance)

    starts = np.cumsum([0, *(task.width for task in tasks)])
    unused = np.zeros(len(network.bent))
    scalings = [np.append(np.ones(n_features), unused), np.append(relevance**2, unused)]
    for index, (rows, labels) in labelled.items():
        fit = None
        if tasks[index].error_loss == "squared":
            fit = _best_ridge(inputs[rows], labels, scalings, network.bent.numpy())
        elif tasks[index].kind == "classification" and tasks[index].width <= _MOST_CLASSES:
            fit = _best_logistic(inputs[rows][:_ROWS], labels[:_ROWS].astype(int), tasks[index].width, scalings, seed)
        if fit is not None:
            outputs = slice(starts[index], starts[index + 1])
            network.linear_weight[:, outputs] = torch.from_numpy(fit.weight)
            network.linear_bias[outputs] = torch.from_numpy(fit.bias)
            # The network must also be able to undo as much of it as the radius asks for.
            network.output_scale[outputs] = min(fit.left + radii[index % len(radii)], 1)


def _gains(features: np.ndarray, labels: np.ndarray, task: Task, n_trees: int, seed: int) -> np.ndarray:
    """How much a forest gains from each feature, with a mean of 1."""
    if task.kind == "classification":
        classes, counts = np.unique(labels, return_counts=True)
        labels = (labels[:, None] == classes[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]).squeeze()
    gains = _forest(n_trees, seed).fit(features, labels).feature_importances_
    return gains / gains.mean() if gains.any() else np.ones_like(gains)


def _forest(n_trees: int, seed: int) -> ExtraTreesRegressor:
    return ExtraTreesRegressor(n_trees, min_samples_leaf=3, max_features=0.5, random_state=seed)


def _best_ridge(inputs: np.ndarray, labels: np.ndarray, scalings: list[np.ndarray], bent: np.ndarray) -> _Linear:
    """A straight tail runs far off for a new, larger value. So it must earn its place, and never just trims a curve."""
    best = min((_ridge(inputs, labels, scaling) for scaling in scalings), key=lambda fit: fit.error)
    if not len(bent):
        return best
    straight = np.arange(inputs.shape[1] - len(bent), inputs.shape[1])
    spreads, scaling = inputs.std(0), scalings[0].copy()
    scaling[straight] = 1 / np.where(spreads[straight] > 0, spreads[straight], np.inf)
    effects = np.abs(_ridge(inputs, labels, scaling).weight[:, 0]) * spreads
    scaling[np.where(effects[straight] > effects[bent], bent, straight)] = 0  # each column keeps its stronger form
    mixed = _ridge(inputs, labels, scaling)
    return mixed if mixed.error * _STRAIGHT_HANDICAP < best.error else best


def _best_logistic(
    inputs: np.ndarray, labels: np.ndarray, n_classes: int, scalings: list[np.ndarray], seed: int
) -> _Linear | None:
    """Logits that are sure and wrong are slow to undo, so there are none where trees do better."""
    folds = list(KFold(4).split(inputs))
    if any(np.ptp(labels[seen]) == 0 for seen, _ in folds):
        return None
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # it is only a start
        fits = [_logistic(inputs, labels, n_classes, scaling, folds) for scaling in scalings]
    truth, by_trees = np.eye(n_classes)[labels], np.zeros((len(labels), n_classes))
    for seen, unseen in folds:
        by_trees[unseen] = _forest(_TREES // 2, seed).fit(inputs[seen], truth[seen]).predict(inputs[unseen])
    best = min(fits, key=lambda fit: fit.error)
    return best if best.error < np.square(by_trees - truth).mean() else None


def _ridge(inputs: np.ndarray, labels: np.ndarray, scaling: np.ndarray) -> _Linear:
    ridge = RidgeCV(_PENALTIES).fit(inputs * scaling, labels[:, None])
    error = math.sqrt(-ridge.best_score_)
    return _Linear((ridge.coef_ * scaling).reshape(-1, 1), np.reshape(ridge.intercept_, 1), error, left=error)


def _logistic(
    inputs: np.ndarray, labels: np.ndarray, n_classes: int, scaling: np.ndarray, folds: list[tuple[np.ndarray, ...]]
) -> _Linear:
    """Its error is the mean squared one of its probabilities."""
    scaled, chances = inputs * scaling, np.zeros((len(_LOGISTIC_PENALTIES), len(labels), n_classes))
    for seen, unseen in folds:
        model = LogisticRegression(warm_start=True)
        for own, penalty in zip(chances, _LOGISTIC_PENALTIES, strict=True):
            model.set_params(alpha=penalty).fit(scaled[seen], labels[seen])
            own[np.ix_(unseen, model.classes_)] = model.predict_proba(scaled[unseen])
    errors = np.square(chances - np.eye(n_classes)[labels]).mean((1, 2))
    model = LogisticRegression(alpha=_LOGISTIC_PENALTIES[errors.argmin()]).fit(scaled, labels)
    weight, bias = np.zeros((len(scaling), n_classes)), np.full(n_classes, -math.log(len(labels)))
    bias[model.classes_] = 0
    fitted = model.classes_[-len(model.coef_) :]  # of two classes, only the second has weights
    weight[:, fitted], bias[fitted] = (model.coef_ * scaling).T, model.intercept_
    return _Linear(weight, bias, float(errors.min()), left=_LOGIT_SCALE)
