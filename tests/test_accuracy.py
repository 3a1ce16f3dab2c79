"""The estimator against closed forms, quadrature and finite differences."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import linear_problem, minimise, ridge_quadrature, squared_closed_form, wide_noise
from torch import nn

from mtrobust import RobustLoss
from mtrobust.robust import attack

DIMENSIONS = [2, 20, 200, 2000]
SAMPLING = {"n_starts": 2, "n_samples": 4, "epsilon": 0.03, "lam": 0.2}


def squared(output, y):
    return (output - y) ** 2


def case(loss, residuals, rho, d):
    """The criterion, the plain loss, the best λ and the exact robust loss."""
    if loss == "squared":
        exact = minimise(partial(squared_closed_form, residuals, rho=rho, d=d), low=1)
        return squared, np.mean(residuals**2), *exact
    logistic = partial(np.logaddexp, 0)
    exact = minimise(partial(ridge_quadrature, logistic, residuals, rho=rho, d=d))
    return lambda output, y: F.softplus(output - y), logistic(residuals).mean(), *exact


@pytest.mark.parametrize("d", DIMENSIONS)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("rho", [0.1, 1.0])
@pytest.mark.parametrize("n_starts", [1, 3])
def test_eight_samples_are_within_two_percent_of_the_premium(loss, d, rho, n_starts):
    model, x, y, residuals = linear_problem(d, rows=64)
    criterion, plain, lam, exact = case(loss, residuals, rho, d)
    found = RobustLoss(criterion, 1, rho, n_starts=n_starts, n_samples=8, epsilon=wide_noise(rho, d)[0], lam=lam)(
        model, x, y
    ).item()
    assert abs(found - exact) < 0.02 * (exact - plain)


@pytest.mark.parametrize("d", DIMENSIONS)
@pytest.mark.parametrize(("rho", "spread"), [(0.01, 1), (0.1, 0.1), (1, 1), (1, 0.1)])
def test_automatic_lambda_finds_the_minimum_and_follows_it(d, rho, spread):
    robust = RobustLoss(squared, 1, rho, n_samples=8, epsilon=wide_noise(rho, d)[0])
    for current, calls in [(3 * spread, 1), (spread, 60)]:  # first the start, then the feedback alone
        model, x, y, residuals = linear_problem(d, rows=64, spread=current)
        _, plain, lam, exact = case("squared", residuals, rho, d)
        with torch.no_grad():
            found = [robust(model, x, y).item() for _ in range(calls)][-1]
        assert abs(found - exact) < 0.02 * (exact - plain)
        assert robust.lam.item() == pytest.approx(lam, rel=0.05)


@pytest.mark.parametrize("d", DIMENSIONS)
@pytest.mark.parametrize(("rho", "spread"), [(0.01, 1), (0.1, 0.1), (1, 1), (1, 0.1)])
def test_the_defaults_are_within_two_percent_of_the_unregularised_worst_case(d, rho, spread):
    robust = RobustLoss(squared, 1, rho)
    for current, calls in [(3 * spread, 1), (spread, 60)]:
        model, x, y, residuals = linear_problem(d, rows=64, spread=current)
        plain = np.mean(residuals**2)
        with torch.no_grad():
            found = [robust(model, x, y).item() for _ in range(calls)][-1]
        assert found - plain == pytest.approx((plain**0.5 + rho) ** 2 - plain, rel=0.02)
        assert robust.readings.epsilon.item() == pytest.approx(0.002 * robust.readings.lam.item() * rho**2 / d)


def test_given_epsilon_and_noise_scale_are_used():
    model, x, y, residuals = linear_problem(5)
    found = RobustLoss(squared, 1, 0.3, epsilon=0.2, noise_scale=0.5, lam=3.0)(model, x, y).item()
    assert found == pytest.approx(squared_closed_form(residuals, 3.0, 0.3, 5, 0.2, 0.5), rel=1e-4)


def test_a_boundary_hidden_by_a_vanishing_gradient_is_found():
    model, x, y, margins = linear_problem(20)
    _, exact = minimise(partial(ridge_quadrature, lambda z: np.logaddexp(0, 5 * z - 6), margins, rho=1.0, d=20))
    plain = np.logaddexp(0, 5 * margins - 6).mean()
    settings = {"n_samples": 8, "epsilon": wide_noise(1.0, 20)[0]}
    found = RobustLoss(lambda output, y: F.softplus(5 * (output - y) - 6), 1, 1.0, **settings)(model, x, y).item()
    assert abs(found - exact) < 0.02 * (exact - plain)


def test_lambda_rests_at_zero_when_the_budget_cannot_be_spent():
    model, x, y, _ = linear_problem(4)
    robust = RobustLoss(squared, 1, 1.0, epsilon=1.0, noise_scale=0.01)
    for _ in range(3):
        robust(model, x, y)
    assert robust.lam.item() == 0
    assert robust.readings.budget_used.item() < 0.01


def curved_problem():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    return model, 2 * torch.randn(6, 3, dtype=torch.float64), torch.randn(6, 2, dtype=torch.float64)


def gradient(robust, model, x, y):
    total = robust(model, x, y) @ torch.tensor([1.0, 0.3], dtype=torch.float64)
    return torch.cat([part.flatten() for part in torch.autograd.grad(total, list(model.parameters()))])


def test_exact_gradient_matches_finite_differences(monkeypatch):
    model, x, y = curved_problem()
    robust = RobustLoss(squared, 2, 1.0, **SAMPLING, gradient="exact").eval()
    search, peaks = attack.search, []
    monkeypatch.setattr(attack, "search", lambda *arguments: peaks.append(search(*arguments)) or peaks[0])
    found = gradient(robust, model, x, y)
    assert robust.readings.ess.max() < 7.9, "the weights must differ for this to test them"

    def value_at(parameters):
        nn.utils.vector_to_parameters(parameters, model.parameters())
        first, second = robust(model, x, y).tolist()
        return first + 0.3 * second

    centre = nn.utils.parameters_to_vector(model.parameters()).detach()
    steps = 1e-6 * torch.eye(len(centre), dtype=torch.float64)
    expected = [(value_at(centre + step) - value_at(centre - step)) / 2e-6 for step in steps]
    assert found.tolist() == pytest.approx(expected, abs=1e-7)


def test_resampled_gradient_averages_to_the_exact_one():
    model, x, y = curved_problem()
    x, y = x.repeat(200, 1), y.repeat(200, 1)
    exact, resampled = (RobustLoss(squared, 2, 1.0, **SAMPLING, gradient=mode) for mode in ("exact", "resampled"))
    errors = torch.stack([gradient(resampled, model, x, y) - gradient(exact, model, x, y) for _ in range(60)])
    assert errors.std(0).min() > 0
    assert (errors.mean(0).abs() < 4 * errors.std(0) / 60**0.5).all()
