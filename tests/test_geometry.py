"""What moves, how far, for which task, and where in the model."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import linear_problem
from scenarios import Elastic
from torch import nn

from mtrobust import UWSO, Cost, HalfSphereCost, NormCost, RobustLoss, Task

TASKS = [Task.regression("size", loss="huber"), Task.classification("kind", 3)]
COSTS = st.builds(
    NormCost, st.sampled_from([1, 1.5, 2, 4, math.inf]), st.sampled_from([1, 2, 3]), st.sampled_from([0.5, math.inf])
) | st.builds(NormCost, st.sampled_from([1, 2, 3, math.inf]), st.just(math.inf))


def problem(rows=12):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()
    return model, torch.rand(rows, 4).double(), [torch.randn(rows).double(), torch.randint(3, (rows,))]


def points_seen(robust, model, x, y):
    """[points, features] over all passes."""
    seen = []
    with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())):
        robust(model, x, y).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    return torch.cat(seen)


@given(COSTS, st.lists(st.booleans(), min_size=3, max_size=3))
def test_fixed_features_never_move_and_bounds_hold(cost, others):
    model, x, y = problem()
    fixed = torch.tensor([False, *others])
    robust = RobustLoss(TASKS, rho=0.5, cost=cost, fixed=fixed, bounds=(0, 1), lam=1.0, n_starts=2)
    points = points_seen(robust, model, x[:1].expand_as(x), y)
    moved = (points != x[0]).any(0)
    assert not (moved & fixed).any()
    assert moved.any() if cost.power == math.inf else torch.equal(moved, ~fixed)
    assert 0 <= points.min() <= points.max() <= 1


@settings(max_examples=12)
@given(COSTS, st.floats(0.1, 0.3), st.floats(1.2, 3))
def test_the_robust_loss_does_not_fall_as_rho_grows(cost, rho, factor):
    small, large = (
        RobustLoss(TASKS, rho=radius, cost=cost, epsilon=0.005, noise_scale=0.02, n_samples=32)(*problem(32))
        for radius in (rho, factor * rho)
    )
    assert (large >= small - 1e-3).all()  # they are equal, but for sampling, where λ rests at 0


def test_infinite_kappa_is_exactly_nc():
    assert torch.equal(*(RobustLoss(TASKS, cost=spec)(*problem()) for spec in ("t-NLC-2-2-inf", "t-NC-2-2")))


@pytest.mark.parametrize("spec", ["t-NLC-2-2", "t-NLC-1-2"])
def test_a_missing_label_is_never_moved(spec):
    model, x, _ = problem()
    target = torch.randn(12, 4).double()
    target[:, 1], target[3] = torch.nan, torch.nan
    target[4:] = target[:3] = target[0].clone()
    seen = []

    def loss(output, y):
        seen.append(y.detach())
        return (output - y.nan_to_num()).square().sum(1)

    assert RobustLoss([Task("t", loss, width=4)], cost=spec)(model, x, target).isfinite()
    seen = torch.cat(seen)
    is_labelled = seen[:, 1].isnan()
    assert (seen[~is_labelled] == 1).all(), "the placeholder of the row with no label"
    assert seen[is_labelled, 0].std() > 0


def test_a_criterion_moves_its_float_targets_as_tasks_do():
    model, x, _ = problem()
    y, tasks = torch.randn(12, 4).double(), [Task.regression(name) for name in "abcd"]
    expected = RobustLoss([*tasks[:3], Task("d", tasks[3].loss)], cost="t-NLC-2-2")(model, x, y)
    for criterion in (tasks, lambda output, y: (output - y) ** 2):
        torch.testing.assert_close(RobustLoss(criterion, 4, cost="t-NLC-2-2")(model, x, y), expected)


@pytest.mark.parametrize("gradient", ["resampled", "exact"])
@pytest.mark.parametrize("second", [(0.05, "t-NLC-inf-1"), (0, "t-NC-2-2")])
def test_each_task_can_have_its_own_radius_and_cost(second, gradient):
    model, x, y = problem()
    own = [(0.4, "t-NLC-1-2"), second]

    def value_and_gradient(rho, cost, task):
        value = RobustLoss(TASKS, rho=rho, cost=cost, gradient=gradient)(model, x, y)[task]
        return value, torch.autograd.grad(value, list(model.parameters()))

    for task in range(2):
        torch.testing.assert_close(
            value_and_gradient(*zip(*own, strict=True), task), value_and_gradient(*own[task], task)
        )


class Fenced(Elastic):
    """Only upward moves in the first feature are allowed."""

    def __call__(self, xi, zeta, xi_labels=None, zeta_labels=None):
        return torch.where(zeta[:, 0] >= xi[:, 0], super().__call__(xi, zeta), torch.inf)


@pytest.mark.parametrize("gradient", ["resampled", "exact"])
@pytest.mark.parametrize("n_samples", [1, 16])
def test_an_infinite_cost_has_no_weight_and_makes_no_nan(gradient, n_samples):
    model, x, y = problem()
    x[:, 0] = 0
    undefined_below = nn.Sequential(model)
    undefined_below.register_forward_hook(lambda _, inputs, output: output + (inputs[0][:, :1] + 1e-3).log())
    robust = RobustLoss(TASKS, rho=0.3, cost=Fenced(), gradient=gradient, n_samples=n_samples, lam=1.0)
    assert points_seen(robust, undefined_below, x, y)[..., 0].min() == 0
    assert robust.readings.robust_loss.abs().max() < 100


def test_a_sampler_can_move_targets():
    class Both(Elastic):
        def sample_labels(self, labels, noise, scale):
            return labels + scale * noise

    model, x, y, _ = linear_problem(1)
    built_in, own = (
        RobustLoss([Task.regression("y")], cost=cost, n_samples=512, epsilon=0.005)(model, x, y)
        for cost in ("t-NLC-2-2", Both())
    )
    plain = (model(x) - y).square().mean()
    assert (own - plain).item() == pytest.approx((built_in - plain).item(), rel=0.1)


def test_the_half_sphere_sampler_is_uniform_around_each_row():
    xi = nn.functional.normalize(torch.randn(2, 3)).repeat(20_000, 1)
    zeta = HalfSphereCost().sample(xi, torch.randn_like(xi), 1.0)
    torch.testing.assert_close(zeta.norm(dim=1), torch.ones(len(xi)))
    heights = (xi * zeta).sum(1)  # uniform on (0, 1), by Archimedes' hat-box theorem
    assert heights.min() > -1e-6
    assert torch.histc(heights, 4, 0, 1).div(len(xi)).tolist() == pytest.approx([0.25] * 4, abs=0.01)


def test_a_radius_that_the_sampler_cannot_meet_is_explained_and_lambda_does_not_run_away():
    x = nn.functional.normalize(torch.randn(32, 30))
    robust = RobustLoss(lambda output, _: output**2, 1, 0.3, HalfSphereCost())
    with pytest.raises(ValueError, match=r"cannot meet rho = 0.3.*Raise rho or n_samples"):
        robust(nn.Linear(30, 1), x)
    robust(nn.Linear(2, 1), nn.functional.normalize(x[:, :2]))
    started = robust.lam.clone()
    for _ in range(20):
        robust(nn.Linear(30, 1), x)
    torch.testing.assert_close(robust.lam, started)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 3), nn.Linear(3, 1)

    def forward(self, tokens, attention_mask):
        return self.head(self.embedding(tokens).tanh().mean(1))


def test_perturbing_a_submodule_equals_perturbing_its_output_and_padding_stays():
    model, tokens, y = Reader().double(), torch.randint(9, (6, 5)), torch.randn(6).double()
    mask = torch.arange(5) < torch.tensor([5, 1, 3, 2, 4, 5])[:, None]
    tasks = [Task.regression("y")]

    def with_gradient(loss):
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    inner = with_gradient(
        RobustLoss(tasks, perturb="embedding")(model, {"tokens": tokens, "attention_mask": mask.long()}, y)
    )
    seen, embedded = [], model.embedding(tokens)

    def rest(embedded, padding):
        seen.append((~torch.isin(embedded, model.embedding.weight).all(-1), padding))
        return model.head(embedded.tanh().mean(1))

    robust = RobustLoss(tasks, perturb="embedded", fixed=lambda x: x["padding"])
    torch.testing.assert_close(inner, with_gradient(robust(rest, {"embedded": embedded, "padding": ~mask}, y)))
    assert inner[1][0].any()
    assert not any((moved & padding).any() for moved, padding in seen)
    assert torch.equal(seen[-1][0], mask)
    assert not model.embedding._forward_hooks


def test_a_shared_adversary_attacks_the_sum_as_last_weighted():
    """With orthogonal slopes of 1, the worst shift of Σ w_t L_t gives task t the premium ρ w_t / ‖w‖."""
    robust = RobustLoss(lambda output, _: output, 2, 0.5, adversary="shared", epsilon=1e-5)
    x, calls = torch.zeros(256, 2, requires_grad=True), []
    for _ in range(40):
        losses = robust(lambda points: calls.append(len(points)) or points, x)
        (losses @ torch.tensor([3.0, 4.0])).backward()
    assert losses.tolist() == pytest.approx([0.3, 0.4], abs=0.01)
    assert max(calls) == 256


@pytest.mark.parametrize("gradient", ["resampled", "exact"])
def test_a_shared_adversary_of_one_task_is_that_tasks_adversary(gradient):
    model, x, y = problem()
    y[0][2:5], y[1][:] = torch.nan, -100
    own, shared = (RobustLoss(TASKS, adversary=kind, gradient=gradient)(model, x, y) for kind in ("per-task", "shared"))
    torch.testing.assert_close(
        *(torch.autograd.grad(losses.sum(), list(model.parameters())) for losses in (own, shared))
    )


def test_soft_optimal_weights_get_no_gradient():
    losses = torch.tensor([1.0, 0.5], requires_grad=True)
    UWSO(1 / math.log(3))(losses).backward()
    assert losses.grad.tolist() == pytest.approx([0.25, 0.75])
    assert UWSO(1.0)(torch.tensor([0.0, 3.0])) == 3, "a task with no label takes no weight"


class Priced(Cost):
    def __call__(self, xi, zeta, xi_labels=None, zeta_labels=None):
        return (zeta - xi).abs().sum(1)


@pytest.mark.parametrize(
    ("criterion", "options", "cause"),
    [
        ([Task.regression("size"), TASKS[1]], {"cost": "t-NC-2-1"}, "'size' grows faster.*'huber' or 'absolute'"),
        (TASKS, {"rho": [0.1, 0.2, 0.3]}, "one for each of the 2 tasks, found 3"),
        (TASKS, {"cost": Priced()}, "Priced has no sampler"),
        (TASKS, {"fixed": [True] * 4}, "every feature is fixed"),
        (TASKS, {"fixed": [True] * 3}, r"fixed must broadcast over a row of shape \(4,\)"),
        (TASKS, {"fixed": [0, 1, 2, 3]}, "mask of booleans"),
        (TASKS, {"bounds": (1, 0)}, "low ≤ high"),
        (TASKS, {"perturb": "nowhere"}, "must name a submodule"),
        (TASKS, {"adversary": "shared", "rho": [0.1, 0.2]}, "one rho and one cost"),
        (TASKS, {"cost": "t-NLC-2-2", "sampler": Elastic()}, "needs `sample_labels`"),
        (lambda output, y: output[:, :2], {"cost": "t-NLC-2-2"}, "give a list of Tasks"),
    ],
)
def test_bad_geometry_is_named(criterion, options, cause):
    with pytest.raises(ValueError, match=cause):
        RobustLoss(criterion, 2, **options)(*problem())
