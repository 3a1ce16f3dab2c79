"""Choosing ρ for a table: its folds, and how each trial is set up. It sees no test row."""

from dataclasses import dataclass, replace

import numpy as np

from mtrobust.errors import InputError
from mtrobust.settings import recording
from mtrobust.shift.fitting import fit_cost
from mtrobust.tables.chunk import fold as fold_case
from mtrobust.tables.groups import read_groups
from mtrobust.tables.jobs import TableConfig, TableJob, TuneJob
from mtrobust.tables.table import Table
from mtrobust.tables.training import Tables, read_tables, table_trainer
from mtrobust.training.launch import join_launch
from mtrobust.training.tuning.search import MOST_FOLDS, Search, Tuning
from mtrobust.training.tuning.trials import Fold, Ready

__all__ = ["tune_radius"]

_CLEAN_SHARE = 0.1


def tune_radius(job: TableJob, search: TuneJob, config: TableConfig) -> Tuning:
    has_goal = search.group is not None or job.eval_data or search.allowance is not None or search.quick
    if not has_goal or (search.group is not None and job.eval_data):
        raise InputError("tune needs either --group or --eval-data, or else an --allowance. Keep test data out of them")
    roles = [*job.regression, *job.classification, *job.ignore, *job.categorical, *job.numeric]
    if search.group is not None and fold_case(search.group) not in ("file", *map(fold_case, roles)):
        job = replace(job, ignore=(*job.ignore, search.group))  # a left-out group's value would be one never seen
    launch = join_launch()
    earlier = launch.on_main(lambda: min(config.output.glob("rho-*/run.json"), default=config.output / "run.json"))
    train, validation, deployment = read_tables(job, config, earlier.parent)
    if not train.encoder.can_shift:
        raise InputError(
            "no input is a measurement that can shift, so there is no ρ to tune; --numeric makes a column one"
        )
    runs, folds = _Runs(job, deployment), _folds(train, validation, job, search.group, config.seed)
    whole = Fold(train, validation)
    if deployment is not None:
        launch.on_main(lambda: runs.require_drift(whole, [] if search.quick else folds))
    return Search(
        runs.set_up,
        config,
        search,
        folds,
        whole,
        shifted_title="left-out group" if search.group else "validation",
        around_final=lambda final: recording(tables=job, training=final),  # which `train` can repeat
    ).run()


@dataclass(frozen=True)
class _Runs:
    job: TableJob
    deployment: Table | None

    def set_up(self, config: TableConfig, fold: Fold) -> Ready:
        tables = Tables(fold.train, fold.validation, self._deployment_of(fold))
        if fold.shifted is not None and fold.train.encoder.is_standard_only:  # as trials of formats 1 to 4 were run
            config, tables = replace(config, export="last"), tables._replace(validation=fold.shifted)
        return table_trainer(self.job, config, tables)

    def require_drift(self, whole: Fold, folds: list[Fold]) -> None:
        def is_still(fold: Fold) -> bool:
            return fit_cost(fold.train, self._deployment_of(fold), all_drift=self.job.all_drift).is_still

        if is_still(whole):
            raise InputError("the deployment inputs show no drift, so there is no ρ to tune for it; leave them out")
        if folds and all(map(is_still, folds)):
            raise InputError("no left-out data shows drift, so all trials would be alike; use train --deployment-data")

    def _deployment_of(self, fold: Fold) -> Table | None:
        """A trial must guard against the drift that it is judged on."""
        return self.deployment if self.deployment is None or fold.shifted is fold.clean else fold.shifted


def _folds(table: Table, validation: Table | None, job: TableJob, group: str | None, seed: int) -> list[Fold]:
    """A left-out group must not choose the step, as the final run has none."""
    is_clean = np.random.RandomState(seed).permutation(len(table)) < max(1, _CLEAN_SHARE * len(table))
    if group is None:
        clean = table.select(is_clean)
        judged = clean if validation is None else validation
        return [Fold(table.select(~is_clean), judged, clean, judged)]
    codes, names = read_groups(job.data, group, (*job.regression, *job.classification), table.reading, job.letter_case)
    if not 2 <= len(names) <= MOST_FOLDS:
        raise InputError(f"leaving one group out needs 2 to {MOST_FOLDS} groups, and {group!r} gives {len(names)}")
    folds = []
    for is_out in (codes == index for index in range(len(names))):
        clean = table.select(~is_out & is_clean)
        folds.append(Fold(table.select(~is_out & ~is_clean), clean, clean, table.select(is_out)))
    return folds
