"""`fit_cost`: a cost whose shape and size come from how the inputs differ between training and deployment."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtrobust.errors import InputError, require_number
from mtrobust.robust.mahalanobis import MahalanobisCost, SeenShift
from mtrobust.robust.site import Site
from mtrobust.shift.drift import guarded_parts
from mtrobust.shift.inputs import Inputs, read_inputs, require_enough_rows, with_columns_of
from mtrobust.shift.moments import mean_shift, shrunk_covariance, widenings

__all__ = ["fit_cost"]

_MOST_FEATURES, _MOST_GROUPS, _MOST_RANK = 4096, 50, 64
_LEAST_LENGTH = 0.1  # Mahalanobis's. Guarding against less would change a linear model's error by under 0.5%.


class _Pair(NamedTuple):
    train: Tensor
    shifted: Tensor


def fit_cost(
    train: Any,
    deployment: Any = None,
    *,
    groups: Any = None,
    fixed: Any = None,
    all_drift: bool = False,
    rho: float = 0.1,
) -> MahalanobisCost:
    """A cost that moves rows along the drift that the inputs show. With none, it moves nothing. No label is needed.

    A shift of the kind by which training rows already differ is taken for a real change, and is left alone.

    Args:
        train: The training inputs [rows, ...]: a tensor, array, data frame or `Table`. NaN marks a gap.
        deployment: Inputs from where the model will run, in the same form.
        groups: In its place, each training row's site, year or the like. Each group is set against the others.
        fixed: True for features that never move, as for `RobustLoss`. None is a `Table`'s own.
        all_drift: Takes the whole shift for drift, where you know that the targets do not follow it.
        rho: The radius at which the moves are as large as the drift. It is the default ρ of the loss and the trainer.
    """
    require_number("rho", rho)
    if (deployment is None) == (groups is None):
        raise InputError("fit_cost needs either deployment inputs or the training rows' groups")
    inputs = read_inputs(train, "training data")
    is_free = _free_features(inputs, fixed)
    mean = inputs.values.nanmean(0).nan_to_num(0)
    rows = _filled(inputs.values, mean)
    if groups is None:
        shifted = _read_deployment(with_columns_of(train, deployment), inputs, is_free)
        pairs = iter([_Pair(rows, _filled(shifted, mean))])
    else:
        pairs = _each_against_the_rest(rows, _codes(groups, inputs))

    drifts, seen = [], []
    for pair in pairs:
        drifts.append(_drift(pair, is_free, all_drift))
        seen.append(_seen(pair, is_free))
    factor = torch.cat(drifts, dim=1) / math.sqrt(len(drifts))
    farthest = max(seen, key=lambda own: float((own.mean / own.std).nan_to_num(0, 0, 0).norm()))
    summary = farthest._replace(guarded=factor.norm(dim=1), names=inputs.names)
    return MahalanobisCost(factor=_compressed(factor) / rho, seen=summary)


def _drift(pair: _Pair, is_free: Tensor, all_drift: bool) -> Tensor:
    """[features, rank], in the inputs' units."""
    std = pair.train.std(0)
    std = torch.where(std > 0, std, (pair.shifted - pair.train[0]).square().mean(0).sqrt())
    moves = is_free & (std > 0)
    if not moves.any():
        return std.new_zeros(len(std), 0)
    train, shifted = (((rows - pair.train.mean(0)) / std)[:, moves] for rows in pair)
    covariance = shrunk_covariance(train)
    parts = torch.cat([mean_shift(train, shifted, covariance), widenings(train, shifted)])
    if len(parts) and not all_drift:
        parts = guarded_parts(parts, covariance, len(train), len(shifted))
    parts = parts[covariance.lengths(parts) > _LEAST_LENGTH]
    factor = std.new_zeros(len(std), len(parts))
    factor[moves] = (parts * std[moves]).T
    return factor


def _seen(pair: _Pair, is_free: Tensor) -> SeenShift:
    mean, std = (pair.shifted.mean(0) - pair.train.mean(0)) * is_free, pair.train.std(0)
    return SeenShift(mean, std, torch.where(is_free, pair.shifted.std(0), std), guarded=torch.zeros_like(std))


def _compressed(factor: Tensor) -> Tensor:
    """With the same factor·factorᵀ, in no more columns than it needs."""
    if factor.shape[1] <= min(len(factor), _MOST_RANK):
        return factor
    sizes = factor.norm(dim=1, keepdim=True)
    mixes = torch.linalg.svd((factor / sizes).nan_to_num(0), full_matrices=False).Vh
    return factor @ mixes[:_MOST_RANK].T


def _free_features(inputs: Inputs, fixed: Any) -> Tensor:
    if callable(fixed):
        raise InputError("fit_cost needs `fixed` as a mask over a row, not as a function")
    is_free = Site(fixed=inputs.fixed if fixed is None else fixed).static_mask(inputs.row_shape)
    is_free = torch.ones(inputs.row_shape.numel(), dtype=torch.bool) if is_free is None else is_free.cpu()
    if not 0 < (count := int(is_free.sum())) <= _MOST_FEATURES:
        raise InputError(
            f"fit_cost takes 1 to {_MOST_FEATURES:,} features that can move, found {count:,}. "
            "For larger rows, fit it on their last axes, or on a layer's outputs"
        )
    return is_free


def _read_deployment(data: Any, train: Inputs, is_free: Tensor) -> Tensor:
    inputs = read_inputs(data, "deployment data")
    if inputs.row_shape != train.row_shape:
        raise InputError(
            f"a deployment row has the shape {tuple(inputs.row_shape)}, and a training row {tuple(train.row_shape)}"
        )
    is_lost = is_free & inputs.values.isnan().all(0) & ~train.values.isnan().all(0)
    if is_lost.any():
        place = int(is_lost.nonzero()[0])
        name = repr(train.names[place]) if train.names else f"feature {place}"
        raise InputError(f"the deployment data has no number for {name}. If it never will, leave it out of the inputs")
    return inputs.values


def _filled(values: Tensor, mean: Tensor) -> Tensor:
    return torch.where(values.isnan(), mean, values)


def _codes(groups: Any, inputs: Inputs) -> Tensor:
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (inputs.n_given,):
        raise InputError(f"groups must have a value for each of the {inputs.n_given:,} rows, found {labels.shape}")
    names, codes, counts = np.unique(labels[inputs.rows].astype(str), return_inverse=True, return_counts=True)
    if not 2 <= len(names) <= _MOST_GROUPS:
        raise InputError(f"fit_cost takes 2 to {_MOST_GROUPS} groups, found {len(names):,}")
    require_enough_rows(int(counts.min()), f"group {str(names[counts.argmin()])!r}")
    return torch.from_numpy(codes)


def _each_against_the_rest(rows: Tensor, codes: Tensor) -> Iterator[_Pair]:
    """The rest are given one mean, or their own drift would pass for the way in which rows really vary."""
    means = torch.stack([rows[codes == code].mean(0) for code in range(int(codes.max()) + 1)])
    centred = rows - means[codes]
    for code in range(len(means)):
        yield _Pair(centred[codes != code] + rows[codes != code].mean(0), rows[codes == code])
