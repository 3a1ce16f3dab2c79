"""The data × sample grid of ranks: who holds which rows and samples, and the collectives between them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["Grid", "Share", "ceil_div"]


def ceil_div(count: int, parts: int) -> int:
    return -(-count // parts)


@dataclass(frozen=True)
class Share:
    """One rank's part of a global batch, as positions in it.

    The ranges are equally long on every rank, so that all call the model equally often. Positions from `end` on
    are padding, which weighs nothing.
    """

    own: range  # rows that this rank loads, shifts and learns from
    group: range  # rows that it scores with the other ranks on its sample axis
    end: int
    n_rows: int  # in the global batch


@dataclass(frozen=True)
class Grid:
    """Rank r sits at row r // sample and column r % sample. The default is a single process."""

    data: int = 1
    sample: int = 1
    rank: int = 0
    sample_group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return self.data * self.sample

    def share(self, n_rows: int) -> Share:
        row, column = divmod(self.rank, self.sample)
        n_group = ceil_div(n_rows, self.data)
        n_own = ceil_div(n_group, self.sample)
        group = range(row * n_group, (row + 1) * n_group)
        start = group.start + column * n_own
        return Share(own=range(start, start + n_own), group=group, end=min(n_rows, group.stop), n_rows=n_rows)

    def samples(self, n_samples: int) -> range:
        """This rank's sample numbers. Those from `n_samples` on are padding."""
        count = ceil_div(n_samples, self.sample)
        start = self.rank % self.sample * count
        return range(start, start + count)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over all ranks, in place and outside autograd."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Stack each tensor with its peers on the sample axis. One message carries them all, whatever their types."""
        widest_first = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
        parts = [tensors[index].detach().reshape(-1).contiguous().view(torch.uint8) for index in widest_first]
        padding = parts[0].new_zeros(-sum(map(len, parts)) % 8)  # with the order, keeps every part aligned
        message = torch.cat([*parts, padding])
        received = message.new_empty(self.sample, len(message))
        dist.all_gather(list(received), message, group=self.sample_group)
        pieces = dict(zip(widest_first, received.split([*map(len, parts), len(padding)], dim=1), strict=False))
        return [pieces[i].view(tensor.dtype).reshape(self.sample, *tensor.shape) for i, tensor in enumerate(tensors)]
