"""Reference laws of the user's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from mtrobust.errors import InputError

__all__ = ["Sampler", "as_sampler"]


class Sampler:
    """Maps noise to ζ. The library makes the noise, so a sampler is the same on any ranks and after a resume.

    In each method the first axis is rows, `noise` is standard normal with the shape of what it moves, and `scale` is
    the `noise_scale`: a number, or [rows, 1, ...] where rows differ in what is fixed. Only `sample` is needed.
    """

    def sample(self, xi: Tensor, noise: Tensor, scale: Any) -> Tensor:
        raise InputError(f"{type(self).__name__} has no sampler: define its `sample`, or pass `sampler=`")

    def sample_labels(self, labels: Tensor, noise: Tensor, scale: Any) -> Tensor:
        """Define this to move float targets too. `labels` is [rows, values]."""
        return labels

    def shift(self, xi: Tensor, gradient: Tensor, lam: Tensor, epsilon: Tensor, scale: Any) -> Tensor | None:
        """For importance sampling: the value of `noise` at which the integrand peaks, to first order.

        `gradient` is the loss's at `xi`, and `lam` and `epsilon` are [rows, 1, ...]. Any shift gives the same robust
        loss, and a good one needs far fewer samples.
        """
        return None

    def seeded_moves(self, keys: Tensor, shape: torch.Size) -> Tensor | None:
        """ζ − ξ, as [*keys.shape, *shape], for a law that takes a seed for each sample and no normal noise."""
        return None

    @property
    def moves_labels(self) -> bool:
        return type(self).sample_labels is not Sampler.sample_labels


class _FunctionSampler(Sampler):
    def __init__(self, function: Callable[[Tensor, Tensor, Any], Tensor]) -> None:
        self.function = function

    def sample(self, xi: Tensor, noise: Tensor, scale: Any) -> Tensor:
        return self.function(xi, noise, scale)


class _DistributionSampler(Sampler):
    """ζ − ξ drawn from a `torch.distributions` object on the CPU, over a row or over each of its values.

    It seeds and draws each sample in turn, which keeps layouts equal and is slow.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution

    def seeded_moves(self, keys: Tensor, shape: torch.Size) -> Tensor:
        own = self.distribution.batch_shape + self.distribution.event_shape
        leading = shape[: len(shape) - len(own)]
        if leading + own != shape:
            raise InputError(f"the distribution must draw a row {tuple(shape)} or its last axes, found {tuple(own)}")
        draws = []
        with torch.random.fork_rng(devices=[]):
            for key in keys.flatten().tolist():
                torch.default_generator.manual_seed(key % 2**63)
                draws.append(self.distribution.sample(leading))
        return torch.stack(draws).view(*keys.shape, *shape)


def as_sampler(sampler: Any) -> Sampler:
    if isinstance(sampler, Sampler):
        return sampler
    if isinstance(sampler, Distribution):
        return _DistributionSampler(sampler)
    if callable(sampler):
        return _FunctionSampler(sampler)
    raise InputError(f"sampler must be a Sampler, a function or a distribution, found {type(sampler).__name__}")
