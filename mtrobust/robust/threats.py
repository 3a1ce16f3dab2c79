"""Checks the user's choice of radius, cost and sampler against the tasks."""

from collections.abc import Sequence
from typing import Any

from mtrobust.core.criteria import Criterion, TaskCriterion
from mtrobust.errors import InputError, require_number
from mtrobust.robust.adversary import Threat
from mtrobust.robust.costs import Cost, NormCost
from mtrobust.robust.samplers import as_sampler
from mtrobust.robust.site import Site
from mtrobust.robust.specs import parse_cost

__all__ = ["make_threats"]


def make_threats(
    criterion: Criterion,
    rho: float | Sequence[float],
    cost: str | Cost | Sequence[str | Cost],
    sampler: Any,
    epsilon: float | None,
    noise_scale: float | None,
    site: Site,
    shared: bool,
) -> list[Threat]:
    require_number("epsilon", epsilon)
    require_number("noise_scale", noise_scale)
    own_sampler = None if sampler is None else as_sampler(sampler)
    threats = []
    for radius, spec in zip(_for_each(criterion, "rho", rho), _for_each(criterion, "cost", cost), strict=True):
        require_number("rho", radius, allow_zero=True)
        if not isinstance(spec, str | Cost):
            raise InputError(f"cost must be a spec such as 't-NC-2-2' or a Cost, found {spec!r}")
        parsed = parse_cost(spec) if isinstance(spec, str) else spec
        require_number("the cost's power", parsed.power)
        threats.append(Threat(float(radius), parsed, own_sampler, epsilon, noise_scale))
    if shared and (any(threat != threats[0] for threat in threats) or threats[0].moves_labels):
        raise InputError("a shared adversary needs one rho and one cost for all tasks, and cannot move their targets")
    if isinstance(criterion, TaskCriterion):
        for task, threat in zip(criterion.tasks, threats, strict=True):
            is_confined = site.bounds is not None and not threat.moves_labels
            outgrown = isinstance(threat.cost, NormCost) and threat.is_matched and task.growth > threat.cost.power
            if threat.rho and outgrown and not is_confined:
                raise InputError(
                    f"the squared error of task {task.name!r} grows faster than the cost {threat.cost}, so its robust "
                    "loss is infinite. Use a power of 2 or more, or the 'huber' or 'absolute' regression loss"
                )
    return threats


def _for_each(criterion: Criterion, name: str, value: Any) -> list[Any]:
    values = value.tolist() if hasattr(value, "tolist") else value
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) not in (1, criterion.n_tasks):
        raise InputError(
            f"{name} must be one value, or one for each of the {criterion.n_tasks} tasks, found {len(values)}"
        )
    return values * (criterion.n_tasks // len(values))
