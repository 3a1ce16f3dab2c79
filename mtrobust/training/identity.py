"""What must stay the same for a folder's run to be resumed, as far as it can be told without the run's weights."""

import copy
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from mtrobust.core.batch import Batch, map_tensors
from mtrobust.core.modes import call_model, eagerly, evaluating
from mtrobust.core.sketch import are_near, is_sketch, near, pattern, spaced
from mtrobust.core.tasks import Task
from mtrobust.data.seeding import seed_generators
from mtrobust.errors import InputError
from mtrobust.robust.loss import RobustLoss
from mtrobust.robust.mahalanobis import MahalanobisCost
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import Engine
from mtrobust.training.optimizers import AdamW, settings_of, twin_of
from mtrobust.training.parts import Parts
from mtrobust.training.run_data import RunData
from mtrobust.training.schedule import Schedule, SchedulerFactory

__all__ = ["agreed_identity", "changes", "dropout_in_calls"]


def agreed_identity(
    parts: Parts, data: RunData, scheduler: SchedulerFactory | None, description: Mapping[str, Any]
) -> dict[str, Any]:
    """Rank 0's, as JSON, before the engine starts. Ranks that were given different things are refused."""
    model, robust, launch = parts.engine.model, parts.robust, parts.engine.launch
    with launch.together():
        own = {
            **_describe_loss(robust),
            **data.fingerprints,
            "settings": parts.config.identity(),
            **_describe_network(model),
            **_describe_weighting(parts.balancer.weighting, robust.criterion.n_tasks, robust.lam.dtype),
            **_describe_optimizer(parts.optimizer, scheduler, parts.config, model),
            "description": dict(description),
        }
        own = json.loads(json.dumps(own))
    identities = launch.exchange(own)
    for rank, identity in enumerate(identities):
        if differing := [key for key in identity if any(_differences(identities[0][key], identity[key], key))]:
            raise InputError(f"ranks 0 and {rank} differ in their {differing[0]}; give every rank the same, whole")
    return identities[0]


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """How the run `new` differs from `old`, other than by being its extension."""
    new = copy.deepcopy(dict(new))
    if new["settings"]["steps"] > old["settings"]["steps"]:
        new["settings"]["steps"], new["the schedule"] = old["settings"]["steps"], old["the schedule"]
    # A setting that another release of PyTorch has added or dropped was not changed by the user.
    for key, group in (new["optimiser"] or {}).items():
        if isinstance(group, dict) and isinstance(old_group := (old["optimiser"] or {}).get(key), dict):
            new["optimiser"][key] = {name: group.get(name, value) for name, value in old_group.items()}
    return list(_differences(old, new))


def dropout_in_calls(engine: Engine, sample: Batch) -> dict[str, Any]:
    """The rest of an identity's "dropout", which needs an engine that has started. All ranks must call this."""
    with engine.scorer() as model, torch.no_grad(), evaluating(model), eagerly(), _DropoutCalls() as calls:
        call_model(model, sample[:2].to(engine.launch.device).x)
    return {"rates in calls": sorted(calls.rates - {0})}


def _describe_network(model: nn.Module) -> dict[str, Any]:
    layers = " ".join(type(module).__name__ for module in model.modules())
    in_eval_mode = " ".join(name for name, module in model.named_modules() if not module.training)
    return {
        "model": {
            "class": type(model).__name__,
            **{name: list(tensor.shape) for name, tensor in model.state_dict().items()},
            "frozen parameters": [name for name, value in model.named_parameters() if not value.requires_grad],
            "checksum of layer types": zlib.crc32(layers.encode()),
        },
        "checksum of the layers in eval mode": zlib.crc32(in_eval_mode.encode()),
        "dropout": _dropout_rates(model),
    }


def _describe_loss(robust: RobustLoss) -> dict[str, Any]:
    tasks = robust.criterion.tasks
    return {
        "task names": [task.name for task in tasks],
        "task kinds": [f"{task.error_loss or task.kind}, {task.width} wide" for task in tasks],
        "task": {task.name: _task_options(task) for task in tasks},
        "costs": [str(threat.cost) for threat in robust.threats],
        "cost options": [[getattr(t.cost, key, None) for key in ("weights", "normalized")] for t in robust.threats],
        "the cost's covariance": _describe_covariances(robust),
        "sampler": type(robust.threats[0].sampler).__name__,
        "perturb": robust.site.name,
        "fixed": "a function" if callable(robust.site.fixed) else map_tensors(Tensor.tolist, robust.site.fixed),
        "bounds": map_tensors(Tensor.tolist, robust.site.bounds),
    }


def _describe_covariances(robust: RobustLoss) -> dict[str, Any] | None:
    """By what each does to one vector."""
    sketches = {}
    for task, cost in zip(robust.criterion.tasks, robust.costs, strict=True):
        if isinstance(cost, MahalanobisCost):
            n_values = cost.axes.n_values
            sketches[f"of {task.name}"] = near(spaced(cost.times(pattern([n_values]) - 0.4)), rounding=1e-3)
    return sketches or None


def _describe_weighting(weighting: nn.Module, n_tasks: int, dtype: torch.dtype) -> dict[str, Any]:
    """By the weights that it gives to some losses. Its parameters are set first, as they may start at random."""
    twin, losses = copy.deepcopy(weighting).cpu(), (pattern([n_tasks]) + 0.5).to(dtype).requires_grad_()
    with torch.no_grad():
        for parameter in twin.parameters():
            if parameter.requires_grad:
                parameter.copy_(pattern(parameter.shape))
    seed_generators(0)
    (weights,) = torch.autograd.grad(twin(losses).sum(), losses, materialize_grads=True)
    return {"weighting": type(weighting).__name__, "the weighting's weights": near(weights)}


def _describe_optimizer(
    optimizer: Optimizer, scheduler: SchedulerFactory | None, config: TrainConfig, model: nn.Module
) -> dict[str, Any]:
    """None for the defaults, which the settings describe."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = {
        f"group {number}": map_tensors(Tensor.tolist, settings_of(group))
        | {"checksum of parameter names": zlib.crc32(" ".join(names[id(p)] for p in group["params"]).encode())}
        for number, group in enumerate(optimizer.param_groups)
    }
    schedule = Schedule(twin_of(optimizer, optimizer.param_groups), scheduler, config)
    return {
        "optimiser": None
        if isinstance(optimizer, AdamW)
        else {"class": type(optimizer).__name__, "groups": len(groups), **groups},
        "scheduler": scheduler and type(schedule.scheduler).__name__,
        "the schedule": scheduler and schedule.sketch(),
    }


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if is_sketch(old) and is_sketch(new):
        if not are_near(old, new):
            yield f"{path} changed"
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{path} {key}".strip())
    elif old != new:
        yield f"{path} was {_brief(old)} and is now {_brief(new)}"


def _brief(value: Any) -> str:
    text = "absent" if value is None else "present" if is_sketch(value) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:119]}…"


def _task_options(task: Task) -> dict[str, Any]:
    """What a few rows might not show."""
    held = task.loss.buffers() if isinstance(task.loss, nn.Module) else ()
    return {
        **{name: getattr(task.objective, name, None) for name in ("average", "weights", "ignore_index")},
        "the tensors of its loss": near(torch.cat([torch.zeros(1), *(spaced(buffer, 4096) for buffer in held)])),
    }


def _dropout_rates(model: nn.Module) -> dict[str, Any]:
    """Outputs in eval mode do not show them, and those in training mode differ from one device to the next."""
    return {
        f"{name}.{key}".lstrip("."): value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, float) and value and ("drop" in key or (key == "p" and "Drop" in type(module).__name__))
    }


class _DropoutCalls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.rates: set[float] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if "dropout" in getattr(function, "__name__", "") and kwargs and "p" in kwargs:
            self.rates.add(float(kwargs["p"]))
        return function(*args, **kwargs or {})
