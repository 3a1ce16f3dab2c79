"""How much the training adversary misses, by a much stronger search of the same rows."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import concatenate
from mtrobust.core.grid import Grid
from mtrobust.robust.attack import Effort
from mtrobust.robust.estimator import Estimate, Estimator

__all__ = ["Audit", "Candidates", "audit", "find_candidates"]

_LEAST_STEPS = 10
_SPREAD = 1.15
_TRIED_PRICES = 97  # from λ/64 to 64λ


class Candidates(NamedTuple):
    """Where each search left each pair. Search 0 is training's own."""

    rises: Tensor  # [pairs, searches, tasks]
    values: Tensor  # [pairs, searches]: the rise of what the adversary is after
    costs: Tensor  # [pairs, searches], as shares of the budget; 0 in a ball
    labelled: Tensor  # [pairs, tasks]
    priced: Tensor  # [pairs, tasks]: the tasks whose budget the pair spends


class Audit(NamedTuple):
    """One value a task. NaN with no label."""

    premium: Tensor
    quality: Tensor  # the rise that training's search finds, over the most that the same spending was seen to buy


def find_candidates(estimator: Estimator, lam: Tensor) -> Candidates:
    effort = estimator.effort._replace(exact_gradient=False)
    stronger = effort._replace(search_steps=max(2 * effort.search_steps, _LEAST_STEPS))

    def searched(own_effort: Effort, price: Tensor, seed: int) -> Estimate:
        return replace(estimator, effort=own_effort, seed=estimator.seed + seed).at(price)

    estimates = [searched(effort, lam, 0)]
    if any(adversary.threat.is_priced for adversary in estimator.adversaries):
        estimates.append(searched(stronger, lam, 1))
        # A stronger search spends the budget at another λ, and the cost falls about as its square.
        spending = lam * estimates[1].readings.budget_used.nan_to_num(1).sqrt().clamp(1 / 4, 4)
        estimates += [searched(stronger, spending / _SPREAD, 2), searched(stronger, spending * _SPREAD, 3)]
    else:
        estimates.append(searched(stronger._replace(n_starts=3 * effort.n_starts), lam, 1))
    weights, parts = estimator.shared_weights(), []
    for index, adversary in enumerate(estimator.adversaries):
        attacks = [estimate.attacks[index] for estimate in estimates]
        rises, labelled = torch.stack([attack.rises for attack in attacks], dim=1), attacks[0].points.labelled
        costs = torch.stack([attack.cost for attack in attacks], dim=1) * adversary.threat.is_priced
        values = (rises if weights is None else rises * weights).sum(2)
        parts.append(Candidates(rises, values, costs, labelled, adversary.priced(labelled)))
    return concatenate(parts)


def audit(batches: list[Candidates], price: Tensor, grid: Grid) -> Audit:
    """Minimise the dual over prices of the budget around `price`, λρ^p, with each pair free to take any candidate."""
    found = concatenate(batches)
    factors = torch.logspace(-6, 6, _TRIED_PRICES, base=2, dtype=price.dtype, device=price.device)
    pair_price = torch.where(found.priced, price, 0).amax(1, keepdim=True)

    def totals(values: Tensor, costs: Tensor, rises: Tensor) -> Tensor:
        by_pair = torch.where(found.priced, torch.stack([torch.ones_like(values), values, costs])[..., None], 0)
        return torch.cat([by_pair.sum(1), torch.where(found.labelled, rises, 0).sum(0)[None]])

    def best_at(factor: Tensor) -> Tensor:
        gain, best = (found.values - factor * pair_price * found.costs).nan_to_num(-torch.inf).max(1)
        pairs, moves = torch.arange(len(best), device=best.device), gain > 0  # staying is a candidate too
        value, cost, rises = found.values[pairs, best], found.costs[pairs, best], found.rises[pairs, best]
        return totals(torch.where(moves, value, 0), torch.where(moves, cost, 0), torch.where(moves[:, None], rises, 0))

    count, own_value, own_cost, _ = grid.sum(totals(found.values[:, 0], found.costs[:, 0], found.rises[:, 0]))
    _, values, costs, rises = grid.sum(torch.stack([best_at(factor) for factor in factors], dim=1))
    prices, n_labelled = factors[:, None] * price, grid.sum(found.labelled.sum(0))

    unspent = prices * (1 - costs / count)
    best = (values / count + unspent).nan_to_num(torch.inf).argmin(0, keepdim=True)
    premium = (rises / n_labelled + unspent).gather(0, best)[0]
    attainable = (values + prices * (own_cost - costs)).amin(0)
    quality = torch.where(attainable > 0, own_value / attainable, 1).clamp(0, 1)
    return Audit(premium, torch.where(n_labelled > 0, quality, torch.nan))
