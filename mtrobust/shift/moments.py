"""How two sets of rows differ in mean and spread, beyond chance. Rows are standardised, in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Covariance", "mean_shift", "shrunk_covariance", "widenings"]

_LEAST_VARIANCE = 1e-5  # so that collinear inputs can be whitened
_SURE = 4.0  # standard errors
_MOST_WIDENINGS = 64


class Covariance(NamedTuple):
    variances: Tensor
    directions: Tensor  # as columns

    def power(self, exponent: float) -> Tensor:
        return self.directions * self.variances**exponent @ self.directions.T

    def lengths(self, vectors: Tensor) -> Tensor:
        """Mahalanobis's, of each row."""
        return (vectors @ self.directions / self.variances.sqrt()).norm(dim=1)


def shrunk_covariance(rows: Tensor) -> Covariance:
    """Each half of the rows gives the directions, and the other their variances.

    Few rows seem to vary less than they do in their flattest directions, where any new row would look like drift.
    """
    first, second = _halves(rows - rows.mean(0))
    total = rows.new_zeros(rows.shape[1], rows.shape[1])
    for chooser, judge in ((first, second), (second, first)):
        directions = torch.linalg.eigh(chooser.T @ chooser).eigenvectors
        total += directions * (judge @ directions).square().mean(0) @ directions.T
    variances, directions = torch.linalg.eigh(total / 2)
    return Covariance(variances.clamp(min=_LEAST_VARIANCE), directions)


def mean_shift(train: Tensor, shifted: Tensor, covariance: Covariance) -> Tensor:
    """The difference of the means as one row, or none if chance explains it, by the cube root of a χ² variable."""
    difference, spread = (shifted.mean(0) - train.mean(0))[None], math.sqrt(2 / (9 * train.shape[1]))
    by_chance = (1 / len(train) + 1 / len(shifted)) * train.shape[1] * (1 - spread**2 + _SURE * spread) ** 3
    return difference[covariance.lengths(difference).square() > by_chance]


def widenings(train: Tensor, shifted: Tensor) -> Tensor:
    """Rows v, such that the shifted rows have the extra covariance Σ v vᵀ.

    Half of each set finds the directions, and the other half tests them. A long tail widens the test's own margin.
    """
    (train_first, train_second), (first, second) = (_halves(rows - rows.mean(0)) for rows in (train, shifted))
    covariance = shrunk_covariance(train_first)
    whitening = covariance.power(-0.5)
    whitened = first @ whitening
    directions = torch.linalg.eigh(whitened.T @ whitened).eigenvectors[:, -_MOST_WIDENINGS:]
    before, after = ((rows @ (whitening @ directions)).square() for rows in (train_second, second))
    excess = after.mean(0) - before.mean(0)
    error = (after.var(0) / len(after) + before.var(0) / len(before)).sqrt()
    is_sure = excess > _SURE * error
    return (covariance.power(0.5) @ directions[:, is_sure] * excess[is_sure].sqrt()).T


def _halves(rows: Tensor) -> tuple[Tensor, Tensor]:
    """At random, as rows often come in runs or take turns."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[::2]], rows[order[1::2]]
