"""The adversary on curved models: against brute force, and in any units, padding and set of labels."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles import minimise, plane
from torch import nn

from mtrobust import NormCost, RobustLoss, Task

INF = math.inf
TASKS = [Task.regression("size", loss="huber"), Task.classification("kind", 3)]


def network(n_inputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(n_inputs, 32), nn.Tanh(), nn.Linear(32, 4))
    for parameter in model.parameters():
        parameter.data *= 3
    return model


def targets(model, x):
    output = model(x).detach()
    return [output[:, 0] + 0.3 * torch.randn(len(x)), output[:, 1:].argmax(1)]


def premium(model, x, y, tasks=TASKS, **settings):
    robust = RobustLoss(tasks, **settings)
    with torch.no_grad():
        return robust(model, x, y) - robust.readings.loss


@pytest.mark.parametrize("bounds", [None, (0, 1)])
@pytest.mark.parametrize(("k", "p"), [(2, 2), (1, 2), (3, 3), (INF, 2), (2, 1), (1, 1), (2, INF), (INF, INF), (1, INF)])
def test_the_premium_is_near_that_of_trying_every_point_in_the_plane(k, p, bounds):
    model, x, rho = network(2), torch.rand(48, 2), 0.1
    y, moves = targets(model, x), plane(rho, reach=1 if p == INF else 20, count=161).float()
    lengths, points = torch.linalg.vector_norm(moves, k, dim=1), x[:, None] + moves
    points = points if bounds is None else points.clamp(*bounds)
    task, labels = TASKS[1], y[1].repeat_interleave(len(moves))
    with torch.no_grad():
        rises = (
            task.loss(model(points.flatten(0, 1))[:, 1:], labels).view(48, -1)
            - task.loss(model(x)[:, 1:], y[1])[:, None]
        )
    if p == INF:
        exact = rises[:, lengths <= 1.0001 * rho].amax(1).mean().item()
    else:
        _, exact = minimise(lambda lam: lam * rho**p + (rises - lam * lengths**p).amax(1).mean().item())
    settings = {"rho": rho, "cost": NormCost(k, p), "bounds": bounds}
    quick, thorough = (premium(model, x, y, **settings, **more)[1] for more in ({}, {"search_steps": 8, "n_starts": 4}))
    least_quick, least_thorough = (0.7, 0.85) if p == 1 else (0.85, 0.93)  # with p = 1, rows go 18 radii away
    assert least_quick * exact < quick < 1.02 * exact
    assert least_thorough * exact < thorough < 1.02 * exact


def test_a_slope_that_soon_levels_off_does_not_send_rows_too_far():
    """As in a deep network, the first gradient promises 20 times what a move of one radius gives."""
    x, rho, moves = torch.linspace(-0.01, 0.01, 64)[:, None], 1.0, torch.linspace(0, 8, 801)
    rises = torch.asinh(100 * (x + moves)) - torch.asinh(100 * x)
    _, exact = minimise(lambda lam: lam * rho**2 + (rises - lam * moves**2).amax(1).mean().item())
    found = premium(nn.Identity(), x, None, lambda output, _: torch.asinh(100 * output), n_tasks=1, rho=rho)
    assert found.item() == pytest.approx(exact, rel=0.02)


def test_more_steps_and_more_starts_find_more():
    model, x = network(30), torch.randn(256, 30)
    y = targets(model, x)
    for efforts in ([{"search_steps": n} for n in (1, 3, 8)], [{"n_starts": n} for n in (1, 2, 8)]):
        least, middle, most = (premium(model, x, y, rho=2.0, **effort).sum() for effort in efforts)
        assert least < middle < most


def test_the_few_rows_that_must_go_far_on_a_confident_model_are_found():
    """Every boundary is 6 to 12 radii away, and beyond it the loss rises with slope 20."""
    x, rho = torch.linspace(-1.2, -0.6, 2048)[:, None], 0.1
    moves = torch.linspace(0, 3, 3001)
    rises = F.softplus(20 * (x + moves)) - F.softplus(20 * x)
    _, exact = minimise(lambda lam: lam * rho**2 + (rises - lam * moves**2).amax(1).mean().item())
    for starts, tolerance in [(1, 0.1), (8, 0.02)]:
        settings = {"n_tasks": 1, "rho": rho, "n_starts": starts}
        found = premium(nn.Identity(), x, None, lambda output, _: F.softplus(20 * output), **settings)
        assert found.item() == pytest.approx(exact, rel=tolerance)


@given(st.sampled_from([1, 2, 3, INF]), st.booleans())
def test_with_the_power_inf_no_row_leaves_its_ball(k, is_bounded):
    model, x, seen = network(5), torch.rand(1, 5).expand(6, -1), []
    y, weights = targets(model, x), torch.tensor([1, 2, 1, 3, 1])
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    robust = RobustLoss(TASKS, rho=0.2, cost=NormCost(k, INF, weights=weights), bounds=(0, 1) if is_bounded else None)
    robust(model, x, y)
    assert torch.linalg.vector_norm((torch.cat(seen) - x[0]) * weights, k, dim=1).max() == pytest.approx(0.2, rel=1e-4)
    assert not robust.lam.any()


COSTS = ["t-NC-2-2", "t-NC-inf-2", "t-NC-1-2", "t-NC-2-1", "t-NC-2-inf"]


@pytest.mark.parametrize("cost", COSTS)
def test_the_units_of_the_inputs_and_of_the_loss_change_nothing(cost):
    model, x = network(12), torch.rand(256, 12)
    y = targets(model, x)
    expected = premium(model, x, y, rho=0.2, cost=cost, bounds=(0, 1))
    in_bytes = premium(lambda points: model(points / 255), 255 * x, y, rho=0.2 * 255, cost=cost, bounds=(0, 255))
    torch.testing.assert_close(in_bytes, expected, rtol=0.02, atol=0)
    for factor in (1e-4, 1e4):
        scaled = [Task(t.name, lambda o, y, t=t, factor=factor: factor * t.loss(o, y), width=t.width) for t in TASKS]
        found = premium(model, x, y, scaled, rho=0.2, cost=cost, bounds=(0, 1))
        torch.testing.assert_close(found / factor, expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("epsilon", [None, 0.01])
@pytest.mark.parametrize("cost", [*COSTS, "t-NLC-2-2"])
def test_padding_changes_nothing(cost, epsilon):
    model, x = network(12), torch.randn(256, 4, 3)
    y = targets(model, x)

    def padded_to(length):
        inputs = {"x": F.pad(x, (0, 0, 0, length - 4)), "attention_mask": (torch.arange(length) < 4).expand(256, -1)}
        return premium(lambda x, attention_mask: model(x[:, :4]), inputs, y, cost=cost, epsilon=epsilon, perturb="x")

    torch.testing.assert_close(padded_to(120), padded_to(4), rtol=0.02, atol=0)


def test_only_labelled_pairs_reach_the_model_and_the_clean_pass_is_shared():
    def points(y):
        model, x, seen = nn.Linear(3, y.shape[1]), torch.randn(60, 3), []
        robust = RobustLoss(lambda output, y: (output - y) ** 2, y.shape[1])
        robust(model, x, y)
        model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        robust(model, x, y)
        return seen

    disjoint = torch.randn(60, 6).masked_fill(torch.arange(60)[:, None] % 6 != torch.arange(6), torch.nan)
    assert points(disjoint) == points(torch.randn(60, 1)) == [60] * 6
    assert points(torch.randn(60, 3)) == [60] + [180] * 5


def test_a_head_that_starts_at_zero_gets_its_price_once_it_has_a_slope():
    model, x, y = nn.Linear(4, 1), torch.randn(64, 4), torch.randn(64)
    robust = RobustLoss([Task.regression("y")])
    nn.init.zeros_(model.weight)
    assert robust(model, x, y).item() == pytest.approx(robust.readings.loss.item(), rel=1e-4)
    nn.init.ones_(model.weight)
    robust(model, x, y)
    assert robust.readings.budget_used.item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("epsilon", [None, 0.01])
def test_a_price_of_zero_gives_a_finite_loss(epsilon):
    model, x = network(3), torch.rand(16, 3)
    assert (premium(model, x, targets(model, x), lam=0.0, epsilon=epsilon) > 0).all()
