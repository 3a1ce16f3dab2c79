"""Before training starts: the loss from the settings, the checks, and what identifies the run."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtrobust.core.batch import map_tensors
from mtrobust.core.modes import evaluating
from mtrobust.core.tasks import Task
from mtrobust.data.loader import fingerprint
from mtrobust.data.sources import Source
from mtrobust.errors import InputError
from mtrobust.robust.costs import parse_cost
from mtrobust.robust.loss import RobustLoss
from mtrobust.training.config import TrainConfig

__all__ = ["configured_loss", "describe_run", "full_precision_dtype", "try_out"]


def configured_loss(tasks: Sequence[Task], config: TrainConfig, geometry: Mapping[str, Any]) -> RobustLoss:
    if unknown := set(geometry) - {"cost", "sampler", "perturb", "fixed", "bounds"}:
        raise InputError(f"Trainer has no argument {unknown.pop()!r}; settings belong in its TrainConfig")
    specs = [config.cost] if isinstance(config.cost, str) else config.cost
    if "cost" in geometry and specs != [TrainConfig.cost]:
        raise InputError(f"the cost is given twice: as {geometry['cost']}, and as {config.cost} in the config")
    names = (
        "rho",
        "search_steps",
        "n_starts",
        "n_samples",
        "epsilon",
        "noise_scale",
        "lam",
        "gradient",
        "seed",
        "adversary",
        "chunk_size",
        "compile",
    )
    costs = [parse_cost(spec, normalized=config.normalized) for spec in specs]
    settings: dict[str, Any] = {name: getattr(config, name) for name in names}
    return RobustLoss(tasks, **{**settings, "cost": costs, **geometry})


def full_precision_dtype(model: nn.Module) -> torch.dtype:
    """Widen a 16-bit model in place, as mixed precision keeps float32 weights, and return the type that it works in."""
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"the model must be an nn.Module with a parameter to train, found {type(model).__name__}")
    if others := [name for name, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        raise InputError(f"the model's state must be tensors, which load without running code; {others[0]!r} is not")
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if dtypes & {torch.float16, torch.bfloat16}:
        model.float()
    return torch.float64 if dtypes == {torch.float64} else torch.float32


def try_out(model: nn.Module, robust: RobustLoss, source: Source) -> bool:
    """Put a few rows through the model and the losses, so that a mismatch shows before anything is written.

    Returns whether the inputs can be shifted, which plain training does not need.
    """
    device = next(model.parameters()).device
    batch = robust.criterion.read(*source.fetch(np.arange(4) % len(source))).to(device)
    with torch.no_grad(), evaluating(model):
        robust.plain_total(model, batch)
        try:
            robust.adversaries(model, batch)
        except InputError:
            if robust.is_plain:
                return False
            raise
    return not (isinstance(robust.site.fixed, Tensor) and robust.site.fixed.all())


def describe_run(
    model: nn.Module,
    weighting: nn.Module,
    robust: RobustLoss,
    sources: Mapping[str, Source | None],
    settings: Mapping[str, Any],
    description: Mapping[str, Any],
) -> dict[str, Any]:
    """All that must stay the same for a folder's run to be resumed."""
    tasks = next(source.tasks for source in sources.values() if source is not None)
    layers = " ".join(type(module).__name__ for module in model.modules())
    return {
        "task names": [task.name for task in tasks],
        "task kinds": [f"{task.error_loss or task.kind}, {task.width} wide" for task in tasks],
        **{name: None if source is None else fingerprint(source) for name, source in sources.items()},
        "settings": dict(settings),
        "model": {
            "class": type(model).__name__,
            **{name: list(tensor.shape) for name, tensor in model.state_dict().items()},
            "frozen parameters": [name for name, value in model.named_parameters() if not value.requires_grad],
            "checksum of layer types": zlib.crc32(layers.encode()),
        },
        "weighting": type(weighting).__name__,
        "costs": [str(threat.cost) for threat in robust.threats],
        "cost options": [[getattr(t.cost, key, None) for key in ("weights", "normalized")] for t in robust.threats],
        "sampler": type(robust.threats[0].sampler).__name__,
        "perturb": robust.site.name,
        "fixed": "a function" if callable(robust.site.fixed) else map_tensors(Tensor.tolist, robust.site.fixed),
        "bounds": map_tensors(Tensor.tolist, robust.site.bounds),
        "description": dict(description),
    }
