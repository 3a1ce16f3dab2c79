"""The proposal for the cost ‖δ‖₂²: the narrowed Gaussian, moved to the peak and widened along the pull.

With z standard normal, u the pull and τ² = ε/β, a sample is δ = peak + τ(z + (stretch − 1)⟨z, u⟩u). Its density is
that of z over τ^d·stretch, and the narrowed reference law's is that of δ/τ over τ^d, so the log of their ratio is
(‖z‖² − ‖δ‖²/τ²)/2 + log stretch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.robust.noise import Noise
from mtrobust.robust.proposals.ball import NormCourse
from mtrobust.robust.proposals.base import Proposal, Room, Samples, Terms, flatness
from mtrobust.robust.search import Course, Peak, dot

__all__ = ["GaussianProposal"]


class _QuadraticCourse(NormCourse):
    is_priced = True

    def __init__(self, radius: Tensor, room: Room, stiffness: Tensor) -> None:
        super().__init__(2, 2, radius, room)
        self._factor = stiffness[:, None] / 2

    def price(self, distances: Tensor) -> Tensor:
        return self._factor * distances.square()


class _Aim(NamedTuple):
    centre: Tensor
    pull: Tensor
    stretch: Tensor


@dataclass(frozen=True)
class GaussianProposal(Proposal):
    """It is the integrand itself for a linear model's squared error, so there the estimate has no variance."""

    def course(self, gradient: Tensor, terms: Terms, room: Room) -> Course:
        return _QuadraticCourse(torch.full_like(terms.lam, self.rho), room, terms.stiffness)

    def aim(self, peak: Peak, course: Course, terms: Terms) -> _Aim:
        return _Aim(peak.move, peak.pull, stretch=flatness(peak.bend, terms.stiffness).rsqrt())

    def draw(self, aim: _Aim, terms: Terms, room: Room, noise: Noise, samples: range | Tensor) -> Samples:
        normal = room.masked(noise.normal(samples, self.size))
        scale = (terms.epsilon / terms.stiffness).sqrt()
        extra = scale * (aim.stretch - 1) * dot(normal, aim.pull)
        move = torch.addcmul(aim.centre, normal, scale[..., None]).addcmul_(aim.pull, extra[..., None])
        cost = torch.linalg.vector_norm(move, dim=-1).square()
        surprise = torch.linalg.vector_norm(normal, dim=-1).square() / 2 + aim.stretch.log()
        log_weight = terms.epsilon * surprise - terms.stiffness / 2 * cost + self.log_narrowing(terms)
        return Samples(move, cost, log_weight)
