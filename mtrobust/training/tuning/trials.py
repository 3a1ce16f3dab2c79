"""One trial: a run with one ρ on one fold, and its errors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from mtrobust.core.batch import ceil_div
from mtrobust.training.callbacks import Callback
from mtrobust.training.launch import join_launch
from mtrobust.training.trainer import Result, Trainer
from mtrobust.training.tuning.choice import Errors, errors_in

__all__ = ["SWEEP_METRIC", "Fold", "Ready", "SetUp", "fit_trial", "released", "trial_errors"]

SWEEP_METRIC = "left_out_error"


@dataclass(frozen=True)
class Fold:
    """Each is data as `Trainer.fit` takes it."""

    train: Any
    validation: Any  # which the run stops on
    clean: Any = None  # from where the training rows are
    shifted: Any = None  # a left-out group, or else the validation data


class Ready(NamedTuple):
    """A new trainer, and the arguments of its `fit`."""

    trainer: Trainer
    train: Any
    validation: Any


SetUp = Callable[[Any, Fold], Ready]  # from a run's config


def fit_trial(ready: Ready, fold: Fold) -> Trainer:
    """A trial that has finished is loaded, once its settings and data are seen to be the same."""
    ready.trainer.callbacks.append(_LeftOutError(fold.shifted))
    with _own_run_id():
        ready.trainer.fit(ready.train, ready.validation)
    return ready.trainer


def trial_errors(trainer: Trainer, fold: Fold, radius: float, stress_rows: int) -> Errors:
    n_batches = ceil_div(stress_rows, trainer.config.batch_size)
    result = trainer.stress_test(fold.clean, [radius], n_batches)
    shifted = result["tasks"] if fold.shifted is fold.clean else trainer.evaluate(fold.shifted)
    return Errors(errors_in(result["tasks"]), errors_in(shifted), errors_in(result["stress"]["worst"][-1]["tasks"]))


@contextmanager
def released() -> Iterator[None]:
    """Accelerate would keep every model that the block trains."""
    try:
        yield
    finally:
        join_launch().accelerator.free_memory()


class _LeftOutError(Callback):
    """For a sweep's page."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def on_end(self, trainer: Trainer, result: Result) -> None:
        trainer.log({SWEEP_METRIC: fmean(errors_in(trainer.evaluate(self.data)).values())})


@contextmanager
def _own_run_id() -> Iterator[None]:
    """An exported id is the final run's, unless a sweep's agent chose it for this trial."""
    exported = None if "WANDB_SWEEP_ID" in os.environ else os.environ.pop("WANDB_RUN_ID", None)
    try:
        yield
    finally:
        if exported is not None:
            os.environ["WANDB_RUN_ID"] = exported
