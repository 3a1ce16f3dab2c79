"""Exact robust losses of linear models, worked out without the library."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp


def wide_noise(rho, d):
    """An ε that is large enough for the entropy to matter, and the default ω."""
    return 0.1 * rho / d, rho / d**0.5


def narrowed_variance(lam, epsilon, omega):
    return 1 / (1 / omega**2 + 2 * lam / epsilon)


def squared_closed_form(residuals, lam, rho, d, epsilon=None, omega=None):
    """For (w·x − y)² with ‖w‖ = 1."""
    epsilon, omega = (epsilon, omega) if epsilon else wide_noise(rho, d)
    tau2 = narrowed_variance(lam, epsilon, omega)
    q = 1 - 2 * tau2 / epsilon
    if q <= 0:
        return np.inf
    return (
        lam * rho**2 + epsilon * d / 2 * np.log(tau2 / omega**2) + np.mean(residuals**2) / q - epsilon / 2 * np.log(q)
    )


def ridge_quadrature(loss, margins, lam, rho, d):
    """For loss(w·x) with ‖w‖ = 1: every direction but w integrates in closed form."""
    epsilon, omega = wide_noise(rho, d)
    tau2 = narrowed_variance(lam, epsilon, omega)
    moves, width = np.linspace(-8 * rho, 8 * rho, 8001, retstep=True)
    log_density = -(moves**2) / (2 * tau2) - np.log(2 * np.pi * tau2) / 2
    inner = logsumexp(loss(margins[:, None] + moves) / epsilon + log_density, axis=1) + np.log(width)
    return lam * rho**2 + epsilon * d / 2 * np.log(tau2 / omega**2) + epsilon * inner.mean()


def minimise(robust_loss, low=1e-3, high=1e3):
    """The minimiser λ and the minimum."""
    found = minimize_scalar(lambda log: robust_loss(np.exp(log)), bounds=np.log([low, high]), options={"xatol": 1e-4})
    return float(np.exp(found.x)), float(found.fun)


def linear_problem(d, rows=256, spread=1.0, dtype=torch.float32, seed=0):
    """A model with ‖w‖ = 1, inputs, targets and the residuals w·x − y, which have the given spread."""
    generator = torch.Generator().manual_seed(seed)
    model = torch.nn.Linear(d, 1, bias=False, dtype=dtype)
    with torch.no_grad():
        model.weight.copy_(torch.nn.functional.normalize(torch.randn(1, d, generator=generator)))
        x = torch.randn(rows, d, generator=generator).to(dtype)
        residuals = spread * torch.randn(rows, 1, generator=generator).to(dtype)
        return model, x, model(x) - residuals, residuals[:, 0].double().numpy()


def reference_scale(rho, d, power):
    return 0.1 * rho / d, rho / d ** (1 / power)


def plane_quadrature(losses_at, costs, power, rho, d=2, omega=None):
    """R(λ) from a table of losses [rows, points] and costs [points], over points that cover the moves evenly."""
    epsilon, default = reference_scale(rho, d, power)
    log_reference = (-costs / (power * (omega or default) ** power)).log_softmax(0)
    scaled = losses_at / epsilon + log_reference
    return lambda lam: lam * rho**power + epsilon * (scaled - lam * costs / epsilon).logsumexp(1).mean().item()


def plane(rho, reach=7, count=281):
    axis = torch.linspace(-reach * rho, reach * rho, count, dtype=torch.float64)
    return torch.cartesian_prod(axis, axis)


def separable_linear(weights, power, rho):
    """The premium of the loss w·x under the cost Σ|δ_i|^p, as a function of λ: one integral a coordinate."""
    epsilon, omega = reference_scale(rho, len(weights), power)
    grid = torch.linspace(-11, 11, 6001, dtype=torch.float64)
    moves = 1e-3 * rho * grid.sinh()
    costs = moves.abs() ** power
    scaled = weights[:, None] * moves / epsilon + (-costs / (power * omega**power) + grid.cosh().log()).log_softmax(0)
    return lambda lam: lam * rho**power + epsilon * (scaled - lam * costs / epsilon).logsumexp(1).sum().item()
