"""The trainer's settings. Each field is also a command-line flag."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from mtrobust.errors import InputError, require_choice, require_count, require_number

__all__ = ["TrainConfig"]

# These change how a run is carried out and not what it computes, so a resumed run may change them.
_OPERATIONAL = {
    *("output", "sample_parallel", "accumulation", "chunk_size", "workers", "precision", "gather_once", "compile"),
    *("stress_radii", "stress_batches", "audit_batches"),
    *("log_every", "checkpoint_every", "checkpoint_minutes", "stop_after", "wandb", "wandb_project", "quiet"),
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    output: Path
    """The run's folder. Running the same command again resumes it."""

    rho: float | tuple[float, ...] = 0.1
    """The size of the shifts to withstand, in input units (standard deviations, for a table). 0 trains plainly.
    One value, or one for each task."""
    cost: str | tuple[str, ...] = "t-NC-2-2"
    """The transport cost: t-NC-k-p, or t-NLC-k-p-kappa to move targets too, for the norm k and the power p.
    With p = inf every row stays in its own ball. One spec, or one for each task."""
    normalized: bool = False
    """Divides an NLC cost by 1 + kappa."""
    adversary: Literal["per-task", "shared"] = "per-task"
    """shared has one perturbation attack the weighted sum of the tasks, so that many tasks cost no more than one."""
    search_steps: int | None = None
    """Gradients in one search for a row's worst case. None is 3."""
    n_starts: int = 1
    """Searches for each row and task, over all ranks."""
    n_samples: int | None = None
    """Perturbations drawn at each search's peak. None is 1, or 8 with a cost of your own."""
    epsilon: float | None = None
    """The temperature, in the loss's units. None follows lambda, rho and the row's size."""
    noise_scale: float | None = None
    """The spread of the reference law. None keeps it inside the radius."""
    lam: float | None = None
    """Holds lambda fixed. None steers it so that the adversary spends its budget."""
    gradient: Literal["resampled", "exact"] = "resampled"
    """Back-propagate through one sample a row, drawn by weight, or through all."""

    weighting: Literal["uw", "uw-so", "equal", "fixed"] = "uw"
    """How the tasks' losses are joined."""
    task_weights: tuple[float, ...] = ()
    """One for each task, with the weighting fixed."""
    weighting_temperature: float = 10.0
    """With the weighting uw-so; higher is more even."""

    steps: int = 2000
    """Optimiser steps."""
    batch_size: int = 256
    """Rows in one step, over all ranks and micro-batches."""
    seed: int = 0
    """Seeds the row order, the perturbations and dropout."""
    learning_rate: float = 3e-3
    """AdamW's peak learning rate for the model."""
    weighting_learning_rate: float = 2e-2
    """Adam's peak learning rate for the log-variances, which are never decayed or clipped."""
    weight_decay: float = 0.01
    """AdamW's decay of the model's matrices; biases and norms have none."""
    max_grad_norm: float = 1.0
    """Clips the model's gradient. 0 turns clipping off."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rates fall after the warm-up."""
    warmup: float = 0.03
    """The share of the steps over which the learning rates rise."""

    eval_every: int | None = None
    """Steps between validations. None validates up to ten times."""
    best_metric: str = "val_loss"
    """The validation metric that picks the model kept in best/, such as val_rmse/NOX. Accuracy is maximised."""
    patience: int | None = None
    """Stops after this many validations without a better model."""
    audit_batches: int = 2
    """Validation batches that a much stronger search attacks, for val_robust_loss and search_quality. 0 skips it."""
    stress_radii: tuple[float, ...] = (0.05, 0.1, 0.2, 0.4)
    """The shifts, besides rho, under which the final model is tested on validation data."""
    stress_batches: int = 4
    """Validation batches in that test. 0 skips it."""

    sample_parallel: int | None = None
    """Ranks that share rows and split the starts and samples. None picks the grid with the least work."""
    accumulation: int | None = None
    """Micro-batches in one step. None takes Accelerate's setting."""
    precision: Literal["no", "bf16", "fp16"] | None = None
    """Mixed precision. None takes Accelerate's setting."""
    chunk_size: int | None = None
    """The most points in one call of the model while searching and scoring. Lower it if those run out of memory."""
    compile: bool = False
    """Compiles the step, as CUDA graphs on a GPU. It takes a minute to start, and pays for small models."""
    gather_once: bool | None = None
    """Under FSDP2 and ZeRO 3, gather the whole model once a step for scoring. None does so if there is room."""
    workers: int = 0
    """Data-loading processes for each rank."""

    log_every: int = 10
    """Steps averaged into one row of metrics, at most 50."""
    checkpoint_every: int | None = None
    """Steps between checkpoints, besides those made by time."""
    checkpoint_minutes: float = 10.0
    """Minutes between checkpoints."""
    stop_after: int | None = None
    """Saves and stops at this step. The same command without it goes on."""
    wandb: bool = True
    """Logs to Weights & Biases: online with an API key, and offline without one."""
    wandb_project: str | None = None
    """None is $WANDB_PROJECT, or mtrobust."""
    quiet: bool = False
    """Prints only warnings and errors."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "output", Path(self.output))
        for radius in self.radii:
            require_number("rho", radius, allow_zero=True)
        for radius in self.stress_radii:
            require_number("each of stress_radii", radius, allow_zero=True)
        if bool(self.task_weights) != (self.weighting == "fixed"):
            raise InputError("give task_weights with the weighting 'fixed', and with no other")
        for name in ("lam", "weight_decay", "max_grad_norm", "warmup", "weighting_learning_rate"):
            require_number(name, getattr(self, name), allow_zero=True)
        for name in ("epsilon", "noise_scale", "learning_rate", "checkpoint_minutes", "weighting_temperature"):
            require_number(name, getattr(self, name))
        for name in (
            *("n_samples", "steps", "batch_size", "eval_every", "patience", "sample_parallel", "accumulation"),
            *("search_steps", "n_starts", "chunk_size", "log_every", "checkpoint_every", "stop_after"),
        ):
            require_count(name, getattr(self, name))
        for name in ("seed", "workers", "stress_batches", "audit_batches"):
            require_count(name, getattr(self, name), minimum=0)
        for name, limit in {"warmup": 1, "log_every": 50, "seed": 2**32 - 1}.items():
            if getattr(self, name) > limit:
                raise InputError(f"{name} must be at most {limit}, found {getattr(self, name)}")
        for field in fields(self):
            if get_origin(field.type) is Literal:
                require_choice(field.name, getattr(self, field.name), get_args(field.type))

    @property
    def radii(self) -> tuple[float, ...]:
        return tuple(self.rho) if isinstance(self.rho, list | tuple) else (self.rho,)

    def learning_rate_share(self, step: int) -> float:
        """The share of the peak learning rate at `step`, counted from 0."""
        warm = round(self.warmup * self.steps)
        if step < warm:
            return (step + 1) / warm
        done = (step - warm) / (self.steps - warm)
        return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.schedule]

    def identity(self) -> dict[str, Any]:
        """The settings that decide what the run computes."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _OPERATIONAL}
