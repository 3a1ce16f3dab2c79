"""The proposal for a cost or sampler of the user's: its own reference law, with the noise shifted if it says how.

Noise z + m in place of z has the importance weight exp(−⟨m, z⟩ − ‖m‖²/2), whatever the sampler makes of it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import map_tensors
from mtrobust.errors import InputError
from mtrobust.robust.costs import Cost
from mtrobust.robust.lse import NO_WEIGHT
from mtrobust.robust.noise import Noise
from mtrobust.robust.proposals.base import Proposal, Room, Samples, Terms
from mtrobust.robust.samplers import Sampler
from mtrobust.robust.search import Course, Peak, direction, dot, unit

__all__ = ["SampledProposal"]


class _Aim(NamedTuple):
    shift: Tensor  # of the noise
    cost: Tensor  # of the shift alone


@dataclass(frozen=True)
class SampledProposal(Proposal):
    cost: Cost
    sampler: Sampler
    row_shape: torch.Size
    noise_scale: float | None  # None where it differs from row to row

    needs_origin = True
    noise_share = 0.1  # λ cannot narrow these samples, so a sharper integrand would leave all weight to one
    default_samples = 8

    def aim_without_search(self, gradient: Tensor) -> _Aim | None:
        if type(self.sampler).shift is not Sampler.shift:
            return None
        return _Aim(torch.zeros_like(gradient), torch.zeros_like(gradient[:, 0]))

    def course(self, gradient: Tensor, terms: Terms, room: Room) -> _ShiftCourse:
        return _ShiftCourse(self, gradient, terms, room)

    def aim(self, peak: Peak, course: _ShiftCourse, terms: Terms) -> _Aim:
        shift = peak.distance[:, None] * unit(course.shift(peak.pull))
        return _Aim(shift, course.cost_at(peak.distance[:, None])[:, 0])

    def draw(self, aim: _Aim, terms: Terms, room: Room, noise: Noise, samples: range | Tensor) -> Samples:
        seeded = self.sampler.seeded_moves(noise.keys_of(samples), self.row_shape)
        normal = noise.normal(samples, self.size)
        move = self.moved(aim.shift + normal, terms, room) if seeded is None else seeded.to(normal).flatten(2)
        move, cost = self.charged(move, room)
        log_weight = -terms.lam * cost - terms.epsilon * dot(aim.shift, aim.shift / 2 + normal)
        allowed = cost != torch.inf
        return Samples(
            move, torch.where(allowed, cost, 0), torch.where(allowed, log_weight, NO_WEIGHT), cost - aim.cost
        )

    def draw_unshifted(self, terms: Terms, room: Room, noise: Noise, samples: range) -> Samples:
        """From the reference law itself."""
        zero = torch.zeros_like(terms.lam)
        return self.draw(_Aim(zero[..., None], zero), terms, room, noise, samples)

    def moved(self, noise: Tensor, terms: Terms, room: Room) -> Tensor:
        """The moves that the sampler makes of `noise` [rows, samples, coordinates]."""
        assert room.origin is not None
        origin, scales = room.origin.expand_as(noise), terms.noise_scale.expand(noise.shape[:2])
        zeta = self.sampler.sample(self.rows(origin), self.rows(noise), self.noise_scale or self.column(scales))
        parts = [_checked(zeta, (scales.numel(), *self.row_shape), "sampler").reshape(len(zeta), -1)]
        if self.n_targets:
            scale = self.noise_scale or scales.reshape(-1, 1)
            parts.append(self.sampler.sample_labels(self.labels(origin), self.labels(noise), scale))
        return torch.cat(parts, dim=1).view_as(noise) - origin

    def charged(self, move: Tensor, room: Room) -> tuple[Tensor, Tensor]:
        """The moves as they are allowed, and their costs. For a forbidden one the model sees ξ, and so no NaN."""
        assert room.origin is not None
        if room.mask is not None:
            move = torch.where(room.mask > 0, move, 0)
        origin = room.origin.expand_as(move)
        point = origin + move
        labels = (self.labels(origin), self.labels(point)) if self.n_targets else (None, None)
        cost = self.cost(self.rows(origin), self.rows(point), *labels)
        cost = _checked(cost, (move.shape[0] * move.shape[1],), "cost").view(move.shape[:2])
        return torch.where(cost[..., None] != torch.inf, move, 0), cost

    def rows(self, values: Tensor) -> Tensor:
        return values[..., : self.n_features].reshape(-1, *self.row_shape)

    def labels(self, values: Tensor) -> Tensor:
        return values[..., self.n_features :].reshape(-1, self.n_targets)

    def column(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * len(self.row_shape))


class _ShiftCourse(Course):
    """Distance is the length of the noise's shift. The cost is taken to grow with its power p."""

    def __init__(self, proposal: SampledProposal, gradient: Tensor, terms: Terms, room: Room) -> None:
        self.proposal, self.slope = proposal, torch.linalg.vector_norm(gradient, dim=-1, keepdim=True)
        self.power = proposal.power
        self.terms, self.room = map_tensors(lambda tensor: tensor[:, None], (terms, room))
        _, cost = self._made(unit(self.shift(direction(gradient))))
        self.unit_cost = cost.nan_to_num(0, posinf=0)
        self.radius = (proposal.rho / self.unit_cost ** (1 / proposal.power)).nan_to_num(posinf=1)

    def shift(self, pull: Tensor) -> Tensor:
        """The sampler's own, for a gradient along `pull`."""
        proposal, terms = self.proposal, self.terms
        shift = proposal.sampler.shift(
            proposal.rows(self.room.origin),
            proposal.rows(pull * self.slope),
            proposal.column(terms.lam),
            proposal.column(terms.epsilon),
            proposal.noise_scale or proposal.column(terms.noise_scale),
        )
        if shift is None:
            return torch.zeros_like(pull)
        return torch.nn.functional.pad(shift.reshape(len(pull), -1).nan_to_num(0, 0, 0), (0, proposal.n_targets))

    def heading(self, pull: Tensor) -> Tensor:
        return self._made(unit(self.shift(pull)))[0]

    def move(self, pull: Tensor, heading: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        return self._made(distance[:, None] * unit(self.shift(pull)))[0], distance

    def cost_at(self, distances: Tensor) -> Tensor:
        return self.unit_cost[:, None] * distances**self.power

    def price(self, distances: Tensor) -> Tensor:
        return self.terms.lam * self.cost_at(distances) + self.terms.epsilon * distances.square() / 2

    def _made(self, shift: Tensor) -> tuple[Tensor, Tensor]:
        move, cost = self.proposal.charged(self.proposal.moved(shift[:, None], self.terms, self.room), self.room)
        return move[:, 0], cost[:, 0]


def _checked(result: Tensor, shape: tuple[int, ...], what: str) -> Tensor:
    if result.shape != shape:
        raise InputError(f"the {what} must return shape {shape}, found {tuple(result.shape)}")
    return result
