"""Each command's arguments, and the one call that it makes."""

import sys
from functools import partial
from pathlib import Path

from mtrobust.errors import InputError, require_number
from mtrobust.tables.jobs import FileOptions, LetterCase, TableConfig, TableJob, TuneJob
from mtrobust.training.config import TrainConfig
lazy from mtrobust.cli.demo import run_demo
lazy from mtrobust.cli.doctor import examine
lazy from mtrobust.cli.watchdog import Watchdog
lazy from mtrobust.reporting.dashboard import make_dashboard
lazy from mtrobust.reporting.report import write_report
lazy from mtrobust.tables.assessing import assess_tables, print_assessment
lazy from mtrobust.tables.predictions import write_predictions
lazy from mtrobust.tables.training import train_on_tables
lazy from mtrobust.tables.tuning import tune_radius

COMMANDS = ("demo", "train", "tune", "predict", "evaluate", "report", "dashboard", "doctor")


def demo(output: Path | None = None) -> None:
    """Train a plain and a robust model on handwritten digits, and compare them on clean and perturbed images.

    Args:
        output: Where to keep the two runs. None keeps nothing.
    """
    run_demo(output)


def train(tables: TableJob, training: TableConfig) -> None:
    """Train a robust multi-task network on tables."""
    train_on_tables(tables, training)


def tune(tables: TableJob, search: TuneJob, training: TableConfig) -> None:
    """Pick rho on held-out rows or groups, show what it trades, and train the final model with it."""
    tune_radius(tables, search, training)


def predict(
    folder: Path, /, data: tuple[str, ...], files: FileOptions, probabilities: bool = False, id: tuple[str, ...] = ()
) -> None:
    """Print CSV: a column for each task and a row for each input row, in the data's own units.

    Args:
        folder: The run's folder.
        data: Tables with the input columns.
        probabilities: Adds a column TASK=CLASS for each class.
        id: Columns of the tables to print first, as they are.
    """
    write_predictions(folder, data, sys.stdout, probabilities=probabilities, id_columns=id, **vars(files))


def evaluate(
    folder: Path,
    /,
    data: tuple[str, ...],
    files: FileOptions,
    group: str | None = None,
    letter_case: LetterCase = "auto",
    radii: tuple[float, ...] = TrainConfig.stress_radii,
    cost: str | None = None,
    stress_rows: int = 4096,
    json: bool = False,
) -> None:
    """Print each task's metrics in the data's units: overall, by group, and under random and worst-case shifts.

    Args:
        folder: The run's folder.
        data: Tables with the inputs and the targets.
        group: A column to split the rows by, or "file" for the table that each came from.
        letter_case: Whether groups that differ only in case are one. auto joins words, and asks about short codes.
        radii: The shifts' lengths, as for rho. Give none to skip them.
        cost: What the radii are lengths in, such as t-NC-2-2. None is the cost that the model was trained with.
        stress_rows: About how many rows are shifted.
        json: Print JSON.
    """
    result = assess_tables(folder, data, group, radii, stress_rows, letter_case, cost, **vars(files))
    print_assessment(result, as_json=json)


def report(
    runs: tuple[Path, ...],
    /,
    files: FileOptions,
    output: Path = Path("report.html"),
    data: tuple[str, ...] = (),
    cost: str | None = None,
) -> None:
    """Write one self-contained HTML page that compares runs.

    Args:
        runs: Run folders.
        output: The page.
        data: Tables to evaluate the runs on, in place of each run's own validation data.
        cost: With --data, what all runs are attacked in, such as t-NC-2-2. None is each run's own cost.
    """
    if cost is not None and not data:
        raise InputError("--cost needs --data, as a run's stored curves are in its own cost")
    assess = partial(assess_tables, data=data, group=None, radii=TrainConfig.stress_radii, cost=cost, **vars(files))
    write_report(runs, output, data, assess)
    print(output)


def dashboard(
    runs: tuple[Path, ...] = (),
    /,
    tasks: tuple[str, ...] = (),
    entity: str | None = None,
    project: str | None = None,
    spec: bool = False,
) -> None:
    """Create a W&B workspace with panels for each task, and print its address.

    Args:
        runs: Run folders to take the tasks from.
        tasks: More task names.
        entity: None is $WANDB_ENTITY, or your default.
        project: None is $WANDB_PROJECT, or mtrobust.
        spec: Print the workspace as JSON and save nothing. Needs no account.
    """
    print(make_dashboard(runs, tasks, entity, project, spec))


def doctor(folder: Path = Path(), seconds: float = 60) -> None:
    """Report this launch's ranks, devices, network and file system, and check that it trains as one process does.

    Args:
        folder: Where runs will be written. Nothing is left there.
        seconds: When to give up, and say what hangs.
    """
    require_number("seconds", seconds)
    with Watchdog(seconds) as watchdog:
        examine(folder, watchdog)
