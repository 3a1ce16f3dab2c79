"""Counter-based noise: a pure function of seed, step, row and sample, so no layout can change it."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

__all__ = ["Noise"]

# The SplitMix64 constants (Steele, Lea and Flood, 2014), as the signed integers that torch holds.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_SEED_STRIDE = 0xD1342543DE82EF95  # odd and unrelated to the stride, so that streams of nearby seeds do not meet
_SHIFTS = (30, 27, 31)


def _hash(key: Tensor | int, counter: Tensor) -> Tensor:
    """Output number `counter` of the SplitMix64 stream that starts at `key`."""
    if torch.compiler.is_compiling():
        counter = counter ^ 0  # or a range is multiplied out as an index, which may not wrap around
    state = key + counter * _STRIDE
    for shift, multiplier in zip(_SHIFTS, (*_MULTIPLIERS, None), strict=True):
        state ^= (state >> shift).bitwise_and_((1 << (64 - shift)) - 1)  # torch's shift keeps the sign
        if multiplier:
            state *= multiplier
    return state


def _symmetric_uniform(keys: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """[..., size] values inside (−1, 1), the same in float32 and float64."""
    words = _hash(keys[..., None], torch.arange(1, (size + 1) // 2 + 1, device=keys.device)).view(torch.int32)
    return (words[..., :size] >> 8).to(dtype).add_(0.5).mul_(2.0**-23)


@dataclass(frozen=True)
class Noise:
    """The noise of some rows at one step. Samples 2i and 2i + 1 mirror each other.

    Methods take `samples`, a range of sample numbers or a [rows, k] tensor of them, and return [rows, k, ...].
    """

    keys: Tensor
    dtype: torch.dtype

    @classmethod
    def at(cls, seed: int, step: Tensor, rows: Tensor, dtype: torch.dtype) -> Self:
        """`rows` are positions in the global batch."""
        return cls(_hash(_hash(seed * _SEED_STRIDE % 2**63, step), rows), dtype)

    def __getitem__(self, rows: slice | Tensor) -> Noise:
        return Noise(self.keys[rows], self.dtype)

    def apart(self) -> Noise:
        """A second, independent noise for the same rows."""
        return Noise(~self.keys, self.dtype)

    def normal(self, samples: range | Tensor, size: int) -> Tensor:
        pairs = samples // 2 if isinstance(samples, Tensor) else range(samples.start // 2, (samples.stop + 1) // 2)
        values = _symmetric_uniform(self.keys_of(pairs), size, self.dtype).erfinv_().mul_(math.sqrt(2))
        if isinstance(samples, Tensor):
            return values.mul_((1 - 2 * (samples % 2))[..., None])
        if samples.start % 2 == 0 and len(samples) == 1:
            return values
        return torch.stack([values, -values], dim=2).flatten(1, 2).narrow(1, samples.start % 2, len(samples))

    def gumbel(self, samples: range) -> Tensor:
        """One value a sample, independent of `normal`, whose counters are never negative."""
        words = _hash(self.keys[:, None], -1 - self._numbers(samples))
        uniform = (words >> 41).to(self.dtype).add_(2**22 + 0.5).mul_(2.0**-23)
        return uniform.log_().neg_().log_().neg_()

    def keys_of(self, samples: range | Tensor) -> Tensor:
        """One 64-bit seed a sample."""
        return _hash(self.keys[:, None], self._numbers(samples))

    def _numbers(self, samples: range | Tensor) -> Tensor:
        if isinstance(samples, Tensor):
            return samples
        return torch.arange(samples.start, samples.stop, device=self.keys.device)
