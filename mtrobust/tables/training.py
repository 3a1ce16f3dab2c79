"""Training the default model on tables."""

import math
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mtrobust.console import say
from mtrobust.errors import InputError
from mtrobust.records import read_description
from mtrobust.robust.mahalanobis import MahalanobisCost
from mtrobust.robust.stored_costs import cost_from_json
from mtrobust.tables.columns import Categories
from mtrobust.tables.deployment import learned_from
from mtrobust.tables.encoder import Encoder
from mtrobust.tables.head_start import start_network
from mtrobust.tables.jobs import TableConfig, TableJob
from mtrobust.tables.mlp import MLP
from mtrobust.tables.network import TableNetwork
from mtrobust.tables.radius import sized_radii
from mtrobust.tables.table import Table
from mtrobust.training.config import TrainConfig
from mtrobust.training.launch import join_launch
from mtrobust.training.run_folder import RunFolder
from mtrobust.training.trainer import Result, Trainer
from mtrobust.training.tuning.trials import Ready

__all__ = ["Tables", "read_tables", "table_trainer", "train_on_tables"]

_NOT_FOR_THE_ENCODER = ("data", "eval_data", "deployment_data", "all_drift", "holdout", "width", "depth")
_LEAST_HELD_OUT, _MOST_HELD_OUT = 5, 4096
_CHECKED_ROWS = 2**17  # in a larger table, a class is too unlikely to be held out whole
_PATIENCE_STEPS, _AUDIT_EVERY = 400, 200
_EMA_DECAY, _LEAST_AVERAGED_STEPS = 0.98, 500
_OLD_DEFAULTS = {"rho": 0.1, "ema_decay": None, "eval_every": None, "best_metric": "val_loss", "patience": None}


class Tables(NamedTuple):
    train: Table
    validation: Table | None = None
    deployment: Table | None = None  # whose targets are never looked at


def train_on_tables(job: TableJob, config: TableConfig) -> Result:
    trainer, train, validation = table_trainer(job, config, read_tables(job, config, config.output))
    return trainer.fit(train, validation)


def read_tables(job: TableJob, config: TableConfig, earlier_run: Path) -> Tables:
    """Rank 0 alone surveys the columns, so that all ranks encode alike."""
    launch = join_launch()
    encoder = launch.on_main(lambda: _encoder_for(job, config, earlier_run))
    report = say if launch.is_main else lambda _: None
    read = partial(Table, encoder, encoding=job.encoding, date_order=job.date_order, report=report)

    # Rank 0 goes first, as whoever fills the cache is the one to find the odd cells.
    for is_own_turn in (launch.is_main, not launch.is_main):
        with launch.together():
            if is_own_turn:
                deployment = read(job.deployment_data, with_targets=False) if job.deployment_data else None
                tables = Tables(read(job.data), read(job.eval_data) if job.eval_data else None, deployment)
    return tables


def table_trainer(job: TableJob, config: TableConfig, tables: Tables) -> Ready:
    launch, (train, validation, deployment) = join_launch(), tables
    stored = launch.on_main(lambda: read_description(config.output) if RunFolder(config.output).has_record() else None)
    is_old_run = stored is not None and "chosen" not in stored  # of formats 1 to 4, which chose nothing
    if validation is None and not is_old_run:
        train, validation = _held_out(train, job.holdout, config.seed)

    description: dict[str, Any] = {}
    geometry: dict[str, Any] = {}
    if deployment is not None:
        earlier_fit = (stored or {}).get("deployment")
        description["deployment"] = launch.on_main(lambda: learned_from(deployment, train, job, config, earlier_fit))
        cost = geometry["cost"] = cost_from_json(description["deployment"]["cost"])
        rho = TrainConfig.rho if config.rho is None else config.rho
        config = config.with_rho(0.0 if cost.is_still else rho)

    earlier = _OLD_DEFAULTS if is_old_run else (stored or {}).get("chosen", {})
    model, chosen = launch.on_main(lambda: _set_up(job, config, train, validation, earlier, geometry.get("cost")))
    if not is_old_run:
        description["chosen"] = earlier if stored else chosen
    settings = config.filled(**chosen, audit_every=_AUDIT_EVERY)
    return Ready(Trainer(model, train.encoder.tasks, settings, description=description, **geometry), train, validation)


def _encoder_for(job: TableJob, config: TableConfig, earlier_run: Path) -> Encoder:
    """Stored weights need the scaling that they were trained with: that of an older format, or of `init_from`."""
    notes: list[str] = []
    options = {field.name: getattr(job, field.name) for field in fields(job) if field.name not in _NOT_FOR_THE_ENCODER}
    try:
        encoder = Encoder.fit(job.data, **options, report=notes.append)
        source = earlier_run if RunFolder(earlier_run).has_record() else config.init_from
        if source is not None and "table" in read_description(source):
            stored = Encoder.of_run(source)
            if (stored.is_standard_only or config.init_from) and stored.stands_in_for(encoder):
                notes = [f"the columns are read and scaled as they were in {source}"]
                return stored
        return encoder
    finally:
        for note in notes:
            say(note)


def _held_out(table: Table, share: float, seed: int) -> tuple[Table, Table | None]:
    """At random, but with a row of every class left to train on. A tiny table has none to spare."""
    if not share or len(table) < 4 * _LEAST_HELD_OUT:
        return table, None
    count = min(max(round(share * len(table)), _LEAST_HELD_OUT), _MOST_HELD_OUT)
    rows = np.random.RandomState(seed).permutation(len(table))[:count]
    is_held = np.zeros(len(table), dtype=bool)
    is_held[rows] = True
    if len(table) <= _CHECKED_ROWS:
        for column, labels in zip(table.encoder.targets, table.targets(np.arange(len(table))).numpy().T, strict=True):
            if isinstance(column, Categories):
                is_held &= np.isin(labels, labels[~is_held]) | np.isnan(labels)
    rows = np.flatnonzero(is_held)
    if table.targets(rows).isnan().all():
        return table, None
    return table.select(~is_held), table.select(rows)


def _set_up(
    job: TableJob,
    config: TableConfig,
    train: Table,
    validation: Table | None,
    earlier: Mapping[str, Any],
    cost: MahalanobisCost | None,
) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and a value for each setting that the user left open. A resumed run keeps its `earlier` ones."""
    encoder = train.encoder
    if np.any(config.rho or 0) and not encoder.can_shift:
        raise InputError("no input is a measurement that can shift; make a count or code one with --numeric")
    torch.manual_seed(config.seed)
    model: nn.Module
    if encoder.is_standard_only or job.depth == 0:
        model = MLP(encoder.n_features, encoder.n_outputs, job.width, job.depth)
    else:
        model = TableNetwork(encoder, job.width, job.depth)
        radii = config.filled(rho=0.0, best_metric="val_loss").radii
        start_network(model, train, radii, config.seed, drift=None if cost is None else cost.factor * min(radii))

    chosen = _schedule(config, train, validation) | dict(earlier)
    if config.rho is None and "rho" not in chosen:
        chosen["rho"] = _default_radius(model, train, validation, config.filled(**chosen, rho=TrainConfig.rho))
    return model, {name: value for name, value in chosen.items() if getattr(config, name) is None}


def _default_radius(model: nn.Module, train: Table, validation: Table | None, config: TrainConfig) -> Any:
    if not train.encoder.can_shift:
        say("no input is a measurement that can shift, so training is plain; --numeric makes a column one")
        return 0.0
    if (config.lam, config.epsilon, config.noise_scale) != (None, None, None):  # these only make sense with a known ρ
        return config.rho
    radii = sized_radii(model, train, validation or train, config)
    return radii[0] if len(set(radii)) == 1 else list(radii)  # as JSON gives it back


def _schedule(config: TableConfig, train: Table, validation: Table | None) -> dict[str, Any]:
    """When to validate, and when to stop."""
    steps = config.steps if config.epochs is None else config.epochs * math.ceil(len(train) / config.batch_size)
    # The least clean loss belongs to a model that has not yet become as robust as the user asked.
    is_asked = np.any(config.rho or 0) and config.audit_batches > 0
    mean = "balanced_" if len(train.encoder.tasks) > 1 else ""
    chosen: dict[str, Any] = {
        "ema_decay": _EMA_DECAY if steps >= _LEAST_AVERAGED_STEPS else None,
        "best_metric": f"val_{mean}robust_loss" if is_asked else f"val_{mean}loss",
        "eval_every": None,
        "patience": None,
    }
    if validation is not None:
        affordable = min(len(validation) / config.batch_size, steps / 10)
        chosen["eval_every"] = 10 * math.ceil(max(50 if is_asked else 20, steps / 100, affordable) / 10)
        if config.epochs is None and config.steps == TrainConfig.steps:
            chosen["patience"] = max(_PATIENCE_STEPS // (config.eval_every or chosen["eval_every"]), 3)
    return chosen
