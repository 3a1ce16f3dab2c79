"""--config FILE.yaml, and the one that each run saves."""

import json
import sys
from pathlib import Path

import pytest
import torch
import yaml
from records import PLANT_TASKS, cli, plant_rows, wandb_records, write_csv

from mtrobust import TrainConfig
from mtrobust.cli import run_recipe
from mtrobust.storage import load_tensors


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header, *rows = plant_rows(60)
    write_csv(tmp_path / "plant.csv", [["NO", *header[1:]], *rows])
    return tmp_path


def recipe_arguments(monkeypatch, text, *flags):
    def recipe(data: str = "here", training: TrainConfig = TrainConfig(output=Path("run"), epochs=3)) -> None:  # noqa: B008
        found.append((data, training))

    found = []
    Path("my.yaml").write_text(text, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["recipe.py", "--config", "my.yaml", *flags])
    run_recipe(recipe)
    return found[0]


def test_a_recipe_reads_the_file_as_its_flags_would_and_flags_go_on_top(folder, monkeypatch):
    text = """\ufeff
data: -x y
learning-rate: 1e-3
Rho: [0.1, 0.2]
precision: no
gather_once: false
wandb: no
quiet: true
mixing_weights: {news: 2, "007": 1}
wandb_tags: [on, 1.10]
seed: 3
lam:
"""
    data, config = recipe_arguments(monkeypatch, text, "--seed=4", "--no-quiet")
    settings = {"learning_rate": 1e-3, "rho": (0.1, 0.2), "precision": "no", "gather_once": False, "wandb": False}
    settings |= {"mixing_weights": {"news": 2, "007": 1}, "wandb_tags": ("on", "1.10"), "seed": 4, "epochs": 3}
    assert (data, config) == ("-x y", TrainConfig(output=Path("run"), **settings))


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [("", ["--steps", "5"], (5, None)), ("steps: 7", [], (7, None)), ("steps: 7", ["--epochs", "2"], (2000, 2))],
)
def test_steps_and_epochs_replace_each_other(folder, monkeypatch, text, flags, expected):
    _, config = recipe_arguments(monkeypatch, text, *flags)
    assert (config.steps, config.epochs) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("roh: 1", "line 1: this command has no setting 'roh'; did you mean rho"),
        ("rho: 1\nrho: 2", "line 2: rho is set twice"),
        ("- rho", "must hold lines like"),
        ("rho: [", "cannot read the config"),
        ("rho: [[1]]", "nested too deeply"),
        ("rho: " + "[" * 9999, "nested too deeply"),
        ("#" * 2**21, "over the limit"),
        ("quiet: maybe", "must be true or false"),
        ("seed:", "seed needs a value"),
        ("wandb_tags: [a, --output, b]", "cannot start with a dash"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_one_line_that_names_the_cause(folder, monkeypatch, text, cause):
    with pytest.raises(SystemExit, match=cause):
        recipe_arguments(monkeypatch, text)


def test_the_saved_config_repeats_the_run_and_other_commands_take_one(folder, capsys):
    flags = ["--data", "plant.csv", "--regression", "NO", "yield", "--epochs", 2, "--batch-size", 16, "--no-wandb"]
    cli("train", *flags, "--rho", 0.2, "--ignore", "grade", "--width", 8, "--output", "first", "--stop-after", 3)
    cli("train", "--config", "first/config.yaml")
    cli("train", "--config", "first/config.yaml", "--output", "second")
    first, second = (load_tensors(folder / name / "model.safetensors")[0] for name in ("first", "second"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert yaml.safe_load((folder / "second" / "config.yaml").read_text())["regression"] == ["NO", "yield"]

    (folder / "evaluate.yaml").write_text("folder: nowhere\ndata: plant.csv\nradii: []\njson: true")
    capsys.readouterr()
    cli("evaluate", "first", "--config", "evaluate.yaml")
    assert json.loads(capsys.readouterr().out)["tasks"]["NO"]["rows"] == 60
    (folder / "report.yaml").write_text("runs: [first, second]\noutput: both.html")
    cli("report", "--config", "report.yaml")
    assert "second" in (folder / "both.html").read_text()


def test_tunes_saved_configs_repeat_the_search_and_the_final_run(folder):
    flags = ["--data", "plant.csv", *PLANT_TASKS, "--group", "site", "--radii", 0.2, "--steps", 3, "--no-wandb"]
    cli("tune", *flags, "--output", "first")
    cli("tune", "--config", "first/config.yaml", "--output", "second")
    cli("train", "--config", "first/final/config.yaml", "--output", "third")
    states = [load_tensors(folder / name / "model.safetensors")[0] for name in ("first/final", "second/final", "third")]
    torch.testing.assert_close(states[1:], states[:1] * 2, rtol=0, atol=0)


def test_a_users_own_file_in_the_folder_is_kept_and_names_the_wandb_run(folder):
    text = "# mine\ndata: plant.csv\nregression: yield\nsteps: 2\noutput: run\n"
    text += "wandb_name: first try\nwandb_group: plants\nwandb_tags: [a, b]\nwandb_entity: team\n"
    (folder / "run").mkdir()
    (folder / "run" / "config.yaml").write_text(text)
    cli("train", "--config", "run/config.yaml")
    assert (folder / "run" / "config.yaml").read_text() == text
    assert (folder / "run" / "config.saved.yaml").exists()
    (path,) = folder.glob("run/wandb/offline-run-*/run-*.wandb")
    (run,) = (record.run for record in wandb_records(path) if record.HasField("run"))
    assert (run.display_name, run.run_group, list(run.tags), run.entity) == ("first try", "plants", ["a", "b"], "team")
