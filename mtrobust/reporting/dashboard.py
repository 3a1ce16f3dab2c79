"""A W&B workspace with each task's panels."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as reports
import wandb_workspaces.workspaces as workspaces

from mtrobust.errors import InputError
from mtrobust.records import read_run
from mtrobust.reporting.tracking import project_named

__all__ = ["make_dashboard"]

_PANELS = {  # title: the metrics, and whether the axis is logarithmic
    "σ²": (["sigma2"], True),
    "robust and plain loss": (["robust_loss", "loss"], False),
    "on validation data": (["val_robust_loss", "val_loss"], False),
    "λ": (["lambda"], True),
    "budget used": (["budget_used"], False),
    "effective sample size": (["ess"], False),
    "search quality": (["search_quality"], False),
}


def make_dashboard(
    runs: Sequence[Path], tasks: Sequence[str], entity: str | None, project: str | None, spec: bool
) -> str:
    """The saved workspace's address; or with `spec`, its JSON, which needs no server."""
    names = dict.fromkeys([*(name for run in runs for name in read_run(run)["identity"]["task names"]), *tasks])
    if not names:
        raise InputError("give a run's folder, or the tasks' names with --tasks")
    sections = [workspaces.Section(name=name, panels=_task_panels(name), is_open=True) for name in names]
    speed = [_panel(key, [f"speed/{key}"], False) for key in ("rows_per_second", "memory_gb")]
    workspace = workspaces.Workspace(
        entity=entity or os.environ.get("WANDB_ENTITY", ""),
        project=project_named(project),
        name="mtrobust",
        sections=[*sections, workspaces.Section(name="speed", panels=speed)],
    )
    if spec:
        return json.dumps(workspace._to_model().spec.model_dump(by_alias=True, exclude_none=True), indent=1)
    if not wandb.login(prompt=False, verify=False):
        raise InputError("saving a dashboard needs a W&B API key: run `wandb login`, or print it with --spec")
    try:
        workspace.entity = workspace.entity or str(wandb.Api().default_entity)
        return workspace.save().url
    except wandb.Error as error:
        raise InputError(f"W&B did not save the dashboard: {error}") from None


def _task_panels(task: str) -> list[Any]:
    return [
        _panel(f"{task}: {title}", [f"{key}/{task}" for key in keys], log) for title, (keys, log) in _PANELS.items()
    ]


def _panel(title: str, metrics: list[Any], log_y: bool) -> Any:
    return reports.LinePlot(title=title, x="step", y=metrics, log_y=log_y)
