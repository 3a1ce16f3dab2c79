"""How many points fit in memory in one pass with a gradient."""

from dataclasses import dataclass
from typing import Any

import torch

from mtrobust.core.batch import Batch
from mtrobust.core.memory import MemoryMeter, free_memory
from mtrobust.core.modes import Model
from mtrobust.core.precision import Precision
from mtrobust.robust.adversary import Adversary

__all__ = ["Footprint"]

_AMPLE = 2**40  # points
_SHARE_OF_FREE = 0.5  # the rest is for the allocator's gaps, the kernels' workspaces and the search's own tensors
_SURELY_FREE = 2**25  # bytes; asking the system would slow a small model's step


@dataclass
class Footprint:
    """Measured on the widest rows so far, and scaled down for narrower ones."""

    width: int = 0  # the most coordinates of a row on any rank, when it was measured
    bytes_a_coordinate: float = 0.0  # of one point

    def measure(self, precision: Precision, adversary: Adversary, batch: Batch, width: int) -> None:
        """By what one more point adds, which leaves out the weights' casts and gathers."""
        fewer, more = (_pass_bytes(precision, adversary, batch, n_points) for n_points in (2, 3))
        added = max(after - before for before, after in zip(fewer, more, strict=True))
        if precision.is_narrow:
            added *= 2  # some passes may be widened
        self.width, self.bytes_a_coordinate = width, max(added, 1) / adversary.width

    def affordable(self, wanted: int, width: int, device: torch.device) -> int:
        """Where fewer than `wanted` fit it is a power of 2, so that a little more or less memory changes nothing."""
        bytes_a_point = self.bytes_a_coordinate * width
        if wanted * bytes_a_point <= _SURELY_FREE:
            return _AMPLE
        fitting = max(int(_SHARE_OF_FREE * free_memory(device) / bytes_a_point), 1)
        return _AMPLE if fitting >= wanted else 1 << (fitting.bit_length() - 1)


def _pass_bytes(precision: Precision, adversary: Adversary, batch: Batch, n_points: int) -> tuple[int, int]:
    """What a forward pass keeps for the backward pass, and the peak of both."""
    rows = batch[batch.labelled.new_zeros(n_points, dtype=torch.int64)]
    moves = rows.labelled.new_zeros(n_points, adversary.row_shape.numel(), dtype=precision.dtype)

    def call(model: Model, x: Any) -> Any:
        return adversary.site.call(model, x, moves, None)

    moves.requires_grad_(adversary.threat.norm_cost is not None)  # no search, no gradient
    with MemoryMeter() as meter, torch.set_grad_enabled(moves.requires_grad):
        total = adversary.criterion.losses(precision.run(call, rows.x, wide=False), rows, rows.y).nansum()
        kept = meter.held
        if total.requires_grad:
            torch.autograd.grad(total, moves, allow_unused=True)
    torch.clear_autocast_cache()
    return kept, meter.peak
