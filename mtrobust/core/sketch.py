"""A few numbers that stand for many, and that compare equal whatever hardware rounded them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["UNKNOWN", "Sketch", "are_near", "is_sketch", "near", "pattern", "spaced"]

UNKNOWN = {"near": None}  # compares equal to any sketch, for what is random
_GOLDEN = 0.6180339887498949
_FLOAT_ROUNDING, _INTEGER_ROUNDING = 2e-5, 1e-11  # of the norm of a bucket's values
_NOT_A_NUMBER, _INFINITY = 0.3719, 917.3  # stand-ins that data is unlikely to hold


def pattern(shape: Sequence[int], start: int = 0) -> Tensor:
    """Values spread evenly over (0, 1), with no generator that a release could change."""
    count = torch.Size(shape).numel()
    return torch.arange(start + 1, start + count + 1, dtype=torch.float64).mul_(_GOLDEN).frac_().view(tuple(shape))


def spaced(tensor: Tensor, most: int = 64) -> Tensor:
    """Some of the values, from all over the tensor, as finite float64 on the host."""
    flat = tensor.detach().flatten()
    if len(flat) > most:
        flat = flat[(pattern([most]) * len(flat)).long().to(flat.device)]
    return _finite(flat)


def near(values: Tensor, rounding: float = 1e-4) -> dict[str, Any]:
    """As JSON: `values`, to within the share `rounding` of their size."""
    values = _finite(values).flatten()
    return {"near": values.tolist(), "within": (rounding * (values.abs() + values.abs().mean())).tolist()}


def is_sketch(value: Any) -> bool:
    return value == UNKNOWN or (isinstance(value, dict) and value.keys() >= {"near", "within"})


def are_near(old: dict[str, Any], new: dict[str, Any]) -> bool:
    if old["near"] is None or new["near"] is None:
        return True
    if len(old["near"]) != len(new["near"]):
        return False
    agree = [abs(a - b) <= limit for a, b, limit in zip(old["near"], new["near"], old["within"], strict=True)]
    return any(agree) if old.get("one suffices") else all(agree)


class Sketch:
    """Sums of rows under fixed weights of mixed sign, so that rounding cancels and a single edit does not."""

    def __init__(self, n_buckets: int) -> None:
        self.sums, self.squared_limits = torch.zeros(2, n_buckets, dtype=torch.float64)

    def add(self, tensor: Tensor, first_row: int) -> None:
        rows = _finite(tensor).reshape(len(tensor), -1)
        buckets = torch.arange(first_row, first_row + len(rows)) % len(self.sums)
        self.sums.index_add_(0, buckets, rows @ _signed(rows.shape[1], 0) * _signed(len(rows), first_row))
        rounding = _FLOAT_ROUNDING if tensor.is_floating_point() else _INTEGER_ROUNDING
        self.squared_limits.index_add_(0, buckets, (rounding * torch.linalg.vector_norm(rows, dim=1)).square())

    def to_json(self) -> dict[str, Any]:
        return {"near": self.sums.tolist(), "within": self.squared_limits.sqrt().tolist()}


def _signed(count: int, start: int) -> Tensor:
    """Of sizes from 1 to 1.5."""
    shares = pattern([count], start)
    return torch.where(shares < 0.5, shares - 1.5, shares + 0.5)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64, copy=True).nan_to_num_(_NOT_A_NUMBER, _INFINITY, -_INFINITY)
