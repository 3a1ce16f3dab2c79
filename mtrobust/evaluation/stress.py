"""Metrics under random and worst-case shifts of a given size. Nothing here uses the training sampler."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mtrobust.core.batch import Batch, repeat_rows
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.modes import Model, call_model
from mtrobust.evaluation.metrics import Tally
from mtrobust.robust.adversary import Threat, make_adversaries
from mtrobust.robust.costs import NormCost
from mtrobust.robust.passes import Passes
from mtrobust.robust.scoring import automatic_chunk_size, for_scoring, working_dtype
from mtrobust.robust.site import Site

__all__ = ["Shift", "Stress"]

Shift = Literal["random", "worst"]
_ASCENT_STEPS = 12


@dataclass
class Stress:
    """Moves every row by a Euclidean distance, within the `site`'s bounds and leaving its fixed features."""

    model: Model
    criterion: TaskCriterion
    site: Site

    def per_row(self, batch: Batch, shift: Shift, radius: float, generator: torch.Generator) -> Tensor:
        """`Tally.per_row`, with each task's metrics taken at the shift that is meant for that task."""
        tally, n_tasks, device = Tally(self.criterion), self.criterion.n_tasks, batch.labelled.device
        with for_scoring(self.model, device):
            if not radius:
                return tally.per_row(call_model(self.model, batch.x), batch)
            shape, dtype = self.site.row_shape(self.model, batch.x), working_dtype(self.model, batch)
            threats = [Threat(radius, NormCost(), None, None, None)] * n_tasks
            (adversaries,) = make_adversaries(self.criterion, threats, self.site, shape, batch, None)
            mask = adversaries.place(batch, dtype).mask
            free = torch.ones((), dtype=dtype, device=device) if mask is None else mask
            noise = torch.randn(len(batch), 1, shape.numel(), generator=generator).to(device, dtype)
            delta = radius * F.normalize(noise * free, dim=-1).repeat(1, n_tasks, 1)
            if shift == "worst":
                passes = Passes(self.model, adversaries, automatic_chunk_size(device, shape.numel()), dtype)
                delta = self._ascend(passes, batch, 0.01 * delta, radius, free)
            copies = batch.map(lambda tensor: repeat_rows(tensor, n_tasks))
            # Noise comes in ± pairs, or its first-order luck would swamp the effect of a small radius.
            moves = [delta] if shift == "worst" else [delta, -delta]
            each = [tally.per_row(self.site.call(self.model, batch.x, move), copies) for move in moves]
            values = torch.stack(each).mean(0).unflatten(0, (-1, n_tasks))
        return torch.stack([values[:, task, :, column] for column, (task, _, _) in enumerate(tally.columns)], dim=-1)

    def _ascend(self, passes: Passes, batch: Batch, delta: Tensor, radius: float, free: Tensor) -> Tensor:
        """Projected gradient ascent on each task's loss, with shrinking steps: the worst point visited."""
        unused = delta.new_zeros(delta.shape[1])  # the stiffness, which only a label change reads
        worst = torch.zeros_like(delta)
        highest = passes.values(batch, worst.clone(), unused)
        for step in range(_ASCENT_STEPS + 1):
            loss, _, gradient = passes.gradients(batch, unused, delta)
            worst, highest = torch.where((loss > highest)[..., None], delta, worst), torch.maximum(loss, highest)
            if (blocked := self.site.blocked(batch.x, gradient)) is not None:
                gradient = gradient.masked_fill(blocked, 0)
            delta = delta + radius * (1 - step / _ASCENT_STEPS) * F.normalize(gradient * free, dim=-1, eps=1e-30)
            delta = delta * (radius / delta.norm(dim=-1, keepdim=True)).clamp(max=1)
        return worst
