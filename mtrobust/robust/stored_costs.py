"""A cost as plain data, for an exported model to remember what it was trained against."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mtrobust.robust.costs import Cost, NormCost, parse_cost
from mtrobust.robust.mahalanobis import MahalanobisCost, SeenShift

__all__ = ["cost_from_state", "cost_state", "costs_of_export", "costs_record"]


def cost_state(cost: Cost) -> dict[str, Any] | None:
    """Numbers, text and tensors. None for a cost of the user's own, which is code."""
    norm = cost.as_norm()
    if norm is None:
        return None
    state = {"spec": str(norm), "normalized": norm.normalized, "weights": norm.weights}
    if isinstance(cost, MahalanobisCost):
        state |= {"factor": cost.factor, "diagonal": cost.diagonal, "seen": cost.seen and cost.seen._asdict()}
    return state


def cost_from_state(state: Mapping[str, Any] | None) -> Cost:
    """Lists may stand for the tensors. An unknown cost becomes the Euclidean one."""
    if state is None:
        return NormCost()
    norm = replace(parse_cost(state["spec"], normalized=state["normalized"]), weights=state["weights"])
    if "factor" not in state:
        return norm
    seen = state["seen"]
    if seen is not None:
        values = {name: torch.as_tensor(seen[name], dtype=torch.float64) for name in seen if name != "names"}
        seen = SeenShift(**values, names=seen["names"])
    return MahalanobisCost(
        factor=state["factor"], diagonal=state["diagonal"], power=norm.power, kappa=norm.kappa, seen=seen
    )


def costs_record(costs: list[Cost]) -> dict[str, Any]:
    """From each task's cost. One that several tasks share is stored once."""
    different = [cost for place, cost in enumerate(costs) if costs.index(cost) == place]
    return {"states": list(map(cost_state, different)), "of_tasks": list(map(different.index, costs))}


def costs_of_export(record: Mapping[str, Any]) -> dict[str, Cost]:
    """By task name. Formats 3 to 5 have each cost's spec, and those before nothing."""
    if "costs" in record:
        costs = list(map(cost_from_state, record["costs"]["states"]))
        places = zip(record["tasks"], record["costs"]["of_tasks"], strict=True)
        return {task["name"]: costs[place] for task, place in places}
    specs = {name: state["threat"][1] for name, state in record.get("task_states", {}).items()}
    return {name: parse_cost(spec) for name, spec in specs.items() if spec.startswith("t-N")}
