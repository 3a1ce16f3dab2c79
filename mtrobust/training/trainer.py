"""The training loop."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mtrobust.core.batch import map_tensors
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.grid import make_grid
from mtrobust.core.modes import start_training
from mtrobust.core.tasks import Task
from mtrobust.data.opening import Collates, Sources, open_sources
from mtrobust.data.reader import Layout
from mtrobust.data.seeding import keeping_generators
from mtrobust.errors import InputError, TrainingError
from mtrobust.evaluation.metrics import Metrics
from mtrobust.reporting.progress import Progress, print_metrics
from mtrobust.storage import MODEL_FILE
from mtrobust.training.balancer import configured_weighting
from mtrobust.training.callbacks import Callback, Callbacks
from mtrobust.training.checks import configured_loss, full_precision_dtype
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import make_engine
from mtrobust.training.export import describe_model, save_in_own_format
from mtrobust.training.initial import InitialWeights, WeightFiles
from mtrobust.training.journal import Journal
from mtrobust.training.launch import join_launch, pick_sample_parallel
from mtrobust.training.optimizers import OptimizerFactory
from mtrobust.training.preparation import Preparation
from mtrobust.training.run import Run
from mtrobust.training.schedule import SchedulerFactory
from mtrobust.training.stopping import BY_FILE, StopRequests

__all__ = ["Result", "Trainer"]


@dataclass(frozen=True)
class Result:
    step: int
    finished: bool  # False after `stop_after`
    metrics: dict[str, Any]  # the last row of metrics.jsonl


class Trainer:
    """Trains `model` on `tasks` with robust losses and uncertainty weights, on whatever Accelerate launched.

    Args:
        model: Returns a dict by task name, a sequence in task order, or one tensor with all tasks' columns.
        tasks: What it predicts.
        config: The settings.
        inputs: The entries that make up x, where rows are dicts. None is "x", or else those that the model takes.
        collate: Maps a list of rows to a batch, such as a dict of padded tensors. Or one for each data set, by name.
        optimizer: Maps the model to its optimiser, in place of the config's AdamW.
        scheduler: Maps the optimiser and the number of steps to a scheduler, in place of the config's schedule.
        callbacks: Called at the start, each step, validation and checkpoint, and the end.
        weights: A safetensors file or folder, or one for each submodule by name. Each rank reads only its part.
        description: JSON that is stored with the exported model, such as what its preprocessing needs.
        weighting: Any module from the tasks' losses to one number, in place of the config's.
        geometry: `cost`, `sampler`, `perturb`, `fixed` and `bounds`, as `RobustLoss` takes them.
    """

    def __init__(
        self,
        model: nn.Module,
        tasks: Sequence[Task],
        config: TrainConfig,
        *,
        inputs: str | Sequence[str] | None = None,
        collate: Collates = None,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        callbacks: Sequence[Callback] = (),
        weights: WeightFiles = None,
        description: Mapping[str, Any] | None = None,
        weighting: nn.Module | None = None,
        **geometry: Any,
    ) -> None:
        self.config, self.criterion, self.collate = config, TaskCriterion(tasks), collate
        self.callbacks, self._geometry = list(callbacks), geometry
        self.left_out: Collection[str] = ()  # data sets that `collate` may name, although `fit` is not given them
        dtype = full_precision_dtype(model)
        self.robust = configured_loss(tasks, config, geometry).to(dtype)
        self.weighting = configured_weighting(config, len(tasks)) if weighting is None else weighting

        self.launch = join_launch()
        n_draws = 1 if self.robust.is_plain else config.n_starts * (config.n_samples or 1)
        sample = config.sample_parallel or pick_sample_parallel(self.launch.n_ranks, config.batch_size, n_draws)
        self.grid = make_grid(self.launch, sample)
        self.engine = make_engine(model, self.launch, config)
        self.model = self.engine.model
        self._layout = Layout(self.model.forward, self.criterion, dtype, inputs, self.robust.site.name)
        self._journal, self._run = Journal(config, self.launch), Run(config, self.launch)
        self._preparation = Preparation(
            engine=self.engine,
            robust=self.robust,
            weighting=self.weighting,
            grid=self.grid,
            layout=self._layout,
            initial=InitialWeights(self.model, weights),
            make_optimizer=optimizer,
            make_scheduler=scheduler,
            description=description or {},
            run=self._run,
            journal=self._journal,
        )
        self._started = False
        if backbones := start_training(self.model):
            self._journal.say(f"switched {', '.join(backbones)} from eval to training mode, as it is being fine-tuned")

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self.parts.position.step if self._started else 0

    @property
    def optimizer(self) -> Optimizer:
        return self.parts.optimizer

    @keeping_generators()
    def fit(self, train: Any, validation: Any = None) -> Result:
        """Train, or resume the run in the output folder. On a stop signal it saves and raises SystemExit.

        Each of `train` and `validation` is a data set, or a dict of them by name.
        """
        stop = StopRequests(watches_file=self.launch.is_main)
        self._prepare(train, validation)
        with self._run.claimed(self._prepared.identity, self._data.by_role), stop.listening():
            self._started = True
            has_resumed = self._run.restore(self.parts)
            if self._run.has_finished:
                return self._show(f"the run in {self.config.output} has already finished")
            if has_resumed:
                self._journal.say(f"resuming from step {self.step}")
            self._run.begin(self.parts)
            with self._journal.tracking(self._run.id, self.parts, self.grid, self._data.summary):
                request = self._train(stop)
                self._conclude()
            if self._is_done():
                self._run.finish(self.parts.position.row, self._last_probe)
                return self._show(f"the model is in {self.config.output / MODEL_FILE}")
            self._journal.warn(f"saved and stopped at step {self.step}; the same command goes on from there")
            if request:
                self.launch.on_main(stop.confirm_saved)
                raise SystemExit(0 if request == BY_FILE else 128 + request)
            return self._result()

    @keeping_generators()
    def prepare(self, train: Any, validation: Any = None) -> None:
        """In place of `fit`, to measure the model as it starts: make the same checks, and train and write nothing."""
        self._prepare(train, validation)
        self._started = True

    @keeping_generators()
    def evaluate(self, dataset: Any, title: str | None = None) -> Metrics:
        """Each task's metrics on a data set, or on a dict of them together; with a `title`, printed too.

        All ranks must call it, after `fit` or in a callback.
        """
        with self._measuring(dataset, "evaluate") as sources:
            metrics = self._validator.measure(sources).overall
        if title and self._journal.is_shown:
            print_metrics(title, metrics)
        return metrics

    @keeping_generators()
    def stress_test(self, dataset: Any, radii: Sequence[float], batches: int = 4) -> dict[str, Any]:
        """What `assess` gives, in this trainer's costs and on its ranks. It is called as `evaluate` is."""
        with self._measuring(dataset, "stress_test") as sources:
            return self._validator.stress_test(sources, radii, batches)

    @keeping_generators()
    def premiums(self, dataset: Any, rho: float, batches: int = 2) -> dict[str, float]:
        """The share by which each task's robust loss at `rho` is above its loss. It is called as `evaluate` is."""
        robust = configured_loss(self.criterion.tasks, replace(self.config, rho=rho, compile=False), self._geometry)
        robust.site = self.robust.site
        with self._measuring(dataset, "premiums") as sources:
            return self._validator.premiums(sources, robust.to(self.robust.lam), batches)

    def save_pretrained(self, folder: str | PathLike[str], module: nn.Module | None = None) -> None:
        """Write a Hugging Face or PEFT `module` of the model, or else the model, in its own format.

        All ranks must call it, after `fit` or in a callback.
        """
        if not self._started:
            raise InputError("call fit before save_pretrained")
        with self.parts.average.applied():
            module = self.model if module is None else module
            save_in_own_format(Path(folder), module, self.engine, self.parts.frozen.pretrained())

    def log(self, values: Mapping[str, Any]) -> None:
        """For a callback: put these numbers in the next row. Rank 0's count."""
        if "step" in values:
            raise InputError("a callback cannot log a value called 'step'")
        self.parts.position.logged |= {name: float(value) for name, value in map_tensors(Tensor.item, values).items()}

    def stop(self) -> None:
        """For a callback, on any rank: take no further step, and finish the run."""
        self.parts.position.is_stopped = True

    def _train(self, stop: StopRequests) -> int:
        """Run until done or asked to stop, and return the request."""
        config, parts, writer, request = self.config, self.parts, self._run.writer, 0
        progress = Progress(self.step, config.steps, self.launch.device, self._journal.is_shown)
        saved_at = time.monotonic()
        self._call("on_start")
        with progress.showing(), closing(parts.mixture.batches()) as batches:
            while not (request or self._is_over()):
                loaded = next(batches)
                parts.train_step(loaded)
                progress.advance(loaded.share.n_rows)
                self._call("on_step")
                self._report(progress)
                is_late = time.monotonic() - saved_at > 60 * config.checkpoint_minutes
                request, overdue, has_failed = self.launch.highest([stop.pending(), is_late, writer.has_failed])
                is_last = bool(request or has_failed) or self._is_over()
                if is_last or overdue or self._is_due(config.checkpoint_every):
                    self._save(waits=is_last or self.parts.callbacks.watch_checkpoints)
                    saved_at = time.monotonic()
        if parts.position.is_stopped and self.step:
            self._report_a_late_stop(progress)
        writer.wait()
        return request

    def _report(self, progress: Progress) -> None:
        """Validate and log, where due."""
        config, position, is_last = self.config, self.parts.position, self._is_done()
        validating = self._data.validation and (is_last or self._is_due(config.validation_interval))
        if not (validating or is_last or self._is_due(config.log_every)):
            return
        skipped_before = position.row.get("skipped_steps", 0)
        position.row = {"step": self.step, **self.parts.take_row(), **progress.take_row(self.step)}
        if skipped := position.row["skipped_steps"] - skipped_before:
            self._journal.warn(f"skipped {skipped} non-finite step(s) up to step {self.step}")
        position.row |= self._take_logged()
        if validating:
            self._validate()
        self._journal.log(position.row, is_last=self._is_done())
        self.parts.meter.require_progress(self.step, config.steps)

    def _report_a_late_stop(self, progress: Progress) -> None:
        """One from `on_start` or `on_checkpoint` comes after the step's report, which did not know that it was last."""
        position = self.parts.position
        if position.row["step"] < self.step:
            self._report(progress)
            self._save()
        elif self._data.validation and "val_loss" not in position.row:
            self._validate()
            self._journal.amend(position.row)
            self._save()

    def _validate(self) -> None:
        """Add to the step's row, and keep the model if it is the best so far."""
        row, name = self.parts.position.row, self.config.best_metric
        with self.parts.average.applied():
            row |= self._validator.row(self._data.validation, self.step, is_last=self._is_done())
        self._call("on_validation", dict(row))
        row |= self._take_logged()
        if name not in row:
            raise InputError(f"the validation data has no label for {name}, and no callback logged it")
        if not math.isfinite(row[name]):
            self._journal.warn(f"{name} is {row[name]} at step {self.step}, so this validation does not count")
            return
        self.parts.schedule.after_validation(row[name])
        if self.parts.position.best.consider(row[name], self._prepared.is_maximised, self.step):
            self._export("best", self.step, waits=self.parts.callbacks.exist)  # one may read it

    def _save(self, waits: bool = True) -> None:
        self._journal.flush()
        if path := self._run.save_checkpoint(self.parts.state_dict(is_hurried=not waits), waits):
            self._call("on_checkpoint", path)

    def _conclude(self) -> None:
        """Export and test a run that is done, and tell the callbacks in any case."""
        position, name = self.parts.position, self.config.best_metric
        if is_done := self._is_done():
            self.parts.average.adopt()
            step = self._run.adopt_best(self.parts) if self._prepared.ends_with_best else self.step
            self._export(".", step, waits=True)
            self._last_probe = self.parts.probe.take()  # before a callback can load other weights
            if name in position.row and self._data.validation and position.best.value is None:
                raise TrainingError(f"{name} was never finite, so there is no best/. The last model has been exported")
        self._call("on_end", self._result())
        position.is_stopped &= is_done  # it is too late for that
        if logged := self._take_logged():
            position.row |= logged
            self._journal.amend(position.row)
        if is_done and self._data.validation and self.config.stress_batches and self._prepared.can_be_shifted:
            radii, n_batches = [*self.config.stress_radii, *self.config.radii], self.config.stress_batches
            self._journal.log_assessment(self._validator.stress_test(self._data.validation, radii, n_batches))

    def _prepare(self, train: Any, validation: Any) -> None:
        if self._started:
            raise InputError("this Trainer has already run; make a new model and Trainer to run or resume again")
        collate = self.collate
        if isinstance(collate, Mapping):
            collate = {name: function for name, function in collate.items() if name not in self.left_out}
        self._prepared = self._preparation.with_data(train, validation, collate, Callbacks(self.callbacks, self.launch))
        self.parts, self.config = self._prepared.parts, self._prepared.parts.config
        self._data, self._validator = self._prepared.data, self._prepared.validator

    @contextmanager
    def _measuring(self, dataset: Any, method: str) -> Iterator[Sources]:
        if not self._started:
            raise InputError(f"call fit before {method}")
        with self.launch.together():
            sources = open_sources(dataset, self._layout, self.collate)
        with self.parts.average.applied():
            yield sources

    def _export(self, subfolder: str, step: int, waits: bool) -> None:
        record = describe_model(self.model, self.criterion.tasks, self._prepared.description)
        self._run.export(subfolder, self.parts, record | {"step": step}, waits)

    def _call(self, hook: str, *arguments: Any) -> None:
        if self.parts.callbacks.exist:
            with self.launch.together():
                self.parts.callbacks.call(hook, self, *arguments)
            self.parts.position.is_stopped = bool(self.launch.highest([self.parts.position.is_stopped])[0])

    def _take_logged(self) -> dict[str, float]:
        logged, self.parts.position.logged = self.parts.position.logged, {}
        return self.launch.exchange(logged)[0] if self.parts.callbacks.exist else logged

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self.step % interval == 0

    def _is_done(self) -> bool:
        position, patience = self.parts.position, self.config.patience
        is_impatient = patience is not None and position.best.validations_since >= patience
        return position.step >= position.steps or position.is_stopped or is_impatient

    def _is_over(self) -> bool:
        """For this job."""
        return self._is_done() or self.step >= (self.config.stop_after or math.inf)

    def _result(self) -> Result:
        return Result(self.step, self._is_done() or self._run.has_finished, self.parts.position.row)

    def _show(self, message: str) -> Result:
        self._journal.show_result(self.parts, self._prepared.ends_with_best)
        self._journal.say(message)
        return self._result()
