"""The passes through the model that the estimator makes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, slices
from mtrobust.core.modes import Model
from mtrobust.robust.adversary import Adversaries
from mtrobust.robust.objectives import Scored

__all__ = ["Passes", "in_data_units"]

_BLOCK_CHUNKS, _BLOCK_VALUES = 16, 2**21


def in_data_units(adversaries: Adversaries, delta: Tensor) -> tuple[Tensor, Tensor]:
    """The features' moves [rows, copies, features] and the targets' [rows, adversaries, samples, values]."""
    moves = delta if adversaries.scale is None else delta * adversaries.scale.to(delta.dtype)
    if not adversaries.proposal.n_targets:
        return moves.flatten(1, 2), moves.new_empty(*moves.shape[:3], 0)
    n_features = adversaries.proposal.n_features
    return moves[..., :n_features].flatten(1, 2).clone(), moves[..., n_features:]


@dataclass(frozen=True)
class Passes:
    model: Model
    adversaries: Adversaries
    chunk_size: int  # the most points in one call; a call always holds one point for each adversary
    dtype: torch.dtype

    @property
    def block_size(self) -> int:
        """The points that are drawn and weighed at once. A row is small beside the model's activations, so a block
        can hold several chunks, and its many small operations are paid for once."""
        return max(
            self.chunk_size, min(_BLOCK_CHUNKS * self.chunk_size, _BLOCK_VALUES // self.adversaries.proposal.size)
        )

    def score(self, batch: Batch, delta: Tensor, stiffness: Tensor) -> Scored:
        """At the moves `delta` [rows, adversaries, samples, coordinates], which it overwrites, in one call."""
        features, targets = in_data_units(self.adversaries, delta)
        output = self.adversaries.site.call(self.model, batch.x, features)
        return self.adversaries.objective.score(output, batch, targets, stiffness)

    def score_in_chunks(self, batch: Batch, delta: Tensor, stiffness: Tensor) -> Scored:
        chunks = slices(len(batch), self.chunk_size // (delta.shape[1] * delta.shape[2]))
        if len(chunks) == 1:
            return self.score(batch, delta, stiffness)
        values, losses, label_costs = zip(
            *(self.score(batch[rows], delta[rows], stiffness) for rows in chunks), strict=True
        )
        return Scored(torch.cat(values), torch.cat(losses), None if label_costs[0] is None else torch.cat(label_costs))

    def values(self, batch: Batch, delta: Tensor, stiffness: Tensor) -> Tensor:
        """[rows, adversaries] at one move for each."""
        return self.score_in_chunks(batch, delta[:, :, None], stiffness).value[..., 0]

    def gradients(self, batch: Batch, stiffness: Tensor, delta: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The values [rows, adversaries], the losses [rows, tasks], and the values' gradients in the coordinates."""
        parts = []
        shape = (self.adversaries.objective.n_adversaries, 1, self.adversaries.proposal.size)
        for rows in slices(len(batch), self.chunk_size // shape[0]):
            with torch.inference_mode(False), torch.enable_grad():
                # Autograd refuses tensors that were made in inference mode.
                chunk = batch[rows].map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor.detach())
                start = stiffness.new_zeros(len(chunk), *shape) if delta is None else delta[rows, :, None].clone()
                scored = self.score(chunk, start.requires_grad_().clone(), stiffness.clone())
                total = scored.value.sum() + 0 * start[0, 0, 0, 0]  # differentiable even if the model ignores its input
                (gradient,) = torch.autograd.grad(total, start)
            parts.append((scored.value.detach()[..., 0], scored.losses.detach()[..., 0], gradient[:, :, 0]))
        values, losses, gradient = map(torch.cat, zip(*parts, strict=True))
        return values, losses, gradient.masked_fill_(~self.adversaries.objective.attacked(batch)[..., None], 0)
