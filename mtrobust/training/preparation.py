"""From a trainer's arguments and data to the parts that its loop needs, made and tried. Nothing is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from mtrobust.core.grid import Grid
from mtrobust.core.modes import has_batch_norm
from mtrobust.data.opening import UNNAMED, Collates
from mtrobust.data.reader import Layout
from mtrobust.data.source import Loading
from mtrobust.errors import InputError
from mtrobust.records import read_description
from mtrobust.robust.loss import RobustLoss
from mtrobust.training.callbacks import Callbacks
from mtrobust.training.checks import try_out
from mtrobust.training.engines import Engine
from mtrobust.training.identity import agreed_identity, dropout_in_calls
from mtrobust.training.initial import InitialWeights
from mtrobust.training.journal import Journal
from mtrobust.training.optimizers import OptimizerFactory
from mtrobust.training.parts import Parts
from mtrobust.training.run import Run
from mtrobust.training.run_data import RunData
from mtrobust.training.schedule import SchedulerFactory
from mtrobust.training.selection import is_maximised
from mtrobust.training.validation import Validator
from mtrobust.training.warm_start import start_from

__all__ = ["Preparation", "Prepared"]


@dataclass(frozen=True)
class Prepared:
    parts: Parts
    data: RunData
    validator: Validator
    identity: dict[str, Any]  # which a resumed run must share
    description: Mapping[str, Any]  # stored with the exported model
    ends_with_best: bool
    is_maximised: bool  # the metric that picks the best model
    can_be_shifted: bool  # the inputs, which plain training does not need


@dataclass(frozen=True)
class Preparation:
    """What a `Trainer` has before it sees any data."""

    engine: Engine
    robust: RobustLoss
    weighting: nn.Module
    grid: Grid
    layout: Layout
    initial: InitialWeights
    make_optimizer: OptimizerFactory | None
    make_scheduler: SchedulerFactory | None
    description: Mapping[str, Any]
    run: Run
    journal: Journal

    def with_data(self, train: Any, validation: Any, collate: Collates, callbacks: Callbacks) -> Prepared:
        """All ranks must call this."""
        engine, robust, criterion = self.engine, self.robust, self.layout.criterion
        config, launch = engine.config, engine.launch
        if (config.patience or config.export == "best") and validation is None:
            raise InputError(f"{'patience' if config.patience else 'exporting the best model'} needs validation data")
        has_progress = self.run.has_progress()
        loading = Loading(config.batch_size, self.grid, launch.device, config.workers, 1 + has_batch_norm(engine.model))
        with launch.together():
            data = self._opened(train, validation, collate)
            if robust.site.fixed is None:
                robust.site.fixed = data.fixed
            parts = Parts(
                engine, robust, criterion, self.weighting, callbacks, data, loading, self.make_optimizer, config
            )
            validator = Validator(engine, robust, criterion, loading, parts.config, self.journal)
            sets = [name for name in data.validation if name != UNNAMED]
            maximised = is_maximised(config, criterion.tasks, sets, validator.audits, callbacks.exist)

        description = {**self.description, **data.description}
        identity = agreed_identity(parts, data, self.make_scheduler, description)
        drawn = parts.start_engine(self.initial, self.make_scheduler)
        with launch.together():
            can_be_shifted = try_out(engine, robust, criterion, data)
        identity["dropout"] |= dropout_in_calls(engine, next(iter(data.samples.values())))

        if config.init_from is not None and not has_progress:
            for note in start_from(config.init_from, parts, identity):
                self.journal.warn(note)
        elif drawn and not has_progress:
            self.journal.say(f"{len(drawn):,} tensors of the meta device, such as {drawn[0]}, start at random")
        ends_with_best = config.export == "best" or (config.export is None and bool(data.description))
        return Prepared(parts, data, validator, identity, description, ends_with_best, maximised, can_be_shifted)

    def _opened(self, train: Any, validation: Any, collate: Collates) -> RunData:
        config, is_resumed = self.engine.config, self.run.folder.has_record()
        may_reread = is_resumed or not self.engine.launch.is_main
        stored = read_description(config.output) if is_resumed else {}
        return RunData(train, validation, self.layout, collate, config.seed, may_reread, stored)
