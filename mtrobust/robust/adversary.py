"""The adversary of some tasks that are alike: which pairs it attacks, in what coordinates, and what it is after."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtrobust.core.batch import Batch
from mtrobust.core.criteria import ABSENT, Criterion
from mtrobust.errors import InputError
from mtrobust.robust.axes import Axes
from mtrobust.robust.lse import softmax_weights
from mtrobust.robust.proposals.ball import BallProposal
from mtrobust.robust.proposals.base import Proposal, Room, Terms
from mtrobust.robust.proposals.gaussian import GaussianProposal
from mtrobust.robust.proposals.laws import tilted_law
from mtrobust.robust.proposals.sampled import SampledProposal
from mtrobust.robust.proposals.tilted import TiltedProposal
from mtrobust.robust.site import Limits, Site, over_row
from mtrobust.robust.threat import Threat

__all__ = ["Adversary", "Losses", "Pairs", "make_adversaries"]

_LEAST_PRICE = 1e-20  # of the whole budget, so that ε is never 0 for a task that has no λ yet


class Pairs(NamedTuple):
    """Each is a row and a task that has a label there; under a shared adversary, a row and all such tasks."""

    batch: Batch  # a row for each pair, `labelled` for the pair's own tasks alone. Padding has none.
    row: Tensor  # in the batch that they were picked from
    column: Tensor  # the task's place among the adversary's


class Losses(NamedTuple):
    by_task: Tensor  # [pairs, tasks], 0 but for the pair's own tasks. It includes any change of class.
    as_labelled: Tensor  # the same, with the class kept
    class_cost: Tensor | None  # [pairs]


class _Target(NamedTuple):
    n_values: int = 0  # that move
    n_classes: int = 0  # that it can change among


@dataclass(frozen=True)
class Adversary:
    criterion: Criterion
    tasks: list[int]
    task_numbers: Tensor  # `tasks`, on the device
    is_shared: bool
    threat: Threat
    proposal: Proposal
    n_classes: int
    site: Site
    row_shape: torch.Size
    axes: Axes | None
    limits: Limits | None
    static_mask: Tensor | None  # [features]
    scale: Tensor | None  # [coordinates]: a unit of each in the data's units, or along the axes
    noise_scales: Tensor | None  # with a change of class, the default ω for each number of coordinates
    is_free: bool  # λ is held at 0
    tracked_zero: Tensor  # adding it starts a graph, as `requires_grad_` would, which torch 2.11 cannot compile

    @property
    def n_columns(self) -> int:
        return 1 if self.is_shared else len(self.tasks)

    @property
    def width(self) -> int:
        """What a point weighs in memory: its values, or its coordinates if those are more."""
        return max(self.row_shape.numel(), self.proposal.size)

    def attacked(self, labelled: Tensor) -> Tensor:
        """[rows, columns]: the pairs that have a label."""
        if self.is_shared:
            return labelled.any(1, keepdim=True)
        return labelled if len(self.tasks) == self.criterion.n_tasks else labelled[:, self.tasks]

    def priced(self, labelled: Tensor) -> Tensor:
        """[pairs, tasks]: whose budget each pair spends. Under a shared adversary all tasks have the same one."""
        return labelled.any(1, keepdim=True).expand_as(labelled) if self.is_shared else labelled

    def pairs(self, batch: Batch, count: int) -> Pairs:
        """The labelled pairs, padded to `count`."""
        n_columns, device = self.n_columns, batch.labelled.device
        if count == len(batch) * n_columns:
            chosen = torch.arange(count, device=device)
        else:
            chosen = (~self.attacked(batch.labelled)).flatten().to(torch.uint8).argsort(stable=True)[:count]
        row, column = chosen // n_columns, chosen % n_columns
        rows = batch[row]
        if self.is_shared:
            return Pairs(rows, row, column)
        is_own = self.task_numbers[column, None] == torch.arange(self.criterion.n_tasks, device=device)
        return Pairs(rows.with_labelled(rows.labelled & is_own), row, column)

    def feature_mask(self, batch: Batch) -> Tensor | None:
        """[rows, features]: what may move, or None for everything."""
        mask = self.site.row_mask(batch.x, self.row_shape)
        if self.static_mask is None:
            return mask
        return self.static_mask.expand(len(batch), -1) if mask is None else mask & self.static_mask

    def coordinate_mask(self, batch: Batch) -> Tensor | None:
        """The same, over the features' coordinates."""
        mask = self.feature_mask(batch)
        return mask if mask is None or self.axes is None else self.axes.coordinate_mask(mask)

    def room(self, pairs: Pairs, dtype: torch.dtype) -> Room:
        n_pairs, n_targets = len(pairs.batch), self.proposal.n_targets
        mask = self.coordinate_mask(pairs.batch)
        origin = low = high = None
        is_boxed = self.limits is not None and self.axes is None
        if is_boxed or self.proposal.needs_origin:
            values = self.site.values(pairs.batch.x)
            assert values is not None
            origin = values.reshape(n_pairs, -1).to(dtype)
        if self.limits is not None and origin is not None:
            low, high = self.limits.of_moves(origin)
            if n_targets:
                low, high = F.pad(low, (0, n_targets), value=-math.inf), F.pad(high, (0, n_targets), value=math.inf)
            if self.scale is not None:
                low, high = low / self.scale, high / self.scale
        if n_targets:
            targets = self.criterion.targets(pairs.batch.y)
            by_column = torch.stack([targets[task].reshape(n_pairs, -1) for task in self.tasks], dim=1)
            own = by_column.take_along_dim(pairs.column[:, None, None], dim=1)[:, 0]
            known = ~own.isnan() & pairs.batch.labelled.any(1, keepdim=True)  # a missing label never moves
            features = known.new_ones(n_pairs, self.proposal.n_features) if mask is None else mask
            mask = torch.cat([features, known], dim=1)
            origin = None if origin is None else torch.cat([origin, own.nan_to_num().to(dtype)], dim=1)
        return Room(None if mask is None else mask.to(dtype), low, high, origin if self.proposal.needs_origin else None)

    def terms(self, pairs: Pairs, room: Room, lam: Tensor) -> Terms:
        """From each task's λ. The default ε and ω count the coordinates that move in the row, and so ignore padding."""
        threat, power = self.threat, self.threat.power
        lam = lam[self.task_numbers][pairs.column]
        count = torch.full_like(lam, self.proposal.size) if room.mask is None else room.mask.sum(1)
        if not threat.is_priced:
            zero = torch.zeros_like(lam)
            return Terms(zero, zero, zero, zero, count)
        divisor = count.clamp(min=1)
        if threat.epsilon is not None:
            epsilon = torch.full_like(lam, threat.epsilon)
        elif self.is_free:  # there is no price to follow
            epsilon = 0.1 * threat.rho / divisor
        else:
            epsilon = self.proposal.noise_share * power * (lam * threat.budget).clamp(min=_LEAST_PRICE) / divisor
        if threat.noise_scale is not None:
            noise_scale = torch.full_like(lam, threat.noise_scale)
        elif self.noise_scales is not None:
            noise_scale = self.noise_scales[count.long()]
        else:
            noise_scale = threat.rho * divisor ** (-1 / power)
        return Terms(lam, epsilon, noise_scale, power * lam + epsilon / noise_scale**power, count)

    def feature_moves(self, moves: Tensor, batch: Batch) -> Tensor:
        """In the data's units, for the rows of `batch`."""
        moves = moves if self.scale is None else moves * self.scale
        moves = moves[:, : self.proposal.n_features] if self.proposal.n_targets else moves
        if self.axes is None:
            return moves
        moves, mask, values = self.axes.moves(moves), self.feature_mask(batch), self.site.values(batch.x)
        moves = moves if mask is None else moves * mask
        if self.limits is None or values is None:
            return moves
        # Along axes the bounds are no box, so the search learns of them from the gradient of this clamp.
        return moves.clamp(*self.limits.of_moves(values.reshape(moves.shape)))

    def losses(self, output: Any, batch: Batch, moves: Tensor, terms: Terms) -> Losses:
        """From the model's `output` for pairs whose coordinates have moved by `moves`."""
        y = batch.y
        if self.proposal.n_targets:
            target_moves = (moves if self.scale is None else moves * self.scale)[:, self.proposal.n_features :]
            y = self.criterion.with_moved_targets(y, self.tasks, target_moves)
        losses = self.criterion.losses(output, batch, y).to(moves.dtype)  # float64 targets would widen them
        plain = torch.where(batch.labelled, losses, 0)
        return self._with_class_change(output, batch, plain, terms) if self.n_classes else Losses(plain, plain, None)

    def _with_class_change(self, output: Any, batch: Batch, plain: Tensor, terms: Terms) -> Losses:
        """The sum over classes is exact, from the same logits."""
        kappa, power, outputs = _class_price(self.threat), self.threat.power, self.criterion.split_output(output)
        logits, labels = torch.zeros_like(outputs[self.tasks[0]]), torch.zeros_like(terms.lam)
        for task in self.tasks:
            is_own = batch.labelled[:, task]
            logits = torch.where(is_own[:, None], outputs[task].reshape(len(batch), -1), logits.flatten(1))
            labels = torch.where(is_own, batch.y[task].reshape(-1), labels)
        stays = labels[:, None] == torch.arange(self.n_classes, device=labels.device)
        penalty = terms.stiffness * kappa / power
        gains = torch.where(stays, 0, -logits.log_softmax(1) - (plain.sum(1) + penalty)[:, None])
        weights, gain = softmax_weights(gains.detach(), terms.epsilon)
        cost = kappa * torch.where(stays, 0, weights).sum(1)
        odds = (self.n_classes - 1) * (-kappa / (power * terms.noise_scale**power)).exp()  # of a change under ν
        slope = (weights * (gains - gains.detach())).sum(1)  # 0, with the gradient of `gain`
        added = gain + slope - terms.epsilon * odds.log1p() + terms.lam * cost
        return Losses(torch.where(batch.labelled, plain + added[:, None], 0), plain, cost)


def make_adversaries(
    criterion: Criterion,
    threats: Sequence[Threat],
    site: Site,
    row_shape: torch.Size,
    batch: Batch,
    dtype: torch.dtype,
    is_shared: bool = False,
    is_free: bool = False,
) -> list[Adversary]:
    """One for each set of tasks that have the same threat and the same kind of target."""
    device, static_mask = batch.labelled.device, site.static_mask(row_shape)
    n_moving = row_shape.numel() if static_mask is None else int(static_mask.sum())
    rows_differ = site.row_mask(batch.x, row_shape) is not None
    kinds = [(threat, _target(criterion, task, batch, threat)) for task, threat in enumerate(threats)]
    adversaries = []
    for first, (threat, target) in enumerate(kinds):
        tasks = [task for task, kind in enumerate(kinds) if kind == kinds[first]]
        if first != tasks[0]:
            continue
        if threat.rho and not (n_moving or target.n_values or target.n_classes):
            raise InputError("every feature is fixed, so nothing can be perturbed; set rho to 0")
        axes, shape, count = threat.axes, row_shape, n_moving + target.n_values
        if axes is not None:
            shape = torch.Size([axes.n_blocks(row_shape) * axes.n_coordinates])
            count = shape.numel() + target.n_values
        scale = _scale(threat, shape, target.n_values)
        adversary = Adversary(
            criterion=criterion,
            tasks=tasks,
            task_numbers=torch.tensor(tasks, device=device),
            is_shared=is_shared,
            threat=threat,
            proposal=_proposal(threat, shape, target.n_values, None if rows_differ else count, device, dtype),
            n_classes=target.n_classes,
            site=site,
            row_shape=row_shape,
            axes=None if axes is None else axes.to(device, dtype),
            limits=site.limits(row_shape, device, dtype),
            static_mask=None if static_mask is None else static_mask.to(device),
            scale=None if scale is None else scale.to(device, dtype),
            noise_scales=_widest_inside(threat, count, target.n_classes).to(device, dtype)
            if target.n_classes
            else None,
            is_free=is_free,
            tracked_zero=torch.zeros((), dtype=dtype, device=device, requires_grad=True),
        )
        adversaries.append(adversary)
    return adversaries


def _target(criterion: Criterion, task: int, batch: Batch, threat: Threat) -> _Target:
    target = criterion.targets(batch.y)[task] if threat.moves_labels else None
    if target is None or target is ABSENT:
        return _Target()
    if criterion.kinds[task] in ("binary", "multilabel") or criterion.objectives[task].weights is not None:
        name = criterion.tasks[task].name
        raise InputError(f"a binary or class-weighted label cannot change: give task {name!r} a cost that starts t-NC")
    if criterion.kinds[task] == "classification":
        if target[0].numel() > 1 or threat.norm_cost is None or criterion.tasks[task].row_weight:
            name = criterion.tasks[task].name
            raise InputError(f"only a spec cost can change a class, and only with one label a row: task {name!r}")
        return _Target(n_classes=criterion.tasks[task].width)
    if not target.is_floating_point() and criterion.kinds[task] != "regression":
        raise InputError(f"to change the integer labels of task {task}, give a list of Tasks, with Task.classification")
    return _Target(n_values=target[0].numel())


def _proposal(
    threat: Threat, row_shape: torch.Size, n_targets: int, count: int | None, device: torch.device, dtype: torch.dtype
) -> Proposal:
    """`count` is the number of coordinates that move, where that is the same in all rows."""
    common, cost = (threat.rho, threat.power, row_shape.numel(), n_targets), threat.norm_cost
    if not threat.is_priced:
        return BallProposal(*common, norm=2 if cost is None else cost.norm)
    if cost is None:
        noise_scale = threat.noise_scale or (threat.rho / count ** (1 / threat.power) if count else None)
        return SampledProposal(*common, threat.cost, threat.sampler or threat.cost, row_shape, noise_scale)
    if cost.norm == cost.power == 2:
        return GaussianProposal(*common)
    return TiltedProposal(*common, cost.norm, tilted_law(cost.norm, device, dtype))


def _class_price(threat: Threat) -> float:
    """What a target pays, to change its class or for each unit of ‖Δy‖^p."""
    cost = threat.norm_cost
    return math.inf if cost is None else cost.kappa / cost.divisor


def _scale(threat: Threat, row_shape: torch.Size, n_targets: int) -> Tensor | None:
    cost = threat.norm_cost
    if cost is None or (cost.weights is None and cost.divisor == 1 and not n_targets):
        return None
    weights = over_row(torch.tensor(cost.weights or 1.0, dtype=torch.float64), row_shape, "weights")
    targets = weights.new_full((n_targets,), _class_price(threat) ** (-1 / threat.power))
    return torch.cat([cost.divisor ** (1 / threat.power) / weights, targets])


def _widest_inside(threat: Threat, most: int, n_classes: int) -> Tensor:
    """For d from 0 to `most`, the ω at which ν's mean cost is ρ^p: d·ω^p, and κ times the chance of another class."""
    kappa, power, count = _class_price(threat), threat.power, torch.arange(most + 1, dtype=torch.float64)
    low, high = torch.zeros_like(count), threat.rho / count.clamp(min=1) ** (1 / power)
    for _ in range(60):
        middle = (low + high) / 2
        odds = (n_classes - 1) * (-kappa / (power * middle**power)).exp()
        is_inside = count * middle**power + kappa * odds / (1 + odds) <= threat.budget
        low, high = torch.where(is_inside, middle, low), torch.where(is_inside, high, middle)
    return low
