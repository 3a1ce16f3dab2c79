"""The proposal for any norm cost but 2-2: the reference law, tilted along the pull.

The cost is a sum over blocks, the features and the target, whose norms together have the norm p.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mtrobust.core.batch import map_tensors
from mtrobust.robust.noise import Noise
from mtrobust.robust.proposals.ball import NormCourse, dual_norm, steepest
from mtrobust.robust.proposals.base import Proposal, Room, Samples, Terms, flatness
from mtrobust.robust.proposals.block import Block, Tilt
from mtrobust.robust.proposals.curve import Curve
from mtrobust.robust.proposals.laws import TiltedLaw
from mtrobust.robust.search import Peak

__all__ = ["TiltedProposal"]

_LEAST_BEND = 1 / 20  # of price / distance². With p = 1 the price is straight, and it is the loss that ends the peak.


@dataclass(frozen=True)
class TiltedProposal(Proposal):
    norm: float
    law: TiltedLaw

    def slope(self, gradient: Tensor) -> Tensor:
        return dual_norm(torch.stack([dual_norm(part, self.norm) for part in self.split(gradient)], -1), self.power)

    def course(self, gradient: Tensor, terms: Terms, room: Room) -> _TiltedCourse:
        return _TiltedCourse(self, gradient, terms, room)

    def aim(self, peak: Peak, course: _TiltedCourse, terms: Terms) -> list[Tilt]:
        distance, price = self.precise(peak.distance), course.curve
        slope, curvature = price.slope_at(distance), price.curvature(distance)
        flat = flatness(peak.bend, curvature)
        least_flat = (_LEAST_BEND * slope / (self.power * distance * curvature)).nan_to_num(0, posinf=0)
        gradients, shares = self.by_block(peak.pull)
        lengths = steepest(shares, self.power)
        offsets: list[Tensor | None] = [None] * len(gradients)
        if course.room.low is not None:
            offsets = [*self.split(self.precise(peak.move - peak.distance[:, None] * course.steepest(peak.pull)))]

        tilts = []
        for index, (block, curve) in enumerate(zip(course.blocks, course.curves, strict=True)):
            # The search ran on the curve of the block that leads the move. The other follows at the same slope.
            own_distance = curve.distance_at(slope * shares[:, index]) if self.n_targets else distance
            own_flat = 1 - (1 - torch.maximum(flat, least_flat)) * shares[:, index] * lengths[:, index]
            tilts.append(block.tilt(gradients[index], curve, own_distance, own_flat, offsets[index]))
        return tilts

    def draw(self, aim: list[Tilt], terms: Terms, room: Room, noise: Noise, samples: range | Tensor) -> Samples:
        normals = self.split(self.precise(noise.normal(samples, self.size)))
        parts = [
            block.draw(tilt, normal) for block, tilt, normal in zip(self.blocks(terms, room), aim, normals, strict=True)
        ]
        drawn = Samples(
            move=torch.cat([part.move for part in parts], dim=-1),
            cost=torch.stack([part.cost for part in parts]).sum(0),
            log_weight=torch.stack([part.log_weight for part in parts]).sum(0) + self.log_narrowing(terms),
        )
        return map_tensors(lambda tensor: tensor.to(noise.dtype), drawn)

    def precise(self, tensor: Tensor) -> Tensor:
        """For k = 1 the tilt comes nearer to 1 than float32 can say."""
        return tensor.double() if self.norm == 1 else tensor

    def split(self, values: Tensor) -> list[Tensor]:
        return list(values.split([self.n_features, self.n_targets], dim=-1)) if self.n_targets else [values]

    def by_block(self, gradient: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each block's gradient at a dual norm of 1, and [rows, blocks] their slopes as shares of the whole one."""
        parts, tiny = self.split(self.precise(gradient)), torch.finfo(gradient.dtype).tiny
        slopes = torch.stack([dual_norm(part, self.norm) for part in parts], dim=-1)
        scaled = [part / slopes[:, index, None].clamp(min=tiny) for index, part in enumerate(parts)]
        return scaled, slopes / dual_norm(slopes, self.power)[:, None].clamp(min=tiny)

    def blocks(self, terms: Terms, room: Room) -> list[Block]:
        epsilon, stiffness = self.precise(terms.epsilon), self.precise(terms.stiffness)
        mask = epsilon.new_ones(*[1] * epsilon.dim(), self.size) if room.mask is None else self.precise(room.mask)
        return [Block(self.norm, self.power, self.law, epsilon, stiffness, part) for part in self.split(mask)]


class _TiltedCourse(NormCourse):
    is_priced = True

    def __init__(self, proposal: TiltedProposal, gradient: Tensor, terms: Terms, room: Room) -> None:
        super().__init__(proposal.norm, proposal.power, torch.full_like(terms.lam, proposal.rho), room)
        self.proposal, self.blocks = proposal, proposal.blocks(terms, room)
        gradients, shares = proposal.by_block(gradient)
        self.curves = [block.curve(part, proposal.rho) for block, part in zip(self.blocks, gradients, strict=True)]
        self.curve = self.curves[0]
        if proposal.n_targets:
            features_lead = shares[:, :1] >= shares[:, 1:]
            self.curve = Curve(
                *(torch.where(features_lead, one, other) for one, other in zip(*self.curves, strict=True))
            )

    def price(self, distances: Tensor) -> Tensor:
        return self.curve.price(self.proposal.precise(distances)).to(distances.dtype)

    def steepest(self, pull: Tensor) -> Tensor:
        if not self.proposal.n_targets:
            return super().steepest(pull)
        gradients, shares = self.proposal.by_block(pull)
        lengths = steepest(shares, self.proposal.power)
        moves = [lengths[:, index, None] * steepest(part, self.norm) for index, part in enumerate(gradients)]
        return torch.cat(moves, dim=-1).to(pull.dtype)

    def length(self, move: Tensor) -> Tensor:
        norms = [torch.linalg.vector_norm(part, self.norm, dim=-1) for part in self.proposal.split(move)]
        return torch.linalg.vector_norm(torch.stack(norms), self.proposal.power, dim=0, keepdim=True)[0]
