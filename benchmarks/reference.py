"""The reference premium, found without the library: projected gradient ascent in balls of many radii, then the dual."""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar


def lengths(moves):
    return torch.linalg.vector_norm(moves, dim=tuple(range(1, moves.dim())), keepdim=True)


def pgd(loss, x, radius, steps, norm=2, bounds=None, free=1):
    """Yields the points of PGD from x, with steps of 2.5 radius / steps, and the loss at all but the last."""
    point = x
    for _ in range(steps):
        losses = loss(point := point.detach().requires_grad_())
        gradient = torch.autograd.grad(losses.sum(), point)[0] * free
        yield (point := point.detach()), losses.detach()
        if bounds is not None:  # a value that is pushed against its bound must not use up the step
            gradient = gradient.masked_fill(torch.where(gradient > 0, point >= bounds[1], point <= bounds[0]), 0)
        direction = gradient.sign() if norm == math.inf else gradient / lengths(gradient).clamp(min=1e-30)
        move = point - x + min(2.5 / steps, 1) * radius * direction
        move = move.clamp(-radius, radius) if norm == math.inf else move * (radius / lengths(move)).clamp(max=1)
        point = x + move if bounds is None else (x + move).clamp(*bounds)
    yield point, None


def visited(problem, task, radius, steps, norm=2):
    """The rise of the loss, and the squared distance, at each point of PGD: both [points, rows]."""
    free = problem.others["attention_mask"][..., None] if problem.others else 1
    losses, costs = [], []
    walk = pgd(lambda x: problem.loss(task, x), problem.x, radius, steps, norm, problem.geometry.get("bounds"), free)
    for point, loss in walk:
        losses.append(problem.loss(task, point).detach() if loss is None else loss)
        costs.append(lengths(point - problem.x).flatten().square())
    return torch.stack(losses) - losses[0], torch.stack(costs)


def reference_premiums(problem, radii, steps=10):
    """[radii, tasks]. The balls grow by factors of 1.35, from 0.06 times the least ρ to 8 times the largest."""
    low, high = 0.06 * min(radii), 8 * max(radii)
    balls = np.geomspace(low, high, math.ceil(math.log(high / low, 1.35)) + 1)
    premiums = torch.zeros(len(radii), len(problem.tasks))
    for task in range(len(problem.tasks)):
        rises, costs = map(torch.cat, zip(*(visited(problem, task, ball, steps) for ball in balls), strict=True))
        for index, rho in enumerate(radii):
            premiums[index, task] = least_dual(rises, costs, rho)
    return premiums


def least_dual(rises, costs, rho):
    def dual(log_lam):
        return math.exp(log_lam) * rho**2 + (rises - math.exp(log_lam) * costs).amax(0).mean().item()

    return minimize_scalar(dual, bounds=(-15, 15)).fun
