"""A cost with a shape: moves are cheap along the directions in which the data is expected to shift."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtrobust.core.sketch import pattern
from mtrobust.core.stateful import at_least_float32
from mtrobust.errors import InputError
from mtrobust.robust.axes import Axes
from mtrobust.robust.costs import Cost, NormCost

__all__ = ["MahalanobisCost", "SeenShift"]

_ASYMMETRY, _OFF_AXES = 1e-4, 1e-2  # shares that rounding explains, of the largest entry and of a move


class SeenShift(NamedTuple):
    """What `fit_cost` saw. Each tensor has a value for each feature, in the inputs' units."""

    mean: Tensor  # of the deployment rows less the training rows; or of the farthest group less all rows
    std: Tensor  # of the training rows
    shifted_std: Tensor
    guarded: Tensor  # the size of the part that was taken for drift
    names: list[str] | None = None


class MahalanobisCost(Cost):
    """(Δxᵀ Σ⁻¹ Δx)^(power/2) + kappa·‖Δy‖^power. At the radius ρ, a row moves ρ standard deviations of Σ.

    Σ covers a whole row, or its last axes: one over an embedding's values holds for each token. Rows never move in a
    direction where Σ is 0.

    Args:
        covariance: Σ, as [values, values].
        factor, diagonal: In its place, Σ = factor·factorᵀ + diag(diagonal), from [values, rank] and from a number or
            [values]. Either may be left out. Time and memory then grow with the rank, and not with values².
        power, kappa: As for `NormCost`.
        seen: The shift that Σ was learned from, for the report.

    >>> MahalanobisCost([[4.0, 0.0], [0.0, 1.0]])(torch.zeros(2, 2), torch.tensor([[2.0, 0.0], [0.0, 2.0]]))
    tensor([1., 4.])
    """

    def __init__(
        self,
        covariance: Any = None,
        *,
        factor: Any = None,
        diagonal: Any = None,
        power: float = 2.0,
        kappa: float = math.inf,
        seen: SeenShift | None = None,
    ) -> None:
        self._in_coordinates = NormCost(2, power, kappa)
        self.power, self.kappa, self.seen = power, kappa, seen
        if (covariance is None) == (factor is None and diagonal is None):
            raise InputError("a MahalanobisCost needs either a covariance, or a factor, a diagonal or both")
        self.factor = _root_of(covariance) if covariance is not None else _checked_factor(factor, diagonal)
        self.diagonal = None if diagonal is None else _checked_diagonal(diagonal, len(self.factor))
        self._axes = _axes_of(self.factor, self.diagonal)
        if self.is_still and self.moves_labels:
            raise InputError("the covariance is 0, so no input can move; to move targets alone, fix the inputs instead")

    @property
    def axes(self) -> Axes:
        return self._axes

    @property
    def moves_labels(self) -> bool:
        return self._in_coordinates.moves_labels

    @property
    def is_still(self) -> bool:
        return not self._axes.n_coordinates

    def as_norm(self) -> NormCost | None:
        return self._in_coordinates if type(self) is MahalanobisCost else None  # a subclass may charge something else

    def as_ball(self) -> Cost:
        if self.is_still:
            return super().as_ball()
        return MahalanobisCost(factor=self.factor, diagonal=self.diagonal, power=math.inf)

    def times(self, vectors: Tensor) -> Tensor:
        """Σv, for each row v of `vectors`."""
        product = vectors.double() @ self.factor @ self.factor.T
        return product if self.diagonal is None else product + vectors * self.diagonal

    def __call__(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None = None, zeta_labels: Tensor | None = None
    ) -> Tensor:
        move = at_least_float32(zeta - xi)
        self._axes.n_blocks(move.shape[1:])
        coordinates = self._coordinates_of(move.double().reshape(-1, len(self.factor))).view(len(move), -1)
        cost = self._in_coordinates(torch.zeros_like(coordinates), coordinates, xi_labels, zeta_labels)
        return cost.to(move.dtype)

    def _coordinates_of(self, moves: Tensor) -> Tensor:
        """The shortest δ for which the move is factor·δ₁ + √diagonal·δ₂. Infinite where there is none."""
        factor = self.factor.to(moves.device)
        if self.diagonal is None:
            along = moves @ torch.linalg.pinv(factor).T
            is_off_axes = (moves - along @ factor.T).norm(dim=1) > _OFF_AXES * moves.norm(dim=1)
            return torch.cat([along, torch.where(is_off_axes, math.inf, 0)[:, None]], dim=1)
        scale = self.diagonal.to(moves.device).sqrt()
        factor, moves = factor / scale[:, None], moves / scale
        gram = factor.T @ factor + torch.eye(factor.shape[1], dtype=factor.dtype, device=factor.device)
        along = torch.linalg.solve(gram, moves @ factor, left=False)
        return torch.cat([along, moves - along @ factor.T], dim=1)

    def __str__(self) -> str:
        return str(self._in_coordinates).replace("-2-", "-mahalanobis-", 1)


def _numbers(values: Any, name: str) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.float64).detach().to("cpu", copy=True)
    if not tensor.isfinite().all():
        raise InputError(f"the {name} must be finite")
    return tensor


def _checked_factor(factor: Any, diagonal: Any) -> Tensor:
    if factor is None:
        return torch.zeros(_numbers(diagonal, "diagonal").numel(), 0, dtype=torch.float64)
    matrix = _numbers(factor, "factor")
    if matrix.dim() != 2 or not len(matrix):
        raise InputError(f"the factor must be [values, rank], found the shape {tuple(matrix.shape)}")
    return matrix[:, matrix.any(0)]


def _checked_diagonal(diagonal: Any, n_values: int) -> Tensor:
    variances = _numbers(diagonal, "diagonal").flatten()
    if len(variances) not in (1, n_values):
        raise InputError(f"the diagonal must be one number or {n_values}, as the factor has, found {len(variances)}")
    if not (variances > 0).all():
        raise InputError("the diagonal must be above 0; to hold features still, use `fixed`")
    return variances.expand(n_values).clone()


def _root_of(covariance: Any) -> Tensor:
    """A factor with a column for each direction that moves. Correlations are decomposed, so units do not matter."""
    is_double = torch.as_tensor(covariance).dtype == torch.float64
    matrix = _numbers(covariance, "covariance")
    if matrix.dim() != 2 or len(matrix) != matrix.shape[1] or not len(matrix):
        raise InputError(f"the covariance must be a square matrix, found the shape {tuple(matrix.shape)}")
    stds = matrix.diagonal().abs().sqrt()
    stds = torch.where(stds > 0, stds, 1)
    correlations = matrix / stds / stds[:, None]
    if (correlations - correlations.T).abs().max() > _ASYMMETRY:
        raise InputError("the covariance must be symmetric")
    variances, directions = torch.linalg.eigh(correlations)
    if variances[0] < -_ASYMMETRY * variances.abs().max():
        raise InputError("the covariance must be positive semi-definite, but has a negative variance in some direction")
    moves = variances > (1e-13 if is_double else 1e-6) * variances[-1]
    root = directions[:, moves] * variances[moves].sqrt()
    return stds[:, None] * (root @ directions.T if moves.all() else root)


def _axes_of(factor: Tensor, diagonal: Tensor | None) -> Axes:
    """A square root of Σ. With s = √diagonal and factor/s = U·diag(σ)·Vᵀ, it is s(I + U·diag(√(1 + σ²) − 1)·Uᵀ)."""
    if diagonal is None:
        # Ranks must agree on the coordinates, whichever signs their hardware gave the directions.
        return Axes((factor * torch.where(pattern([len(factor)]) @ factor < 0, -1, 1)).T.contiguous())
    scale = diagonal.sqrt()
    directions, lengths, _ = torch.linalg.svd(factor / scale[:, None], full_matrices=False)
    outward = scale[:, None] * directions * ((1 + lengths.square()).sqrt() - 1)
    return Axes(outward.T.contiguous(), directions.contiguous(), scale)
