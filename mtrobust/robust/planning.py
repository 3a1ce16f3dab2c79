"""What ranks agree on before an attack, so that all make the same calls whatever rows, lengths and labels they hold."""

import zlib

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, tensors_in
from mtrobust.core.criteria import ABSENT
from mtrobust.core.grid import Grid
from mtrobust.errors import InputError
from mtrobust.robust.adversary import Adversary

__all__ = ["agreed_sizes", "even_rows", "form_of", "require_same_form_on_sample_axis"]


def form_of(batch: Batch) -> tuple[object, ...]:
    """All about a batch that its adversaries depend on."""
    absent = tuple(target is ABSENT for target in batch.y) if isinstance(batch.y, list) else ()
    tensors = tensors_in((batch.x, batch.y))
    return (batch.labelled.device, absent, *((tensor.shape[1:], tensor.dtype) for tensor in tensors))


def even_rows(batch: Batch, grid: Grid) -> tuple[Batch, int]:
    """A user's batch, padded to the most rows on any rank; and its first row's place in the global batch."""
    if grid.size == 1:
        return batch, 0
    counts = grid.ranks.highest([len(batch) * (rank == grid.rank) for rank in range(grid.size)])
    if len(batch) < max(counts):
        batch = batch[torch.arange(max(counts), device=batch.labelled.device) % len(batch)].without_padding(len(batch))
    return batch, sum(counts[: grid.rank])


def require_same_form_on_sample_axis(batch: Batch, grid: Grid) -> None:
    checksum = 1 + zlib.crc32(repr(form_of(batch)[1:]).encode())
    checksums = grid.ranks.highest([checksum * (rank == grid.rank) for rank in range(grid.size)])
    for rank, own in enumerate(checksums):
        if own != checksums[first := rank - rank % grid.sample]:
            raise InputError(
                f"ranks {first} and {rank} pool their rows, but theirs differ in shape. "
                "Pad them to one length, or set sample_parallel to 1"
            )


def agreed_sizes(
    adversaries: list[Adversary], n_rows: int, labelled: Tensor | None, grid: Grid, is_compiled: bool
) -> tuple[list[int], int]:
    """The most pairs of each adversary on any rank, and the most coordinates of a row."""
    counts = []
    for adversary in adversaries:
        count = most = n_rows * adversary.n_columns
        if labelled is not None:
            count = max(int(adversary.attacked(labelled).sum()), 2)  # BatchNorm needs two
        if is_compiled:  # each new count is compiled anew, so allow only the rows times a power of 2
            count = n_rows << ((count - 1) // n_rows).bit_length()
        counts.append(min(count, most))
    width, *n_pairs = grid.ranks.highest([max(adversary.width for adversary in adversaries), *counts])
    return n_pairs, width
