"""What a run tells people and W&B. Only rank 0 speaks."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mtrobust.console import say
from mtrobust.core.grid import Grid
from mtrobust.records import read_evaluation, read_rows
from mtrobust.reporting.progress import print_summary, print_worst_case
from mtrobust.reporting.tracking import Tracker, WandbRun
from mtrobust.training.config import TrainConfig
from mtrobust.training.launch import Launch
from mtrobust.training.parts import Parts

__all__ = ["Journal"]


class Journal:
    def __init__(self, config: TrainConfig, launch: Launch) -> None:
        self.config, self.launch = config, launch
        self.is_shown = launch.is_main and not config.quiet
        self._tracker: Tracker | None = None  # on rank 0, while tracking
        self._warned: set[str] = set()

    def say(self, message: str) -> None:
        if self.is_shown:
            say(message)

    def warn(self, message: str) -> None:
        """Once, and also when quiet."""
        if self.launch.is_main and message not in self._warned:
            self._warned.add(message)
            say(message)

    @contextmanager
    def tracking(self, run_id: str, parts: Parts, grid: Grid, data: str) -> Iterator[None]:
        """Announce the job, and keep its rows while the block runs."""
        engine, names = parts.engine, [task.name for task in parts.robust.criterion.tasks]
        self.say(
            f"{engine.name} on {self.launch.device.type}, grid {grid.data} × {grid.sample} (data × sample), "
            f"{data}, {len(names)} tasks, ρ = {self.config.rho}"
        )
        layout = {"engine": engine.name, "ranks": grid.size, "sample_parallel": grid.sample, "tasks": names}
        settings = (
            parts.config.identity() | layout | {"precision": engine.precision, "accumulation": engine.accumulation}
        )
        failed = True
        try:
            self.launch.on_main(lambda: self._start(run_id, parts.position.step, settings))
            yield
            failed = False
        finally:
            if self._tracker is not None:
                self._tracker.close(failed)

    def log(self, row: dict[str, Any], is_last: bool) -> None:
        if self._tracker is not None:
            self._tracker.log(row, is_last)

    def amend(self, row: dict[str, Any]) -> None:
        """A row that was logged has gained values. All ranks must call this."""
        with self.launch.together():
            if self._tracker is not None:
                self._tracker.amend(row)

    def log_assessment(self, result: Mapping[str, Any]) -> None:
        """All ranks must call this."""
        with self.launch.together():
            if self._tracker is not None:
                self._tracker.log_assessment(result)

    def flush(self) -> None:
        if self._tracker is not None:
            self._tracker.flush(to_disk=True)

    def show_result(self, parts: Parts, ends_with_best: bool) -> None:
        if self.is_shown:
            tasks = zip(parts.robust.criterion.tasks, parts.robust.threats, strict=True)
            radii = {task.name: threat.rho for task, threat in tasks}
            row, best = parts.position.row, parts.position.best.step
            if ends_with_best and best not in (None, row["step"]):
                say(
                    f"of {row['step']} steps, step {best} had the best {self.config.best_metric}, and its model is kept"
                )
                row = next((logged for logged in read_rows(self.config.output) if logged["step"] == best), row)
            print_summary(row, list(radii))
            print_worst_case(read_evaluation(self.config.output), radii)

    def _start(self, run_id: str, step: int, settings: Mapping[str, Any]) -> None:
        config = self.config
        self._tracker = Tracker(config.output, step)
        if config.wandb:
            run = WandbRun(
                id=run_id,
                project=config.wandb_project,
                name=config.wandb_name,
                group=config.wandb_group,
                tags=tuple(config.wandb_tags),
                entity=config.wandb_entity,
            )
            shared = {name: value for name, value in settings.items() if name != "init_from"}  # W&B gets no paths
            self._tracker.start_wandb(run, shared | {"slurm_job_id": os.environ.get("SLURM_JOB_ID")})
