"""Moves under a norm: the course that every norm cost shares, and the proposal for p = inf, which needs no more."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.robust.noise import Noise
from mtrobust.robust.proposals.base import Proposal, Room, Samples, Terms
from mtrobust.robust.search import Course, Peak, dot, unit

__all__ = ["BallProposal", "NormCourse", "dual_norm", "steepest"]


def dual_norm(gradient: Tensor, norm: float) -> Tensor:
    """The most that a move of norm 1 can gain along `gradient`."""
    largest = gradient.abs().amax(-1)
    scaled = gradient / largest.clamp(min=torch.finfo(gradient.dtype).tiny)[..., None]
    dual = math.inf if norm == 1 else 1 / (1 - 1 / norm)
    # Without `keepdim`, torch 2.11 traces a wrong shape where the axis has one value.
    return largest * torch.linalg.vector_norm(scaled, dual, dim=-1, keepdim=True)[..., 0]


def steepest(gradient: Tensor, norm: float) -> Tensor:
    """The move that does."""
    if norm == 1:
        top = gradient.abs().argmax(-1, keepdim=True)
        return torch.zeros_like(gradient).scatter(-1, top, gradient.gather(-1, top).sign())
    if norm == math.inf:
        return gradient.sign()
    size = dual_norm(gradient, norm).clamp(min=torch.finfo(gradient.dtype).tiny)
    return gradient.sign() * (gradient.abs() / size[..., None]) ** (1 / (norm - 1))


class NormCourse(Course):
    """Straight lines inside the bounds, with distances in the norm k. It is free; priced courses build on it."""

    is_priced = False

    def __init__(self, norm: float, power: float, radius: Tensor, room: Room) -> None:
        self.norm, self.power, self.radius, self.room = norm, power, radius, room
        # A pull lies between −1 and 1, so these stop it where a value is on its bound and pushed against it.
        self._stops = None if room.low is None or room.high is None else (room.low.sign(), room.high.sign())

    def heading(self, pull: Tensor) -> Tensor:
        if self._stops is None:
            return self.steepest(pull)
        free = pull.clamp(*self._stops)
        return self.steepest(unit(free) if self.norm == 2 else free)

    def move(self, pull: Tensor, heading: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        move = heading * distance[:, None]
        if self.room.low is None or self.room.high is None:
            return move, distance
        if self.norm == 1:
            move = _fill(pull, torch.where(pull > 0, self.room.high, -self.room.low), distance)
        move = move.clamp(self.room.low, self.room.high)
        if 1 < self.norm < math.inf:  # give what the bounds cut off to the other coordinates
            shortfall = (distance / self.length(move)).nan_to_num(1, posinf=1)
            move = (move * shortfall[:, None]).clamp_(self.room.low, self.room.high)
        return move, self.length(move)

    def linear_rise(self, gradient: Tensor, pull: Tensor, heading: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        if self._stops is None or self.norm == 2:  # where so few reach a bound that it is not worth two moves
            return super().linear_rise(gradient, pull, heading, distance)
        # Values that have reached their bounds add nothing more.
        (near, near_distance), (far, far_distance) = (
            self.move(pull, heading, distance * factor) for factor in (1, 1.1)
        )
        rise = dot(gradient, near)
        further = torch.maximum(far_distance - near_distance, 0.01 * distance)
        return rise, (dot(gradient, far) - rise) / further * distance

    def price(self, distances: Tensor) -> Tensor:
        return torch.zeros_like(distances)

    def steepest(self, pull: Tensor) -> Tensor:
        return pull if self.norm == 2 else steepest(pull, self.norm)

    def length(self, move: Tensor) -> Tensor:
        return torch.linalg.vector_norm(move, self.norm, dim=-1)


def _fill(pull: Tensor, space: Tensor, distance: Tensor) -> Tensor:
    """For k = 1: take the coordinates to their bounds, strongest pull first, until the distance is used up."""
    order = pull.abs().argsort(dim=-1, descending=True, stable=True)
    reached = torch.minimum(space.gather(-1, order).cumsum(-1), distance[:, None])
    taken = reached.diff(dim=-1, prepend=torch.zeros_like(reached[:, :1]))
    return torch.zeros_like(pull).scatter(-1, order, taken) * pull.sign()


class _Aim(NamedTuple):
    move: Tensor
    distance: Tensor


@dataclass(frozen=True)
class BallProposal(Proposal):
    """The one sample of a search is its peak, and with ε = 0 the log-sum-exp over searches is their maximum."""

    norm: float

    def course(self, gradient: Tensor, terms: Terms, room: Room) -> Course:
        return NormCourse(self.norm, self.power, torch.full_like(terms.lam, self.rho), room)

    def aim(self, peak: Peak, course: Course, terms: Terms) -> _Aim:
        return _Aim(peak.move, peak.distance)

    def draw(self, aim: _Aim, terms: Terms, room: Room, noise: Noise, samples: range | Tensor) -> Samples:
        return Samples(aim.move, aim.distance, torch.zeros_like(aim.distance))
