"""On a GPU, where there is one; compilation and 16 bits are also checked without."""

import copy

import pytest
import torch
from launching import BIN, free_port, run_scenarios
from scenarios import TASKS, Net, assert_same, data

from mtrobust import RobustLoss

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
EXACT = {"gradient": "exact", "epsilon": 0.006, "steps": 8}


def premium_and_gradient(model, device, **options):
    x, *y = (tensor.to(device) for tensor in data(16, 0).tensors)
    robust, model = RobustLoss(TASKS, gradient="exact", **options), copy.deepcopy(model).to(device)
    losses = robust(model, x, y)
    losses.sum().backward()
    return (losses.detach() - robust.readings.loss).cpu(), model.body[0].weight.grad.cpu()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_compiled_loss_equals_the_eager_one(device):
    model, graphs = Net(noisy=False), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = premium_and_gradient(model, device, lam=5.0, compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    torch.testing.assert_close(found, premium_and_gradient(model, "cpu", lam=5.0), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rho", [0.01, 1.0])
def test_mixed_precision_keeps_the_premium(device, dtype, rho):
    model = Net(noisy=False)
    with torch.autocast(device, dtype):
        found, _ = premium_and_gradient(model, device, rho=rho)
    torch.testing.assert_close(found, premium_and_gradient(model, "cpu", rho=rho)[0], rtol=0.05, atol=0)


@needs_gpu
def test_a_run_as_cuda_graphs_equals_the_eager_one(tmp_path):
    common = {"dtype": "float32", "steps": 8, "n_starts": 1, "n_samples": None, "counts_calls": False}
    scenarios = {"eager": common, "compiled": common | {"compile": True}}
    outcomes = run_scenarios(tmp_path, scenarios, ranks=1, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert outcomes["compiled"][0]["device"] == "cuda"
    assert_same(outcomes["compiled"][0], outcomes["eager"][0], "compiled")


@needs_gpu
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ranks_on_one_gpu_give_the_cpus_result(tmp_path, backend, ranks):
    scenarios = {"exact": EXACT | {"sample_parallel": ranks}}
    scenarios |= {precision: EXACT | {"dtype": "float32", "precision": precision} for precision in ("bf16", "fp16")}
    start = [BIN / "torchrun", "--nproc-per-node", ranks, "--master-port", free_port()]
    environment = {"SCENARIO_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "0", "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
    outcomes = run_scenarios(tmp_path / "gpu", scenarios, ranks=ranks, start_with=start, env=environment)
    expected = run_scenarios(tmp_path / "cpu", {"exact": EXACT}, ranks=1)["exact"][0]
    assert (outcomes["exact"][0]["device"], outcomes["exact"][0]["backend"]) == ("cuda", backend)
    assert_same(outcomes["exact"][0], expected, backend)
    for precision in ("bf16", "fp16"):
        torch.testing.assert_close(
            outcomes[precision][0]["model"], expected["model"], rtol=0, atol=3e-3, check_dtype=False
        )
