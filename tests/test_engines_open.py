"""A user's own data, optimiser, metrics and callbacks, on two real ranks of each engine."""

import importlib.util

import pytest
from jobs import run_job
from launching import run_scenarios
from records import metric_rows, without_speed
from scenarios import assert_same

ENGINES = {
    "ddp": "DistributedDataParallel",
    "fsdp2": "FSDPNetwork",
    "zero2": "DeepSpeedEngine",
    "zero3": "DeepSpeedEngine",
}
TEXT = {"job": "text", "mixing_weights": {"tagged": 1, "rated": 2}, "ema_decay": 0.8, "eval_every": 4, "rho": 0.3}
IMAGES = {"job": "images", "ema_decay": 0.8, "eval_every": 4}
PROBLEMS = {
    "text": TEXT | {"audit_batches": 1},
    "plain": TEXT | {"rho": 0},
    "shared": TEXT | {"adversary": "shared"},
    "stopped": IMAGES | {"options": {"stop_at": 5}},
    **{
        name: IMAGES | {"options": {"optimizer": name}}
        for name in ("default", "sgd", "fused", "adagrad", "nadam", "adafactor")
    },
}
UNGATHERED = {"gather_once": False, "stress_batches": 1, "stress_radii": []}
LAYOUTS = {
    "text rows": {"sample_parallel": 1, "accumulation": 2} | UNGATHERED,
    "text samples": {"sample_parallel": 2} | UNGATHERED,
    "plain rows": {"accumulation": 2},
    "shared rows": {},
    "stopped rows": {},
    "sgd samples": {"sample_parallel": 2, "workers": 1},
    **{f"{name} rows": {} for name in ("default", "sgd", "fused", "adagrad", "nadam", "adafactor")},
}
OWN_LOOPS = {"rows": {}, "samples": {"sample_parallel": 2, "pads_alike": True}, "plain": {"rho": 0}}
# 25 rows in batches of 3 leave a rank with one row, and end in a batch of one.
NORMED = IMAGES | {"options": {"normed": True}, "batch_size": 3, "steps": 10, "accumulation": 2}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return {name: run_job(tmp_path_factory.mktemp(name), **problem) for name, problem in PROBLEMS.items()}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES])
def launched(request, tmp_path_factory):
    engine, folder = request.param, tmp_path_factory.mktemp(request.param)
    if engine.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs the extra mtrobust[deepspeed]")
    scenarios = {}
    for name, layout in LAYOUTS.items():
        whole = scenarios[name] = PROBLEMS[name.split()[0]] | layout
        scenarios[f"{name}, first part"] = whole | {"output": str(folder / f"{name}, resumed"), "stop_after": 3}
        scenarios[f"{name}, resumed"] = whole
    for name in ("text", "sgd", "nadam"):
        run_job(folder / f"{name} from one", **PROBLEMS[name], stop_after=3)
        scenarios |= {f"{name} from one": PROBLEMS[name], f"{name} to one": PROBLEMS[name] | {"stop_after": 3}}
    constant = TEXT | {"schedule": "constant", "warmup": 0}
    scenarios |= {
        "long": constant,
        "short": constant | {"steps": 4, "output": str(folder / "extended")},
        "extended": constant,
        "reopened": constant | {"output": str(folder / "extended")},
        "warm": TEXT | {"init_from": str(folder / "long")},
        "split stream": TEXT | {"options": {"split_by_rank": True}},
        "normed": NORMED,
        "normed plain": NORMED | {"rho": 0},
        "wrong label": {"job": "text", "options": {"wrong_label": True}, "rho": 0, "epochs": 1},
        **{f"own loop, {name}": {"job": "own loop"} | settings for name, settings in OWN_LOOPS.items()},
        "own loop, uneven": {"job": "own loop", "sample_parallel": 2},
    }
    outcomes = run_scenarios(folder, scenarios, engine, script="jobs.py")
    for name, ranks in outcomes.items():
        if name not in ("wrong label", "split stream", "own loop, uneven") and not (
            name.startswith("adafactor") and engine != "ddp"
        ):
            assert [outcome.get("engine", outcome) for outcome in ranks] == [ENGINES[engine]] * 2, name
    return folder, outcomes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_one_process_and_resumes_bit_for_bit(launched, one_process, layout):
    folder, outcomes = launched
    if "error" in outcomes[layout][0]:
        assert all("Adafactor needs whole ones" in outcome["error"] for outcome in outcomes[layout])
        return
    for outcome in outcomes[layout]:
        assert_same(outcome, one_process[layout.split()[0]], layout)
    assert outcomes[f"{layout}, first part"][0]["model"] is None
    assert_same(outcomes[f"{layout}, resumed"][0], outcomes[layout][0], layout, tolerance=0)
    assert without_speed(metric_rows(folder / f"{layout}, resumed")) == without_speed(metric_rows(folder / layout))


@pytest.mark.parametrize("name", ["text", "sgd", "nadam"])
def test_resumes_on_another_number_of_ranks(launched, one_process, name):
    folder, outcomes = launched
    assert_same(outcomes[f"{name} from one"][0], one_process[name], "1 → 2")
    assert_same(run_job(folder / f"{name} to one", **PROBLEMS[name]), one_process[name], "2 → 1")


def test_a_stop_on_one_rank_ends_the_run_on_all(launched):
    assert [(o["metrics"]["step"], o["metrics"]["seen"]) for o in launched[1]["stopped rows"]] == [(5, 5)] * 2


def test_extends_and_starts_from_another_run(launched, tmp_path):
    folder, outcomes = launched
    assert_same(outcomes["extended"][0], outcomes["long"][0], "extended", tolerance=0)
    assert_same(outcomes["reopened"][0], outcomes["long"][0], "reopened", tolerance=0)
    assert_same(outcomes["warm"][0], run_job(tmp_path, **TEXT, init_from=folder / "long"), "warm")


@pytest.mark.parametrize("name", ["normed", "normed plain"])
def test_batch_norm_never_gets_one_row(launched, name):
    metrics = launched[1][name][0]["metrics"]
    assert (metrics["step"], metrics["skipped_steps"]) == (10, 0)


def test_a_stream_that_the_user_split_by_rank_is_refused(launched):
    assert all("differ in their training data" in outcome["error"] for outcome in launched[1]["split stream"])


def test_a_wrong_label_on_one_rank_is_named_on_both(launched):
    folder, outcomes = launched
    assert all("task 'tags' takes labels 0 to 2" in outcome["error"] for outcome in outcomes["wrong label"])
    assert (folder / "wrong label" / "run.json").exists(), "it was found in training"


@pytest.mark.parametrize("name", OWN_LOOPS)
def test_a_users_own_loop_gives_the_one_process_result_on_both_ranks(launched, name):
    first, second = launched[1][f"own loop, {name}"]
    assert_same(first, run_job(None, "own loop", **OWN_LOOPS[name] | {"sample_parallel": 1}), name)
    assert_same(first, second, name, tolerance=0)


def test_ranks_that_pool_rows_of_different_lengths_are_both_told(launched):
    assert all("Pad them to one length" in outcome["error"] for outcome in launched[1]["own loop, uneven"])
