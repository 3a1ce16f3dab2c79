"""What the estimator needs from a proposal. docs/method.md derives each of them.

Coordinates are a row's features and then its target's values, scaled so that each has weight 1 in the cost.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtrobust.robust.noise import Noise
from mtrobust.robust.search import Course, Peak

__all__ = ["Proposal", "Room", "Samples", "Terms", "flatness"]

_LEAST_FLATNESS = 1 / 400  # so the loss's curvature makes a proposal at most 20 times as wide


class Terms(NamedTuple):
    """The numbers in each row's integrand, exp((L − λc) / ε) times the reference law."""

    lam: Tensor
    epsilon: Tensor
    noise_scale: Tensor  # ω
    stiffness: Tensor  # β = pλ + ε/ω^p: price and reference law together are exp(−βc / pε)
    n_moving: Tensor  # d, the coordinates that move


class Room(NamedTuple):
    """Where each row may go, as [rows, coordinates]. None is anywhere."""

    mask: Tensor | None  # 1 where a coordinate moves
    low: Tensor | None  # the least move that the bounds allow
    high: Tensor | None
    origin: Tensor | None  # the row itself, for a proposal that `needs_origin`

    def masked(self, values: Tensor) -> Tensor:
        return values if self.mask is None else values * self.mask


class Samples(NamedTuple):
    move: Tensor  # [rows, samples, coordinates]
    cost: Tensor  # [rows, samples]
    log_weight: Tensor  # ε log of ν·exp(−λc/ε) over the proposal's density, so in the loss's units
    rigid_cost: Tensor | None = None  # the part of the cost that no λ would remove


@dataclass(frozen=True)
class Proposal(ABC):
    """An *aim* is a peak as `draw` needs it: nested tensors [rows, ...] of the proposal's own kind."""

    rho: float
    power: float
    n_features: int
    n_targets: int

    needs_origin = False
    noise_share = 0.001  # of the budget, which the default ε lets the noise take
    default_samples = 1

    @property
    def size(self) -> int:
        return self.n_features + self.n_targets

    def slope(self, gradient: Tensor) -> Tensor:
        """The rise over a distance of 1 in the best direction."""
        return torch.linalg.vector_norm(gradient, dim=-1)

    def aim_without_search(self, gradient: Tensor) -> Any:
        """The aim, if no search could change it."""
        return None

    @abstractmethod
    def course(self, gradient: Tensor, terms: Terms, room: Room) -> Course: ...

    @abstractmethod
    def aim(self, peak: Peak, course: Any, terms: Terms) -> Any: ...

    @abstractmethod
    def draw(self, aim: Any, terms: Terms, room: Room, noise: Noise, samples: range | Tensor) -> Samples:
        """The aim's tensors are [rows, 1 or samples, ...] here, and those of `terms` and `room` [rows, 1, ...]."""

    def log_narrowing(self, terms: Terms) -> Tensor:
        """ε log E_ν exp(−λc/ε) = ε d log(τ/ω), as λ narrows ν from the scale ω to τ = (ε/β)^(1/p)."""
        narrowing = terms.epsilon / (terms.stiffness * terms.noise_scale**self.power)
        return terms.epsilon * terms.n_moving / self.power * narrowing.log()


def flatness(bend: Tensor, price_curvature: Tensor) -> Tensor:
    """The curvature of the price less the loss, over the price's own: the peak is wider by its inverse root."""
    left = 1 - bend / price_curvature
    return torch.where(left > 0, left, 1).clamp(_LEAST_FLATNESS, 1)
