"""Passes run in the user's precision, and are widened only where rounding would spoil the premium."""

import copy

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from oracles import linear_problem
from torch import nn

from mtrobust import MLP, RobustLoss, Task

TASKS = [Task.regression("y")]


@pytest.mark.parametrize("rho", [0.01, 0.1, 1.0])
@pytest.mark.parametrize("how", ["autocast", "accelerate", "cast"])
def test_sixteen_bits_do_not_bend_the_premium(rho, how):
    model, x, y, _ = linear_problem(20)
    model, x = model.bfloat16().float(), x.bfloat16().float()
    plain = (model(x) - y).double().square().mean().item()
    exact = (plain**0.5 + rho * model.weight.norm().item()) ** 2
    if how == "cast":
        model, x = model.bfloat16(), x.bfloat16()
    elif how == "accelerate":  # what its `prepare` does to a model
        model._original_forward = model.forward
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        found = RobustLoss(TASKS, rho=rho)(model, x, y)
    found.backward()
    assert abs(found.item() - exact) < 0.01 * (exact - plain)
    assert model.weight.grad.all()


def types_in_a_call(robust, model, x, y):
    types = []
    with model[0].register_forward_hook(lambda *call: types.append(call[2].dtype)), torch.autocast("cpu"):
        robust(model, x, y)
    return types


def test_widening_follows_the_premium_and_is_saved():
    model, x, y = MLP(20, 1), torch.randn(64, 20), torch.randn(64)
    large, tiny = RobustLoss(TASKS, rho=1.0), RobustLoss(TASKS, rho=1e-4)
    for robust in (large, tiny):
        types_in_a_call(robust, model, x, y)
    assert types_in_a_call(large, model, x, y) == [torch.bfloat16] * 6
    restored = RobustLoss(TASKS, rho=1e-4)
    restored.load_state_dict(tiny.state_dict())
    assert restored.widening == tiny.widening
    for robust in (tiny, restored):
        assert types_in_a_call(robust, model, x, y)[-6:] == [torch.float32] * 5 + [torch.bfloat16]

    model[0].weight.data /= 1e4  # as if training had made the model insensitive
    for _ in range(255):
        types_in_a_call(large, model, x, y)
    assert types_in_a_call(large, model, x, y)[-2] == torch.float32


def test_a_sixteen_bit_model_that_casts_its_own_input_is_widened_in_place():
    class Casting(nn.Sequential):
        def forward(self, x):
            return super().forward(x.to(self[0].weight.dtype))

    model = Casting(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 1)).bfloat16().eval()
    x, y, wide = torch.randn(64, 8), torch.randn(64), copy.deepcopy(model).float()
    torch.testing.assert_close(RobustLoss(TASKS, rho=1e-3)(model, x, y), RobustLoss(TASKS, rho=1e-3)(wide, x, y))
    assert model[0].weight.dtype == torch.bfloat16


def test_float16_does_not_lose_a_confident_models_gradient():
    model, x, _, _ = linear_problem(20)
    x = x - (model(x).detach() + 1) * model.weight.detach()  # every row is 1 from the boundary

    def premium(**autocast):
        robust = RobustLoss(lambda output, _: nn.functional.softplus(21 * output), 1, 2.0, "t-NC-2-inf")
        with torch.autocast("cpu", torch.float16, **autocast):
            return robust(model, x).item()

    assert premium() == pytest.approx(premium(enabled=False), rel=0.01)
    assert premium() == pytest.approx(21, rel=0.01)
