"""Assessing a table's model on files, and printing the result."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mtrobust.console import print_table
from mtrobust.errors import InputError
from mtrobust.evaluation.assessment import SHIFTS, assess
from mtrobust.evaluation.metrics import headline
from mtrobust.tables.groups import read_groups
from mtrobust.tables.jobs import LetterCase
from mtrobust.tables.loading import load
from mtrobust.tables.table import Table
from mtrobust.tables.table_model import TableModel

__all__ = ["assess_tables", "load_table_model", "print_assessment"]

_SHOWN = ("rows", "rmse", "mae", "accuracy", "loss")


def load_table_model(folder: Path) -> TableModel:
    model = load(folder)
    if not isinstance(model, TableModel):
        raise InputError(f"the model in {folder} was not trained on a table; open it in Python with mtrobust.load")
    return model


def assess_tables(
    folder: Path,
    data: Sequence[str],
    group: str | None,
    radii: Sequence[float],
    stress_rows: int = 4096,
    letter_case: LetterCase = "auto",
    cost: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """`reading` is for `Table`."""
    model = load_table_model(folder)
    table, tasks = Table(model.encoder, data, **reading), model.encoder.tasks
    names = tuple(task.name for task in tasks)
    groups = None if group is None else read_groups(data, group, names, table.reading, letter_case)
    radii = radii if model.encoder.can_shift else ()
    return assess(model.network, tasks, table, radii=radii, groups=groups, stress_rows=stress_rows, cost=cost)


def print_assessment(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, indent=1))
        return
    tasks = result["tasks"]
    shown = [name for name in _SHOWN if any(name in metrics for metrics in tasks.values())]
    print_table("All rows", ["task", *shown], ([task, *map(metrics.get, shown)] for task, metrics in tasks.items()))
    header = [f"{task} {headline(metrics)}" for task, metrics in tasks.items()]

    def cells(part: Mapping[str, Any]) -> list[float | None]:
        return [part.get(task, {}).get(headline(metrics)) for task, metrics in tasks.items()]

    if "groups" in result:
        rows = [[name, *cells(part)] for name, part in result["groups"].items()]
        print_table("By group", ["group", *header], [*rows, ["worst group", *result["worst_group"].values()]])
    balls = ", ".join(dict.fromkeys(result.get("stress_costs", {}).values()))
    for shift, curve in result.get("stress", {}).items():
        print_table(
            f"{SHIFTS[shift].capitalize()} in {balls}, on a sample",
            ["radius", *header],
            ([p["radius"], *cells(p["tasks"])] for p in curve),
        )
    if "shift" in result:
        curve, features = result["shift"]["curve"], result["shift"]["features"]
        rows = [[own["name"], own["mean"], own["spread"], own["guarded"], *cells(own["tasks"])] for own in features]
        rows += [["no offset", *[None] * 3, *cells(curve[0]["tasks"])]]
        rows += [["all offsets", *[None] * 3, *cells(curve[-1]["tasks"])]]
        title = "The deployment data's shift in standard deviations, and the metrics with its mean added to a sample"
        print_table(title, ["feature", "mean", "spread", "taken for drift", *header], rows)
