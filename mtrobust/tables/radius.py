"""The default radius, from what a shift does to a quickly trained plain model.

No one length suits all tables: 0.1 is nothing to a noisy target, and many times the error of a precise one. So each
task gets the radius that raises the plain model's loss by a set share. The robust optimum's loss is at most that plain
model's robust loss, so it cannot cost more than that share of clean loss, and it usually costs far less.
"""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.modes import evaluating
from mtrobust.tables.table import Table
from mtrobust.training.checks import configured_loss
from mtrobust.training.config import TrainConfig
from mtrobust.training.selection import loss_floor, premium_shares

__all__ = ["sized_radii"]

_SHARE = 0.1  # of the error, so twice that of a squared one
_LEAST, _MOST = 1e-4, 0.1
_PILOT_STEPS, _PILOT_BATCH, _PILOT_RATE, _CHECK_EVERY = 400, 256, 3e-3, 20
_MEASURED_ROWS = 1024


def sized_radii(model: nn.Module, train: Table, validation: Table, config: TrainConfig) -> tuple[float, ...]:
    """One for each task, to two digits. `model` is left as it is."""
    encoder, rows = train.encoder, validation.sample(_MEASURED_ROWS, config.seed)
    pilot = _trained_plainly(copy.deepcopy(model), train, rows, config)
    radii = torch.full((len(encoder.tasks),), _MOST / 4)
    aims = torch.tensor([_SHARE * task.growth for task in encoder.tasks])
    for _ in range(2):  # the premium is nearly in proportion to the radius
        trial = replace(config, rho=tuple(radii.tolist()), adversary="per-task", compile=False, n_starts=1)
        robust = configured_loss(encoder.tasks, trial, {"fixed": encoder.fixed})
        with torch.no_grad():
            robust(pilot, *rows)
        assert robust.readings is not None
        by_name = premium_shares(encoder.tasks, [robust.readings])
        shares = torch.tensor([by_name.get(task.name, 0.0) for task in encoder.tasks])
        radii = torch.where(shares > 0, radii * aims / shares, _MOST).clamp(_LEAST, _MOST)
    rounded = tuple(float(f"{radius:.2g}") for radius in radii.tolist())
    return (min(rounded),) if config.adversary == "shared" else rounded


def _trained_plainly(
    model: nn.Module, train: Table, validation: tuple[Tensor, Tensor], config: TrainConfig
) -> nn.Module:
    """On one process, with each task weighed as uncertainty weights would at their optimum."""
    criterion, (features, targets) = TaskCriterion(train.encoder.tasks), train.sample(2**15, config.seed)

    floors = torch.tensor([loss_floor(task) for task in criterion.tasks])

    def total(x: Tensor, y: Tensor) -> Tensor:
        batch = criterion.read(x, y)
        losses = torch.where(batch.labelled, criterion.losses(model(x), batch, batch.y), 0)
        return (losses.mean(0) + floors).log().sum()

    optimizer = torch.optim.AdamW(model.parameters(), _PILOT_RATE, fused=True)
    best, best_state = math.inf, copy.deepcopy(model.state_dict())
    for step in range(1, min(_PILOT_STEPS, config.steps) + 1):
        rows = torch.randint(len(features), (min(_PILOT_BATCH, len(features)),))
        optimizer.zero_grad()
        total(features[rows], targets[rows]).backward()
        optimizer.step()
        if step % _CHECK_EVERY == 0 or step == config.steps:
            with torch.no_grad(), evaluating(model):
                value = float(total(*validation))
            if value < best:
                best, best_state = value, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return model
