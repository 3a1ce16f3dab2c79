"""The progress bar, the throughput and memory figures, and the closing table."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import rich.progress
import torch
from rich.console import Console

from mtrobust.console import print_table, say
from mtrobust.evaluation.metrics import Metrics, headline

__all__ = ["Progress", "print_metrics", "print_summary", "print_worst_case"]

_LOG_FILE_SECONDS = 30
_NOT_SHOWN = ("val_rows", "val_error")
_HEADINGS = {"loss": "loss", "robust_loss": "robust loss", "sigma2": "σ²", "lambda": "λ", "budget_used": "budget used"}


class Progress:
    """A bar on a terminal, and an occasional line in a log file."""

    def __init__(self, step: int, total: int, device: torch.device, shown: bool) -> None:
        self.total, self.device, self.shown = total, device, shown
        console = Console(stderr=True)
        columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
        self._bar = rich.progress.Progress(*columns, console=console, disable=not (shown and console.is_terminal))
        self._task = self._bar.add_task("training", total=total, completed=step)
        self._process = psutil.Process()
        self._step, self._rows = step, 0
        self._since = self._said_at = time.perf_counter()

    @contextmanager
    def showing(self) -> Iterator[None]:
        self._bar.start()
        try:
            yield
        finally:
            if not self._bar.disable:
                self._bar.stop()

    def advance(self, n_rows: int) -> None:
        self._rows += n_rows
        self._bar.advance(self._task)

    def take_row(self, step: int) -> dict[str, float]:
        """Speed since the last row, and rank 0's memory: the GPU's peak, or the process's resident size."""
        now = time.perf_counter()
        on_gpu = self.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated(self.device) if on_gpu else self._process.memory_info().rss
        row = {
            "speed/steps_per_second": (step - self._step) / (now - self._since),
            "speed/rows_per_second": self._rows / (now - self._since),
            "speed/memory_gb": memory / 1e9,
        }
        self._step, self._rows, self._since = step, 0, now
        if self.shown and self._bar.disable and now - self._said_at > _LOG_FILE_SECONDS:
            self._said_at = now
            say(f"step {step} of {self.total}, {row['speed/steps_per_second']:.3g} steps a second")
        return row


def print_summary(row: Mapping[str, Any], tasks: Sequence[str]) -> None:
    keys = dict.fromkeys(key.partition("/")[0] for key in row if "/" in key)
    headings = {key: heading for key, heading in _HEADINGS.items() if key in keys}
    # The robust loss on validation data follows the plain one, as it does on training data.
    validated = ["val_loss", "val_robust_loss", *(key for key in keys if key.startswith("val_")), "search_quality"]
    headings |= {key: key.replace("_", " ") for key in validated if key in keys and key not in _NOT_SHOWN}
    cells = ([task, *(row.get(f"{key}/{task}") for key in headings)] for task in tasks)
    print_table(f"After {row['step']} steps", ["task", *headings.values()], cells)


def print_metrics(title: str, metrics: Metrics) -> None:
    names = list(dict.fromkeys(name for values in metrics.values() for name in values if name != "error"))
    print_table(title, ["task", *names], ([task, *map(values.get, names)] for task, values in metrics.items()))


def print_worst_case(evaluation: Mapping[str, Any], radii: Mapping[str, float]) -> None:
    """Each task's clean metric beside the one under the stress test's worst shift, at the radius it was trained for."""
    curve = {point["radius"]: point["tasks"] for point in evaluation.get("stress", {}).get("worst", [])}
    costs = evaluation.get("stress_costs", {})
    rows = []
    for task, radius in radii.items():
        if radius and task in curve.get(radius, {}):
            metric = headline(curve[radius][task])
            rows.append([task, metric, curve[0][task][metric], curve[radius][task][metric], radius, costs.get(task)])
    if rows:
        print_table(
            "On a sample of validation rows", ["task", "metric", "clean", "worst case", "shift", "in the ball"], rows
        )
