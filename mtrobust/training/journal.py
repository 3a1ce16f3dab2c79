"""What a run tells people and W&B. Only rank 0 speaks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from mtrobust.console import say
from mtrobust.records import read_evaluation
from mtrobust.reporting.progress import print_summary, print_worst_case
from mtrobust.reporting.tracking import Tracker, WandbRun
from mtrobust.training.config import TrainConfig
from mtrobust.training.launch import Launch

__all__ = ["Journal"]


class Journal:
    def __init__(self, config: TrainConfig, launch: Launch) -> None:
        self.config, self.launch = config, launch
        self.is_shown = launch.is_main and not config.quiet
        self.tracker: Tracker | None = None  # on rank 0, while tracking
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
    def tracking(self, run_id: str, step: int, settings: Mapping[str, Any]) -> Iterator[None]:
        failed = True
        try:
            self.launch.on_main(lambda: self._start(run_id, step, settings))
            yield
            failed = False
        finally:
            if self.tracker is not None:
                self.tracker.close(failed)

    def show_result(self, row: Mapping[str, Any], names: Sequence[str], radii: Sequence[float]) -> None:
        if self.is_shown:
            print_summary(row, names)
            print_worst_case(read_evaluation(self.config.output), dict(zip(names, radii, strict=True)))

    def _start(self, run_id: str, step: int, settings: Mapping[str, Any]) -> None:
        config = self.config
        self.tracker = Tracker(config.output, step)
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
            self.tracker.start_wandb(run, shared | {"slurm_job_id": os.environ.get("SLURM_JOB_ID")})
