"""What each task is protected against: the user's radius, cost and sampler, checked against the tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtrobust.core.criteria import Criterion
from mtrobust.errors import InputError, require_number
from mtrobust.robust.axes import Axes
from mtrobust.robust.costs import Cost, NormCost, parse_cost
from mtrobust.robust.samplers import Sampler, as_sampler

__all__ = ["Threat", "check_threats", "costs_for_each", "make_threats"]


@dataclass(frozen=True)
class Threat:
    rho: float
    cost: Cost
    sampler: Sampler | None = None
    epsilon: float | None = None
    noise_scale: float | None = None

    def __post_init__(self) -> None:
        if self.sampler is not None and self.cost.moves_labels and not self.sampler.moves_labels:
            raise InputError(f"the cost {self.cost} moves targets, so its sampler needs `sample_labels`")
        if self.norm_cost is None and self.cost.power == math.inf:
            raise InputError("the power inf is for a norm cost with no sampler of your own")
        require_number("the cost's power", self.power)

    @property
    def norm_cost(self) -> NormCost | None:
        """The cost, if the reference law is its own exp(−c / pω^p)."""
        return self.cost.as_norm() if self.sampler is None else None

    @property
    def axes(self) -> Axes | None:
        """Those that the search works along. A sampler of the user's moves the values themselves."""
        return self.cost.axes if self.norm_cost is not None and not self.cost.is_still else None

    @property
    def is_priced(self) -> bool:
        """Whether rows share a budget at the price λ. If not, each stays in its own ball, which may be a point."""
        return self.rho > 0 and self.cost.power != math.inf

    @property
    def power(self) -> float:
        """p, or 1 for a ball, whose cost is the length of the move."""
        return 1.0 if self.cost.power == math.inf else self.cost.power

    @property
    def budget(self) -> float:
        return self.rho**self.power

    @property
    def moves_labels(self) -> bool:
        return self.rho > 0 and (self.sampler or self.cost).moves_labels


def make_threats(
    n_tasks: int,
    rho: float | Sequence[float],
    cost: str | Cost | Sequence[str | Cost],
    sampler: Any,
    epsilon: float | None,
    noise_scale: float | None,
) -> list[Threat]:
    require_number("epsilon", epsilon)
    require_number("noise_scale", noise_scale)
    own_sampler = None if sampler is None else as_sampler(sampler)
    threats = []
    for radius, parsed in zip(_for_each(n_tasks, "rho", rho), costs_for_each(n_tasks, cost), strict=True):
        require_number("rho", radius, allow_zero=True)
        threats.append(Threat(0.0 if parsed.is_still else float(radius), parsed, own_sampler, epsilon, noise_scale))
    return threats


def costs_for_each(n_tasks: int, cost: str | Cost | Sequence[str | Cost]) -> list[Cost]:
    specs = _for_each(n_tasks, "cost", cost)
    for spec in specs:
        if not isinstance(spec, str | Cost):
            raise InputError(f"cost must be a spec such as 't-NC-2-2' or a Cost, found {spec!r}")
    return [parse_cost(spec) if isinstance(spec, str) else spec for spec in specs]


def check_threats(threats: Sequence[Threat], criterion: Criterion, is_bounded: bool, is_shared: bool) -> None:
    if is_shared and (any(threat != threats[0] for threat in threats) or threats[0].moves_labels):
        raise InputError("a shared adversary needs one rho and one cost for all tasks, and cannot move their targets")
    for task, threat in zip(criterion.tasks, threats, strict=False):
        is_confined = is_bounded and not threat.moves_labels
        outgrown = threat.norm_cost is not None and task.growth > threat.cost.power
        if threat.rho and outgrown and not is_confined:
            raise InputError(
                f"the squared error of task {task.name!r} grows faster than the cost {threat.cost}, so its robust "
                "loss is infinite. Use a power of 2 or more, or the 'huber' or 'absolute' regression loss"
            )


def _for_each(n_tasks: int, name: str, value: Any) -> list[Any]:
    values = value.tolist() if hasattr(value, "tolist") else value
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) not in (1, n_tasks):
        raise InputError(f"{name} must be one value, or one for each of the {n_tasks} tasks, found {len(values)}")
    return values * (n_tasks // len(values))
