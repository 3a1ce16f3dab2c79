"""The robust loss as a PyTorch module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, map_tensors
from mtrobust.core.criteria import Criterion, JointCriterion, TaskCriterion, widen
from mtrobust.core.grid import Grid, Share
from mtrobust.core.modes import Model, call_model
from mtrobust.core.stateful import FullPrecision, Stateful
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError, require_choice, require_count, require_number
from mtrobust.robust.adversary import Adversaries, make_adversaries
from mtrobust.robust.costs import Cost
from mtrobust.robust.estimate import Estimate, Readings
from mtrobust.robust.estimator import Estimator, Outcome
from mtrobust.robust.multiplier import Multiplier, Spending, solve
from mtrobust.robust.noise import Noise
from mtrobust.robust.objectives import SharedObjective
from mtrobust.robust.passes import Passes
from mtrobust.robust.proposals.still import StillProposal
from mtrobust.robust.scoring import automatic_chunk_size, for_scoring, unwrapped, working_dtype
from mtrobust.robust.site import Site
from mtrobust.robust.threats import make_threats

__all__ = ["RobustLoss"]


class RobustLoss(FullPrecision, Stateful):
    """Each task's Sinkhorn-regularised Wasserstein-robust loss: the minimum over λ ≥ 0 of

        R = λ ρ^p + ε · mean over rows ξ of log E_{ζ ~ ν_ξ} exp((L(ζ) − λ c(ξ, ζ)) / ε)

    Like BatchNorm, it adapts in training mode (λ moves and the noise changes with each call) and not in eval mode.

    Args:
        criterion: Maps `model(x)` and `y` to losses [rows, n_tasks]; or a list of `Task`s.
        n_tasks: Needed with a criterion function.
        rho: The radius, in the units of x, or one for each task. 0 is plain training, at plain cost.
        cost: A spec or a `Cost`, or one for each task.
        n_samples: For each row and task.
        epsilon: The temperature ε, in the units of the loss. None gives 0.1 ρ / d, for d coordinates that move.
        noise_scale: The spread ω of the reference law ν. None gives ρ / d^(1/p), which keeps ν inside the ball.
        lam: Holds λ fixed. None steers it so that the adversary spends its whole budget.
        gradient: "resampled" back-propagates through one sample a row, drawn by weight: unbiased, and its memory
            does not grow with `n_samples`. "exact" uses them all.
        seed: Seeds the samples. The global random generator is never used.
        sampler: Replaces the cost's reference law: a `Sampler`, a function like its `sample`, or a
            `torch.distributions` object for ζ − ξ.
        adversary: "shared" has one perturbation attack the sum of the tasks, weighted as in the last backward pass.
        perturb: Where ζ enters: a submodule's output, or an entry of a dict x, by name. None is x itself.
        fixed: True for features that never move: a mask over a row, or a function from x to a mask for each row.
        bounds: The (low, high) that the model's inputs stay within.
        chunk_size: The most points in one scoring call. It changes only speed and memory.
        compile: Fuses the search, the noise, the model and the log-sum-exp with `torch.compile`.

    >>> model, x, y = torch.nn.Linear(5, 2), torch.randn(64, 5), torch.randn(64, 2)
    >>> robust = RobustLoss(lambda output, y: (output - y) ** 2, n_tasks=2, rho=0.1)
    >>> losses = robust(model, x, y)
    >>> (losses > robust.readings.loss).tolist()
    [True, True]
    >>> losses.sum().backward()
    """

    step: Tensor
    task_weights: Tensor  # what the shared adversary attacks

    def __init__(
        self,
        criterion: Callable[[Any, Any], Tensor] | Sequence[Task],
        n_tasks: int | None = None,
        rho: float | Sequence[float] = 0.1,
        cost: str | Cost | Sequence[str | Cost] = "t-NC-2-2",
        *,
        n_samples: int = 8,
        epsilon: float | None = None,
        noise_scale: float | None = None,
        lam: float | None = None,
        gradient: Literal["resampled", "exact"] = "resampled",
        seed: int = 0,
        sampler: Any = None,
        adversary: Literal["per-task", "shared"] = "per-task",
        perturb: str | None = None,
        fixed: Any = None,
        bounds: tuple[Any, Any] | None = None,
        chunk_size: int | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        require_number("lam", lam, allow_zero=True)
        require_count("n_samples", n_samples)
        require_count("seed", seed, minimum=0)
        require_count("chunk_size", chunk_size)
        require_choice("gradient", gradient, ("resampled", "exact"))
        require_choice("adversary", adversary, ("per-task", "shared"))
        self.criterion: Criterion = (
            JointCriterion(criterion, n_tasks) if callable(criterion) else TaskCriterion(criterion, n_tasks)
        )
        self.site, self.is_shared = Site(perturb, fixed, bounds), adversary == "shared"
        self.threats = make_threats(self.criterion, rho, cost, sampler, epsilon, noise_scale, self.site, self.is_shared)
        self.is_plain = not any(threat.rho for threat in self.threats)
        self.n_samples, self.gradient, self.seed, self.chunk_size = n_samples, gradient, seed, chunk_size
        self.is_compiled = compile
        self.multiplier = Multiplier([threat.cost.power for threat in self.threats], lam)
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.register_buffer("task_weights", torch.ones(self.criterion.n_tasks, dtype=torch.float32))
        self.readings: Readings | None = None
        self._built: tuple[object, list[Adversaries]] = (None, [])

    @property
    def lam(self) -> Tensor:
        """Each task's λ for the next call."""
        return self.multiplier.lam

    def reset(self) -> None:
        self.multiplier.reset()
        self.step.zero_()
        self.task_weights.fill_(1)
        self.readings = None

    def forward(self, model: Model, x: Any, y: Any = None) -> Tensor:
        """The robust losses [n_tasks], each averaged over its labelled rows. `readings` has the details."""
        batch = self.criterion.read(x, y)
        if self.is_plain:
            count = batch.labelled.sum(0)
            losses = self.plain_total(model, batch) / count.clamp(min=1)
            self.readings = self.plain_readings(losses.detach(), count)
            return losses
        widened = replace(batch, x=map_tensors(widen, batch.x))
        estimate = self.estimate(unwrapped(model), widened, Grid(), Grid().share(len(batch)))
        self.readings = estimate.readings
        if self.training:
            self.advance(estimate)
        if not torch.is_grad_enabled():
            return estimate.readings.robust_loss
        surrogate = estimate.surrogate(model, batch, slice(None))
        losses = estimate.readings.robust_loss + (surrogate - surrogate.detach())
        if self.is_shared and self.training and losses.requires_grad:
            losses.register_hook(self.remember_weights)
        return losses

    def estimate(self, model: Model, batch: Batch, grid: Grid, share: Share) -> Estimate:
        """Score this rank's `share` of a global batch, changing no state. All ranks of `grid` must call it."""
        device = batch.labelled.device
        if self.step.device != device:
            self.to(device)
        with for_scoring(model, device):
            dtype = working_dtype(model, batch)
            rows = torch.arange(share.group.start, max(share.group.stop, share.own.stop), device=device)
            noise, lam = Noise.at(self.seed, self.step, rows, dtype), self.multiplier.current(dtype)
            outcomes, groups = [], self.adversaries(model, batch)
            for adversaries in groups:
                if isinstance(adversaries.objective, SharedObjective):
                    adversaries = replace(adversaries, objective=self._weighted(adversaries.objective, batch, grid))
                chunk_size = self.chunk_size or automatic_chunk_size(device, adversaries.proposal.n_features)
                passes = Passes(model, adversaries, chunk_size, dtype)
                estimator = Estimator(
                    passes, batch, grid, share, noise, self.n_samples, self.gradient == "exact", self.is_compiled
                )
                outcomes.append(self._solved(estimator, lam))
        return _joined(outcomes, groups, lam)

    def advance(self, estimate: Estimate, counts: Tensor | bool = True) -> None:
        """Move on to the next step's noise, and let λ learn from `estimate` if the step `counts`."""
        self.step.add_(1)
        self.multiplier.update(estimate.readings.lam, estimate.spending, estimate.least_stiffness, counts)

    def remember_weights(self, weights: Tensor) -> None:
        """d total / d losses, for the shared adversary's next attack."""
        shares = weights.detach().clamp(min=0)
        shares = shares / shares.mean()
        self.task_weights.copy_(torch.where(shares.isfinite().all(), shares, self.task_weights))

    def adversaries(self, model: Model, batch: Batch) -> list[Adversaries]:
        """Built again only when the rows change shape."""
        key = [(tensor.shape[1:], tensor.dtype, tensor.device) for tensor in batch.tensors()]
        if key != self._built[0]:
            if self.site.values(batch.x) is None and not all(threat.is_matched for threat in self.threats):
                raise InputError(
                    f"a cost or sampler of your own applies to an input, but {self.site.name!r} is not one"
                )
            shape, shared = self.site.row_shape(model, batch.x), self.task_weights if self.is_shared else None
            with torch.inference_mode(False):
                self._built = key, make_adversaries(self.criterion, self.threats, self.site, shape, batch, shared)
        return self._built[1]

    def plain_total(self, model: Model, batch: Batch) -> Tensor:
        """Each task's unperturbed loss, summed over the labelled rows."""
        losses = self.criterion.all_losses(call_model(model, batch.x), batch.y, len(batch))
        return torch.where(batch.labelled, losses, 0).sum(0)

    def plain_readings(self, losses: Tensor, count: Tensor) -> Readings:
        zero = torch.zeros_like(losses)
        return Readings(losses, losses, zero, zero, (count > 0).to(losses.dtype), count.to(losses.dtype))

    def extra_repr(self) -> str:
        rho, cost = (
            ", ".join(dict.fromkeys(str(getattr(threat, key)) for threat in self.threats)) for key in ("rho", "cost")
        )
        return f"n_tasks={self.criterion.n_tasks}, rho={rho}, cost={cost}, n_samples={self.n_samples}"

    def _weighted(self, objective: SharedObjective, batch: Batch, grid: Grid) -> SharedObjective:
        """Weights that sum to 1 over the labelled tasks, with each task counted as a mean over its own rows."""
        counts = grid.sum(torch.cat([objective.attacked(batch), batch.labelled], dim=1).sum(0))
        weights = self.task_weights * (counts[1:] > 0)
        return replace(
            objective, weights=weights / weights.sum().clamp(min=1e-30) * counts[0] / counts[1:].clamp(min=1)
        )

    def _solved(self, estimator: Estimator, lam: Tensor) -> Outcome:
        """At the running λ, or for an adversary that has none yet, at the λ that spends this batch's budget."""
        tasks = estimator.objective.tasks[: estimator.objective.n_adversaries]
        own = lam if len(tasks) == len(lam) else lam[tasks]
        if isinstance(estimator.proposal, StillProposal):
            return replace(estimator, n_samples=1).at(torch.zeros_like(own))
        if (unstarted := self.multiplier.unstarted()) is not None and unstarted[tasks].any():
            guess = estimator.first_stiffness()
            own = solve(own, guess, unstarted[tasks], estimator.proposal, lambda trial: estimator.at(trial).spending)
        return estimator.at(own)


def _joined(outcomes: list[Outcome], groups: list[Adversaries], lam: Tensor) -> Estimate:
    """Put the groups' results in the order of the tasks."""
    draws = [outcome.draws for outcome in outcomes]
    if len(outcomes) == 1:
        return Estimate(outcomes[0].readings, outcomes[0].spending, groups[0].proposal.least_stiffness, draws, None)
    tasks = [task for group in groups for task in group.objective.tasks]
    order = sorted(range(len(tasks)), key=tasks.__getitem__)
    readings = Readings(*(torch.cat(parts)[order] for parts in zip(*(o.readings for o in outcomes), strict=True)))
    spending = Spending(*(torch.cat(parts)[order] for parts in zip(*(o.spending for o in outcomes), strict=True)))
    least = lam.new_tensor([group.proposal.least_stiffness for group in groups for _ in group.objective.tasks])
    return Estimate(readings, spending, least[order], draws, order)
