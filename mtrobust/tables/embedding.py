"""A learned, piecewise-linear embedding of each number (Gorishniy, Rubachev and Babenko, 2022)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["PiecewiseLinear"]

_UNREACHED = 1e30


class PiecewiseLinear(nn.Module):
    """e(x) = a x + Σ_b w_b clamp((x − edge_b) / (edge_{b+1} − edge_b), 0, 1), for each column, with w starting at 0.

    It lets a network make a sharp turn where a tree would split. The sum is a running total that is looked up, so the
    many passes of a search cost the same for any number of bins.
    """

    starts: Tensor
    widths: Tensor

    def __init__(self, n_columns: int, n_bins: int, size: int) -> None:
        super().__init__()
        self.register_buffer("starts", torch.zeros(n_columns, n_bins))
        self.register_buffer("widths", torch.ones(n_columns, n_bins))
        self.slope = nn.Parameter(torch.empty(n_columns, size).uniform_(-(size**-0.5), size**-0.5))
        self.rises = nn.Parameter(torch.zeros(n_columns, n_bins, size))

    def set_edges(self, edges: Sequence[Tensor]) -> None:
        """For each column. One with fewer bins has some that no value reaches."""
        self.starts.fill_(_UNREACHED)
        for column, own in enumerate(edges):
            self.starts[column, : len(own) - 1] = own[:-1]
            self.widths[column, : len(own) - 1] = own.diff().clamp(min=1e-6)

    def forward(self, numbers: Tensor) -> Tensor:
        """[rows, columns, size] from [rows, columns]."""
        n_columns, n_bins = self.starts.shape
        by_column = numbers.T.contiguous().to(self.starts.dtype)
        bins = (torch.searchsorted(self.starts, by_column.detach(), right=True) - 1).clamp(0, n_bins - 1)
        bins = bins.T + n_bins * torch.arange(n_columns, device=bins.device)
        shares = ((numbers - self.starts.take(bins)) / self.widths.take(bins)).clamp(0, 1)
        below = F.embedding(bins, (self.rises.cumsum(1) - self.rises).flatten(0, 1))
        within = F.embedding(bins, self.rises.flatten(0, 1))
        return below.addcmul(shares[..., None], within).addcmul(numbers[..., None], self.slope)
