"""λ, the price of transport, and the feedback that makes the adversary spend exactly its budget."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.core.stateful import FullPrecision, Stateful
from mtrobust.errors import InputError
from mtrobust.robust.proposals.base import Proposal

__all__ = ["Multiplier", "Spending", "solve"]

_GAIN = 0.2  # the share of a Newton step that one batch's noisy reading gets
_MAX_RISE = 0.5  # of log stiffness in one step
_ELASTICITY_RATE = 0.3
_START_ROUNDS = 24
_START_TOLERANCE = 0.01


class Spending(NamedTuple):
    """What each task's adversary did with one batch. NaN for a task that has no label in it."""

    budget_used: Tensor
    elasticity: Tensor  # −d log(budget used) / d log(stiffness)
    floor: Tensor  # the share of the budget that each row's cheapest sample costs, where λ cannot narrow the samples
    n_rows: Tensor


class Multiplier(FullPrecision, Stateful):
    """Holds λ ≥ 0 for each task, and steers it through the stiffness pλ + ε/ω^p.

    The cost falls like a power of the stiffness, whatever the loss's units, so no learning rate is needed.
    """

    lam: Tensor
    power: Tensor
    elasticity: Tensor  # a running mean; 0 until the task has been started

    def __init__(self, powers: list[float], fixed: float | None) -> None:
        super().__init__()
        self.fixed = fixed
        self.register_buffer("lam", torch.full((len(powers),), fixed or 0.0, dtype=torch.float32))
        self.register_buffer("power", torch.tensor(powers, dtype=torch.float32), persistent=False)
        self.register_buffer("elasticity", torch.zeros_like(self.lam))
        self._all_started = False
        self.register_load_state_dict_post_hook(Multiplier._after_load)

    def reset(self) -> None:
        self.lam.fill_(self.fixed or 0.0)
        self.elasticity.zero_()
        self._all_started = False

    def current(self, dtype: torch.dtype) -> Tensor:
        if self.fixed is None:
            return self.lam.to(dtype, copy=True)
        return torch.full_like(self.lam, self.fixed, dtype=dtype)

    def unstarted(self) -> Tensor | None:
        """Which tasks have no λ yet, or None. Once all have one, this no longer waits for the device."""
        self._all_started = self._all_started or self.fixed is not None or bool(self.elasticity.all())
        return None if self._all_started else self.elasticity == 0

    def update(self, lam: Tensor, spending: Spending, least: Tensor | float, counts: Tensor | bool) -> None:
        """Move on from the `lam` that a batch was scored with. A task with no finite reading keeps its state."""
        if self.fixed is not None:
            return
        elasticity = torch.where(self.elasticity > 0, self.elasticity, spending.elasticity)
        # Linear in the reading, and scaled by earlier batches only, so that the mean reading settles at 1.
        step = (_GAIN * (spending.budget_used - 1) / elasticity).clamp(max=_MAX_RISE)
        moved = (lam + (lam + least / self.power) * step.expm1()).clamp(min=0)
        elasticity = elasticity + _ELASTICITY_RATE * (spending.elasticity - elasticity)
        usable = (moved + elasticity + spending.budget_used).isfinite() & counts
        usable &= spending.floor < 1  # else no λ meets the budget, and raising it would never end
        self.lam.copy_(torch.where(usable, moved, self.lam))
        self.elasticity.copy_(torch.where(usable, elasticity, self.elasticity))

    def _after_load(self, _: object) -> None:
        self._all_started = False
        if self.fixed is not None:
            self.lam.fill_(self.fixed)


def solve(
    lam: Tensor, guess: Tensor, wanted: Tensor, proposal: Proposal, spend: Callable[[Tensor], Spending]
) -> Tensor:
    """λ for one batch, where `wanted`, from a `guess` of the stiffness: Newton's method inside a bracket."""
    power, least = proposal.power, proposal.least_stiffness
    wanted = wanted & guess.isfinite()
    stiffness = guess.clamp(min=least)
    low, high = torch.zeros_like(stiffness), torch.full_like(stiffness, torch.inf)
    for attempt in range(_START_ROUNDS):
        if not wanted.any():
            break
        lam = torch.where(wanted, ((stiffness - least) / power).clamp(min=0), lam)
        used, elasticity, floor, n_rows = spend(lam)
        if (wanted & (floor >= 1 + 2 / n_rows.sqrt())).any():  # beyond what a few unlucky rows explain
            raise InputError(
                f"the sampler cannot meet rho = {proposal.rho:g}: even each row's cheapest sample costs "
                f"{floor[wanted].max():.3g} times the budget on average. Raise rho or n_samples, or narrow the sampler"
            )
        low, high = torch.where(used > 1, stiffness, low), torch.where(used > 1, high, stiffness)
        # The cost may jump past the budget, as when one more label changes; a tight bracket is then the answer.
        settled = ((used - 1).abs() < _START_TOLERANCE) | (
            (high < low * (1 + _START_TOLERANCE / elasticity)) & (used < 1)
        )
        wanted = wanted & used.isfinite() & (floor < 1) & ~settled & ((used > 1) | (stiffness > least))
        # The cost is near (stiffness − curvature)^−2, so its inverse root is near linear.
        step = 2 * (used.sqrt() - 1) / elasticity
        # If that has not been enough, the elasticity is off: stride out until there is a bracket, then halve it.
        is_open = (low == 0) | high.isinf()
        newton = stiffness * (1 + torch.where(is_open, 1.6**attempt * step, step)).clamp(0.25, 4)
        trusted = (low < newton) & (newton < high) & (is_open | (attempt % 3 < 2))
        stiffness = torch.where(trusted, newton, (low * high).sqrt()).clamp(min=least)
    return lam
