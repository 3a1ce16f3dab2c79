"""Layout changes speed only: real CPU ranks against one process."""

import pytest
import torch
from launching import run_scenarios
from scenarios import assert_same, run_scenario

from mtrobust.training.launch import pick_sample_parallel

# What is computed, and then how.
PROBLEMS = {
    "resampled": {"n_starts": 4},
    "defaults": {"dtype": "float32", "n_starts": 1, "n_samples": None, "audit_batches": 1, "eval_every": 20},
    "exact": {"gradient": "exact", "dtype": "float32", "epsilon": 0.006},
    "plain": {"rho": 0, "dtype": "float32"},
    "shaped": {"objects": "shaped", "steps": 6},
    "poisoned": {"poisoned": True},
}


def layouts(ranks):
    for sample in (size for size in (1, 2, 4) if ranks % size == 0):
        for accumulation in (1, 3):
            for problem in PROBLEMS if accumulation > 1 else ["resampled"]:
                layout = {"sample_parallel": sample, "accumulation": accumulation, "chunk_size": 40 // accumulation}
                yield f"{problem}-{sample}-{accumulation}", PROBLEMS[problem] | layout


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return {name: run_scenario(tmp_path_factory.mktemp(name), **problem) for name, problem in PROBLEMS.items()}


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_grid_gives_the_one_process_result(ranks, one_process, tmp_path):
    scenarios = dict(layouts(ranks))
    outcomes = run_scenarios(tmp_path, scenarios | {"bad grid": {"sample_parallel": 3}}, ranks=ranks)

    for outcome in outcomes.pop("bad grid"):
        assert f"must divide the number of ranks, {ranks}, found 3" in outcome["error"]
    for name, (first, *others) in outcomes.items():
        expected, sample = one_process[name.split("-")[0]], scenarios[name]["sample_parallel"]
        assert first["grid"] == (ranks // sample, sample)
        assert first["engine"] == ("DistributedDataParallel" if ranks > 1 else "Network")
        assert_same(first, expected, name)
        assert [first["metrics"][f"val_rows/{task}"] for task in ("dense", "kind", "rare")] == [13, 9, 3]
        for other in others:
            assert torch.equal(other["log_var"], first["log_var"])
            assert torch.equal(other["lam"], first["lam"])
            assert other["calls"] == first["calls"]
    assert one_process["poisoned"]["metrics"]["skipped_steps"] == 4
    # Each rank scores only its own starts.
    points = sum(outcomes[f"resampled-{ranks}-1"][0]["calls"])
    assert points <= 1.45 / ranks * sum(one_process["resampled"]["calls"])


@pytest.mark.parametrize(
    ("ranks", "rows", "samples", "expected"), [(8, 256, 8, 1), (8, 2, 64, 4), (4, 1, 8, 4), (4, 1, 1, 1)]
)
def test_samples_are_split_only_where_ranks_would_idle(ranks, rows, samples, expected):
    assert pick_sample_parallel(ranks, rows, samples) == expected


SPECS = ["t-NC-1-1", "t-NC-2-1", "t-NC-inf-2", "t-NC-3-3", "t-NLC-2-2-0.5", "t-NLC-1-2-2"]
VARIANTS = {
    **{spec: {"cost": spec, "loss": "huber"} for spec in SPECS},
    **{name: {"objects": name} for name in ("elastic", "distribution", "confined", "inner")},
    "half-sphere": {"objects": "half-sphere", "rho": 0.9},
    "by task": {"rho": [0.3, 0.1, 0], "cost": ["t-NC-2-2", "t-NLC-inf-1", "t-NC-2-2"], "gradient": "exact"},
    "shared": {"adversary": "shared", "audit_batches": 1},
    "ball": {"cost": ["t-NC-2-inf", "t-NC-inf-inf", "t-NC-2-2"], "audit_batches": 1},
    "uw-so": {"weighting": "uw-so"},
    "fixed": {"weighting": "fixed", "task_weights": [1, 2, 0.5]},
    **{name: {"objects": name} for name in ("geometric mean", "random", "imtl")},
    "plain geometric mean": {"objects": "geometric mean", "rho": 0},
}


def test_every_cost_and_weighting_is_the_same_on_two_ranks_and_through_a_resume(tmp_path):
    """Samples are split up to step 4, and rows after it."""
    scenarios = {}
    for name, variant in VARIANTS.items():
        common = variant | {"steps": 7, "output": str(tmp_path / "two" / name)}
        scenarios[f"{name}, stopped"] = common | {"sample_parallel": 2, "stop_after": 4, "chunk_size": 30}
        scenarios[name] = common | {"sample_parallel": 1, "accumulation": 2}
    outcomes = run_scenarios(tmp_path / "two", scenarios)
    for name, variant in VARIANTS.items():
        assert outcomes[f"{name}, stopped"][0].get("grid") == (1, 2), outcomes[f"{name}, stopped"]
        expected = run_scenario(tmp_path / name, **variant, steps=7)
        assert expected["metrics"]["skipped_steps"] == 0
        assert_same(outcomes[name][0], expected, name)
        assert outcomes[name][0]["calls"] == outcomes[name][1]["calls"]
