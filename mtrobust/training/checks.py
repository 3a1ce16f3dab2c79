"""Before training starts: the loss from the settings, and the checks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.grid import Grid
from mtrobust.core.modes import call_model, evaluating
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError
from mtrobust.evaluation.metrics import Tally
from mtrobust.robust.costs import parse_cost
from mtrobust.robust.loss import RobustLoss
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import Engine
from mtrobust.training.run_data import RunData

__all__ = ["configured_loss", "full_precision_dtype", "try_out"]

_TRIED_ROWS = 4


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
    """The type that the model works in. The engine widens 16-bit weights that learn."""
    if not isinstance(model, nn.Module) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"the model must be an nn.Module with a parameter to train, found {type(model).__name__}")
    if others := [name for name, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        raise InputError(f"the model's state must be tensors, which load without running code; {others[0]!r} is not")
    return torch.float64 if {parameter.dtype for parameter in model.parameters()} == {torch.float64} else torch.float32


def try_out(engine: Engine, robust: RobustLoss, criterion: TaskCriterion, data: RunData) -> bool:
    """Put rows of each set through the model, losses and metrics, so that a mismatch shows before anything is written.

    Returns whether the inputs can be shifted, which plain training does not need.
    """
    device = engine.launch.device
    can_be_shifted = not (isinstance(robust.site.fixed, Tensor) and robust.site.fixed.all())
    for sample in [*data.samples.values(), *(source.sample() for source in data.validation.values())]:
        batch = sample[:_TRIED_ROWS].to(device)
        with engine.scorer() as model, torch.no_grad(), evaluating(model):
            Tally(criterion, device).add(call_model(model, batch.x), robust.weighted(batch, Grid()))
            try:
                with engine.autocast():
                    robust.adversaries(model, batch, check=True)
            except InputError:
                if not robust.is_plain:
                    raise
                can_be_shifted = False
    return can_be_shifted
