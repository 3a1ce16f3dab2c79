"""The data × sample grid of ranks: who holds which rows and samples, and the collectives between them."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from mtrobust.core.batch import ceil_div, refill, tensors_in
from mtrobust.core.ranks import ALONE, Ranks
from mtrobust.errors import InputError

__all__ = ["Grid", "Share", "make_grid"]


@dataclass(frozen=True)
class Share:
    """One rank's part of a global batch, as positions in it.

    The ranges are equally long on every rank, so that all call the model equally often. Positions from `end` on
    are padding, which weighs nothing.
    """

    own: range  # rows that this rank loads and learns from
    end: int
    n_rows: int  # in the global batch
    pooled: range  # the rows of all ranks on this rank's sample axis


@dataclass(frozen=True)
class Grid:
    """Rank r sits at row r // sample and column r % sample. The default is a single process."""

    data: int = 1
    sample: int = 1
    rank: int = 0
    sample_group: dist.ProcessGroup | None = None
    ranks: Ranks = ALONE

    def __deepcopy__(self, _: object) -> Grid:
        return self  # with its process groups, so that a module that holds a loss can be copied

    @property
    def size(self) -> int:
        return self.data * self.sample

    def share(self, n_rows: int, least: int = 1, rank: int | None = None) -> Share:
        """This rank's or another's, padded to at least `least` rows."""
        row, column = divmod(self.rank if rank is None else rank, self.sample)
        n_group = ceil_div(n_rows, self.data)
        n_own = ceil_div(n_group, self.sample)
        first, n_padded = row * n_group, max(n_own, least)
        start = first + column * n_own
        return Share(
            own=range(start, start + n_padded),
            end=min(n_rows, first + n_group, start + n_own),
            n_rows=n_rows,
            pooled=range(first, first + (self.sample - 1) * n_own + n_padded),
        )

    def part(self, count: int) -> range:
        """This rank's part of `count` things that the sample axis shares out. Those from `count` on are padding."""
        each = ceil_div(count, self.sample)
        start = self.rank % self.sample * each
        return range(start, start + each)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over all ranks, in place and outside autograd."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather[Nested](self, nested: Nested) -> Nested:
        """Join each tensor's rows with its peers' on the sample axis, in one message whatever their types."""
        if self.sample == 1:
            return nested
        given = tensors_in(nested)
        # Compiled code cannot view bytes as booleans.
        tensors = [tensor.to(torch.uint8) if tensor.dtype == torch.bool else tensor for tensor in given]
        widest_first = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
        parts = [tensors[index].detach().reshape(-1).contiguous().view(torch.uint8) for index in widest_first]
        padding = parts[0].new_zeros(-sum(map(len, parts)) % 8)  # with the order, keeps every part aligned
        message = torch.cat([*parts, padding])
        received = message.new_empty(self.sample, len(message))
        dist.all_gather(list(received), message, group=self.sample_group)
        pieces = dict(zip(widest_first, received.split([*map(len, parts), len(padding)], dim=1), strict=False))
        joined = [pieces[i].view(tensor.dtype).reshape(-1, *tensor.shape[1:]) for i, tensor in enumerate(tensors)]
        return refill(nested, [whole.to(tensor.dtype) for whole, tensor in zip(joined, given, strict=True)])


@cache
def make_grid(ranks: Ranks, sample: int) -> Grid:
    """All ranks must call this."""
    if ranks.n_ranks % sample:
        raise InputError(f"sample_parallel must divide the number of ranks, {ranks.n_ranks}, found {sample}")
    group = dist.new_subgroups(sample)[0] if 1 < sample < ranks.n_ranks else None
    return Grid(ranks.n_ranks // sample, sample, ranks.rank, group, ranks)
