"""One self-contained HTML page that compares runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from mtrobust.errors import InputError
from mtrobust.evaluation.metrics import headline
from mtrobust.records import read_evaluation, read_rows, read_run
from mtrobust.reporting.plots import Line, colour, plot
from mtrobust.storage import replacing

__all__ = ["write_report"]

MAX_RUNS = 10  # as many as there are colours
_MARK = b'<meta name="generator" content="mtrobust">'


@dataclass(frozen=True)
class Run:
    index: int
    folder: Path
    identity: dict[str, Any]
    rows: list[dict[str, Any]]
    evaluation: dict[str, Any]

    @property
    def colour(self) -> str:
        return colour(self.index)

    def series(self, key: str, dashed: bool = False) -> list[Line]:
        # An exact 0 marks a task with no label, or no adversary, in those steps.
        rows = [row for row in self.rows if row.get(key)]
        return [Line(self.index, [row["step"] for row in rows], [row[key] for row in rows], dashed)] if rows else []

    def curve(self, shift: str, task: str, metric: str) -> list[Line]:
        return self._line(self.evaluation.get("stress", {}).get(shift, []), "radius", task, metric)

    def along_shift(self, task: str, metric: str) -> list[Line]:
        return self._line(self.evaluation.get("shift", {}).get("curve", []), "share", task, metric)

    def _line(self, points: list[dict[str, Any]], axis: str, task: str, metric: str) -> list[Line]:
        points = [point for point in points if task in point["tasks"]]
        values = [point["tasks"][task].get(metric) for point in points]
        return [Line(self.index, [point[axis] for point in points], values)] if points else []

    @property
    def balls(self) -> list[str]:
        """That the stress curves are in. Those of formats 1 to 5 were Euclidean."""
        default = {"": "t-NC-2-inf"} if "stress" in self.evaluation else {}
        return list(dict.fromkeys(self.evaluation.get("stress_costs", default).values()))

    def metric(self, task: str, name: str) -> float | None:
        last = self.rows[-1].get(f"val_{name}/{task}") if self.rows else None
        return self.evaluation.get("tasks", {}).get(task, {}).get(name, last)


def write_report(
    folders: Sequence[Path], output: Path, data: Sequence[str], assess: Callable[[Path], dict[str, Any]]
) -> None:
    """With `data`, `assess` evaluates a run on those tables, in place of the evaluation that the run stored."""
    if not 1 <= len(folders) <= MAX_RUNS:
        raise InputError(f"a report compares 1 to {MAX_RUNS} runs, found {len(folders)}")
    if output.exists() and (output.is_dir() or _MARK not in output.read_bytes()[:500]):
        raise InputError(f"{output} exists and is not a report; choose another --output")
    evaluate = assess if data else read_evaluation
    runs = [
        Run(i, folder, read_run(folder)["identity"], read_rows(folder), evaluate(folder))
        for i, folder in enumerate(folders)
    ]
    metrics = {
        task: headline(
            {name for name in ("rmse", "accuracy") if any(run.metric(task, name) is not None for run in runs)}
            | {"loss"}
        )
        for run in runs
        for task in run.identity["task names"]
    }
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files("mtrobust.reporting").joinpath("report.html").read_text(encoding="utf-8"))
    figures = {task: list(_figures(runs, task, metric)) for task, metric in metrics.items()}
    with replacing(output) as scratch:
        scratch.write_text(template.render(runs=runs, metrics=metrics, figures=figures, data=data), encoding="utf-8")


def _figures(runs: Sequence[Run], task: str, metric: str) -> Iterator[tuple[str, str]]:
    def over_time(key: str, dashed: bool = False) -> list[Line]:
        return [line for run in runs for line in run.series(f"{key}/{task}", dashed)]

    panels: dict[str, tuple[list[Line], dict[str, Any]]] = {
        "Robust loss, and plain loss (dashed)": (
            over_time("robust_loss") + over_time("loss", dashed=True),
            {"log": True},
        ),
        "σ²": (over_time("sigma2"), {"log": True}),
        "λ": (over_time("lambda"), {"log": True}),
        "Budget used": (over_time("budget_used"), {"guide": 1.0}),
    }
    for title, (lines, options) in panels.items():
        if lines:
            yield title, plot(lines, "step", **options)
    name = metric.upper() if metric == "rmse" else metric.capitalize()
    for shift, title in {"random": "random noise", "worst": "the worst-case shift"}.items():
        if lines := [line for run in runs for line in run.curve(shift, task, metric)]:
            yield f"{name} under {title}", plot(lines, "radius", marks=True)
    if lines := [line for run in runs for line in run.along_shift(task, metric)]:
        yield f"{name} along the deployment shift", plot(lines, "share of the mean shift", marks=True)
