"""A search for ρ: its trials, the choice, and the final run. All ranks must make the same calls."""

import json
import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mtrobust.console import say
from mtrobust.errors import InputError
from mtrobust.records import read_run
from mtrobust.reporting.tracking import project_named
from mtrobust.settings import save_settings
from mtrobust.storage import FORMAT_VERSION, replacing
from mtrobust.training.config import TrainConfig
from mtrobust.training.launch import join_launch
from mtrobust.training.run_folder import RunFolder
from mtrobust.training.trainer import Trainer
from mtrobust.training.tuning.choice import Errors, Rho, choose, next_radius, print_trials
from mtrobust.training.tuning.config import TuneConfig
from mtrobust.training.tuning.premiums import Premiums, print_premiums, scan_premiums, suggested_radii
from mtrobust.training.tuning.trials import SWEEP_METRIC, Fold, SetUp, fit_trial, released, trial_errors

__all__ = ["MOST_FOLDS", "Search", "Tuning"]

MOST_FOLDS = 20


@dataclass(frozen=True)
class Tuning:
    """`rho` and `folder` are None after the quick mode, one trial, or printing a sweep."""

    radii: tuple[float, ...]  # that were tried, or that the quick mode suggests
    rho: Rho | None = None
    folder: Path | None = None  # of the run with that rho on all of the training data
    trials: dict[float, Errors] = field(default_factory=dict)  # means over the folds
    worst_case_at: float | None = None
    premiums: Premiums = field(default_factory=dict)  # where they were measured


@dataclass(frozen=True)
class Search:
    set_up: SetUp
    config: TrainConfig
    settings: TuneConfig
    folds: Sequence[Fold]
    whole: Fold  # for the final run. If it is the only fold, the chosen trial is that run.
    shifted_title: str
    around_final: Callable[[TrainConfig], AbstractContextManager[Any]] = lambda _: nullcontext()

    def run(self) -> Tuning:
        config, settings, launch = self.config, self.settings, join_launch()
        if config.rho not in (None, TrainConfig.rho) or config.stop_after:
            raise InputError("tune takes neither rho nor stop_after; give the values to try as radii")
        if settings.per_task and config.adversary == "shared":
            raise InputError("a shared adversary has one rho for all tasks, so it cannot be tuned for each")
        if settings.quick:
            return self._quick()
        if settings.radii is None:
            return self._with_own_radii()
        radii = tuple(dict.fromkeys(settings.radii if settings.allowance is None else (0.0, *settings.radii)))
        numbered = [(rho, fold) for rho in radii for fold in range(len(self.folds))]
        if settings.sweep:
            launch.on_main(lambda: print(json.dumps(_sweep(config, len(numbered)), indent=1)))
            return Tuning(radii)
        if settings.trial is not None:
            if settings.trial >= len(numbered):
                raise InputError(f"there are {len(numbered)} trials, numbered from 0, found trial {settings.trial}")
            with released():
                self._trained(*numbered[settings.trial])
            return Tuning(radii)
        self._say(f"there are {len(numbered)} trials, numbered from 0")
        reference = settings.worst_case_at or max(radii)
        return self._conclude({rho: self._errors(rho, reference) for rho in radii}, reference)

    def _with_own_radii(self) -> Tuning:
        with released():
            premiums = self._scanned(self._trained(0.0, 0), self.folds[0].clean)
        suggested, allowance = suggested_radii(premiums), self.settings.allowance
        reference = self.settings.worst_case_at or max(suggested)
        trials = {0.0: self._errors(0.0, reference)}
        for rho in suggested:
            if allowance is not None:
                rho = join_launch().on_main(lambda: next_radius(trials, allowance, suggested))
            trials[rho] = self._errors(rho, reference)
        return replace(self._conclude(trials, reference), premiums=premiums)

    def _quick(self) -> Tuning:
        with released():
            trainer, train, validation = self.set_up(self._trial_config(0.0, self.config.output / "quick"), self.whole)
            trainer.prepare(train, validation)
            premiums = self._scanned(trainer, train if validation is None else validation)
        radii = suggested_radii(premiums)
        self._say(f"try the radii 0 {' '.join(f'{rho:g}' for rho in radii)}. Training often makes a model more fragile")
        return Tuning(radii, premiums=premiums)

    def _scanned(self, trainer: Trainer, data: Any) -> Premiums:
        premiums = scan_premiums(lambda rho: trainer.premiums(data, rho))
        trainer.launch.on_main(lambda: print_premiums(premiums))
        return premiums

    def _errors(self, rho: float, reference: float) -> Errors:
        by_fold = []
        for number, fold in enumerate(self.folds):
            with released():
                by_fold.append(trial_errors(self._trained(rho, number), fold, reference, self.settings.stress_rows))
        return Errors.mean(by_fold)

    def _trained(self, rho: float, fold: int) -> Trainer:
        self._say(f"trial with ρ = {rho:g}" + (f", fold {fold}" if len(self.folds) > 1 else ""))
        config = self._trial_config(rho, self._trial_folder(rho, fold))
        return fit_trial(self.set_up(config, self.folds[fold]), self.folds[fold])

    def _trial_folder(self, rho: float, fold: int) -> Path:
        return self.config.output / f"rho-{rho:g}-fold-{fold}"

    def _trial_config(self, rho: float, output: Path) -> TrainConfig:
        return replace(self.config.with_rho(rho), output=output, quiet=True, stress_batches=0)

    def _conclude(self, trials: dict[float, Errors], reference: float) -> Tuning:
        """Choose, and make final/."""
        launch, settings, trials = join_launch(), self.settings, dict(sorted(trials.items()))
        names = launch.on_main(lambda: read_run(self._trial_folder(next(iter(trials)), 0))["identity"]["task names"])
        chosen = launch.on_main(lambda: choose(trials, settings.allowance, names if settings.per_task else ()))
        titles = {"clean": "clean", "shifted": self.shifted_title, "worst_case": f"worst case at {reference:g}"}
        if self.folds[0].shifted is self.folds[0].clean:
            del titles["clean"]
        launch.on_main(lambda: print_trials(trials, chosen, titles, names))
        if chosen == max(trials) and len(trials) > 1:
            self._say("the largest radius won, so a larger one may be better still")

        final = replace(self.config.with_rho(chosen), output=self.config.output / "final")
        launch.on_main(lambda: _make_way(final.output, chosen))
        if self.folds[0] is self.whole and not isinstance(chosen, tuple):
            launch.on_main(lambda: _link(final.output, self._trial_folder(chosen, 0)))
        else:
            with released(), self.around_final(final):
                trainer, train, validation = self.set_up(final, self.whole)
                trainer.fit(train, validation)
        launch.on_main(lambda: self._save(trials, chosen, reference))  # only now, so that it always tells of final/
        return Tuning(tuple(trials), chosen, final.output, trials, reference)

    def _save(self, trials: dict[float, Errors], chosen: Rho, reference: float) -> None:
        save_settings(self.config)
        record = {
            "format_version": FORMAT_VERSION,
            "rho": chosen,
            "allowance": self.settings.allowance,
            "worst_case_at": reference,
            "trials": [{"rho": rho, **errors.to_json()} for rho, errors in trials.items()],
        }
        with replacing(self.config.output / "tuning.json") as scratch:
            scratch.write_text(json.dumps(record, indent=1))

    def _say(self, message: str) -> None:
        if join_launch().is_main:
            say(message)


def _make_way(final: Path, chosen: Rho) -> None:
    """An earlier search's model with another radius is moved aside, and comes back if that radius is chosen again."""

    def kept(rho: Any) -> Path:
        radii = rho if isinstance(rho, list | tuple) else [rho]
        name = "-".join(f"{radius:g}" for radius in radii)
        return final.with_name(f"final-rho-{name if len(name) < 100 else zlib.crc32(name.encode())}")

    if final.is_symlink():
        final.unlink()
    earlier = kept(read_run(final)["identity"]["settings"]["rho"]) if RunFolder(final).has_record() else None
    if earlier is not None and earlier != kept(chosen):
        if earlier.exists():
            raise InputError(f"{final} and {earlier} both hold a model for the same ρ; move one away")
        final.rename(earlier)
        say(f"the earlier choice is now in {earlier}")
    if not final.exists() and kept(chosen).exists():
        kept(chosen).rename(final)


def _link(final: Path, trial: Path) -> None:
    if final.exists():
        raise InputError(f"{final} holds something that this search did not make; move it away")
    final.symlink_to(trial.name, target_is_directory=True)
    say(f"the model is in {final}, which links to its trial")


def _sweep(config: TrainConfig, n_trials: int) -> dict[str, Any]:
    """JSON is YAML, which `wandb sweep` reads. The agent passes the list to the program with no shell."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_module = spec is not None or Path(sys.argv[0]).name == "mtrobust"
    module = spec.name.removesuffix(".__main__") if spec is not None else "mtrobust"
    arguments = [argument for argument in sys.argv[1:] if argument != "--sweep"]
    return {
        # An agent's runs go to the sweep's project, whatever their own settings say.
        "project": project_named(config.wandb_project),
        **({"entity": config.wandb_entity} if config.wandb_entity else {}),
        "method": "grid",
        "metric": {"name": SWEEP_METRIC, "goal": "minimize"},
        "parameters": {"trial": {"values": list(range(n_trials))}},
        "program": module if is_module else sys.argv[0],
        "command": ["${interpreter}", *["-m"] * is_module, "${program}", *arguments, "${args}"],
    }
