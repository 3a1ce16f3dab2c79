"""The trainer's settings. Each field is also a command-line flag."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from mtrobust.errors import InputError, require_choice, require_count, require_number

__all__ = ["TrainConfig"]

# These change how a run is carried out and not what it computes, so a resumed run may change them.
_OPERATIONAL = {
    *("output", "sample_parallel", "accumulation", "chunk_size", "workers", "precision", "gather_once", "compile"),
    *("activation_checkpointing", "stress_radii", "stress_batches", "audit_batches", "audit_every", "export"),
    *("log_every", "checkpoint_every", "checkpoint_minutes", "stop_after", "quiet"),
    *("wandb", "wandb_project", "wandb_name", "wandb_group", "wandb_tags", "wandb_entity"),
}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    output: Path
    """The run's folder. Running the same command again resumes it."""
    init_from: Path | None = None
    """Another run's folder, or its best/, whose weights, variances and lambdas a new run starts from."""

    rho: float | tuple[float, ...] = 0.1
    """The size of the shifts to withstand, in input units. 0 trains plainly.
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
    """Optimiser steps. Run a finished or stopped run again with more to extend it."""
    epochs: float | None = None
    """Passes over the training data, in place of steps."""
    batch_size: int = 256
    """Rows in one step, over all ranks and micro-batches."""
    mixing_weights: dict[str, float] | None = None
    """Each training set's share of the steps, by name. None mixes them by size."""
    mixing_temperature: float = 1.0
    """Mixes by size to the power 1/temperature: 1 is in proportion, and higher is more even."""
    seed: int = 0
    """Seeds the row order, the perturbations and dropout."""
    learning_rate: float = 3e-3
    """The default AdamW's peak learning rate for the model."""
    weighting_learning_rate: float = 2e-2
    """Adam's peak learning rate for the log-variances, which are never decayed or clipped."""
    weight_decay: float = 0.01
    """The default AdamW's decay of the model's matrices; biases and norms have none."""
    max_grad_norm: float = 1.0
    """Clips the model's gradient. 0 turns clipping off."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rates fall after the warm-up."""
    warmup: float = 0.03
    """The share of the steps over which the learning rates rise."""
    ema_decay: float | None = None
    """Validates and exports a moving average of the weights with this decay for each step, such as 0.999."""

    eval_every: int | None = None
    """Steps between validations. None validates up to ten times."""
    eval_batches: int | None = None
    """The most batches of each set that a validation reads. None reads all."""
    best_metric: str = "val_loss"
    """The validation metric that picks the model kept in best/, such as val_rmse/NOX."""
    best_is: Literal["highest", "lowest"] | None = None
    """Which way best_metric improves. None takes it from the metric."""
    export: Literal["last", "best"] | None = None
    """Which model a run with validation data ends with. None is the best for a table, and otherwise the last."""
    patience: int | None = None
    """Stops after this many validations without a better model."""
    audit_batches: int = 2
    """Validation batches that a much stronger search attacks, for val_robust_loss and search_quality. 0 skips it."""
    audit_every: int | None = None
    """Steps between the validations that include the audit, unless best_metric needs it. None is every one."""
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
    """The most points in one call of the model while searching and scoring. None follows the free memory."""
    activation_checkpointing: bool = False
    """Runs each of the model's blocks again in the backward pass, to spare the memory of its activations."""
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
    wandb_name: str | None = None
    """None is $WANDB_NAME, or the output folder's name."""
    wandb_group: str | None = None
    """None is $WANDB_RUN_GROUP."""
    wandb_tags: tuple[str, ...] = ()
    """With none, $WANDB_TAGS applies."""
    wandb_entity: str | None = None
    """None is $WANDB_ENTITY, or your default."""
    quiet: bool = False
    """Prints only warnings and errors."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "output", Path(self.output))
        object.__setattr__(self, "init_from", self.init_from and Path(self.init_from))
        if isinstance(self.wandb_tags, str):
            object.__setattr__(self, "wandb_tags", (self.wandb_tags,))
        if self.epochs is not None and self.steps != TrainConfig.steps:
            raise InputError(f"give steps or epochs, found both: {self.steps} and {self.epochs}")
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise InputError(f"ema_decay must be between 0 and 1, found {self.ema_decay}")
        if self.best_is is not None:
            require_choice("best_is", self.best_is, ("highest", "lowest"))
        if self.export is not None:
            require_choice("export", self.export, ("last", "best"))
        self._check_mixing()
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
        require_number("epochs", self.epochs)
        for name in (
            *("n_samples", "steps", "batch_size", "eval_every", "patience", "sample_parallel", "accumulation"),
            *("search_steps", "n_starts", "chunk_size", "log_every", "checkpoint_every", "stop_after", "eval_batches"),
            "audit_every",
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

    @property
    def validation_interval(self) -> int:
        return self.eval_every or 10 * math.ceil(self.steps / 100)

    def learning_rate_share(self, step: int) -> float:
        """The share of the peak learning rate at `step`, counted from 0."""
        warm = round(self.warmup * self.steps)
        if step < warm:
            return (step + 1) / warm
        done = (step - warm) / max(self.steps - warm, 1)
        return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.schedule]

    def identity(self) -> dict[str, Any]:
        """The settings that decide what the run computes."""
        settings = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _OPERATIONAL}
        return settings | {"init_from": self.init_from and str(self.init_from)}

    def with_rho(self, rho: float | tuple[float, ...]) -> Self:
        """A plain run has no robust loss but its loss, which then picks its best model."""
        name = self.best_metric
        return replace(
            self, rho=rho, best_metric=name.replace("_robust_loss", "_loss", 1) if name and not rho else name
        )

    def in_steps(self, steps_per_epoch: int) -> TrainConfig:
        """The same, with its `epochs` as steps."""
        assert self.epochs is not None
        return replace(self, steps=max(round(self.epochs * steps_per_epoch), 1), epochs=None)

    def _check_mixing(self) -> None:
        require_number("mixing_temperature", self.mixing_temperature)
        if self.mixing_weights is None:
            return
        if not isinstance(self.mixing_weights, dict) or not any(self.mixing_weights.values()):
            raise InputError(
                f"mixing_weights must be a dict by name with a weight above 0, found {self.mixing_weights}"
            )
        for weight in self.mixing_weights.values():
            require_number("each of mixing_weights", weight, allow_zero=True)
        if self.mixing_temperature != 1:
            raise InputError("give mixing_weights or mixing_temperature, found both")
