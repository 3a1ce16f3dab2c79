"""The parts that the trainer's loop works with, made from what the user gave. Each saves its own state."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn

from mtrobust.core.batch import map_tensors
from mtrobust.core.criteria import TaskCriterion
from mtrobust.data.mixture import Mixture
from mtrobust.data.source import Loaded, Loading
from mtrobust.robust.loss import RobustLoss
from mtrobust.training.average import MovingAverage
from mtrobust.training.balancer import Balancer
from mtrobust.training.callbacks import Callbacks
from mtrobust.training.checkpoints import Part, Position
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import Engine
from mtrobust.training.frozen import Frozen
from mtrobust.training.initial import InitialWeights
from mtrobust.training.meter import Meter
from mtrobust.training.optimizers import AdamW, OptimizerFactory, make_optimizer
from mtrobust.training.probe import Probe
from mtrobust.training.run_data import RunData
from mtrobust.training.schedule import Schedule, SchedulerFactory
from mtrobust.training.step import Step

__all__ = ["Parts"]


class Parts:
    """All ranks must make the same calls."""

    def __init__(
        self,
        engine: Engine,
        robust: RobustLoss,
        criterion: TaskCriterion,
        weighting: nn.Module,
        callbacks: Callbacks,
        data: RunData,
        loading: Loading,
        optimizer: OptimizerFactory | None,
        config: TrainConfig,
    ) -> None:
        self.engine, self.robust, self.callbacks = engine, robust, callbacks
        self.mixture = Mixture(data.train, loading, config.mixing_weights, config.mixing_temperature)
        self.config = config if config.epochs is None else config.in_steps(self.mixture.steps_per_epoch)
        self.position = Position(self.config.steps)
        self.optimizer = make_optimizer(engine.model, optimizer, config)
        engine.require_usable(self.optimizer)
        self.average = MovingAverage(engine, config.ema_decay)
        self.balancer = Balancer(weighting, criterion.n_tasks, robust.lam.dtype)
        self.meter = Meter(criterion.names, robust.lam.dtype)
        # What is the same on every rank, and outside the engine.
        self.replicated = nn.ModuleDict(
            {"robust": robust, "balancer": self.balancer, "meter": self.meter, "loss_scale": engine.loss_scale}
        ).to(loading.device)
        self.probe = Probe(engine, robust, criterion, data.samples)
        self._step = Step(engine, robust, self.balancer, self.meter, loading.grid, self.config, loading.least_rows)

    def start_engine(self, initial: InitialWeights, scheduler: SchedulerFactory | None) -> list[str]:
        """With the weights that the script gives the model. Returns the names of any that were drawn at random."""
        engine, launch = self.engine, self.engine.launch
        unfilled = launch.exchange(initial.unfilled)[0]
        engine.start(self.optimizer, unfilled, self.robust.site.module(engine.model))
        with launch.together():
            given = initial.from_files(engine.model_state(), engine.state_names)
            drawn = [name for name in unfilled if name not in given]
            if given or drawn:
                engine.load(chain(given.items(), initial.drawn(drawn, self.config.seed)))
        self.frozen = Frozen(engine, initial.files.values())
        self.schedule = Schedule(self.optimizer, scheduler, self.config)
        return [name for name in drawn if name in engine.state_names]

    def train_step(self, loaded: Loaded) -> None:
        self.schedule.move_to(self.position.step)
        self._step(self.position.step, *loaded)
        self.position.step += 1
        self.average.update(self.position.step)

    def state_dict(self, is_hurried: bool) -> dict[str, Any]:
        """This rank's part. The weights and their optimiser's state and average are not copied."""
        engine, left_out = self.engine, self.frozen.still_left_out()
        stored = set(engine.state_names.values()) - left_out.keys()
        with engine.launch.together():
            state = {
                "model": {name: local for name, local in engine.tensors().items() if name in stored},
                "frozen": left_out,
                "optimizer": engine.optimizer_state(),
                "average": self.average.state_dict(),
            }
        for name, part in self._by_name().items():
            with engine.launch.together():
                state[name] = map_tensors(Tensor.clone, part.state_dict())
        # Gathering a large model for a probe would hold training up for longer than all the rest.
        probe = None if is_hurried and engine.gathers_each_pass else self.probe.take()
        return state | {"probe": probe, "as_built": self.probe.as_built}

    def load_weights(self, state: Mapping[str, Any]) -> list[str]:
        """If it has any. Returns how the frozen weights that it left out have changed."""
        with self.engine.launch.together():
            if "model" in state:
                self.engine.load(state["model"].items())
        return self.frozen.resume(state.get("frozen", {}))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All but the weights. A part that it lacks stays as it is."""
        with self.engine.launch.together():
            self.engine.load_optimizer_state(state.get("optimizer", {}))
            self.average.load_state_dict(state.get("average", {}))
            for name, part in self._by_name().items():
                if name in state:
                    part.load_state_dict(map_tensors(Tensor.clone, state[name]))  # or the file would stay open

    def take_row(self) -> dict[str, float]:
        """The steps' readings since the last row, and the learning rates."""
        row = self.meter.take_row(self.balancer.current() | {"lambda": self.robust.lam})
        rates = self.schedule.learning_rates
        row["learning_rate"] = rates[0]
        if len(rates) > 1 and not isinstance(self.optimizer, AdamW):
            names = [group.get("name", number) for number, group in enumerate(self.optimizer.param_groups)]
            row |= {f"learning_rate/{name}": rate for name, rate in zip(names, rates, strict=True)}
        return row

    def _by_name(self) -> dict[str, Part]:
        return {
            "position": self.position,
            "data": self.mixture,
            "schedule": self.schedule,
            "replicated": self.replicated,
            "callbacks": self.callbacks,
        }
