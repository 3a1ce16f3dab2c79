"""Validation, the audit and the final stress test, through the engine. All ranks must make the same calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from mtrobust.core.batch import Batch
from mtrobust.core.criteria import TaskCriterion
from mtrobust.core.modes import call_model, evaluating
from mtrobust.data.opening import Sources
from mtrobust.data.source import Loading
from mtrobust.evaluation.assessment import Assessor, left_out_note
from mtrobust.evaluation.audit import Audit, audit, find_candidates
from mtrobust.evaluation.metrics import Measured, without_broken_rows
from mtrobust.robust.loss import RobustLoss
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import Engine
from mtrobust.training.journal import Journal
from mtrobust.training.selection import audit_row, balanced_row, premium_shares, validation_row

__all__ = ["Validator"]

_WEAK_SEARCH = 0.5
_ROUGH_BUDGET = 0.3  # the robust loss is flat near the best λ, so this changes a premium by about 1%


@dataclass(frozen=True)
class Validator:
    engine: Engine
    robust: RobustLoss
    criterion: TaskCriterion
    loading: Loading
    config: TrainConfig
    journal: Journal
    _told_weak: set[str] = field(default_factory=set)  # tasks, each once in a job

    @property
    def audits(self) -> bool:
        return self.config.audit_batches > 0 and not self.robust.is_plain

    def measure(self, sources: Sources, most_batches: int | None = None) -> Measured:
        with self._assessor(sources, most_batches) as assessor:
            measured = assessor.measure()
        if measured.n_left_out:
            self.journal.warn(left_out_note(measured.n_left_out))
        return measured

    def row(self, sources: Sources, step: int, is_last: bool) -> dict[str, float]:
        measured = self.measure(sources, self.config.eval_batches)
        row = validation_row(measured.overall, dict(zip(sources, measured.by_group, strict=False)))
        name = self.config.best_metric
        is_due = step % (self.config.audit_every or 1) < self.config.validation_interval
        if self.audits and (is_due or is_last or "robust_loss" in name.partition("/")[0]):
            found = self._audit(sources, has_broken_rows=measured.n_left_out > 0)
            self._tell_if_weak(found, step)
            row |= audit_row(self.criterion.names, measured.overall, found)
        return row | balanced_row(row, self.criterion.tasks, name)

    def stress_test(self, sources: Sources, radii: Sequence[float], n_batches: int) -> dict[str, Any]:
        with self._assessor(sources, self.config.eval_batches) as assessor:
            return assessor.report(self.robust.site, self.robust.costs, radii, n_batches)

    def premiums(self, sources: Sources, robust: RobustLoss, n_batches: int) -> dict[str, float]:
        """Those of `robust`, which has no λ yet and so finds each batch's own."""
        grid, found = self.loading.grid, []
        robust.multiplier.start_tolerance = _ROUGH_BUDGET
        with self._assessor(sources, None) as assessor, self.engine.autocast():
            for batch, first_row in self._attackable(assessor, n_batches, has_broken_rows=True):
                plan = robust.plan(assessor.model, batch, grid, batch.labelled)
                found.append(robust.estimate(assessor.model, batch, grid, first_row, plan).readings)
        return premium_shares(self.criterion.tasks, found)

    def _tell_if_weak(self, found: Audit, step: int) -> None:
        qualities = zip(self.criterion.names, found.quality.tolist(), strict=True)
        if weak := {name: share for name, share in qualities if share < _WEAK_SEARCH and name not in self._told_weak}:
            self._told_weak.update(weak)
            shares = ", ".join(f"{share:.0%} for {name!r}" for name, share in weak.items())
            found_share = f"the search finds {shares} of what a stronger one does"
            self.journal.say(f"at step {step} {found_share}; a run with more search_steps would be more robust")

    def _audit(self, sources: Sources, has_broken_rows: bool) -> Audit:
        robust, grid, found = self.robust, self.loading.grid, []
        with self._assessor(sources, None) as assessor, self.engine.autocast():
            for batch, first_row in self._attackable(assessor, self.config.audit_batches, has_broken_rows):
                plan = robust.plan(assessor.model, batch, grid, batch.labelled)
                with robust.estimator_for(assessor.model, batch, grid, first_row, plan) as estimator:
                    found.append(find_candidates(estimator, robust.lam))
        return audit(found, robust.multiplier.price_of_budget, grid)

    def _attackable(self, assessor: Assessor, n_batches: int, has_broken_rows: bool) -> Iterator[tuple[Batch, int]]:
        """Each batch, with the place of its first row in the global one."""
        for on_host, share in assessor.sampled_batches(n_batches):
            batch = on_host.to(self.loading.device)
            if has_broken_rows:
                with torch.no_grad(), evaluating(assessor.model):
                    losses = self.criterion.losses(call_model(assessor.model, batch.x), batch, batch.y)
                batch = without_broken_rows(batch, losses)
            yield self.robust.weighted(batch, self.loading.grid), share.own.start

    @contextmanager
    def _assessor(self, sources: Sources, most_batches: int | None) -> Iterator[Assessor]:
        engine = self.engine
        with engine.scorer() as scorer:
            yield Assessor(
                scorer, self.criterion, sources, self.loading, engine.accumulation, most_batches, engine.autocast
            )
