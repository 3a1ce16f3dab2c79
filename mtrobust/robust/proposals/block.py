"""Sampling one normed block of coordinates, the features or the target, near exp((γ⟨ĝ, δ⟩ − β‖δ‖_k^p / p) / ε).

Around its typical norm r the cost is close to a multiple of Σ|δ_i|^k, under which the coordinates are independent:
δ = r·B^(−1/k)·w, with w_i from the tilted law of tilt a_i = A·ĝ_i. Integration by parts ties these together:
B = βr^p/ε = d + Σ a_i E[w_i]. What independence gets wrong when p ≠ k is the spread of the norm, which a stretch along
the mean move and a map of the radius put right.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from mtrobust.robust.proposals.base import Samples
from mtrobust.robust.proposals.curve import Curve, interpolate
from mtrobust.robust.proposals.laws import TiltedLaw

__all__ = ["Block", "Tilt"]

_NODES = 28  # of a curve, from 0.03 to 100 radii
_CURVE_VALUES = 2**18  # worked on at once
_MAX_TILT = 1 - 1e-12  # for k = 1, which works in float64


class Tilt(NamedTuple):
    """A block's proposal for each row."""

    strengths: Tensor  # a, as [rows, coordinates]
    work: Tensor  # B − d
    widening: Tensor  # of the spread along the mean move; for k = inf, the spread of the log of the norm
    offset: Tensor | None  # from where the tilt leads to where the bounds made the search go


@dataclass(frozen=True)
class Block:
    norm: float
    power: float
    law: TiltedLaw
    epsilon: Tensor  # [rows], or [rows, 1] for drawing
    stiffness: Tensor
    mask: Tensor  # the same, and then the coordinates

    @property
    def count(self) -> Tensor:
        return self.mask.sum(-1).clamp(min=1)

    def curve(self, gradient: Tensor, rho: float) -> Curve:
        """For a `gradient` of dual norm 1."""
        radii = rho * torch.logspace(-1.5, 2, _NODES, dtype=gradient.dtype, device=gradient.device)
        epsilon, stiffness, count = self.epsilon[:, None], self.stiffness[:, None], self.count[:, None]
        levels = torch.nn.functional.pad(stiffness / epsilon * radii**self.power, (1, 0))
        amplitude, size = self._amplitude(levels), gradient.abs()[:, None]
        if self.norm == 2:
            work = amplitude.square() * size.square().sum(-1)
        else:
            parts = amplitude.split(max(_CURVE_VALUES // gradient.numel(), 1), dim=1)
            work = torch.cat([self.law.work(part[..., None] * size).sum(-1) for part in parts], dim=-1)
        scale = self._scale(self._total(count, work), epsilon / stiffness)
        distances = scale * work / amplitude.clamp(min=1e-30)
        return Curve(distances, (epsilon * amplitude / scale).cummax(-1).values, levels)

    def tilt(self, gradient: Tensor, curve: Curve, distance: Tensor, flatness: Tensor, offset: Tensor | None) -> Tilt:
        amplitude = self._amplitude(interpolate(distance, curve.distances, curve.levels))
        strengths = amplitude[:, None] * gradient
        work = self.law.work(strengths.abs()).sum(-1)
        if self.norm == self.power:
            return Tilt(strengths, work, flatness.rsqrt(), offset)
        variances = self.law.variance(strengths)
        if self.norm == math.inf:
            pinned = (strengths.square() * variances).sum(-1)  # coordinates that only follow the box's edge
            precision = self.power * self._total(self.count, work) - work - pinned
            # Cutting a coordinate short at its bound saves nothing under this norm, so there is no offset.
            return Tilt(strengths, work, (precision.clamp(min=1) * flatness).rsqrt(), None)
        scale = self._scale(self.count + work, self.epsilon / self.stiffness)
        drawn = scale.square() * (gradient.square() * variances).sum(-1)
        wanted = self.epsilon / (curve.curvature(distance) * flatness)
        return Tilt(strengths, work, torch.where(work > 1e-3, (wanted / drawn).sqrt().clamp(1e-5, 1e3), 1), offset)

    def draw(self, tilt: Tilt, normal: Tensor) -> Samples:
        """The weights are against the narrowed reference law."""
        k, p, count, work = self.norm, self.power, self.count, tilt.work
        total, spread = self._total(count, work), self.epsilon / self.stiffness
        values, log_density = self.law.sample(tilt.strengths, normal)
        values, log_density = values * self.mask, (log_density * self.mask).sum(-1)
        if k < math.inf:
            widening = torch.where(work > 1e-3, tilt.widening, 1)
            along = (values * tilt.strengths).sum(-1) / work.clamp(min=1e-3) - 1
            values = values.addcmul(((widening - 1) * along)[..., None], self.law.mean(tilt.strengths) * self.mask)
            # The norm relative to its typical size; with no tilt, its log has variance 1/kd where 1/pd is wanted.
            relative = (torch.linalg.vector_norm(values * total[..., None] ** (-1 / k), k, dim=-1)).clamp(min=1e-20)
            exponent = 1 + (math.sqrt(k / p) - 1) * (count / total) ** 2
            log_relative, log_slope = exponent * relative.log(), exponent.log() + widening.log()
        else:
            relative = values.abs().amax(-1).clamp(min=1e-20)
            # Close to uniform, so its normal score is close to normal.
            share = (relative ** (count + work)).clamp(1e-7, 1 - 1e-7)
            score = ndtri(share)
            log_relative = tilt.widening * score
            log_slope = (tilt.widening * (count + work) * share).log() + (score.square() + math.log(2 * math.pi)) / 2
        log_factor = self._scale(total, spread).log() + log_relative - relative.log()
        log_density = log_density - count * log_factor - log_slope

        move, cost = values * log_factor.exp()[..., None], total * spread * (p * log_relative).exp()
        if tilt.offset is not None:  # which leaves the density as it is
            move = move + tilt.offset
            cost = torch.linalg.vector_norm(move, k, dim=-1) ** p
        log_volume = count * math.log(2 * math.gamma(1 + 1 / k)) - (1 + count / k).lgamma()
        log_normaliser = log_volume + (1 + count / p).lgamma() + count / p * (p * spread).log()
        log_weight = -self.stiffness * cost / p - self.epsilon * (log_normaliser + log_density)
        has_coordinates = self.mask.amax(-1) > 0
        return Samples(move, torch.where(has_coordinates, cost, 0), torch.where(has_coordinates, log_weight, 0))

    def _amplitude(self, level: Tensor) -> Tensor:
        """The A that makes B − d about `level`, for a gradient along one axis."""
        amplitude = level / (1 + level) ** (1 / self.norm)
        return amplitude.clamp(max=_MAX_TILT) if self.norm == 1 else amplitude

    def _total(self, count: Tensor, work: Tensor) -> Tensor:
        """B. For k = inf the box's size is one more variable, whose share of B is all that holds it when p = 1."""
        return count + work + (work / (count + work) if self.norm == math.inf else 0)

    def _scale(self, total: Tensor, spread: Tensor) -> Tensor:
        """r·B^(−1/k), where `spread` is ε/β."""
        return (spread * total) ** (1 / self.power) * total ** (-1 / self.norm)
