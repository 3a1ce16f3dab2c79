"""The step can be captured: it reads nothing back from the device, and compiles without a break."""

from functools import partial

import pytest
import torch
from launching import run_scenarios
from scenarios import assert_same, build, data, run_scenario
from torch.utils._python_dispatch import TorchDispatchMode

from mtrobust.core import modes

DEFAULTS = {"dtype": "float32", "n_starts": 1, "n_samples": None, "batch_size": 9}
VARIANTS = {
    "defaults": {},
    "plain": {"rho": 0},
    "shared, tilted": {"adversary": "shared", "cost": "t-NC-1-2", "n_starts": 2, "n_samples": 2},
    "ball, bounds": {"cost": ["t-NC-inf-inf", "t-NLC-2-2", "t-NLC-2-2"], "objects": "bounded"},
    "shaped": {"objects": "shaped"},
    "inner": {"objects": "inner"},
}


def started(folder, **settings):
    """A step whose tasks all have their first λ, and a batch for it."""
    trainer = build(folder, **DEFAULTS | settings, steps=6)
    trainer.fit(data(45, 0))
    x, *y = data(9, 0).tensors
    return trainer.parts._step, trainer.criterion.read(x, y), trainer.grid.share(9)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_runs_on_the_meta_device(tmp_path, monkeypatch, variant):
    """Its tensors have no values, so `item`, `tolist`, `cpu`, a boolean mask or a branch on a value would all raise."""
    step, batch, share = started(tmp_path, noisy=True, **VARIANTS[variant])
    meta, engine = torch.device("meta"), step.engine
    monkeypatch.setattr(engine.launch, "device", meta)
    step.robust.multiplier.unstarted()
    for module in (engine.model, engine.loss_scale, step.robust, step.balancer, step.meter):
        module.to(meta)
    step.balancer._trained, engine._parameters = list(step.balancer.parameters()), dict(engine.model.named_parameters())
    monkeypatch.setattr(engine.optimizer, "step", lambda **_: None)  # torch has no fused AdamW for this device
    monkeypatch.setattr("mtrobust.robust.loss.require_attackable", lambda *_: None)
    step(6, batch, share)
    assert step.meter.sums.is_meta
    assert engine.model.body[0].weight.grad.is_meta
    for read in (torch.Tensor.tolist, torch.Tensor.cpu, lambda tensor: tensor[tensor > 0], lambda t: bool(t[0])):
        with pytest.raises((RuntimeError, NotImplementedError)):
            read(step.robust.lam)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_sixteen_bit_step_reads_no_value_back(tmp_path, precision):
    """The meta device has no autocast."""

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in function.tags, function
            return function(*args, **kwargs or {})

    step, batch, share = started(tmp_path, noisy=True, precision=precision)
    plan = step.robust.plan(step.engine.model, batch, step.grid, batch.labelled)  # from labels still on the host
    step.robust.plan = lambda *_: plan
    step.robust.multiplier.unstarted()
    with Reads():
        step(6, batch, share)
        with pytest.raises(AssertionError):
            step.robust.lam[0].item()


@pytest.fixture
def compile_whole(monkeypatch):
    """Makes any break in a graph an error."""

    def use(backend):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend=backend))

    yield use
    modes.compiled.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_compiled_run_has_no_break_and_equals_the_eager_one(tmp_path, compile_whole, variant):
    compile_whole("inductor" if variant == "defaults" else "eager")
    settings = DEFAULTS | VARIANTS[variant] | {"steps": 6, "dtype": "float32" if variant == "defaults" else "float64"}
    expected = run_scenario(tmp_path / "eager", counts_calls=False, **settings)
    assert_same(run_scenario(tmp_path / "compiled", counts_calls=False, compile=True, **settings), expected, variant)


def test_a_new_step_and_learning_rate_compile_nothing_again(tmp_path, compile_whole):
    compile_whole("eager")
    step, batch, share = started(tmp_path, precision="bf16", compile=True)
    step(6, batch, share)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(3, batch, share)  # at another learning rate


def test_two_compiled_ranks_equal_one_eager_process(tmp_path):
    settings = DEFAULTS | {"steps": 6, "n_starts": 2, "epsilon": 0.006, "counts_calls": False}
    scenarios = {"split": settings | {"compile": True, "sample_parallel": 2}}
    outcomes = run_scenarios(tmp_path / "two", scenarios)
    assert_same(outcomes["split"][0], run_scenario(tmp_path / "one", **settings), "compiled")
