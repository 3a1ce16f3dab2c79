"""Adversaries that are alike, and so are sampled together: their tasks, coordinates, objective and proposal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mtrobust.core.batch import Batch
from mtrobust.core.criteria import Criterion, TaskCriterion
from mtrobust.errors import InputError
from mtrobust.robust.costs import Cost, NormCost
from mtrobust.robust.objectives import LabelChange, Objective, SharedObjective
from mtrobust.robust.proposals.base import Place, Proposal
from mtrobust.robust.proposals.gaussian import GaussianProposal
from mtrobust.robust.proposals.norm import NormProposal
from mtrobust.robust.proposals.sampled import SampledProposal
from mtrobust.robust.proposals.still import StillProposal
from mtrobust.robust.samplers import Sampler
from mtrobust.robust.site import Site, over_row

__all__ = ["Adversaries", "Threat", "make_adversaries"]


@dataclass(frozen=True)
class Threat:
    """What one task is protected against."""

    rho: float
    cost: Cost
    sampler: Sampler | None
    epsilon: float | None
    noise_scale: float | None

    def __post_init__(self) -> None:
        if self.sampler is not None and self.cost.moves_labels and not self.sampler.moves_labels:
            raise InputError(f"the cost {self.cost} moves targets, so its sampler needs `sample_labels`")

    @property
    def is_matched(self) -> bool:
        """Whether the reference law is the cost's own exp(−c / pω^p)."""
        return self.sampler is None and type(self.cost) is NormCost

    @property
    def moves_labels(self) -> bool:
        return self.rho > 0 and (self.sampler or self.cost).moves_labels


@dataclass
class Adversaries:
    objective: Objective
    proposal: Proposal
    site: Site
    row_shape: torch.Size
    scale: Tensor | None  # [coordinates]: a unit of each in the data's units
    static_mask: Tensor | None  # [features]

    def place(self, batch: Batch, dtype: torch.dtype) -> Place:
        masks = [self.static_mask, self.site.row_mask(batch.x, self.row_shape)]
        mask = None
        for part in (part.view(-1, 1, self.proposal.n_features) for part in masks if part is not None):
            mask = part if mask is None else mask & part
        n_rows, count = len(batch), self.objective.n_adversaries
        parts = []
        if self.proposal.needs_origin and (values := self.site.values(batch.x)) is not None:
            parts.append(values.detach().reshape(n_rows, 1, -1).expand(-1, count, -1).to(dtype))
        if self.proposal.n_targets:
            targets = self.objective.criterion.targets(batch.y)
            own = torch.stack([targets[task].reshape(n_rows, -1) for task in self.objective.tasks], dim=1)
            known = ~own.isnan() & self.objective.labelled(batch)[..., None]  # a missing label never moves
            features = known.new_ones(1, 1, self.proposal.n_features) if mask is None else mask
            mask = torch.cat([features.expand(n_rows, count, -1), known], dim=-1)
            parts.append(own.nan_to_num().to(dtype))
        return Place(
            None if mask is None else mask.to(dtype), torch.cat(parts, dim=-1) if self.proposal.needs_origin else None
        )


def make_adversaries(
    criterion: Criterion,
    threats: Sequence[Threat],
    site: Site,
    row_shape: torch.Size,
    batch: Batch,
    shared: Tensor | None,
) -> list[Adversaries]:
    """With `shared` weights, one adversary serves all tasks."""
    groups: list[tuple[tuple[Threat, int, int], list[int]]] = []
    targets = criterion.targets(batch.y) if any(threat.moves_labels for threat in threats) else []
    for task, threat in enumerate(threats):
        key = (threat, *(_target_size(criterion, task, targets[task], threat) if threat.moves_labels else (0, 0)))
        members = next((tasks for other, tasks in groups if other == key), None)
        if members is None:
            groups.append((key, [task]))
        else:
            members.append(task)
    device = batch.labelled.device
    return [_build(criterion, tasks, *key, site, row_shape, device, shared) for key, tasks in groups]


def _target_size(criterion: Criterion, task: int, target: Tensor | None, threat: Threat) -> tuple[int, int]:
    """How many of the target's values move, and how many classes it can change among."""
    if target is None:
        return 0, 0
    if criterion.kinds[task] == "classification" and isinstance(criterion, TaskCriterion):
        if target[0].numel() > 1 or not threat.is_matched:
            raise InputError(
                f"only a spec cost can change a class, and only with one label a row: task {criterion.names[task]!r}"
            )
        return 0, criterion.tasks[task].width
    if not target.is_floating_point() and criterion.kinds[task] != "regression":
        raise InputError(f"to change the integer labels of task {task}, give a list of Tasks, with Task.classification")
    return target[0].numel(), 0


def _build(
    criterion: Criterion,
    tasks: list[int],
    threat: Threat,
    n_targets: int,
    n_classes: int,
    site: Site,
    row_shape: torch.Size,
    device: torch.device,
    shared: Tensor | None,
) -> Adversaries:
    cost, n_features, mask = threat.cost, row_shape.numel(), site.static_mask(row_shape)
    count = n_targets + (n_features if mask is None else int(mask.sum()))
    if not threat.rho:
        return Adversaries(
            Objective(criterion, tasks), StillProposal(1, 1, 1, 1, n_features, 0), site, row_shape, None, None
        )
    if not count and not n_classes:
        raise InputError("every feature is fixed, so nothing can be perturbed; set rho to 0")
    epsilon = threat.epsilon or 0.1 * threat.rho / max(count, 1)
    kappa = cost.kappa / cost.divisor if isinstance(cost, NormCost) else math.inf
    noise_scale = threat.noise_scale or _widest_inside(threat.rho, cost.power, count, kappa, n_classes)
    common = (threat.rho, cost.power, epsilon, noise_scale, n_features, n_targets)

    scale = None
    if not (threat.is_matched and isinstance(cost, NormCost)):
        proposal: Proposal = SampledProposal(*common, cost, threat.sampler or cost, row_shape)
    else:
        proposal = GaussianProposal(*common) if cost.norm == cost.power == 2 else NormProposal(*common, cost.norm)
        if cost.weights is not None or cost.divisor != 1 or n_targets:
            weights = over_row(torch.tensor(cost.weights or 1.0, dtype=torch.float64), row_shape, "weights")
            units = [
                cost.divisor ** (1 / cost.power) / weights,
                weights.new_full((n_targets,), kappa ** (-1 / cost.power)),
            ]
            scale = torch.cat(units).to(device)

    if shared is not None:
        objective: Objective = SharedObjective(criterion, tasks, shared)
    elif n_classes and isinstance(criterion, TaskCriterion):
        objective = LabelChange(criterion, tasks, kappa, cost.power, epsilon)
    else:
        objective = Objective(criterion, tasks)
    return Adversaries(objective, proposal, site, row_shape, scale, None if mask is None else mask.to(device))


def _widest_inside(rho: float, power: float, count: int, kappa: float, n_classes: int) -> float:
    """The ω at which ν's mean cost is ρ^p: d·ω^p, and κ times the chance of another class."""
    high = rho / max(count, 1) ** (1 / power)
    if not n_classes:
        return high
    low = 0.0
    for _ in range(60):
        middle = (low + high) / 2
        odds = (n_classes - 1) * math.exp(-kappa / (power * middle**power))
        low, high = (middle, high) if count * middle**power + kappa * odds / (1 + odds) <= rho**power else (low, middle)
    return low
