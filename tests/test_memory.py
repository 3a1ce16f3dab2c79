"""A batch that trains plainly trains robustly, and casts of the weights are not kept."""

import sys

import pytest
import torch
from launching import run_scenarios
from scenarios import assert_same
from torch import nn

from mtrobust.core.memory import MemoryMeter
from mtrobust.training.engines.network import Network


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize("ranks", [1, 2])
def test_under_a_limit_that_plain_training_fits_all_ranks_take_smaller_chunks(tmp_path, ranks):
    scenarios = {"free": {"is_limited": False}, "plain": {"rho": 0}, "robust": {}}
    scenarios |= {"heedless": {"ignores_it": True}} if ranks == 1 else {}
    outcomes = run_scenarios(tmp_path, scenarios, ranks=ranks, script="tight_memory.py")
    assert "error" not in outcomes["plain"][-1]
    assert outcomes["robust"][0]["calls"] == outcomes["robust"][-1]["calls"]
    assert max(outcomes["robust"][0]["calls"]) <= max(outcomes["free"][0]["calls"]) / 3
    assert_same(outcomes["robust"][0], outcomes["free"][0], "limited")
    if ranks == 1:
        assert "allocate memory" in outcomes["heedless"][0]["error"]


@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_pass_keeps_no_cast_of_the_weights_and_has_the_same_gradient(is_sharded):
    """Sharded float32 weights are cast to bf16. Whole, frozen bf16 ones are widened."""
    model, x = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))), torch.randn(2, 256).requires_grad_()
    model.bfloat16().float().requires_grad_(is_sharded)
    with torch.autocast("cpu", enabled=is_sharded):
        (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    if is_sharded:
        network = Network(model, "cpu", torch.bfloat16, None, is_sharded=True)
    else:
        network = Network(model.bfloat16(), "cpu", None, torch.bfloat16, is_sharded=False)
    with MemoryMeter() as meter:
        output = network(x)
    assert meter.peak < 1.2 * 256 * 256 * 4
    assert torch.equal(torch.autograd.grad(output.square().sum(), x)[0], expected)
