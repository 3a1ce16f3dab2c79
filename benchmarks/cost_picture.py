"""Draws docs/costs.png: the points that the estimator really scores, for one row in the plane."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from mtrobust import NormCost, RobustLoss

SLOPE = torch.tensor([[1.0], [0.5]])
COSTS = {spec: spec for spec in ("t-NC-2-2", "t-NC-1-2", "t-NC-inf-2", "t-NC-2-1", "t-NC-1-1")}
COSTS["2-2, weights (3, 1)"] = NormCost(weights=[3, 1])

figure = Figure(figsize=(8, 5.6), layout="constrained")
plane = torch.cartesian_prod(*[torch.linspace(-1.5, 3, 200)] * 2)
for axes, (title, cost) in zip(figure.subplots(2, 3, sharex=True, sharey=True).flat, COSTS.items(), strict=True):
    seen = []
    robust = RobustLoss(lambda output, _: output, 1, rho=1.0, cost=cost, n_samples=300, epsilon=0.05)
    with torch.no_grad():
        robust(lambda points, seen=seen: seen.append(points) or points @ SLOPE, torch.zeros(1, 2))
    costs = robust.threats[0].cost(torch.zeros_like(plane), plane)
    axes.contour(*plane.T.view(2, 200, 200), costs.view(200, 200), [1], colors="0.5", linewidths=1)
    axes.scatter(*seen[-1].T, s=4, alpha=0.6)
    axes.arrow(0, 0, 0.5, 0.25, width=0.02, color="C3")
    axes.set(title=title, aspect="equal", xlim=(-1.5, 3), ylim=(-1.5, 3))
figure.savefig(Path(__file__).parents[1] / "docs" / "costs.png", dpi=90)
