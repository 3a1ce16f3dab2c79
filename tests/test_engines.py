"""DDP, FSDP2 and DeepSpeed on two real ranks: the one-process update, mixed precision and resuming."""

import importlib.util

import pytest
import torch
from launching import run_scenarios
from records import metric_rows, without_speed
from scenarios import assert_same, run_scenario

ENGINES = {
    "ddp": ("DistributedDataParallel", None),
    "fsdp2": ("FSDPNetwork", None),
    "zero1": ("DeepSpeedEngine", 1),
    "zero2": ("DeepSpeedEngine", 2),
    "zero3": ("DeepSpeedEngine", 3),
}
BASE = {"dtype": "float32", "gradient": "exact", "epsilon": 0.006, "steps": 12, "accumulation": 2}
PROBLEMS = {
    "robust": BASE,
    "audited": BASE | {"audit_batches": 1},
    "plain": BASE | {"rho": 0},
    "tuned": BASE | {"tuned": True, "steps": 2, "accumulation": 1},
    "poisoned": BASE | {"poisoned": True},
}
LAYOUTS = {
    "robust rows": {"sample_parallel": 1},
    "robust samples": {"sample_parallel": 2},
    "audited ungathered": {
        "sample_parallel": 2,
        "gather_once": False,
        "stress_batches": 1,
        "stress_radii": [],
    },
    "plain rows": {},
    "poisoned rows": {},
    "tuned rows": {},
}
# Dropout, BatchNorm, resampling and a loss scale: all that a checkpoint must capture. An epoch is 4 steps.
NOISY = BASE | {"gradient": "resampled", "noisy": True, "batch_size": 12, "precision": "fp16", "eval_every": 3}
NOISY |= {"objects": "shaped"}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return {name: run_scenario(tmp_path_factory.mktemp(name), **problem) for name, problem in PROBLEMS.items()}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES])
def launched(request, tmp_path_factory):
    """One launch an engine, as starting it takes longer than all of its scenarios."""
    engine, folder = request.param, tmp_path_factory.mktemp(request.param)
    if engine.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs the extra mtrobust[deepspeed]")
    run_scenario(folder / "from one", **BASE, stop_after=7)
    interrupted = NOISY | {"output": str(folder / "resumed")}
    scenarios = {name: PROBLEMS[name.split()[0]] | layout for name, layout in LAYOUTS.items()} | {
        "bf16": BASE | {"precision": "bf16", "sample_parallel": 2},
        "fp16": BASE | {"precision": "fp16", "sample_parallel": 2},
        "whole": NOISY,
        "mid-epoch": interrupted | {"stop_after": 2},
        "end of epoch": interrupted | {"stop_after": 4},
        "second epoch": interrupted | {"stop_after": 7},
        "resumed": interrupted,
        "from one": BASE,
        "to one": BASE | {"stop_after": 7},
    }
    outcomes = run_scenarios(folder, scenarios, engine)
    for name, ranks in outcomes.items():
        for outcome in ranks:
            assert "error" not in outcome, (name, outcome)
            assert (outcome["engine"], outcome["zero_stage"]) == ENGINES[engine]
            assert outcome["grid"][0] * outcome["grid"][1] == 2
    return folder, outcomes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gives_the_one_process_update(launched, one_process, layout):
    first, second = launched[1][layout]
    assert_same(first, one_process[layout.split()[0]], layout)
    assert first["calls"] == second["calls"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_the_replicated_state_float32_and_identical(launched, one_process, precision):
    first, second = launched[1][precision]
    for key in ("log_var", "lam"):
        assert first[key].dtype == torch.float32
        assert torch.equal(first[key], second[key])
    expected = one_process["robust"]["model"]["body.0.weight"]
    assert 1e-7 < (first["model"]["body.0.weight"] - expected).abs().max() < 3e-3, "close, but really rounded"


def test_a_resumed_run_equals_the_uninterrupted_one_bit_for_bit(launched):
    folder, outcomes = launched
    assert outcomes["second epoch"][0]["model"] is None
    assert_same(outcomes["resumed"][0], outcomes["whole"][0], "resumed", tolerance=0)
    whole, resumed = (without_speed(metric_rows(folder / name)) for name in ("whole", "resumed"))
    assert resumed == whole
    assert whole[-1]["skipped_steps"] < 6


def test_resumes_on_another_number_of_ranks(launched, one_process):
    folder, outcomes = launched
    assert_same(outcomes["from one"][0], one_process["robust"], "1 → 2")
    finished_alone = run_scenario(folder / "to one", **BASE)
    assert_same(finished_alone, one_process["robust"], "2 → 1")
    assert len(finished_alone["calls"]) < 0.6 * len(one_process["robust"]["calls"]), "resumed, not restarted"
