"""The training loop."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mtrobust.console import say
from mtrobust.core.batch import ceil_div
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.tasks import Task
from mtrobust.data.encoded import EncodedDataset
from mtrobust.data.loader import Loader
from mtrobust.data.order import BatchOrder
from mtrobust.data.sources import Source, open_source
from mtrobust.errors import InputError
from mtrobust.evaluation.assessment import assess_loaded
from mtrobust.evaluation.audit import audit, find_candidates
from mtrobust.evaluation.metrics import Metrics, measure
from mtrobust.records import read_evaluation
from mtrobust.reporting.progress import Progress, print_summary, print_worst_case
from mtrobust.reporting.tracking import Tracker
from mtrobust.storage import load_tensors, save_tensors
from mtrobust.training.balancer import Balancer, configured_weighting
from mtrobust.training.checks import configured_loss, describe_run, full_precision_dtype, try_out
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import make_engine
from mtrobust.training.export import MODEL_FILE, describe_model
from mtrobust.training.launch import join_launch, pick_sample_parallel
from mtrobust.training.meter import Meter
from mtrobust.training.run_folder import RunFolder
from mtrobust.training.selection import Best, audit_row, require_metric, validation_row
from mtrobust.training.step import Step
from mtrobust.training.stopping import BY_FILE, StopRequests

__all__ = ["Result", "Trainer"]

_WEAK_SEARCH = 0.5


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
        inputs: The column or columns that make up x, where the data's rows are dicts.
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
        inputs: str | Sequence[str] = "x",
        description: Mapping[str, Any] | None = None,
        weighting: nn.Module | None = None,
        **geometry: Any,
    ) -> None:
        self.config, self.description = config, description or {}
        self.inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        self.criterion = TaskCriterion(tasks)
        self.dtype = full_precision_dtype(model)
        if not model.training:  # as `from_pretrained` leaves it. In a model that is training, parts keep their modes.
            model.train()
        self.robust = configured_loss(tasks, config, geometry).to(self.dtype)
        self._is_audited = config.audit_batches > 0 and not self.robust.is_plain
        require_metric(config.best_metric, tasks, self._is_audited)
        self.weighting = configured_weighting(config, len(tasks)) if weighting is None else weighting
        self.balancer = Balancer(self.weighting, len(tasks), self.dtype)
        self.meter = Meter(self.criterion.names, self.dtype)

        self.launch = join_launch()
        n_draws = 1 if self.robust.is_plain else config.n_starts * (config.n_samples or 1)
        sample = config.sample_parallel or pick_sample_parallel(self.launch.n_ranks, config.batch_size, n_draws)
        self.grid = self.launch.grid(sample)
        self.engine = make_engine(model, self.launch, config)
        self.model = self.engine.model
        # All that a checkpoint holds besides the model and its optimiser. It is the same on every rank.
        self._replicated = nn.ModuleDict(
            {
                "robust": self.robust,
                "balancer": self.balancer,
                "meter": self.meter,
                "loss_scale": self.engine.loss_scale,
            }
        ).to(self.launch.device)
        self._folder = RunFolder(config.output)
        self._tracker: Tracker | None = None
        self.step, self.best = 0, Best()
        self._row: dict[str, Any] = {"step": 0}
        self._started = False

    def fit(self, train: Any, validation: Any = None) -> Result:
        """Train, or resume the run in the output folder. On a stop signal it saves and raises SystemExit."""
        if self._started:
            raise InputError("this Trainer has already run; make a new model and Trainer to run or resume again")
        stop = StopRequests(watches_file=self.launch.is_main)
        with ExitStack() as cleanup:
            identity = self._check(train, validation)
            cleanup.callback(self._folder.release)
            self._run = self.launch.on_main(lambda: self._folder.claim(identity))
            cleanup.enter_context(stop.listening())
            if "result" in self._run:
                return self._reopen_finished()
            self._restore()
            with ExitStack() as tracking:
                self.launch.on_main(lambda: self._start_tracking(tracking))
                request = self._train(stop)
                if self._is_done():
                    self._export(self.config.output)
                    self._stress_test()
            if self._is_done():
                self.launch.on_main(lambda: self._folder.write_record(self._run | {"result": self._row}))
                return self._finish(f"the model is in {self.config.output / MODEL_FILE}")
            self._say(f"saved and stopped at step {self.step}; the same command goes on from there", always=True)
            if request == BY_FILE:
                self.launch.on_main(stop.confirm_saved)
            if request:
                raise SystemExit(0 if request == BY_FILE else 128 + request)
            return Result(self.step, False, self._row)

    def evaluate(self, dataset: Any) -> Metrics:
        """Each task's metrics on `dataset`, after `fit`. All ranks must call it."""
        if not self._started:
            raise InputError("call fit before evaluate")
        return self._measure(self._source(dataset))

    def _train(self, stop: StopRequests) -> int:
        """Run until done or asked to stop, and return the request."""
        config, request = self.config, 0
        step = Step(self.engine, self.robust, self.balancer, self.meter, self.grid, config)
        progress = Progress(self.step, config.steps, self.launch.device, self.launch.is_main and not config.quiet)
        last = self.step if self._is_done() else min(config.steps, config.stop_after or config.steps)
        saved_at = time.monotonic()
        with progress.showing():
            for batch, share in self._loader(self._train_data, config.seed).host_batches(range(self.step, last)):
                step(self.step, batch, share)
                self.step += 1
                progress.advance(share.n_rows)
                self._report(progress)
                overdue = time.monotonic() - saved_at > 60 * config.checkpoint_minutes
                request, overdue_anywhere = self.launch.highest([stop.pending(), overdue])
                ending = request or self.step == last or self._is_done()
                if ending or overdue_anywhere or self._is_due(config.checkpoint_every):
                    self._save()
                    saved_at = time.monotonic()
                if ending:
                    break
        return request

    def _report(self, progress: Progress) -> None:
        """Validate and log, where due."""
        config, is_last = self.config, self.step == self.config.steps
        eval_every = config.eval_every or 10 * ceil_div(config.steps, 100)
        validating = self._validation_data is not None and (is_last or self._is_due(eval_every))
        if not (validating or is_last or self._is_due(config.log_every)):
            return
        row = self.meter.take_row(self.balancer.current() | {"lambda": self.robust.lam})
        row["learning_rate"] = config.learning_rate * config.learning_rate_share(self.step - 1)
        if skipped := row["skipped_steps"] - self._row.get("skipped_steps", 0):
            self._say(f"skipped {skipped} non-finite step(s) up to step {self.step}", always=True)
        self._row = {"step": self.step, **row, **progress.take_row(self.step)}
        if validating and self._validation_data is not None:
            self._row |= self._validate(self._validation_data)
            if self.best.consider(self._row, config.best_metric, self.step):
                self._export(config.output / "best")
        if self._tracker is not None:
            self._tracker.log(self._row, is_last=self._is_done())
        self.meter.require_progress(self.step, config.steps)

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self.step % interval == 0

    def _is_done(self) -> bool:
        patience = self.config.patience
        return self.step >= self.config.steps or (patience is not None and self.best.validations_since >= patience)

    def _check(self, train: Any, validation: Any) -> dict[str, Any]:
        if self.config.patience and validation is None:
            raise InputError("patience needs validation data")
        if isinstance(train, EncodedDataset):
            self.description = {**self.description, **train.description}
            if self.robust.site.fixed is None:
                self.robust.site.fixed = train.fixed

        with self.launch.together():
            self._train_data = self._source(train)
            self._validation_data = None if validation is None else self._source(validation)
            sources = {"training data": self._train_data, "validation data": self._validation_data}
            for source in filter(None, sources.values()):
                self._can_be_shifted = try_out(self.model, self.robust, source)
            own = describe_run(
                self.model, self.weighting, self.robust, sources, self.config.identity(), self.description
            )
        identities = self.launch.exchange(own)
        for rank, identity in enumerate(identities):
            if differing := [key for key in identity if identity[key] != identities[0][key]]:
                raise InputError(f"ranks 0 and {rank} differ in their {differing[0]}; give every rank the same, whole")
        return identities[0]

    def _source(self, dataset: Any) -> Source:
        return open_source(dataset, self.criterion, self.inputs, self.dtype, by_name=self.robust.site.name is not None)

    def _loader(self, source: Source, seed: int | None) -> Loader:
        order = BatchOrder(len(source), self.config.batch_size, seed)
        return Loader(source, order, self.grid, self.launch.device, self.config.workers)

    def _measure(self, source: Source) -> Metrics:
        parts = self.engine.accumulation
        batches = (
            batch[rows] for batch, _ in self._loader(source, None).batches() for rows in batch.micro_batches(parts)
        )
        with self.engine.scorer() as scorer:
            return measure(scorer, self.criterion, batches, self.grid)

    def _validate(self, source: Source) -> dict[str, float]:
        metrics, robust, found = self._measure(source), self.robust, []
        if not self._is_audited:
            return validation_row(metrics)
        loader = self._loader(source, None).shuffled()
        with self.engine.scorer() as scorer, self.engine.autocast():
            for batch, share in loader.batches(self.config.audit_batches):
                n_pairs = self.launch.highest(robust.count_pairs(batch.labelled))
                with robust.estimator_for(scorer, batch, self.grid, share, n_pairs) as estimator:
                    found.append(find_candidates(estimator, robust.lam))
        result = audit(found, robust.multiplier.price_of_budget, self.grid)
        qualities = zip(self.criterion.names, result.quality.tolist(), strict=True)
        if weak := [f"{quality:.0%} for {name!r}" for name, quality in qualities if quality < _WEAK_SEARCH]:
            found_share = f"the search finds {', '.join(weak)} of what a stronger one does"
            self._say(f"at step {self.step} {found_share}; a run with more search_steps would be more robust")
        return validation_row(metrics) | audit_row(self.criterion.names, metrics, result)

    def _stress_test(self) -> None:
        config, source = self.config, self._validation_data
        if source is None or not config.stress_batches or not self._can_be_shifted:
            return
        radii, loader = [*config.stress_radii, *config.radii], self._loader(source, None)
        with self.engine.scorer() as scorer:
            result = assess_loaded(
                scorer, self.robust.site, loader, radii, config.stress_batches, parts=self.engine.accumulation
            )
        with self.launch.together():
            if self._tracker is not None:
                self._tracker.log_assessment(result)

    def _start_tracking(self, cleanup: ExitStack) -> None:
        config, engine = self.config, self.engine
        tracker = self._tracker = Tracker(config.output, self.step)
        cleanup.push(lambda error, *_: tracker.close(failed=error is not None))
        self._say(
            f"{engine.name} on {self.launch.device.type}, grid {self.grid.data} × {self.grid.sample} (data × sample), "
            f"{len(self._train_data):,} rows, {len(self.criterion.tasks)} tasks, ρ = {config.rho}"
        )
        if config.wandb:
            layout = {"engine": engine.name, "ranks": self.grid.size, "sample_parallel": self.grid.sample}
            layout |= {"precision": engine.precision, "accumulation": engine.accumulation}
            job = {"tasks": self.criterion.names, "slurm_job_id": os.environ.get("SLURM_JOB_ID")}
            tracker.start_wandb(self._run["run_id"], config.wandb_project, config.identity() | layout | job)

    def _save(self) -> None:
        parts = {
            "model": self.engine.model_state(),
            "optimizer": self.engine.optimizer_state(),
            "replicated": self._replicated.state_dict(),
        }
        tensors = {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}
        record = {"run_id": self._run["run_id"], "step": self.step, "best": asdict(self.best), "row": self._row}
        if self._tracker is not None:
            self._tracker.flush(to_disk=True)
        self.launch.on_main(lambda: self._folder.save_checkpoint(self.step, tensors, record))

    def _restore(self) -> None:
        """Start the engine, from the newest checkpoint if there is one."""
        parts: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "replicated": {}}

        if newest := self.launch.on_main(lambda: self._folder.newest_checkpoint(self._run["run_id"])):
            with self.launch.together():
                tensors, record = load_tensors(newest)
            for key, tensor in tensors.items():
                part, _, name = key.partition("/")
                parts[part][name] = tensor
            self.model.load_state_dict(parts["model"])
            if record["format_version"] == 1:
                parts["replicated"]["meter.epsilon"] = self.meter.epsilon
            self._replicated.load_state_dict(parts["replicated"])
            self.step, self.best, self._row = record["step"], Best(**record["best"]), record["row"]
            if "result" not in self._run:
                self._say(f"resuming from step {self.step}")
        self._started = True
        self.engine.start()
        self.engine.load_optimizer_state(parts["optimizer"])

    def _reopen_finished(self) -> Result:
        """Put the trainer in the state in which the run ended, and write nothing."""
        with self.launch.together():
            self.model.load_state_dict(load_tensors(self.config.output / MODEL_FILE)[0])
        self._row = self._run["result"]
        self.step = self._row["step"]
        self._restore()
        return self._finish(f"the run in {self.config.output} has already finished")

    def _export(self, folder: Path) -> None:
        state = self.engine.model_state()
        record = describe_model(self.model, self.criterion.tasks, self.description) | {
            "step": self.step,
            "rho": self.config.radii,
        }
        self.launch.on_main(lambda: save_tensors(folder / MODEL_FILE, state, record))

    def _finish(self, message: str) -> Result:
        if self.launch.is_main and not self.config.quiet:
            print_summary(self._row, self.criterion.names)
            radii = {name: threat.rho for name, threat in zip(self.criterion.names, self.robust.threats, strict=True)}
            print_worst_case(read_evaluation(self.config.output), radii)
        self._say(message)
        return Result(self.step, True, self._row)

    def _say(self, message: str, always: bool = False) -> None:
        if self.launch.is_main and (always or not self.config.quiet):
            say(message)
