"""What the loss finds out about a model for itself: whether it can be attacked, and how much it rounds."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, slices
from mtrobust.core.criteria import Criterion
from mtrobust.core.modes import Model, call_model
from mtrobust.core.precision import Precision
from mtrobust.errors import InputError
from mtrobust.robust.adversary import Adversary
from mtrobust.robust.estimator import Estimator, Readings
from mtrobust.robust.passes import Widening

__all__ = ["needed_widening", "require_attackable"]

_TRIED_ROWS = 4
_COUPLING, _ROUNDING = 0.05, 1e-5  # a share of the loss, and an allowance for one that is 0
# The rounding of a row's loss, over the premium, below which it was never seen to bend a value or mislead a search.
_MAY_BEND_VALUES, _MAY_MISLEAD_SEARCH = 0.015, 0.08
_TOLERANCE = 0.03  # of the premium


def require_attackable(precision: Precision, adversaries: list[Adversary], batch: Batch) -> None:
    # The placeholder of a missing label serves as well as a label, and so must not weigh 0.
    few = Batch(batch.x, batch.y, batch.labelled)[:_TRIED_ROWS]
    _require_independent_rows(precision, adversaries[0].criterion, few)
    if any(adversary.threat.norm_cost is not None for adversary in adversaries):
        _require_input_gradient(precision, adversaries[0], few)


def _require_input_gradient(precision: Precision, adversary: Adversary, few: Batch) -> None:
    """With none, the search would find nothing, and training would be plain without a word."""

    def total(moves: Tensor) -> Tensor:
        def call(model: Model, x: Any) -> Any:
            return adversary.site.call(model, x, moves, None)

        return adversary.criterion.losses(precision.run(call, few.x, wide=False), few, few.y).nansum()

    still = few.labelled.new_zeros(len(few), adversary.row_shape.numel(), dtype=precision.dtype)
    with torch.enable_grad():
        at_rest = total(still.requires_grad_())
        try:
            if at_rest.requires_grad and torch.autograd.grad(at_rest, still, allow_unused=True)[0] is not None:
                return
        except RuntimeError as error:
            if "use_reentrant" not in str(error):
                raise
            raise InputError(
                "the search needs the gradient of the model's input, which reentrant activation checkpointing "
                "cannot give: pass use_reentrant=False to torch.utils.checkpoint"
            ) from None
    if total(still + adversary.threat.rho + 0.1) != at_rest:  # else the model just ignores its input
        raise InputError(
            "no gradient reaches the perturbed values, so the search cannot work. Freeze layers with "
            "requires_grad_(False), not with torch.no_grad or detach; or set `perturb` to a layer after them"
        )


def _require_independent_rows(precision: Precision, criterion: Criterion, few: Batch) -> None:
    """Refuse a loss that changes when other rows join the batch, as the copies that are attacked do."""
    rows = torch.arange(len(few), device=few.labelled.device)
    joined = few[torch.cat([rows, rows // 2])]
    alone, again, among_copies = (
        _losses(precision, criterion, part, wide=True)[: len(few)] for part in (few, few, joined)
    )
    randomness = (again - alone).abs().sum(0)
    change = (among_copies - alone).abs().sum(0)
    is_coupled = (change > _COUPLING * alone.abs().sum(0) + _ROUNDING) & (randomness == 0)
    if is_coupled.any():
        task = int(is_coupled.nonzero()[0])
        name = repr(criterion.tasks[task].name) if criterion.tasks else task
        raise InputError(
            f"the loss of task {name} at a row depends on the other rows in the batch, as a contrastive loss does. "
            "Each row is attacked on its own, so put all that its loss needs, such as its negatives, in the row"
        )


def needed_widening(estimator: Estimator, readings: Readings) -> Widening:
    """The least that leaves every task's premium as it is in float32. `readings` are of `estimator` as it stands."""
    criterion, weights = estimator.adversaries[0].criterion, estimator.shared_weights()
    attacked = [task for adversary in estimator.adversaries if adversary.threat.rho for task in adversary.tasks]

    def sought(by_task: Tensor) -> Tensor:
        """A shared adversary has one premium, of the weighted sum."""
        return by_task[..., attacked] if weights is None else (by_task * weights).sum(-1, keepdim=True)

    def premium(widening: Widening) -> Tensor:
        found = (
            readings
            if widening == estimator.widening
            else replace(estimator, widening=widening).at(readings.lam).readings
        )
        return sought(found.robust_loss - found.loss)

    errors = []
    for rows in slices(len(estimator.batch), estimator.plan.chunk_size):
        narrow, wide = (_losses(estimator.precision, criterion, estimator.batch[rows], wide) for wide in (False, True))
        errors.append(sought(torch.where(estimator.batch.labelled[rows], narrow - wide, 0)))
    count = readings.n_labelled[attacked] if weights is None else readings.n_labelled.amax()
    rounding = (estimator.grid.sum(torch.cat(errors).square().sum(0)) / count).sqrt()
    share = (rounding / sought(readings.robust_loss - readings.loss).abs()).nan_to_num(0)

    # Two searches of a rugged loss differ by chance, so only tasks whose rounding could be to blame are compared.
    if not (share >= _MAY_BEND_VALUES).any():
        return Widening.NONE
    right = with_wide_values = premium(Widening.VALUES)
    if (share >= _MAY_MISLEAD_SEARCH).any():
        right = torch.where(share >= _MAY_MISLEAD_SEARCH, premium(Widening.ALL), right)

    def is_bent(found: Tensor) -> bool:
        return bool(((found - right).abs() > _TOLERANCE * right.abs()).any())

    if is_bent(with_wide_values):
        return Widening.ALL
    return Widening.VALUES if is_bent(premium(Widening.NONE)) else Widening.NONE


def _losses(precision: Precision, criterion: Criterion, batch: Batch, wide: bool) -> Tensor:
    return criterion.losses(precision.run(call_model, batch.x, wide), batch, batch.y)
