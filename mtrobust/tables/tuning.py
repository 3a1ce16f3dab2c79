"""Choosing ρ. It sees training and validation rows only."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mtrobust.console import print_table, say
from mtrobust.errors import InputError
from mtrobust.evaluation.assessment import assess, mean_error
from mtrobust.records import read_run
from mtrobust.settings import recording, save_settings
from mtrobust.storage import FORMAT_VERSION, replacing
from mtrobust.tables.chunk import fold as fold_case
from mtrobust.tables.groups import read_groups
from mtrobust.tables.jobs import TableConfig, TableJob, TuneJob
from mtrobust.tables.loading import load
from mtrobust.tables.table import Table
from mtrobust.tables.training import fit_table, read_tables
from mtrobust.training.callbacks import Callback
from mtrobust.training.config import TrainConfig
from mtrobust.training.launch import join_launch
from mtrobust.training.run_folder import RunFolder
from mtrobust.training.trainer import Result, Trainer

__all__ = ["tune_radius"]

_CLEAN_SHARE = 0.1
_MAX_FOLDS = 20
_SWEEP_METRIC = "left_out_error"


@dataclass(frozen=True)
class Fold:
    train: Table
    clean: Table  # held out at random from the same groups
    shifted: Table


def tune_radius(job: TableJob, search: TuneJob, config: TableConfig) -> None:
    if config.rho not in (None, TrainConfig.rho) or config.stop_after:
        raise InputError("tune takes neither --rho nor --stop-after; give the values to try with --radii")
    if (search.group is None) == (not job.eval_data):
        raise InputError("tune needs either --group or --eval-data. Keep test data out of both")
    roles = [*job.regression, *job.classification, *job.ignore, *job.categorical, *job.numeric]
    if search.group is not None and fold_case(search.group) not in ("file", *map(fold_case, roles)):
        job = replace(job, ignore=(*job.ignore, search.group))  # a left-out group's value would be one never seen
    launch = join_launch()
    earlier = launch.on_main(lambda: min(config.output.glob("rho-*/run.json"), default=config.output / "run.json"))
    table, validation = read_tables(job, config, earlier.parent)
    if not table.encoder.can_shift:
        raise InputError(
            "no input is a measurement that can shift, so there is no ρ to tune; --numeric makes a column one"
        )
    folds = _folds(table, validation, job, search.group, config.seed)
    trials = [(rho, index) for rho in dict.fromkeys(search.radii) for index in range(len(folds))]
    if search.sweep:
        print(json.dumps(_sweep(len(trials)), indent=1))
        return
    if search.trial is not None and search.trial >= len(trials):
        raise InputError(f"there are {len(trials)} trials, numbered from 0, found --trial {search.trial}")

    errors: dict[float, list[list[float]]] = {}
    for number, (rho, index) in enumerate(trials):
        if search.trial in (None, number):
            if launch.is_main:
                say(f"trial {number} of 0 to {len(trials) - 1}: ρ = {rho:g}, fold {index}")
            fold, output = folds[index], config.output / f"rho-{rho:g}-fold-{index}"
            trial = replace(config, rho=rho, output=output, quiet=True, stress_batches=0)
            with _own_run_id():
                _train_trial(job, trial, fold, is_group=search.group is not None)
            errors.setdefault(rho, []).append(launch.on_main(partial(_errors, trial, fold, max(search.radii))))
    if search.trial is not None:
        return

    means = {rho: np.mean(values, axis=0).tolist() for rho, values in errors.items()}
    chosen = min(means, key=lambda rho: means[rho][1])
    launch.on_main(lambda: _show(means, chosen, search))
    final = replace(config, rho=chosen, output=config.output / "final")
    launch.on_main(lambda: _make_way(final.output, chosen))
    with recording(tables=job, training=final):  # which `train` can repeat
        fit_table(job, final, table, validation)
    launch.on_main(lambda: _save(means, chosen, config))  # only now, so that it always tells of final/


def _train_trial(job: TableJob, trial: TableConfig, fold: Fold, is_group: bool) -> None:
    """A left-out group must not choose the step, as the final run has none. Runs of formats 1 to 4 kept their last."""
    if fold.train.encoder.is_standard_only:
        fit_table(job, replace(trial, export="last"), fold.train, fold.shifted)
    else:
        fit_table(job, trial, fold.train, fold.clean if is_group else fold.shifted, [_LeftOutError(fold.shifted)])


class _LeftOutError(Callback):
    """For a sweep's page."""

    def __init__(self, rows: Table) -> None:
        self.rows = rows

    def on_end(self, trainer: Trainer, result: Result) -> None:
        trainer.log({_SWEEP_METRIC: mean_error(trainer.evaluate(self.rows))})


def _make_way(final: Path, chosen: float) -> None:
    """An earlier search's model with another radius is moved aside, and comes back if that radius is chosen again."""
    if RunFolder(final).has_record() and (earlier := read_run(final)["identity"]["settings"]["rho"]) != chosen:
        kept = final.with_name(f"final-rho-{earlier:g}")
        if kept.exists():
            raise InputError(f"{final} and {kept} both hold a model for ρ = {earlier:g}; move one away")
        final.rename(kept)
        say(f"the earlier choice, ρ = {earlier:g}, is now in {kept}")
    if not final.exists() and (kept := final.with_name(f"final-rho-{chosen:g}")).exists():
        kept.rename(final)


@contextmanager
def _own_run_id() -> Iterator[None]:
    """An exported id is the final run's, unless a sweep's agent chose it for this trial."""
    exported = None if "WANDB_SWEEP_ID" in os.environ else os.environ.pop("WANDB_RUN_ID", None)
    try:
        yield
    finally:
        if exported is not None:
            os.environ["WANDB_RUN_ID"] = exported


def _folds(table: Table, validation: Table | None, job: TableJob, group: str | None, seed: int) -> list[Fold]:
    is_clean = np.random.RandomState(seed).permutation(len(table)) < max(1, _CLEAN_SHARE * len(table))
    if group is None:
        assert validation is not None
        return [Fold(table.select(~is_clean), table.select(is_clean), validation)]
    codes, names = read_groups(job.data, group, (*job.regression, *job.classification), table.reading, job.letter_case)
    if not 2 <= len(names) <= _MAX_FOLDS:
        raise InputError(f"leaving one group out needs 2 to {_MAX_FOLDS} groups, and {group!r} gives {len(names)}")
    outs = [codes == index for index in range(len(names))]
    return [Fold(table.select(~out & ~is_clean), table.select(~out & is_clean), table.select(out)) for out in outs]


def _errors(config: TableConfig, fold: Fold, radius: float) -> list[float]:
    model, tasks = load(config.output).network, fold.train.encoder.tasks
    clean = assess(model, tasks, fold.clean, radii=[radius], stress_rows=1024)
    results = (clean, assess(model, tasks, fold.shifted), clean["stress"]["worst"][-1])
    return [mean_error(result["tasks"]) for result in results]


def _show(means: dict[float, list[float]], chosen: float, search: TuneJob) -> None:
    header = [
        "ρ",
        "clean",
        "left-out group" if search.group else "validation",
        f"worst case at {max(search.radii):g}",
        "",
    ]
    rows = ([rho, *errors, "chosen" if rho == chosen else ""] for rho, errors in means.items())
    print_table("Mean error over tasks (RMSE in training SDs, or error rate)", header, rows)


def _save(means: dict[float, list[float]], chosen: float, config: TableConfig) -> None:
    save_settings(config)
    trials = [
        dict(zip(("rho", "clean", "shifted", "worst_case"), [rho, *errors], strict=True))
        for rho, errors in means.items()
    ]
    with replacing(config.output / "tuning.json") as scratch:
        scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, "rho": chosen, "trials": trials}, indent=1))


def _sweep(n_trials: int) -> dict[str, Any]:
    """JSON is YAML, which `wandb sweep` reads. The agent passes the list to the program with no shell."""
    arguments = [argument for argument in sys.argv[1:] if argument != "--sweep"]
    return {
        "method": "grid",
        "metric": {"name": _SWEEP_METRIC, "goal": "minimize"},
        "parameters": {"trial": {"values": list(range(n_trials))}},
        "program": "mtrobust",
        "command": ["${interpreter}", "-m", "${program}", *arguments, "${args}"],
    }
