"""One coordinate's law ∝ exp(a·w − |w|^k / k), for a tilt a: its moments, and samples with their density."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.special import gammaincc, log_ndtr, ndtr

__all__ = ["TiltedLaw", "tilted_law"]


class TiltedLaw(ABC):
    @abstractmethod
    def mean(self, tilt: Tensor) -> Tensor: ...

    @abstractmethod
    def variance(self, tilt: Tensor) -> Tensor: ...

    @abstractmethod
    def sample(self, tilt: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        """Values that rise with the standard `normal`, and the log-density of the law that they really follow."""

    def work(self, tilt: Tensor) -> Tensor:
        """a·E[w], for a ≥ 0."""
        return tilt * self.mean(tilt)


class _Gaussian(TiltedLaw):
    def mean(self, tilt: Tensor) -> Tensor:
        return tilt

    def variance(self, tilt: Tensor) -> Tensor:
        return torch.ones_like(tilt)

    def sample(self, tilt: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        return tilt + normal, -(normal.square() + math.log(2 * math.pi)) / 2


class _AsymmetricLaplace(TiltedLaw):
    """k = 1, for |a| < 1."""

    def mean(self, tilt: Tensor) -> Tensor:
        return 2 * tilt / ((1 - tilt) * (1 + tilt))

    def variance(self, tilt: Tensor) -> Tensor:
        return (1 - tilt) ** -2 + (1 + tilt) ** -2

    def sample(self, tilt: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        log_below, log_above = ((1 - tilt) / 2).log(), ((1 + tilt) / 2).log()
        left, right = (log_ndtr(normal) - log_below).clamp(max=0), (log_ndtr(-normal) - log_above).clamp(max=0)
        return left / (1 + tilt) - right / (1 - tilt), left + right + (log_below + log_above + math.log(2))


class _TruncatedExponential(TiltedLaw):
    """k = inf: the law ∝ exp(a·w) on [−1, 1]."""

    def mean(self, tilt: Tensor) -> Tensor:
        return torch.where(tilt.abs() < 0.1, tilt / 3, 1 / tilt.tanh() - 1 / tilt)

    def variance(self, tilt: Tensor) -> Tensor:
        return torch.where(tilt.abs() < 0.1, 1 / 3, tilt**-2 - tilt.sinh() ** -2)

    def sample(self, tilt: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        rate = tilt.abs().clamp(min=1e-4)
        mass = -(-2 * rate).expm1()
        drop = (-ndtr(-normal).clamp(max=1 - 1e-7) * mass).log1p()  # of the log-density, from the favoured edge
        return (1 + drop / rate) * torch.where(tilt < 0, -1, 1), drop + (rate / mass).log()


class _Tabulated(TiltedLaw):
    """Any other k: the untilted law, moved and scaled to the tilted one's mean and variance, found by quadrature."""

    _LINEAR, _GEOMETRIC, _QUANTILES, _WIDEST = 64, 256, 4096, 5.6

    def __init__(self, norm: float, device: torch.device, dtype: torch.dtype) -> None:
        self.norm = norm
        self._log_step = math.log(1e6) * min(norm - 1, 1) / self._GEOMETRIC
        steps = torch.arange(self._LINEAR + self._GEOMETRIC + 1, dtype=torch.float64)
        tilt = torch.where(steps < self._LINEAR, steps / self._LINEAR, ((steps - self._LINEAR) * self._log_step).exp())
        mean, variance = self._moments(tilt[:, None])
        tables = (mean, variance, self._quantiles())
        self._mean, self._variance, self._quantile = (table.to(device, dtype) for table in tables)
        self._untilted_variance = float(variance[0])
        self._log_normaliser = math.log(2) + math.log(norm) / norm + math.lgamma(1 + 1 / norm)

    def mean(self, tilt: Tensor) -> Tensor:
        return _look_up(self._mean, self._position(tilt)).copysign(tilt)

    def variance(self, tilt: Tensor) -> Tensor:
        return _look_up(self._variance, self._position(tilt))

    def sample(self, tilt: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        size = _look_up(self._quantile, normal.abs() * (self._QUANTILES / self._WIDEST))
        scale = (self.variance(tilt) / self._untilted_variance).sqrt()
        log_density = -(size**self.norm / self.norm + self._log_normaliser) - scale.log()
        return torch.addcmul(self.mean(tilt), scale, size.copysign(normal)), log_density

    def _position(self, tilt: Tensor) -> Tensor:
        size = tilt.abs()
        return size.clamp(max=1) * self._LINEAR + size.clamp(min=1).log() / self._log_step

    def _moments(self, tilt: Tensor) -> tuple[Tensor, Tensor]:
        k = self.norm
        mode = tilt ** (1 / (k - 1))
        width = (mode.clamp(min=1) ** (2 - k) / max(k - 1, 1)).sqrt() / 20
        grid = torch.linspace(-9, 9, 1501, dtype=torch.float64)
        offset = width * grid.sinh()
        weight = (tilt * offset - (mode + offset).abs() ** k / k + grid.cosh().log()).softmax(1)
        shift = (weight * offset).sum(1, keepdim=True)
        return (mode + shift)[:, 0], (weight * (offset - shift).square()).sum(1)

    def _quantiles(self) -> Tensor:
        """|w| at each |normal|, by bisection, as |w|^k / k is Gamma(1/k)."""
        tail = 2 * ndtr(-torch.linspace(0, self._WIDEST, self._QUANTILES + 1, dtype=torch.float64))
        size, step = torch.zeros_like(tail), 32.0
        for _ in range(45):
            step /= 2
            trial = size + step
            beyond = gammaincc(torch.full_like(tail, 1 / self.norm), trial**self.norm / self.norm)
            # For a large k the power underflows; the law is flat there.
            flat = 1 - trial * math.exp(-math.log(self.norm) / self.norm - math.lgamma(1 + 1 / self.norm))
            size = torch.where(torch.where(trial**self.norm < 1e-30, flat, beyond) > tail, trial, size)
        return size


def _look_up(table: Tensor, position: Tensor) -> Tensor:
    position = position.nan_to_num().clamp(max=len(table) - 1.001)
    index = position.long()
    return torch.lerp(table.take(index), table.take(index + 1), position - index)


@cache
def tilted_law(norm: float, device: torch.device, dtype: torch.dtype) -> TiltedLaw:
    closed_forms: dict[float, Callable[[], TiltedLaw]] = {
        1.0: _AsymmetricLaplace,
        2.0: _Gaussian,
        math.inf: _TruncatedExponential,
    }
    with torch.inference_mode(False):
        return closed_forms[norm]() if norm in closed_forms else _Tabulated(norm, device, dtype)
