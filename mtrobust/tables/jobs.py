"""The settings of training on tables."""

from dataclasses import dataclass
from typing import Literal

from mtrobust.errors import require_count, require_number

__all__ = ["TableJob", "TuneJob"]


@dataclass(frozen=True, kw_only=True)
class TableJob:
    data: tuple[str, ...]
    """Training tables: CSV, TSV, Parquet or JSON Lines files, saved data sets, or hf:NAME[:SPLIT[:CONFIG]]."""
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
    letter_case: Literal["auto", "ignore", "keep"] = "auto"
    """Whether labels that differ only in case are one. auto joins words, and asks about short codes."""
    eval_data: tuple[str, ...] = ()
    """Validation tables."""
    width: int = 128
    """Units in each hidden layer of the MLP."""
    depth: int = 2
    """Hidden layers; 0 is a linear model."""

    def __post_init__(self) -> None:
        require_count("the number of --data tables", len(self.data))
        require_count("width", self.width)
        require_count("depth", self.depth, minimum=0)


@dataclass(frozen=True, kw_only=True)
class TuneJob:
    radii: tuple[float, ...] = (0.0, 0.03, 0.1, 0.3)
    """The values of rho to try."""
    group: str | None = None
    """Leave out each value of this column in turn, or with "file" each table. None validates on --eval-data."""
    trial: int | None = None
    """Run only this trial, counted from 0, as one job of an array or a sweep. Run again without it to choose."""
    sweep: bool = False
    """Print the trials as a W&B sweep's configuration, and train nothing."""

    def __post_init__(self) -> None:
        require_count("the number of radii", len(self.radii))
        require_count("trial", self.trial, minimum=0)
        for radius in self.radii:
            require_number("each radius", radius, allow_zero=True)
