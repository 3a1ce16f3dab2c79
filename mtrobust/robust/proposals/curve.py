"""The price of a move under a general norm cost, as a table for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Curve", "interpolate"]


def interpolate(queries: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Piecewise linear in each row's rising `xs`, and level beyond their ends. All are [rows, ...]."""
    flat = queries.reshape(len(queries), -1)
    left = _segment(flat, xs)
    x0, x1 = xs.gather(1, left), xs.gather(1, left + 1)
    share = ((flat - x0) / (x1 - x0)).nan_to_num().clamp(0, 1)
    return torch.lerp(ys.gather(1, left), ys.gather(1, left + 1), share).view(queries.shape)


def _segment(queries: Tensor, xs: Tensor) -> Tensor:
    return torch.searchsorted(xs[:, 1:-1].contiguous(), queries.contiguous())


class Curve(NamedTuple):
    """Under a linear loss of slope `slopes[row, j]`, the integrand's mean lies `distances[row, j]` away.

    So the slope is the derivative of the price, entropy included, which alone holds a row in place when p = 1.
    """

    distances: Tensor  # [rows, nodes], rising from 0
    slopes: Tensor
    levels: Tensor  # βr^p/ε at the radius r that each node was made for

    def slope_at(self, distance: Tensor) -> Tensor:
        return interpolate(distance, self.distances, self.slopes)

    def distance_at(self, slope: Tensor) -> Tensor:
        return interpolate(slope, self.slopes, self.distances)

    def price(self, distances: Tensor) -> Tensor:
        areas = torch.nn.functional.pad(torch.cumulative_trapezoid(self.slopes, self.distances, dim=-1), (1, 0))
        left = _segment(distances, self.distances)
        mean_slope = (self.slopes.gather(1, left) + self.slope_at(distances)) / 2
        return areas.gather(1, left) + (distances - self.distances.gather(1, left)) * mean_slope

    def curvature(self, distance: Tensor) -> Tensor:
        middles = (self.distances[:, 1:] + self.distances[:, :-1]) / 2
        curvatures = (self.slopes.diff() / self.distances.diff()).nan_to_num().clamp(min=1e-20)
        return interpolate(distance, middles, curvatures)
