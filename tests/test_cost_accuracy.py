"""Every kind of cost against quadrature and enumeration, at the optimal λ."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracles import minimise, plane, plane_quadrature, reference_scale, separable_linear
from scenarios import Elastic
from scipy.optimize import brentq

from mtrobust import HalfSphereCost, NormCost, RobustLoss, Task, parse_cost

INF, RHO = math.inf, 0.3
WEIGHTS = torch.tensor([0.8, -0.6], dtype=torch.float64)
MARGINS = torch.randn(16, generator=torch.Generator().manual_seed(0)).double()
LOSSES = {"logistic": F.softplus, "huber": lambda z: F.huber_loss(z, 0 * z, reduction="none"), "squared": torch.square}


def assert_near(found, exact, plain, share=0.05):
    assert abs(found - exact) < share * (exact - plain), (
        f"off by {(found - exact) / (exact - plain):.1%} of the premium"
    )


def epsilon_for(d):
    return reference_scale(RHO, d, 2)[0]


def estimate(loss, lam, n_samples=64, **options):
    """Of loss(w·δ + margin), with each margin drawn several times over."""
    options |= {"n_samples": n_samples, "lam": lam, "epsilon": epsilon_for(2)}
    robust = RobustLoss(lambda output, y: loss(output + y), 1, RHO, **options)
    return robust(
        lambda x: x @ WEIGHTS.float()[:, None], torch.zeros(128, 2), MARGINS.float().repeat(8)[:, None]
    ).item()


@pytest.mark.parametrize(
    ("k", "p"),
    [(1, 1), (2, 1), (3, 1), (INF, 1), (1.5, 1.5), (1, 2), (3, 2), (10, 2), (INF, 2), (2, 3), (3, 3), (INF, 4)],
)
def test_norm_costs_in_the_plane(k, p):
    moves = plane(RHO, reach=36, count=601) if p == 1 else plane(RHO, reach=6, count=201)
    for name in ("logistic", "squared" if p >= 2 else "huber"):
        loss, costs = LOSSES[name], torch.linalg.vector_norm(moves, k, dim=1) ** p
        lam, exact = minimise(plane_quadrature(loss(MARGINS[:, None] + moves @ WEIGHTS), costs, p, RHO), 0.1, 100)
        assert_near(estimate(loss, lam, cost=NormCost(k, p)), exact, loss(MARGINS).mean().item())
        if p > 1:
            assert_near(estimate(loss, None, cost=NormCost(k, p)), exact, loss(MARGINS).mean().item())


@pytest.mark.parametrize("p", [1, 1.5, 2, 3, 4])
@pytest.mark.parametrize("even", [False, True])
def test_separable_costs_in_fifty_dimensions(p, even):
    weights = torch.ones(50) / 7 if even else F.normalize(torch.randn(50), dim=0)
    lam, exact = minimise(separable_linear(weights.double(), p, RHO), weights.abs().max().item() if p == 1 else 0.01)
    robust = RobustLoss(
        lambda output, _: output, 1, RHO, NormCost(p, p), n_samples=64, epsilon=epsilon_for(50), lam=lam
    )
    assert_near(robust(lambda x: x @ weights[:, None], torch.zeros(32, 50)).item(), exact, 0)


@pytest.mark.parametrize(("k", "dual"), [(1, INF), (2, 2), (INF, 1)])
@pytest.mark.parametrize("p", [1, 2])
def test_a_linear_losss_premium_tends_to_the_dual_norm(k, dual, p):
    weights, gaps = torch.randn(20).double(), []
    for epsilon in (1e-3, 1e-4, 1e-5):
        robust = RobustLoss(lambda output, _: output, 1, RHO, NormCost(k, p), epsilon=epsilon).double()
        found = [robust(lambda x: x @ weights[:, None], torch.zeros(64, 20).double()).item() for _ in range(4)][-1]
        gaps.append(abs(found / (RHO * weights.norm(dual).item()) - 1))
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < 0.005


@pytest.mark.parametrize(
    ("spec", "normalized"),
    [
        *((f"t-NLC-2-2-{kappa}", False) for kappa in (1e-2, 1, 10, 1e6)),
        *((spec, False) for spec in ("t-NLC-1-1-2", "t-NLC-inf-2-0.5", "t-NLC-2-3-4")),
        ("t-NLC-2-2-3", True),
    ],
)
def test_moving_a_regression_target(spec, normalized):
    cost = parse_cost(spec, normalized=normalized)
    name = "squared" if cost.power >= 2 else "huber"
    divisor = 1 + cost.kappa if normalized else 1
    units = plane(RHO, reach=12 if cost.power == 1 else 6)
    moves = units * (divisor / torch.tensor([1, cost.kappa])) ** (1 / cost.power)
    costs = (moves[:, 0].abs() ** cost.power + cost.kappa * moves[:, 1].abs() ** cost.power) / divisor
    table = LOSSES[name](MARGINS[:, None] + 0.8 * moves[:, 0] - moves[:, 1])
    lam, exact = minimise(plane_quadrature(table, costs, cost.power, RHO), 0.1, 1e3)
    for given in (lam, None):
        robust = RobustLoss(
            [Task.regression("y", loss=name)], rho=RHO, cost=cost, n_samples=64, epsilon=epsilon_for(2), lam=given
        )
        found = robust(lambda x: 0.8 * x, torch.zeros(128, 1), -MARGINS.float().repeat(8)).item()
        assert_near(found, exact, LOSSES[name](MARGINS).mean().item())


def test_the_smallest_kappa_is_stable():
    robust = RobustLoss([Task.regression("y")], rho=1e-3, cost="t-NLC-2-2-1e-6")
    found = [robust(lambda x: 0.8 * x, torch.zeros(16, 1), MARGINS.float()).item() for _ in range(20)]
    worst = (MARGINS.square().mean().sqrt().item() + 1) ** 2  # every target moves by up to ρ/√κ = 1
    assert found == pytest.approx([worst] * 20, rel=0.01)


@pytest.mark.parametrize(("kappa", "p"), [(1e-6, 2), (0.2, 2), (1, 2), (50, 2), (1, 1)])
def test_changing_a_class_label(kappa, p):
    slopes, offsets = torch.tensor([1.0, -0.5, 0.2]).double(), 1.5 * torch.randn(16, 3).double()
    labels, moves = offsets.argmax(1), torch.linspace(-12 * RHO, 12 * RHO, 1501).double()
    by_class = -(offsets[:, None] + moves[:, None] * slopes).log_softmax(-1)
    by_class = by_class.gather(2, ((labels[:, None] + torch.arange(3)) % 3)[:, None].expand(-1, len(moves), -1))
    costs = (moves[:, None].abs() ** p + kappa * torch.tensor([0, 1, 1])).flatten()
    omega = brentq(lambda w: ((-costs / (p * w**p)).softmax(0) @ costs).item() - RHO**p, RHO / 10, 1.01 * RHO)
    lam, exact = minimise(plane_quadrature(by_class.flatten(1), costs, p, RHO, d=1, omega=omega))

    # The offsets ride in fixed features.
    x, fixed = F.pad(offsets, (1, 0)).repeat(8, 1), [False, True, True, True]
    robust = RobustLoss(
        [Task.classification("c", 3)],
        rho=RHO,
        cost=NormCost(2, p, kappa),
        n_samples=64,
        epsilon=epsilon_for(1),
        lam=lam,
        fixed=fixed,
    )
    found = robust(lambda x: x[:, 1:] + x[:, :1] * slopes, x, labels.repeat(8)).item()
    assert_near(found, exact, F.cross_entropy(offsets, labels).item())


def test_feature_weights():
    moves = plane(RHO, reach=9)
    costs = (moves * torch.tensor([0.5, 3])).square().sum(1)
    lam, exact = minimise(plane_quadrature(F.softplus(MARGINS[:, None] + moves @ WEIGHTS), costs, 2, RHO), 0.1)
    assert_near(estimate(F.softplus, lam, cost=NormCost(weights=[0.5, 3])), exact, F.softplus(MARGINS).mean().item())


@pytest.mark.parametrize(
    "options",
    [
        {"cost": Elastic(), "n_samples": 256},
        {"sampler": lambda xi, noise, scale: xi + scale * noise, "n_samples": 256},
        {"sampler": torch.distributions.Normal(0.0, RHO / 2**0.5), "n_samples": 256},
    ],
)
def test_a_users_gaussian_gives_the_built_in_value(options):
    moves = plane(RHO)
    lam, exact = minimise(
        plane_quadrature(F.softplus(MARGINS[:, None] + moves @ WEIGHTS), moves.square().sum(1), 2, RHO)
    )
    assert_near(estimate(F.softplus, lam, **options), exact, F.softplus(MARGINS).mean().item())


def test_the_half_sphere_against_quadrature_on_a_circle():
    angles, turns = 2 * MARGINS, torch.linspace(-math.pi / 2, math.pi / 2, 4001).double()[1:-1]
    costs, (epsilon, _) = -turns.cos().log(), reference_scale(0.1, 2, 1)
    scaled = (1 + (angles[:, None] + turns).cos()) / epsilon - math.log(len(turns))
    lam, exact = minimise(lambda lam: lam * 0.1 + epsilon * (scaled - lam * costs / epsilon).logsumexp(1).mean().item())
    x = torch.stack([angles.cos(), angles.sin()], dim=1).repeat(8, 1)
    for given in (lam, None):
        robust = RobustLoss(
            lambda output, _: 1 + output, 1, 0.1, HalfSphereCost(), n_samples=64, epsilon=epsilon, lam=given
        )
        assert_near(robust(lambda x: x[:, :1], x).item(), exact, 1 + x[:, 0].mean().item())
