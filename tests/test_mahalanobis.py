"""The cost with a shape, against closed forms of linear models."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import linear_problem, squared_closed_form
from safetensors.torch import load_file
from scenarios import quiet_config
from torch import nn
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import MahalanobisCost, RobustLoss, Task, Trainer, assess

TASKS = [Task.regression("y")]


def shaped(form, d, seed=0, **options):
    """A cost, its Σ, and the number of directions that move."""
    generator = torch.Generator().manual_seed(seed)
    factor = torch.randn(d, min(d - 1, 5), generator=generator, dtype=torch.float64)
    diagonal = 0.1 + 2 * torch.rand(d, generator=generator, dtype=torch.float64)
    low_rank = factor @ factor.T
    arguments, covariance, rank = {
        "full": ({"covariance": low_rank + diagonal.diag()}, low_rank + diagonal.diag(), d),
        "singular": ({"covariance": low_rank}, low_rank, factor.shape[1]),
        "low rank": ({"factor": factor}, low_rank, factor.shape[1]),
        "both": ({"factor": factor, "diagonal": diagonal}, low_rank + diagonal.diag(), d),
        "diagonal": ({"diagonal": diagonal}, diagonal.diag(), d),
    }[form]
    return MahalanobisCost(**arguments, **options), covariance, rank


def slope(weight, covariance):
    """The most that w·x rises over a distance of 1."""
    weight = weight.detach().double().flatten()
    return float(weight @ covariance @ weight) ** 0.5


def assert_premium(robust, model, x, y, residuals, rise):
    """That of the squared error with no entropy, where the budget moves the output by `rise`."""
    plain = np.mean(residuals**2)
    with torch.no_grad():
        found = robust(model, x, y).item()
    assert found - plain == pytest.approx((plain**0.5 + rise) ** 2 - plain, rel=0.02)


@pytest.mark.parametrize("d", [2, 20, 200, 2000])
@pytest.mark.parametrize("form", ["full", "low rank", "both"])
def test_the_premium_is_within_two_percent_of_the_closed_form(form, d):
    model, x, y, residuals = linear_problem(d, rows=64)
    cost, covariance, rank = shaped(form, d)
    gain = slope(model.weight, covariance)
    for rho in (0.02, 0.5):
        assert_premium(RobustLoss(TASKS, rho=rho, cost=cost), model, x, y, residuals, rho * gain)

    # With much entropy. In units of the output's slope, it is the Euclidean problem in `rank` dimensions.
    rho, epsilon, omega, lam = 0.3, 0.03 / rank, 0.3 / rank**0.5, 3 * gain**2
    found = RobustLoss(TASKS, rho=rho, cost=cost, epsilon=epsilon, lam=lam)(model, x, y).item()
    exact = squared_closed_form(residuals, lam / gain**2, rho * gain, rank, epsilon, omega * gain)
    assert abs(found - exact) < 0.02 * (exact - np.mean(residuals**2))


@given(st.sampled_from(["full", "singular", "low rank", "both", "diagonal"]), st.integers(2, 9), st.integers(0, 99))
def test_a_move_costs_its_quadratic_form(form, d, seed):
    cost, covariance, rank = shaped(form, d, seed)
    anywhere = torch.randn(4, d, dtype=torch.float64, generator=torch.Generator().manual_seed(seed + 1))
    moves = anywhere @ covariance
    torch.testing.assert_close(cost(torch.zeros_like(moves), moves), (moves * anywhere).sum(1))
    if rank < d:
        forbidden = torch.linalg.eigh(covariance).eigenvectors[:, :1].T
        assert cost(torch.zeros_like(forbidden), forbidden).isinf().all()


def test_bf16_and_the_units_of_each_feature_change_nothing():
    model, x, y, residuals = linear_problem(20, rows=64)
    _, covariance, _ = shaped("full", 20)
    rise, units = 0.3 * slope(model.weight, covariance), torch.logspace(-4, 4, 20)
    with torch.no_grad():
        model.weight /= units
    cost = MahalanobisCost((covariance * units * units[:, None]).float())
    with torch.autocast("cpu", torch.bfloat16):
        assert_premium(RobustLoss(TASKS, rho=0.3, cost=cost), model, x * units, y, residuals, rise)


def test_fixed_features_leave_the_rest_of_the_covariance():
    model, x, y, residuals = linear_problem(6, rows=64)
    cost, covariance, _ = shaped("both", 6)
    robust = RobustLoss(TASKS, rho=0.3, cost=cost, fixed=[True, True] + [False] * 4)
    assert_premium(robust, model, x, y, residuals, 0.3 * slope(model.weight[:, 2:], covariance[2:, 2:]))


def test_the_search_turns_away_from_a_bound():
    """The loss is the sum of two features, and the first has no room. A search that pushed on would find 0.71."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    cost, x = MahalanobisCost(diagonal=[1.0, 1.0], power=float("inf")), torch.tensor([[2.0, 0.0]])
    robust = RobustLoss(lambda output, _: output, 1, rho=1, cost=cost, bounds=(-2, 2), search_steps=12)
    assert robust(model, x).item() - 2 == pytest.approx(1, abs=0.02)


def test_targets_can_move_too():
    model, x, y, residuals = linear_problem(4, rows=64)
    cost, covariance, _ = shaped("low rank", 4, kappa=0.5)
    rise = 0.3 * (slope(model.weight, covariance) ** 2 + 1 / 0.5) ** 0.5
    assert_premium(RobustLoss(TASKS, rho=0.3, cost=cost), model, x, y, residuals, rise)


def test_at_a_named_layer_it_holds_for_each_token_and_padding_stays():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(9, 6), nn.Linear(6, 1, bias=False)

        def forward(self, input_ids, attention_mask):
            return self.head(self.words(input_ids).sum(1))  # it would see padding move

    model, (cost, covariance, _) = Bag(), shaped("low rank", 6)
    x = {"input_ids": torch.randint(9, (64, 7)), "attention_mask": (torch.arange(7) < 4).expand(64, 7)}
    residuals = torch.randn(64, 1)
    robust, y = RobustLoss(TASKS, rho=0.1, cost=cost, perturb="words"), model(**x).detach() - residuals
    assert_premium(robust, model, x, y, residuals.numpy(), 0.1 * 4**0.5 * slope(model.head.weight, covariance))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a covariance"),
        ({"covariance": [[1, 2], [0, 1]]}, "symmetric"),
        ({"covariance": [[1, 2], [2, 1]]}, "semi-definite"),
        ({"covariance": [[1, 2]]}, "square"),
        ({"factor": [1, 2]}, r"\[values, rank\]"),
        ({"factor": [[1], [float("nan")]]}, "finite"),
        ({"factor": [[1], [2]], "diagonal": [1, 0]}, "above 0"),
        ({"diagonal": [1, 1, 1]}, "over 3 values.*shape \\(2,\\)"),
    ],
)
def test_a_bad_covariance_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        RobustLoss(TASKS, cost=MahalanobisCost(**arguments))(*linear_problem(2)[:3])


@pytest.mark.parametrize("kind", ["shape", "maximum", "weights"])
def test_stress_tests_attack_in_the_cost_that_was_trained_with(tmp_path, kind):
    model, x, y, _ = linear_problem(6, rows=64)
    shape, covariance, _ = shaped("both", 6)
    cost, dual = {
        "shape": (shape, lambda weight: slope(weight, covariance)),
        "maximum": ("t-NLC-inf-2", lambda weight: weight.abs().sum().item()),
        "weights": (mtrobust.NormCost(weights=[4] * 6), lambda weight: weight.norm().item() / 4),
    }[kind]
    data, config = TensorDataset(x, y), quiet_config(tmp_path, steps=2, batch_size=64, stress_radii=(0.5,))
    trainer = Trainer(model, TASKS, config, cost=cost)
    trainer.fit(data, data)
    assert load_file(tmp_path / "model.safetensors").keys() == {"weight"}
    loaded = mtrobust.load(tmp_path, nn.Linear(6, 1, bias=False))

    def rise(result):
        clean, worst = (point["tasks"]["y"]["mae"] for point in result["stress"]["worst"])
        return (worst - clean) / 0.5

    assert rise(trainer.stress_test(data, [0.5])) == pytest.approx(dual(model.weight), rel=1e-3)
    assert rise(assess(loaded, TASKS, data, radii=[0.5])) == pytest.approx(dual(model.weight), rel=1e-3)
    euclidean = assess(loaded, TASKS, data, radii=[0.5], cost="t-NC-2-2")
    assert rise(euclidean) == pytest.approx(model.weight.norm().item(), rel=1e-3)


def test_each_task_is_stressed_in_its_own_cost():
    model, x = nn.Linear(2, 2, bias=False), torch.zeros(4000, 2)
    nn.init.ones_(model.weight)
    tasks, costs = [Task.regression("a"), Task.regression("b")], [MahalanobisCost(factor=[[3.0], [0.0]]), "t-NC-2-2"]
    curves = assess(model, tasks, TensorDataset(x, x + 1e-3), radii=[1], cost=costs)["stress"]
    found = {shift: [curve[1]["tasks"][task]["rmse"] for task in "ab"] for shift, curve in curves.items()}
    assert found["worst"] == pytest.approx([3, 2**0.5], rel=0.01)
    assert found["random"] == pytest.approx([3, 1], rel=0.03)


def test_a_run_is_not_resumed_with_another_covariance(tmp_path):
    def fit(seed, **settings):
        model, x, y, _ = linear_problem(6, rows=16)
        Trainer(model, TASKS, quiet_config(tmp_path, **settings), cost=shaped("both", 6, seed)[0]).fit(
            TensorDataset(x, y)
        )

    fit(0, stop_after=2)
    with pytest.raises(ValueError, match="the cost's covariance of y changed"):
        fit(1)
