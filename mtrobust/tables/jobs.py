"""The settings of training on tables."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from mtrobust.errors import InputError, require_count
from mtrobust.training.config import TrainConfig
from mtrobust.training.tuning.config import TuneConfig

__all__ = ["USUAL_MISSING", "DateOrder", "FileOptions", "LetterCase", "TableConfig", "TableJob", "TuneJob"]

USUAL_MISSING = ("NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null")

DateOrder = Literal["day-first", "month-first"]
LetterCase = Literal["auto", "ignore", "keep"]


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """For the files that a trained model is given."""

    missing: tuple[str, ...] = ()
    """Cells that mark a gap, such as -200, besides those that training was told of."""
    encoding: str = "utf-8"
    """That of text files, such as cp1252 or utf-16."""
    date_order: DateOrder | None = None
    """For dates such as 01/02/2024. None is that of the training files."""


@dataclass(frozen=True, kw_only=True)
class TableJob:
    data: tuple[str, ...]
    """Training tables: CSV, Parquet, JSON or Excel files, saved data sets, or hf:NAME[:SPLIT[:CONFIG]]."""
    regression: tuple[str, ...] = ()
    """Target columns of numbers."""
    regression_loss: Literal["squared", "huber", "absolute"] = "squared"
    """Costs with a power under 2 need huber or absolute."""
    classification: tuple[str, ...] = ()
    """Target columns of classes."""
    ignore: tuple[str, ...] = ()
    """Columns that are not inputs."""
    categorical: tuple[str, ...] = ()
    """Inputs to read as categories, although they look like numbers or IDs."""
    numeric: tuple[str, ...] = ()
    """Inputs to read as measurements, which can shift, although they look like codes, counts or dates."""
    missing: tuple[str, ...] = USUAL_MISSING
    """Cells that mark a gap, such as -200. An empty cell always does, and among numbers so do these defaults."""
    encoding: str = "utf-8"
    """That of text files, such as cp1252 or utf-16."""
    date_order: DateOrder | None = None
    """For dates such as 01/02/2024. None tells it from a day past the 12th."""
    letter_case: LetterCase = "auto"
    """Whether labels that differ only in case are one. auto joins words, and asks about short codes."""
    eval_data: tuple[str, ...] = ()
    """Validation tables."""
    deployment_data: tuple[str, ...] = ()
    """Tables of inputs from where the model will run. It learns to withstand their drift. No label there is read."""
    all_drift: bool = False
    """Takes the deployment data's whole shift for drift, where you know that the targets do not follow it."""
    holdout: float = 0.1
    """With no --eval-data, the share of the rows that validate, up to 4,096 rows. 0 trains on all."""
    width: int = 128
    """Units in each hidden layer."""
    depth: int = 2
    """Hidden layers; 0 is a linear model."""

    def __post_init__(self) -> None:
        require_count("the number of --data tables", len(self.data))
        require_count("width", self.width)
        require_count("depth", self.depth, minimum=0)
        if self.all_drift and not self.deployment_data:
            raise InputError("--all-drift needs --deployment-data")
        if not 0 <= self.holdout <= 0.5:
            raise InputError(f"holdout must be from 0 to 0.5, found {self.holdout}")


@dataclass(frozen=True, kw_only=True)
class TableConfig(TrainConfig):
    """The trainer's settings, where None leaves some to be chosen for the table."""

    rho: float | tuple[float, ...] | None = None  # type: ignore[assignment]
    """The size of the shifts to withstand, in standard deviations of the scaled measurements. 0 trains plainly.
    One value, or one for each task. None sizes each task's by what it does to the loss, up to 0.1.
    With --deployment-data, 0.1 is the whole drift, and the default."""
    ema_decay: float | None = None
    """Validates and exports a moving average of the weights with this decay for each step. 0 is none.
    None is 0.98, in runs of 500 steps or more."""
    eval_every: int | None = None
    """Steps between validations. None is 20, or 50 with --rho; and more for long runs and large validation sets."""
    best_metric: str | None = None  # type: ignore[assignment]
    """The validation metric that picks the model, such as val_rmse/NOX. None is val_loss, or with --rho
    val_robust_loss; for several tasks, val_balanced_loss or val_balanced_robust_loss."""
    patience: int | None = None
    """Stops after this many validations without a better model. None waits 400 steps, or with --steps or --epochs
    to the end."""
    audit_every: int | None = None
    """Steps between the validations that include the audit. None is 200."""

    def __post_init__(self) -> None:
        self.filled(rho=0.0, best_metric="val_loss")  # which checks it

    def filled(self, **chosen: Any) -> TrainConfig:
        """With the `chosen` values where the user gave none."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        settings = own | {name: value for name, value in chosen.items() if own[name] is None}
        settings["ema_decay"] = settings["ema_decay"] or None
        return TrainConfig(**settings)


@dataclass(frozen=True, kw_only=True)
class TuneJob(TuneConfig):
    radii: tuple[float, ...] | None = (0.0, 0.03, 0.1, 0.3)
    """The values of rho to try. None trains plainly, and then tries three that suit that model's premium."""
    group: str | None = None
    """Leave out each value of this column in turn, or with "file" each table. None validates on --eval-data."""
