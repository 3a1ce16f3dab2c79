"""The cost that a table's run learns from unlabelled deployment rows."""

from collections.abc import Mapping
from typing import Any

import torch

from mtrobust.console import say
from mtrobust.core.sketch import are_near, near
from mtrobust.errors import InputError
from mtrobust.robust.mahalanobis import SeenShift
from mtrobust.robust.stored_costs import cost_to_json
from mtrobust.shift.fitting import fit_cost
from mtrobust.tables.jobs import TableConfig, TableJob
from mtrobust.tables.table import Table
from mtrobust.training.run_folder import RunFolder

__all__ = ["learned_from"]

_MOST_NAMED = 5


def learned_from(
    deployment: Table, train: Table, job: TableJob, config: TableConfig, stored: Mapping[str, Any] | None
) -> Mapping[str, Any]:
    """JSON with the cost. A resumed run keeps what it `stored`, as another release or processor may fit another."""
    if not train.encoder.can_shift:
        raise InputError("no input is a measurement that can shift, so deployment data is of no use; see --numeric")
    if config.cost not in (TableConfig.cost, (TableConfig.cost,)):
        raise InputError("--deployment-data decides the cost, so leave out --cost")
    cost = fit_cost(train, deployment, all_drift=job.all_drift)
    assert cost.seen is not None
    moments = near(torch.cat([cost.seen.mean, cost.seen.shifted_std]), rounding=1e-5)
    if stored is None:
        if not config.quiet:
            say(_summary(cost.seen, job.all_drift))
        return {"cost": cost_to_json(cost), "all_drift": job.all_drift, "moments": moments}
    if stored["all_drift"] != job.all_drift:
        RunFolder(config.output).refuse([f"all_drift was {stored['all_drift']}"])
    if not are_near(stored["moments"], moments):
        RunFolder(config.output).refuse(["the deployment data, or the training data, changed"])
    return stored


def _summary(seen: SeenShift, all_drift: bool) -> str:
    if all_drift and not seen.guarded.any():
        return "the deployment inputs differ from the training rows by no more than chance, so training is plain"
    if not seen.guarded.any():
        return "the deployment inputs show no drift, so training is plain. --all-drift takes any shift for drift"
    assert seen.names is not None
    places = seen.guarded.argsort(descending=True)[:_MOST_NAMED].tolist()
    largest = [place for place in places if seen.guarded[place] > seen.guarded.max() / 10]
    sizes = ", ".join(f"{seen.names[place]} {seen.guarded[place]:.2g}" for place in largest)
    return f"the deployment inputs show drift, in standard deviations: {sizes}"
