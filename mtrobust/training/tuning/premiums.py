"""How a model's premium grows with ρ, and from that the radii worth trying. Nothing is trained."""

import math
from collections.abc import Callable, Mapping
from statistics import geometric_mean

import numpy as np

from mtrobust.console import print_table
from mtrobust.errors import InputError

__all__ = ["Premiums", "print_premiums", "scan_premiums", "suggested_radii"]

Premiums = dict[float, dict[str, float]]  # by radius and task, as shares of the plain loss

# Training takes back most of a plain model's premium, so one of 20% costs little clean error and one of 200% much.
_AIMS = (0.2, 0.6, 2.0)
_FIRST_PLACE, _FARTHEST_PLACE = -2, 16  # on the grid, where −2 is 0.1 and 16 is 1e8


def scan_premiums(shares_at: Callable[[float], dict[str, float]]) -> Premiums:
    """At ..., 0.03, 0.1, 0.3, 1, ..., down and up until the mean premium spans the aims or has levelled off."""
    found = {_FIRST_PLACE: shares_at(_radius(_FIRST_PLACE))}
    low = high = _FIRST_PLACE
    while _mean(found[low]) > _AIMS[0] and low > -_FARTHEST_PLACE:
        low -= 1
        found[low] = shares_at(_radius(low))
    while _mean(found[high]) < _AIMS[-1] and high < _FARTHEST_PLACE:
        high += 1
        found[high] = shares_at(_radius(high))
        if _AIMS[0] / 10 < _mean(found[high]) < 1.1 * _mean(found[high - 1]):
            break
    return {_radius(place): found[place] for place in sorted(found)}


def suggested_radii(premiums: Premiums) -> tuple[float, ...]:
    """To one digit. Where the premium levels off below the aims, as with an untrained head, they shrink to fit."""
    shares = np.maximum.accumulate([_mean(by_task) for by_task in premiums.values()])
    if not shares[-1] > 1e-6:
        raise InputError("no shift changes this model's loss, as with a head that starts at 0; give radii to try")
    aims = np.array(_AIMS) * min(shares[-1] / _AIMS[-1], 1)
    radii = np.exp(np.interp(np.log(aims), np.log(shares.clip(1e-12)), np.log(list(premiums))))
    return tuple(dict.fromkeys(float(f"{radius:.1g}") for radius in radii))


def print_premiums(premiums: Premiums) -> None:
    names = list(next(iter(premiums.values())))
    rows = ([rho, *(f"{shares[name]:+,.1%}" for name in names)] for rho, shares in premiums.items())
    print_table("The premium, over the plain loss", ["ρ", *names], rows)


def _radius(place: int) -> float:
    return float(f"{3 if place % 2 else 1}e{place // 2}")


def _mean(shares: Mapping[str, float]) -> float:
    """Over the tasks, so that one which a shift barely touches does not hide the others."""
    if not all(map(math.isfinite, shares.values())):
        return math.inf
    return geometric_mean(1 + max(share, 0) for share in shares.values()) - 1
