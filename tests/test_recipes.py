"""Each recipe's quick mode on two ranks in bf16 with the starts split, on its real data."""

import importlib.util
import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from launching import ROOT, launcher, run
from recipe_runs import run_quick, write_stand_ins
from records import metric_rows, without_speed
from safetensors.torch import load_file

from mtrobust.storage import load_tensors

ENGINES = {"ddp": "DDP", "fsdp2": "FSDP2", "zero3": "DeepSpeed ZeRO 3"}
FASHION = Path("/usr/share/datasets/fashion-mnist")
# Without the CPU's own instructions, a convolution in bf16 takes many times as long.
CONVOLUTIONS = "bf16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else "no"


def run_recipe(name, engine, folder, *arguments, **environment):
    options = [
        "--quick",
        "--sample-parallel",
        2,
        "--n-starts",
        2,
        "--precision",
        CONVOLUTIONS if name in ("images", "dense") else "bf16",
        "--no-wandb",
        "--output",
        folder,
    ]
    result = run([*launcher(engine), ROOT / "recipes" / f"{name}.py", *options, *arguments], env=environment)
    assert f"{ENGINES[engine]} on cpu, grid 1 × 2" in result.stderr
    row = metric_rows(folder)[-1]
    tasks = [key.partition("/")[2] for key in row if key.startswith("robust_loss/")]
    assert row["skipped_steps"] == 0
    assert all(
        row[f"robust_loss/{task}"] > row[f"loss/{task}"] and math.isfinite(row[f"val_loss/{task}"]) for task in tasks
    )
    assert (folder / "evaluation.json").exists()
    return row, tasks, load_tensors(folder / "model.safetensors")[0]


@pytest.fixture
def fashion():
    if not FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")


def test_beijing(real_data, tmp_path):
    row, tasks, _ = run_recipe("beijing_air", "ddp", tmp_path, "--data", real_data("beijing_air"))
    assert len({row[f"val_rows/{task}"] for task in tasks}) == 6, "each task has its own missing labels"


@pytest.mark.usefixtures("fashion")
@pytest.mark.parametrize(("engine", "frozen"), [("ddp", True), ("zero3", False)])
def test_images(tmp_path, engine, frozen):
    if not importlib.util.find_spec("timm"):
        pytest.skip("needs the extra mtrobust[images]")
    *_, state = run_recipe("images", engine, tmp_path, "--frozen" if frozen else "--no-frozen")
    assert state["backbone.bn1.num_batches_tracked"] == (0 if frozen else 3)


@pytest.mark.usefixtures("fashion")
def test_the_tuning_recipes_sweep_runs_one_trial_of_the_script(tmp_path):
    if not importlib.util.find_spec("timm"):
        pytest.skip("needs the extra mtrobust[images]")
    tiny = ["--backbone", "test_resnet", "--no-pretrained", "--scenes", 120, "--steps", 2, "--batch-size", 4]
    command = [ROOT / "recipes" / "tune_images.py", *tiny, "--radii", 0.2, "--no-wandb", "--output", tmp_path]
    sweep = json.loads(run([sys.executable, *command, "--sweep"]).stdout)
    assert sweep["parameters"]["trial"]["values"] == [0, 1], "the allowance needs a plain trial"
    macros = {"${interpreter}": sys.executable, "${program}": sweep["program"], "${args}": "--trial=1"}
    run([macros.get(part, part) for part in sweep["command"]])
    assert sweep["metric"]["name"] in metric_rows(tmp_path / "rho-0.2-fold-0")[-1]


@pytest.mark.usefixtures("fashion")
def test_dense(tmp_path):
    assert run_recipe("dense", "ddp", tmp_path)[1] == ["segmentation", "offset"]


@pytest.mark.parametrize(("name", "option"), [("text", "--encoder"), ("language_model", "--model")])
def test_recipes_of_text(real_data, tmp_path, name, option):
    arguments = ["--data", real_data("emobank"), option, write_stand_ins(tmp_path)[name], "--weight-decay", 0]
    *_, state = run_recipe(name, "zero3", tmp_path / "run", *arguments)
    if name == "text":
        key = "embeddings.word_embeddings.weight"
        moved = (state[f"encoder.{key}"] != load_file(tmp_path / name / "model.safetensors")[key]).any(1)
        assert moved[:5].tolist() == [False, True, True, True, False], "the tokens that occur still learn"


def test_lora(real_data, tmp_path):
    arguments = ["--data", real_data("emobank"), "--model", write_stand_ins(tmp_path)["language_model"]]
    *_, state = run_recipe("lora", "fsdp2", tmp_path / "run", *arguments)
    assert state["language.base_model.model.transformer.wte.weight"].dtype == torch.bfloat16
    for key, tensor in load_file(tmp_path / "run" / "adapter" / "adapter_model.safetensors").items():
        assert torch.equal(tensor, state[f"language.{key.replace('.weight', '.default.weight')}"])
        assert tensor.any()


@pytest.mark.usefixtures("fashion")
def test_the_image_recipes_validate_on_neither_training_nor_test_items():
    import fashion

    splits = ("fit", "validation", "test")
    fit, validation, test = ({bytes(item.numpy()) for item in fashion.read_items(str(FASHION), s)[0]} for s in splits)
    assert len(validation) == 5000
    assert not validation & (fit | test)


@pytest.mark.parametrize("name", ["gas_turbine", "beijing_air"])
def test_a_table_recipes_best_model_does_not_depend_on_its_test_data(real_data, tmp_path, name):
    test_files = {"gas_turbine": "gt_201[45].csv", "beijing_air": "*Dingling*"}[name]
    copy = shutil.copytree(real_data(name), tmp_path / "data", copy_function=shutil.copyfile)
    for path in copy.glob(test_files):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:100]))
    for output, data in {"whole": real_data(name), "cut": copy}.items():
        run_quick(tmp_path / output, name, {"data": data}, rho=0, stress_batches=0)
    assert without_speed(metric_rows(tmp_path / "whole")) == without_speed(metric_rows(tmp_path / "cut"))
