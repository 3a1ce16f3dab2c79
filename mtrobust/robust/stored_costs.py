"""Costs as JSON, for an exported model to remember what it was trained against and stay a plain state dict."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from safetensors.torch import load, save

from mtrobust.robust.costs import Cost, NormCost, parse_cost
from mtrobust.robust.mahalanobis import MahalanobisCost, SeenShift

__all__ = ["cost_from_json", "cost_to_json", "costs_of_export", "costs_to_json"]

_MOST_VALUES = 2**23  # of all factors together, as a safetensors header holds 100 MB


def cost_to_json(cost: Cost) -> dict[str, Any] | None:
    """None for a cost of the user's own, which is code."""
    norm = cost.as_norm()
    if norm is None:
        return None
    record = {"spec": str(norm), "normalized": norm.normalized, "weights": norm.weights}
    if isinstance(cost, MahalanobisCost):
        parts = {"factor": cost.factor, "diagonal": cost.diagonal, **(cost.seen._asdict() if cost.seen else {})}
        record["names"] = parts.pop("names", None)
        tensors = {name: part.float().contiguous() for name, part in parts.items() if part is not None}
        record["tensors"] = base64.b64encode(save(tensors)).decode()
    return record


def cost_from_json(record: Mapping[str, Any] | None) -> Cost:
    """One that was not stored becomes the Euclidean one."""
    if record is None:
        return NormCost()
    norm = replace(parse_cost(record["spec"], normalized=record["normalized"]), weights=record["weights"])
    if "tensors" not in record:
        return norm
    tensors = {name: part.double() for name, part in load(base64.b64decode(record["tensors"])).items()}
    factor, diagonal = tensors.pop("factor"), tensors.pop("diagonal", None)
    seen = SeenShift(**tensors, names=record["names"]) if tensors else None
    return MahalanobisCost(factor=factor, diagonal=diagonal, power=norm.power, kappa=norm.kappa, seen=seen)


def costs_to_json(costs: list[Cost]) -> dict[str, Any]:
    """From each task's cost. One that several tasks share is stored once."""
    different = [cost for place, cost in enumerate(costs) if costs.index(cost) == place]
    shaped = [cost for cost in different if isinstance(cost, MahalanobisCost)]
    too_large = shaped if sum(cost.factor.numel() for cost in shaped) > _MOST_VALUES else []
    stored = [None if cost in too_large else cost_to_json(cost) for cost in different]
    return {"different": stored, "of_tasks": list(map(different.index, costs))}


def costs_of_export(record: Mapping[str, Any]) -> dict[str, Cost]:
    """By task name. Formats 3 to 5 have each cost's spec, and those before nothing."""
    if "costs" in record:
        costs = list(map(cost_from_json, record["costs"]["different"]))
        places = zip(record["tasks"], record["costs"]["of_tasks"], strict=True)
        return {task["name"]: costs[place] for task, place in places}
    specs = {name: state["threat"][1] for name, state in record.get("task_states", {}).items()}
    return {name: parse_cost(spec) for name, spec in specs.items() if spec.startswith("t-N")}
