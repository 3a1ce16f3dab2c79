"""The text, dense and language-model recipes: on two ranks of each engine, resumed, and against plain loops."""

import importlib.util
from pathlib import Path

import pytest
from launching import run_scenarios
from recipe_runs import run_quick, write_stand_ins
from scenarios import assert_same

RECIPES = ["text", "dense", "language_model"]
ENGINES = {"ddp": "DistributedDataParallel", "fsdp2": "FSDPNetwork", "zero3": "DeepSpeedEngine"}
LAYOUTS = {"rows": {"sample_parallel": 1, "gather_once": False}, "samples": {"sample_parallel": 2}}

pytestmark = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist"
)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    return folder, write_stand_ins(folder)


@pytest.fixture(scope="module")
def jobs(stand_ins):
    folder, models = stand_ins
    arguments = {
        "text": {"data": str(folder), "encoder": models["text"]},
        "dense": {},
        "language_model": {"data": str(folder), "model": models["language_model"]},
    }
    # On a smooth loss a third point nearly ties with the second, and float32's rounding would choose between them.
    search = {"search_steps": 2, "audit_batches": 0}
    return {name: {"recipe": name, "arguments": arguments[name], **search} for name in RECIPES}


@pytest.fixture(scope="module")
def one_process(jobs, tmp_path_factory):
    return {name: run_quick(tmp_path_factory.mktemp(name), **job) for name, job in jobs.items()}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(f"recipes {name}")) for name in ENGINES]
)
def launched(request, jobs, tmp_path_factory):
    engine, folder, scenarios = request.param, tmp_path_factory.mktemp(request.param), {}
    if engine == "zero3" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs the extra mtrobust[deepspeed]")
    for recipe, job in jobs.items():
        for layout, settings in LAYOUTS.items():
            name = f"{recipe} {layout}"
            stopped = job | settings | {"stop_after": 2, "output": str(folder / f"{name} resumed")}
            scenarios |= {name: job | settings, f"{name} stopped": stopped, f"{name} resumed": job | settings}
    outcomes = run_scenarios(folder, scenarios, engine, script="recipe_runs.py")
    for name, ranks in outcomes.items():
        assert [outcome.get("engine", outcome) for outcome in ranks] == [ENGINES[engine]] * 2, name
    return outcomes


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_matches_one_process_and_resumes_bit_for_bit(launched, one_process, recipe, layout):
    name = f"{recipe} {layout}"
    assert launched[name][0]["grid"] == ((2, 1) if layout == "rows" else (1, 2))
    assert_same(launched[name][0], one_process[recipe], name)
    assert launched[f"{name} stopped"][0]["model"] is None
    assert_same(launched[f"{name} resumed"][0], launched[name][0], name, tolerance=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_without_shifts_it_equals_a_plain_pytorch_loop(stand_ins, tmp_path, recipe):
    from recipes_at_zero import settings, weights_apart

    gap, moved = weights_apart(
        recipe, settings(recipe, tmp_path, rho=0, steps=10, batch_size=4), *stand_ins, quick=True
    )
    assert gap < 1e-5 < moved / 20
