"""The robust loss as a PyTorch module."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, map_tensors
from mtrobust.core.criteria import Criterion, JointCriterion, TaskCriterion
from mtrobust.core.grid import Grid, make_grid
from mtrobust.core.modes import Model, call_model, compiled, eagerly, evaluating, unwrapped
from mtrobust.core.precision import Precision
from mtrobust.core.ranks import ALONE, ranks_of
from mtrobust.core.stateful import FullPrecision, Stateful
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError, require_choice, require_count, require_number
from mtrobust.robust.adversary import Adversary, make_adversaries
from mtrobust.robust.attack import Effort
from mtrobust.robust.checks import needed_widening, require_attackable
from mtrobust.robust.costs import Cost
from mtrobust.robust.estimator import Estimate, Estimator, Plan, Readings
from mtrobust.robust.footprint import Footprint
from mtrobust.robust.multiplier import Multiplier
from mtrobust.robust.passes import automatic_chunk_size
from mtrobust.robust.planning import agreed_sizes, even_rows, form_of, require_same_form_on_sample_axis
from mtrobust.robust.site import Site
from mtrobust.robust.threat import check_threats, make_threats

__all__ = ["RobustLoss"]

_SEARCH_STEPS = 3
_KEPT_SHAPES = 128
_CHECK_EVERY, _EARLY_CHECKS = 256, (16, 64)  # the calls that look at rounding; a model changes fastest at first


class RobustLoss(FullPrecision, Stateful):
    """Each task's Sinkhorn-regularised Wasserstein-robust loss: the minimum over λ ≥ 0 of

        R = λ ρ^p + ε · mean over rows ξ of log E_{ζ ~ ν_ξ} exp((L(ζ) − λ c(ξ, ζ)) / ε)

    Like BatchNorm, it adapts in training mode (λ moves and the noise changes with each call) and not in eval mode.

    Args:
        criterion: Maps `model(x)` and `y` to losses [rows, n_tasks]; or a list of `Task`s.
        n_tasks: Needed with a criterion function.
        rho: The radius, in the units of x, or one for each task. 0 is plain training, at plain cost.
        cost: A spec or a `Cost`, or one for each task.
        search_steps: The gradients in one search for a row's worst case. None is 3.
        n_starts: The searches for each row and task.
        n_samples: For each search. None is 1, or 8 with a cost or sampler of your own.
        epsilon: The temperature ε, in the units of the loss. None gives 0.001 p λ ρ^p / d, for the d coordinates that
            move in a row, which lets the noise take 0.1% of the budget.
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
        chunk_size: The most points in one call of the model while searching and scoring. None follows free memory.
        compile: Runs the whole step through `torch.compile`, as CUDA graphs on a GPU.
        accelerator: Your `Accelerator`, or Lightning's `Trainer`. Each rank passes its own rows, and all get the losses
            of the global batch, so that λ and a weighting's parameters stay the same on all.
        sample_parallel: With an `accelerator`, how many ranks pool their rows and split the starts and samples.

    >>> model, x, y = torch.nn.Linear(5, 2), torch.randn(64, 5), torch.randn(64, 2)
    >>> robust = RobustLoss(lambda output, y: (output - y) ** 2, n_tasks=2, rho=0.1)
    >>> losses = robust(model, x, y)
    >>> (losses > robust.readings.loss).tolist()
    [True, True]
    >>> losses.sum().backward()
    """

    step: Tensor
    widening: Tensor  # a `Widening`, or −1 until rounding has been looked at
    task_weights: Tensor  # what the shared adversary attacks

    def __init__(
        self,
        criterion: Callable[[Any, Any], Tensor] | Sequence[Task],
        n_tasks: int | None = None,
        rho: float | Sequence[float] = 0.1,
        cost: str | Cost | Sequence[str | Cost] = "t-NC-2-2",
        *,
        search_steps: int | None = None,
        n_starts: int = 1,
        n_samples: int | None = None,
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
        accelerator: Any = None,
        sample_parallel: int = 1,
    ) -> None:
        super().__init__()
        require_number("lam", lam, allow_zero=True)
        require_count("search_steps", search_steps)
        require_count("n_starts", n_starts)
        require_count("n_samples", n_samples)
        require_count("seed", seed, minimum=0)
        require_count("chunk_size", chunk_size)
        require_count("sample_parallel", sample_parallel)
        require_choice("gradient", gradient, ("resampled", "exact"))
        require_choice("adversary", adversary, ("per-task", "shared"))
        self.criterion: Criterion = (
            JointCriterion(criterion, n_tasks) if callable(criterion) else TaskCriterion(criterion, n_tasks)
        )
        self.site, self.is_shared = Site(perturb, fixed, bounds), adversary == "shared"
        self.threats = make_threats(self.criterion.n_tasks, rho, cost, sampler, epsilon, noise_scale)
        check_threats(self.threats, self.criterion, bounds is not None, self.is_shared)
        self.is_plain = not any(threat.rho for threat in self.threats)
        self.effort = Effort(search_steps or _SEARCH_STEPS, n_starts, n_samples, gradient == "exact")
        self.seed, self.chunk_size, self.is_compiled = seed, chunk_size, compile
        self.grid = make_grid(ALONE if accelerator is None else ranks_of(accelerator), sample_parallel)
        self.multiplier = Multiplier(self.threats, lam)
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.register_buffer("widening", torch.tensor(-1))
        self.register_buffer("task_weights", torch.ones(self.criterion.n_tasks, dtype=torch.float32))
        self.register_load_state_dict_pre_hook(RobustLoss._before_load)
        self.register_load_state_dict_post_hook(RobustLoss._copy_to_host)
        self._copy_to_host()
        self.readings: Readings | None = None
        self._built: dict[object, list[Adversary]] = {}
        self._footprint = Footprint()

    @property
    def lam(self) -> Tensor:
        """Each task's λ for the next call."""
        return self.multiplier.lam

    @property
    def costs(self) -> list[Cost]:
        return [threat.cost for threat in self.threats]

    def reset(self) -> None:
        self.multiplier.reset()
        self.step.zero_()
        self.widening.fill_(-1)
        self.task_weights.fill_(1)
        self._copy_to_host()
        self.readings = None

    def forward(self, model: Model, x: Any, y: Any = None) -> Tensor:
        """The robust losses [n_tasks], each averaged over its labelled rows. `readings` has the details."""
        grid = self.grid
        with grid.ranks.together():
            batch = self.criterion.read(x, y)
        batch, first_row = even_rows(batch, grid)
        batch = self.weighted(batch, grid)
        if self.is_plain:
            own, count = self.plain_total(model, batch), grid.sum(batch.labelled.sum(0))
            total = own if grid.size == 1 else _with_gradient_of(own, grid.sum(own.detach().clone()), grid)
            losses = total / count.clamp(min=1)
            self.readings = Readings.of_plain(losses.detach(), count)
            return losses
        scorer = unwrapped(model)
        # Counting the labels waits for the device, which a CUDA graph cannot do.
        can_count = not self.is_compiled or batch.labelled.device.type == "cpu"
        plan = self.plan(scorer, batch, grid, batch.labelled if can_count else None)
        estimate = self.estimate(scorer, batch, grid, first_row, plan)
        # A CUDA graph writes its next results over these.
        self.readings = map_tensors(Tensor.clone, estimate.readings) if self.is_compiled else estimate.readings
        if self.training:
            self.advance(estimate)
        if not torch.is_grad_enabled():
            return self.readings.robust_loss
        surrogate = self.learning_kernel(Estimate.surrogate, grid)(estimate, model, batch)
        losses = _with_gradient_of(surrogate, estimate.readings.robust_loss, grid)
        if self.is_shared and self.training and losses.requires_grad:
            losses.register_hook(self.remember_weights)
        return losses

    def weighted(self, batch: Batch, grid: Grid) -> Batch:
        """The batch with its rows' weights. All ranks of `grid` must call this."""
        return self.criterion.weighted(batch, grid, self.lam.dtype)

    def adversaries(self, model: Model, batch: Batch, check: bool = False) -> list[Adversary]:
        """Built once for each shape of rows. The first call, and one with `check`, refuses what cannot be attacked."""
        key = form_of(batch)
        if key in self._built and not check:
            return self._built[key]
        if self.site.values(batch.x) is None and any(threat.norm_cost is None for threat in self.threats):
            raise InputError(f"a cost or sampler of your own applies to an input, but {self.site.name!r} is not one")
        with _scoring(model, batch) as (precision, rows), eagerly():
            shape = precision.run(self.site.row_shape, rows.x, wide=True)
            is_free = self.multiplier.fixed == 0
            built = make_adversaries(
                self.criterion, self.threats, self.site, shape, rows, precision.dtype, self.is_shared, is_free
            )
            if check or not self._built:
                require_attackable(precision, built, rows)
        if len(self._built) >= _KEPT_SHAPES:
            del self._built[next(iter(self._built))]
        self._built[key] = built
        return built

    def plan(self, model: Model, batch: Batch, grid: Grid, labelled: Tensor | None) -> Plan:
        """All ranks of `grid` must call this. `labelled` is the batch's, or None to attack unlabelled pairs too."""
        if grid.sample > 1:
            require_same_form_on_sample_axis(batch, grid)
        # Under a sharded engine, a model call is a collective one.
        if self.site.values(batch.x) is None and grid.ranks.highest([not self.site.has_measured(batch.x)])[0]:
            with _scoring(model, batch) as (precision, rows):
                precision.run(self.site.measure, rows.x, wide=True)
        adversaries, device = self.adversaries(model, batch), batch.labelled.device
        n_pairs, width = agreed_sizes(adversaries, len(batch), labelled, grid, self.is_compiled)
        if width > self._footprint.width:
            with _scoring(model, batch) as (precision, rows), eagerly():
                searching = max(adversaries, key=lambda adversary: adversary.threat.norm_cost is not None)
                self._footprint.measure(precision, searching, rows, width)
        chunk_size = self.chunk_size or automatic_chunk_size(device, width)
        n_points = sum(n * self.effort.n_draws(adversary) for adversary, n in zip(adversaries, n_pairs, strict=True))
        # The audit has three times the starts, and learning asks for room to spare.
        affordable = -grid.ranks.highest([-self._footprint.affordable(3 * n_points, width, device)])[0]
        return Plan(n_pairs, width, self.chunk_size or min(chunk_size, affordable), affordable)

    @contextmanager
    def estimator_for(self, model: Model, batch: Batch, grid: Grid, first_row: int, plan: Plan) -> Iterator[Estimator]:
        """This rank's rows of a global batch, ready to be estimated in the block. All ranks of `grid` must do so."""
        if self.step.device != batch.labelled.device:
            self.to(batch.labelled.device)
        adversaries = self.adversaries(model, batch)
        with _scoring(model, batch) as (precision, rows), nullcontext() if self.is_compiled else eagerly():
            yield Estimator(
                precision=precision,
                adversaries=adversaries,
                batch=rows,
                plan=plan,
                grid=grid,
                first_row=first_row,
                seed=self.seed,
                step=self.step,
                task_weights=self.task_weights if self.is_shared else None,
                effort=self.effort,
                widening=max(self._widening, 0) if precision.is_narrow else 0,
            )

    def estimate(self, model: Model, batch: Batch, grid: Grid, first_row: int, plan: Plan) -> Estimate:
        """Attack a batch, as `estimator_for` takes it, and change no state."""
        if self.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        with self.estimator_for(model, batch, grid, first_row, plan) as estimator:
            estimate = self._solved(estimator)
            is_due = self._widening < 0 or self._step % _CHECK_EVERY == 0 or self._step in _EARLY_CHECKS
            if estimator.precision.is_narrow and is_due:
                widening = int(needed_widening(estimator, estimate.readings))
                if widening != estimator.widening:
                    estimate = self._solved(replace(estimator, widening=widening))
                estimate = replace(estimate, new_widening=widening)
        return estimate

    def advance(self, estimate: Estimate, counts: Tensor | bool = True) -> None:
        """Move on to the next step's noise, and let λ learn from `estimate` if the step `counts`."""
        self.step.add_(1)
        self._step += 1
        if estimate.new_widening is not None:
            self._widening = estimate.new_widening
            self.widening.fill_(estimate.new_widening)
        self.kernel(Multiplier.update)(self.multiplier, estimate.readings.lam, estimate.totals, counts)

    def remember_weights(self, weights: Tensor) -> None:
        """d total / d losses, for the shared adversary's next attack."""
        shares = weights.detach().clamp(min=0)
        shares = shares / shares.mean()
        self.task_weights.copy_(torch.where(shares.isfinite().all(), shares, self.task_weights))

    def plain_total(self, model: Model, batch: Batch) -> Tensor:
        """Each task's unperturbed loss, summed over the labelled rows."""
        losses = self.criterion.losses(call_model(model, batch.x), batch, batch.y)
        return torch.where(batch.labelled, losses, 0).sum(0)

    def kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, compiled if this loss is."""
        return compiled(function, self.step.device.type) if self.is_compiled else function

    def learning_kernel(self, function: Callable[..., Any], grid: Grid) -> Callable[..., Any]:
        """An engine that spans ranks talks to them in the middle of its passes, so they cannot be one graph."""
        return self.kernel(function) if grid.size == 1 else function

    def extra_repr(self) -> str:
        rho = ", ".join(dict.fromkeys(str(threat.rho) for threat in self.threats))
        cost = ", ".join(dict.fromkeys(str(threat.cost) for threat in self.threats))
        search = f"search_steps={self.effort.search_steps}, n_starts={self.effort.n_starts}"
        return f"n_tasks={self.criterion.n_tasks}, rho={rho}, cost={cost}, {search}"

    def _solved(self, estimator: Estimator) -> Estimate:
        """At the running λ, or for a task that has none yet, at the λ that spends this batch's budget."""
        lam, at = self.multiplier.current(estimator.precision.dtype), self.kernel(Estimator.at)
        unstarted = self.multiplier.unstarted()
        if unstarted is not None and (unstarted & (estimator.grid.sum(estimator.batch.labelled.sum(0)) > 0)).any():
            unsearched = replace(estimator, effort=self.effort._replace(search_steps=0))
            unmoved = unsearched.at(torch.full_like(lam, 1e10)).totals
            lam = self.multiplier.solve(lam, unstarted, unmoved, lambda trial: at(estimator, trial).totals)
        return at(estimator, lam)

    def _before_load(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        state.setdefault(f"{prefix}widening", torch.tensor(-1))  # format 1 had none

    def _copy_to_host(self, *_: Any) -> None:
        """These decide what a call does, and reading them from the device would make it wait."""
        self._step, self._widening = int(self.step), int(self.widening)


def _with_gradient_of(own: Tensor, value: Tensor, grid: Grid) -> Tensor:
    """`value`, with the gradient of the sum of every rank's `own` once an engine has averaged it over ranks."""
    return value + grid.size * (own - own.detach())


@contextmanager
def _scoring(model: Model, batch: Batch) -> Iterator[tuple[Precision, Batch]]:
    """For passes that do not learn. Autograd refuses tensors that were made in inference mode, so those are copied."""
    precision = Precision.of(model, batch.x)
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), precision.outside_autocast():
        yield precision, map_tensors(lambda t: t.clone() if t.is_inference() else t.detach(), batch)
    torch.clear_autocast_cache()  # a weight that was cast without a graph must not be reused for learning
