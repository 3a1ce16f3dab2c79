"""λ, the price of transport, and the feedback that makes the adversary spend exactly its budget."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.core.stateful import FullPrecision, Stateful
from mtrobust.errors import InputError
from mtrobust.robust.attack import Totals
from mtrobust.robust.threat import Threat

__all__ = ["Multiplier"]

_GAIN = 0.5  # the share of a Newton step that an exact reading would get
_CAUTION = 6.0  # a reading with the relative error e gets 1 + 6e times less
_MAX_RISE = 0.5  # of log stiffness in one step
_ELASTICITY_RATE = 0.3
_LEAST_PRICE = 1e-6  # of the budget, over the loss, where ε follows λ and so neither may reach 0
_CAUTIOUS_ELASTICITY = 4.0  # twice that of a linear loss
_START_ROUNDS = 24


class _Spending(NamedTuple):
    """What each task's adversary did with one batch. NaN for a task that has no label in it."""

    budget_used: Tensor
    elasticity: Tensor  # −d log(budget used) / d log(stiffness)
    error: Tensor  # of `budget_used`, relative. It is near 1 where one row spends it all.
    cheapest: Tensor  # the share of the budget that no λ would save
    offset: Tensor  # the stiffness is p(λ + offset)
    least_lam: Tensor


class Multiplier(FullPrecision, Stateful):
    """Holds λ ≥ 0 for each task, and steers it through the stiffness pλ + ε/ω^p.

    The cost falls like a power of the stiffness, whatever the loss's units, so no learning rate is needed.
    """

    lam: Tensor
    elasticity: Tensor  # a running mean, raised by the readings' noise; 0 until the task has been started
    power: Tensor
    rho: Tensor
    is_priced: Tensor
    start_tolerance = 0.01  # of the budget, when the first λ is solved for

    def __init__(self, threats: Sequence[Threat], fixed: float | None) -> None:
        super().__init__()
        self.fixed, self.epsilon_follows = fixed, threats[0].epsilon is None
        self.register_buffer("lam", torch.zeros(len(threats), dtype=torch.float32))
        self.register_buffer("elasticity", torch.zeros_like(self.lam))
        self.register_buffer("power", self.lam.new_tensor([threat.power for threat in threats]), persistent=False)
        self.register_buffer("rho", self.lam.new_tensor([threat.rho for threat in threats]), persistent=False)
        self.register_buffer("is_priced", torch.tensor([threat.is_priced for threat in threats]), persistent=False)
        self.register_load_state_dict_post_hook(Multiplier._after_load)
        self.reset()

    def reset(self) -> None:
        self.lam.copy_(self.is_priced * (self.fixed or 0.0))
        self.elasticity.zero_()
        self._all_started = False

    def start_at(self, task: int, lam: float) -> None:
        """Take a task's λ from elsewhere, in place of solving for it on the first batch."""
        if self.fixed is None:
            self.lam[task], self.elasticity[task] = lam, _CAUTIOUS_ELASTICITY

    def current(self, dtype: torch.dtype) -> Tensor:
        return self.lam.to(dtype, copy=True) if self.fixed is None else self.is_priced.to(dtype) * self.fixed

    @property
    def price_of_budget(self) -> Tensor:
        """λρ^p, in the loss's units."""
        return self.lam * self.rho**self.power

    def unstarted(self) -> Tensor | None:
        """Which tasks have no λ yet, or None. Once all have one, this no longer waits for the device."""
        if self._all_started or self.fixed is not None:
            return None
        unstarted = (self.elasticity == 0) & self.is_priced
        self._all_started = not unstarted.any()
        return None if self._all_started else unstarted

    def update(self, lam: Tensor, totals: Totals, counts: Tensor | bool) -> None:
        """Move on from the `lam` that a batch was scored with. A task with no finite reading keeps its state."""
        if self.fixed is not None:
            return
        spending, is_started = self._spending(totals), self.elasticity > 0
        latest = spending.elasticity * (1 + _CAUTION * spending.error)
        elasticity = torch.where(is_started, self.elasticity, latest)
        # Linear in the reading, and scaled by earlier batches only, so that the mean reading settles at 1.
        step = (_GAIN * (spending.budget_used - 1) / elasticity).clamp(max=_MAX_RISE)
        moved = torch.maximum(lam + (lam + spending.offset) * step.expm1(), spending.least_lam)
        elasticity = elasticity + _ELASTICITY_RATE * (latest - elasticity)
        usable = (moved + elasticity + spending.budget_used + totals.robust_loss).isfinite() & self.is_priced & counts
        usable = usable & (spending.cheapest < 1)  # else no λ meets the budget, and raising it would never end
        # A head that starts at zero says nothing yet about the price.
        usable = usable & (is_started | (totals.squared_slope > 0) | (spending.budget_used > 0.5))
        self.lam.copy_(torch.where(usable, moved, self.lam))
        self.elasticity.copy_(torch.where(usable, elasticity, self.elasticity))

    def solve(self, lam: Tensor, wanted: Tensor, unmoved: Totals, spend: Callable[[Tensor], Totals]) -> Tensor:
        """λ for one batch, where `wanted`: Newton's method on λ + offset, inside a bracket.

        `unmoved` is of an attack with no search.
        """
        still = self._spending(unmoved)
        cheapest, offset = still.cheapest, still.offset
        hopeless = wanted & (cheapest >= 1 + 2 / unmoved.n_priced.sqrt())  # beyond what a few unlucky rows explain
        if hopeless.any():
            raise InputError(
                f"the sampler cannot meet rho = {self.rho[hopeless][0]:g}: even each row's cheapest sample costs "
                f"{cheapest[hopeless][0]:.3g} times the budget on average. "
                "Raise rho or n_samples, or narrow the sampler"
            )
        # The first guess is where a linear loss would spend the budget if the cost were 2-2.
        linear = (unmoved.squared_slope / unmoved.n_priced).sqrt() / (self.power * self.rho ** (self.power - 1))
        least = offset + still.least_lam
        level = torch.maximum(offset / 2 + torch.hypot(offset / 2, linear), least)
        wanted = wanted & level.isfinite()
        low, high = torch.zeros_like(level), torch.full_like(level, torch.inf)
        for attempt in range(_START_ROUNDS):
            if not wanted.any():
                break
            lam = torch.where(wanted, (level - offset).clamp(min=0), lam).to(lam.dtype)
            spending = self._spending(spend(lam))
            used, elasticity = spending.budget_used, spending.elasticity
            low, high = torch.where(used > 1, level, low), torch.where(used > 1, high, level)
            # The cost may jump past the budget, as when one more label changes; a tight bracket is then the answer.
            is_tight = (high < low * (1 + self.start_tolerance / elasticity)) & (used < 1)
            is_settled = ((used - 1).abs() < self.start_tolerance) | is_tight
            wanted = wanted & used.isfinite() & (cheapest < 1) & ~is_settled & ((used > 1) | (level > least))
            # The cost is near (stiffness − curvature)^−2, so its inverse root is near linear.
            step = 2 * (used.sqrt() - 1) / elasticity
            # If that has not been enough, the elasticity is off: stride out until there is a bracket, then halve it.
            is_open = (low == 0) | high.isinf()
            newton = level * (1 + torch.where(is_open, 1.6**attempt * step, step)).clamp(0.25, 16)
            trusted = (low < newton) & (newton < high) & (is_open | (attempt % 3 < 2))
            level = torch.maximum(torch.where(trusted, newton, low.sqrt() * high.sqrt()), least)
        return lam

    def _spending(self, totals: Totals) -> _Spending:
        count, zero = totals.n_priced, torch.zeros_like(totals.n_priced)
        offset, least_lam = totals.least_stiffness / count / self.power, zero
        if self.epsilon_follows:
            loss = totals.loss.abs() / count
            offset, least_lam = zero, (_LEAST_PRICE * loss).clamp(min=1e-20) / self.rho**self.power
        return _Spending(
            budget_used=totals.budget_used / count,
            elasticity=torch.where(totals.inertia > 0, totals.budget_used / totals.inertia, 1),
            error=(totals.squared_use.sqrt() / totals.budget_used).nan_to_num(1),
            cheapest=totals.cheapest / count,
            offset=offset,
            least_lam=least_lam,
        )

    def _after_load(self, _: object) -> None:
        self._all_started = False
        if self.fixed is not None:
            self.reset()
        elif self.epsilon_follows:  # a λ of 0, from a run with a given ε, could never grow again
            self.elasticity.masked_fill_(self.lam == 0, 0)
