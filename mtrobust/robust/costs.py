"""Transport costs: what the adversary pays to move a row."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.stateful import at_least_float32
from mtrobust.errors import InputError
from mtrobust.robust.samplers import Sampler

__all__ = ["Cost", "HalfSphereCost", "NormCost"]


class Cost(Sampler, ABC):
    """The price of moving ξ to ζ, and by `Sampler`'s methods its reference law.

    The adversary's mean cost is held to ρ to the `power`. A move that costs inf is never made.
    """

    power: float = 1.0

    @abstractmethod
    def __call__(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None = None, zeta_labels: Tensor | None = None
    ) -> Tensor:
        """One cost a row. The labels are None unless they move."""

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class NormCost(Cost):
    """‖weights·Δx‖^power + kappa·‖Δy‖^power, each norm over all of a row's features.

    Args:
        norm: k, from 1 to inf.
        power: p, from 1.
        kappa: The price of moving a target; a class label changes at this cost. With inf, targets stay.
        normalized: Divides the cost by 1 + kappa, where that is finite.
        weights: Positive, and broadcast over a row. A feature of weight 2 moves half as far for the same cost.

    >>> NormCost(norm=1, power=2)(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
    tensor([49.])
    """

    norm: float = 2.0
    power: float = 2.0
    kappa: float = math.inf
    normalized: bool = False
    weights: Any = None

    def __post_init__(self) -> None:
        if not self.norm >= 1:
            raise InputError(f"the norm k must be at least 1, or inf, found {self.norm}")
        if not 1 <= self.power < math.inf:
            raise InputError(f"the power p must be finite and at least 1, found {self.power}")
        if not self.kappa > 0:
            raise InputError(f"kappa must be above 0, or inf, found {self.kappa}")
        if self.weights is not None:
            weights = torch.as_tensor(self.weights, dtype=torch.float64)
            if not ((weights > 0) & weights.isfinite()).all():
                raise InputError("weights must be finite and above 0; to hold features still, use `fixed`")
            object.__setattr__(self, "weights", weights.tolist())  # lists compare by value

    @property
    def moves_labels(self) -> bool:
        return math.isfinite(self.kappa)

    @property
    def divisor(self) -> float:
        return 1 + self.kappa if self.normalized and self.moves_labels else 1.0

    def __call__(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None = None, zeta_labels: Tensor | None = None
    ) -> Tensor:
        move = at_least_float32(zeta - xi)
        cost = self._of_move(move if self.weights is None else move * move.new_tensor(self.weights))
        if self.moves_labels and xi_labels is not None and zeta_labels is not None:
            cost = cost + self.kappa * self._of_move(at_least_float32(zeta_labels - xi_labels))
        return cost / self.divisor

    def _of_move(self, move: Tensor) -> Tensor:
        return torch.linalg.vector_norm(move.reshape(len(move), -1), self.norm, dim=1) ** self.power

    def __str__(self) -> str:
        kind, numbers = ("NLC", [self.kappa]) if self.moves_labels else ("NC", [])
        spelled = (repr(float(number)).removesuffix(".0") for number in (self.norm, self.power, *numbers))
        return "-".join(["t", kind, *spelled])


@dataclass(frozen=True)
class HalfSphereCost(Cost):
    """For rows on the unit sphere: c = −log⟨ξ, ζ⟩, infinite from a right angle on. ν is uniform where it is finite.

    >>> HalfSphereCost()(torch.tensor([[1.0, 0.0], [1.0, 0.0]]), torch.tensor([[0.6, 0.8], [-0.6, 0.8]]))
    tensor([0.5108,    inf])
    """

    def __call__(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None = None, zeta_labels: Tensor | None = None
    ) -> Tensor:
        return -(xi * zeta).flatten(1).sum(1).clamp(min=0).log()

    def sample(self, xi: Tensor, noise: Tensor, scale: float) -> Tensor:
        centre, point = xi.flatten(1), torch.nn.functional.normalize(noise.flatten(1))
        # Mirrored in the equator, not through the centre, which would make a ± pair of samples one point.
        below = (centre * point).sum(1, keepdim=True).clamp(max=0)
        return (point - 2 * below * centre).view_as(xi)
