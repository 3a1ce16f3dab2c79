"""`mtrobust.tune`: the search for ρ, for any model and `Trainer`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from mtrobust.data.seeding import keeping_generators, seed_generators
from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.trainer import Trainer
from mtrobust.training.tuning.config import TuneConfig
from mtrobust.training.tuning.search import MOST_FOLDS, Search, Tuning
from mtrobust.training.tuning.trials import Fold, Ready

__all__ = ["tune"]


@keeping_generators()
def tune(
    make_trainer: Callable[[TrainConfig], Trainer],
    config: TrainConfig,
    train: Any,
    validation: Any = None,
    *,
    leave_out: bool = False,
    **settings: Any,
) -> Tuning:
    """Train with several radii, pick one, and leave its model in `config.output`/final. Give it no test data.

    Finished trials are reused, and a stopped one is resumed. All ranks must call it.

    Args:
        make_trainer: Maps a trial's config to a `Trainer` with a new model.
        config: The settings of every run, but for rho and the folder.
        train, validation: As for `Trainer.fit`.
        leave_out: Leave out each training set in turn, by name, and judge by the error on it.
        settings: The fields of `TuneConfig`, such as `radii`, `allowance`, `per_task` and `quick`.
    """
    search = TuneConfig(**settings)
    if not callable(make_trainer):
        raise InputError("each trial needs a new model, so give tune a function from a TrainConfig to a Trainer")
    if validation is None and not search.quick and (search.allowance is not None or not leave_out):
        raise InputError("tune needs validation data; or, for the least error on a left-out set, leave_out=True")
    whole = Fold(train, validation, clean=validation, shifted=validation)
    folds = _leaving_out(train, validation) if leave_out else [whole]
    trained = WeakIdKeyDictionary()

    def set_up(own: TrainConfig, fold: Fold) -> Ready:
        left_out = train.keys() - fold.train.keys() if leave_out else set()
        if own.mixing_weights and left_out:
            own = replace(own, mixing_weights=_without(own.mixing_weights, *left_out))
        seed_generators(own.seed)  # so that all trials start from the same weights
        trainer = make_trainer(own)
        if not isinstance(trainer, Trainer) or (trainer.config.rho, trainer.config.output) != (own.rho, own.output):
            raise InputError("make_trainer must return a Trainer with the config that it was given")
        learned = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        learned += trainer.weighting.parameters()
        if any(parameter in trained for parameter in learned):
            raise InputError("make_trainer must build a new model each time, but an earlier trial has trained this one")
        trained.update((parameter, True) for parameter in learned)
        trainer.left_out = left_out
        return Ready(trainer, fold.train, fold.validation)

    return Search(set_up, config, search, folds, whole, "left-out set" if leave_out else "validation").run()


def _leaving_out(train: Any, validation: Any) -> list[Fold]:
    """A left-out set's own validation rows must not choose the step."""
    if not isinstance(train, Mapping) or not 2 <= len(train) <= MOST_FOLDS:
        raise InputError(f"leave_out needs the training data as a dict of 2 to {MOST_FOLDS} data sets, by name")
    folds = []
    for name in train:
        rest = _without(validation, name) if isinstance(validation, Mapping) else validation
        if isinstance(rest, Mapping) and not rest:
            raise InputError(f"with {name!r} left out, no validation data remains")
        shifted = {name: train[name]}
        folds.append(Fold(_without(train, name), rest, clean=shifted if rest is None else rest, shifted=shifted))
    return folds


def _without(by_name: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in by_name.items() if key != name}
