"""The passes through the model that choose the perturbations: in chunks, and in 16 bits where rounding allows."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, concatenate, map_tensors, slices, take
from mtrobust.core.modes import Model
from mtrobust.core.precision import Precision
from mtrobust.robust.adversary import Adversary, Losses, Pairs
from mtrobust.robust.proposals.base import Terms

__all__ = ["Passes", "Widening", "automatic_chunk_size"]

# The most points, and input values, in one call: for the cache on a CPU, and elsewhere more than fills a device.
_CHUNK_LIMITS = {"cpu": (2**12, 2**18), "other": (2**17, 2**24)}
_MOST_SHARING = 8  # tasks that take turns at one forward pass; with more, the calls cost more than that saves
_MOST_AMPLIFICATION = 1024.0


def automatic_chunk_size(device: torch.device, n_features: int) -> int:
    points, values = _CHUNK_LIMITS["cpu" if device.type == "cpu" else "other"]
    return max(min(points, values // n_features), 1)


class Widening(IntEnum):
    """Which passes of a 16-bit model run in float32."""

    NONE = 0
    VALUES = 1  # those that the robust loss is read from
    ALL = 2  # the search too


@dataclass(frozen=True)
class Passes:
    precision: Precision
    adversary: Adversary
    task_weights: Tensor | None  # for a shared adversary
    chunk_size: int  # the most points in one call
    width: int  # the most coordinates of a row on any rank
    widening: int

    def value(self, losses: Losses, terms: Terms) -> Tensor:
        """What the adversary is after, before the price of its move."""
        total = (losses.by_task if self.task_weights is None else losses.by_task * self.task_weights).sum(1)
        return total if losses.class_cost is None else total - terms.lam * losses.class_cost

    def score(self, batch: Batch, terms: Terms, moves: Tensor) -> Losses:
        """The losses that the robust loss is read from."""
        return self._losses_in_chunks(batch, terms, moves, self.widening != Widening.NONE)

    def probe(self, batch: Batch, terms: Terms, moves: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """For the search: the values at `moves`, and their gradients."""
        if not with_gradient:
            return self.value(self._losses_in_chunks(batch, terms, moves, self._searches_wide), terms), None
        losses, gradient = self._gradients(batch, terms, moves)
        return self.value(losses, terms), gradient

    def origin(self, batch: Batch, pairs: Pairs, terms: Terms) -> tuple[Losses, Tensor]:
        """Each pair at its own row in the search's precision, and its gradient. `pairs` were picked from `batch`."""
        adversary, n_pairs = self.adversary, len(pairs.batch)
        is_cheaper_shared = len(batch) * (1 + adversary.n_columns) < 2 * n_pairs
        can_be_shared = not (adversary.threat.moves_labels or self.precision.is_sharded)
        if is_cheaper_shared and can_be_shared and adversary.n_columns <= _MOST_SHARING:
            return self._shared_origin(batch, pairs, terms)
        return self._gradients(pairs.batch, terms, self._still(pairs.batch, terms))

    def unmoved(self, batch: Batch, pairs: Pairs, terms: Terms) -> Losses:
        """Each pair at its own row, in the precision of `score`."""
        if len(batch) >= len(pairs.batch) or self.adversary.threat.moves_labels:
            return self.score(pairs.batch, terms, self._still(pairs.batch, terms))
        unused = take(terms, slice(len(batch)))  # only a change of class reads them
        return _of_pairs(self.score(batch, unused, self._still(batch, terms)).as_labelled, pairs)

    def _still(self, batch: Batch, terms: Terms) -> Tensor:
        return terms.lam.new_zeros(len(batch), self.adversary.proposal.size)

    @property
    def _searches_wide(self) -> bool:
        return self.widening == Widening.ALL

    def _losses(self, batch: Batch, terms: Terms, moves: Tensor, wide: bool) -> Losses:
        adversary = self.adversary

        def call(model: Model, x: Any) -> Any:
            return adversary.site.call(model, x, adversary.feature_moves(moves, batch), adversary.limits)

        return adversary.losses(self.precision.run(call, batch.x, wide), batch, moves, terms)

    def _chunks(self, rows: Any, count: int) -> list[Any]:
        return [rows] if count <= self.chunk_size else [take(rows, part) for part in slices(count, self.chunk_size)]

    def _losses_in_chunks(self, batch: Batch, terms: Terms, moves: Tensor, wide: bool) -> Losses:
        chunks = self._chunks((batch, terms, moves), len(batch))
        return concatenate([self._losses(chunk, own_terms, own_moves, wide) for chunk, own_terms, own_moves in chunks])

    def _gradients(self, batch: Batch, terms: Terms, moves: Tensor) -> tuple[Losses, Tensor]:
        parts = []
        for chunk, own_terms, own_moves in self._chunks((batch, terms, moves), len(batch)):
            with torch.enable_grad():
                tracked = own_moves + self.adversary.tracked_zero
                losses = self._losses(chunk, own_terms, tracked, self._searches_wide)
                gradient = self._gradient(self.value(losses, own_terms), tracked, keep_graph=False)
            parts.append((map_tensors(Tensor.detach, losses), gradient))
        return concatenate(parts)

    def _shared_origin(self, batch: Batch, pairs: Pairs, terms: Terms) -> tuple[Losses, Tensor]:
        """One forward pass over the rows, and a backward pass for each task."""
        tasks, parts = self.adversary.tasks, []
        for chunk in self._chunks(batch, len(batch)):
            with torch.enable_grad():
                tracked = self._still(chunk, terms) + self.adversary.tracked_zero
                # Only a change of class reads `terms`, so those of the pairs will do.
                losses = self._losses(chunk, terms, tracked, self._searches_wide).as_labelled
                gradients = [self._gradient(losses[:, task], tracked, keep_graph=task != tasks[-1]) for task in tasks]
            parts.append((losses.detach(), torch.stack(gradients, dim=1)))
        by_row, gradient = concatenate(parts)
        return _of_pairs(by_row, pairs), gradient.flatten(0, 1).index_select(0, pairs.row * len(tasks) + pairs.column)

    def _gradient(self, values: Tensor, tracked: Tensor, keep_graph: bool) -> Tensor:
        if not values.requires_grad:  # the model ignores its input
            return torch.zeros_like(tracked)
        # A small loss has a small gradient, which float16 would round to 0.
        amplify = self.precision.may_underflow
        factor = (1 / values.detach().abs()).clamp(max=_MOST_AMPLIFICATION) if amplify else torch.ones_like(values)
        (gradient,) = torch.autograd.grad(values, tracked, factor, retain_graph=keep_graph, allow_unused=True)
        if gradient is None:
            return torch.zeros_like(tracked)
        return (gradient / factor[:, None] if amplify else gradient).nan_to_num(0, 0, 0)


def _of_pairs(losses_by_row: Tensor, pairs: Pairs) -> Losses:
    own = torch.where(pairs.batch.labelled, losses_by_row[pairs.row], 0)
    return Losses(own, own, None)
