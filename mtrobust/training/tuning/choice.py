"""From the trials' errors to ρ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Any

from mtrobust.console import print_table
from mtrobust.errors import InputError
from mtrobust.evaluation.metrics import Metrics

__all__ = ["Errors", "Rho", "choose", "errors_in", "next_radius", "print_trials"]

Rho = float | tuple[float, ...]
ByTask = dict[str, float]


@dataclass(frozen=True)
class Errors:
    """Each task's error rate, RMSE in its unit, or loss. A task with no label in that data is left out."""

    clean: ByTask
    shifted: ByTask
    worst_case: ByTask

    @classmethod
    def mean(cls, folds: Sequence[Errors]) -> Errors:
        def over(parts: list[ByTask]) -> ByTask:
            names = dict.fromkeys(name for part in parts for name in part)
            return {name: fmean(part[name] for part in parts if name in part) for name in names}

        return cls(**{kind: over([vars(fold)[kind] for fold in folds]) for kind in vars(folds[0])})

    def of_task(self, name: str) -> Errors:
        if any(name not in errors for errors in vars(self).values()):
            raise InputError(f"a rho for task {name!r} cannot be chosen: the held-out data has no label for it")
        return Errors(**{kind: {name: errors[name]} for kind, errors in vars(self).items()})

    def means(self) -> dict[str, float]:
        return {kind: fmean(errors.values()) for kind, errors in vars(self).items()}

    def to_json(self) -> dict[str, Any]:
        return {**self.means(), "by_task": vars(self)}


def errors_in(metrics: Metrics) -> ByTask:
    if not metrics:
        raise InputError("the held-out data has no labelled row, so the trials cannot be compared")
    return {name: values["error"] for name, values in metrics.items()}


def choose(trials: Mapping[float, Errors], allowance: float | None, each_of: Sequence[str] = ()) -> Rho:
    """One radius, or one for each of the tasks `each_of`. An `allowance` needs the plain trial."""
    if each_of:
        radii = [_best({rho: errors.of_task(name) for rho, errors in trials.items()}, allowance) for name in each_of]
        return radii[0] if len(set(radii)) == 1 else tuple(radii)
    return _best(trials, allowance)


def _best(trials: Mapping[float, Errors], allowance: float | None) -> float:
    means = {rho: errors.means() for rho, errors in trials.items()}
    finite = [rho for rho in means if all(map(math.isfinite, means[rho].values()))]
    if not finite or (allowance is not None and 0 not in finite):
        raise InputError("the trials' errors are not finite, so no rho can be chosen")
    if allowance is None:
        return min(finite, key=lambda rho: (means[rho]["shifted"], rho))
    allowed = (rho for rho in _within(trials, allowance) if rho in finite)
    return min(allowed, key=lambda rho: (means[rho]["worst_case"], -rho))


def _within(trials: Mapping[float, Errors], allowance: float) -> list[float]:
    clean = {rho: errors.means()["clean"] for rho, errors in trials.items()}
    return [rho for rho in clean if clean[rho] <= clean[0] + allowance * abs(clean[0])]


def next_radius(trials: Mapping[float, Errors], allowance: float, suggested: Sequence[float]) -> float:
    """Closing in on the largest radius within the allowance, from the middle of the `suggested` ones."""
    low = max(_within(trials, allowance), default=0.0)
    high = min((rho for rho in trials if rho > low), default=None)
    if high is None and not low:
        return suggested[len(suggested) // 2]
    if high is None:
        radius = min((rho for rho in suggested if rho > low), default=3 * low)
    elif not low:
        radius = max((rho for rho in suggested if rho < high), default=high / 3)
    else:
        radius = geometric_mean([low, high])
    return float(f"{radius:.2g}")


def print_trials(trials: Mapping[float, Errors], chosen: Rho, titles: Mapping[str, str], names: Sequence[str]) -> None:
    """`titles` names the kinds of error to show."""

    def note(rho: float) -> str:
        if not isinstance(chosen, tuple):
            return "chosen" if rho == chosen else ""
        tasks = [name for name, own in zip(names, chosen, strict=True) if own == rho]
        return f"chosen for {', '.join(tasks)}" if tasks else ""

    rows = ([rho, *map(errors.means().get, titles), note(rho)] for rho, errors in trials.items())
    print_table("Mean error over tasks (RMSE in each task's unit, or error rate)", ["ρ", *titles.values(), ""], rows)
