"""The settings of a search for ρ. Each field is also a command-line flag."""

from dataclasses import dataclass

from mtrobust.errors import InputError, require_count, require_number

__all__ = ["TuneConfig"]


@dataclass(frozen=True, kw_only=True)
class TuneConfig:
    radii: tuple[float, ...] | None = None
    """The values of rho to try. None trains plainly, and then tries three that suit that model's premium."""
    allowance: float | None = None
    """Picks the most robust model with at most this share more clean error than a plain one, such as 0.05.
    None picks the least error on the left-out or validation data."""
    per_task: bool = False
    """Picks a rho for each task, from the same trials."""
    worst_case_at: float | None = None
    """The radius at which every trial's worst case is measured. None is the largest given or suggested."""
    stress_rows: int = 1024
    """About how many rows that is measured on."""
    quick: bool = False
    """Trains nothing: prints the premium against rho on a few batches, and the radii that are worth trying."""
    trial: int | None = None
    """Runs only this trial, counted from 0, as one job of an array or a sweep. Run again without it to choose."""
    sweep: bool = False
    """Prints the trials as a W&B sweep's configuration, and trains nothing."""

    def __post_init__(self) -> None:
        require_count("trial", self.trial, minimum=0)
        require_count("stress_rows", self.stress_rows)
        require_number("allowance", self.allowance, allow_zero=True)
        require_number("worst_case_at", self.worst_case_at)
        if self.allowance is not None and self.allowance > 1:
            raise InputError(f"allowance is a share, such as 0.05 for 5% more clean error, found {self.allowance}")
        if self.quick + self.sweep + (self.trial is not None) > 1:
            raise InputError("give at most one of quick, trial and sweep")
        if self.radii is not None:
            object.__setattr__(self, "radii", tuple(map(float, self.radii)))
            require_count("the number of radii", len(self.radii))
            for radius in self.radii:
                require_number("each radius", radius, allow_zero=True)
        elif self.sweep or self.trial is not None:
            raise InputError("the jobs of an array or a sweep need the radii to be given; the quick mode suggests some")
