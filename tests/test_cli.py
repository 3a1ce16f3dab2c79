"""The commands, as users type them."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from launching import BIN, ROOT, free_port, launcher, run
from records import PLANT_TASKS, cli, plant_rows, snapshot, write_csv

import mtrobust

QUICK = ["--steps", "150", "--width", "16", "--learning-rate", "0.02", "--no-wandb"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plant")
    table = write_csv(folder / "plant.csv", plant_rows())
    cli("train", "--data", table, "--eval-data", table, *PLANT_TASKS, *QUICK, "--output", folder / "run")
    return folder / "run"


def test_predicts_new_rows_in_the_users_units(trained, tmp_path, capsys):
    rows = plant_rows(50, seed=1)
    inputs = write_csv(tmp_path / "new.csv", [row[:4] for row in rows])
    cli("predict", trained, "--data", inputs, inputs)
    header, *predicted = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["yield", "grade"]
    assert predicted[:50] == predicted[50:]
    assert np.mean([abs(float(found[0]) - float(row[4])) for found, row in zip(predicted, rows[1:], strict=False)]) < 4
    assert np.mean([found[1] == row[5] for found, row in zip(predicted, rows[1:], strict=False)]) > 0.85
    assert mtrobust.load(trained).predict(inputs)["grade"].tolist() == [row[1] for row in predicted[:50]]


def test_the_readmes_loop_trains():
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], scope)
    assert scope["uw"].log_var.all()
    assert scope["robust"].readings.budget_used.tolist() == pytest.approx([1, 1, 1], abs=0.05)


def test_users_text_stays_text(tmp_path, capsys):
    table = write_csv(tmp_path / "t.csv", [["x", "=[/bold]"], *[[-1, "=1+1"], [0, "-2"], [1, "@SUM(A1)"]] * 4])
    cli("train", "--data", table, "--classification", "=[/bold]", *QUICK, "--output", tmp_path / "run")
    assert "=[/bold]" in capsys.readouterr().out
    cli("predict", tmp_path / "run", "--data", table)
    assert capsys.readouterr().out.split()[:4] == ["'=[/bold]", "'=1+1", "-2", "'@SUM(A1)"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--regression", "profit"], "no column 'profit'"),
        ([], "at least one target"),
        (["--regression", "yield", "--ignore", "Yield"], "named twice"),
        (["--regression", "grade"], "row 2, column 'grade'"),
        ([*PLANT_TASKS, "--sample-parallel", "2"], "must divide the number of ranks, 1"),
        ([*PLANT_TASKS, "--eval-data", "nowhere.csv"], "nowhere.csv does not exist"),
        ([*PLANT_TASKS, "--best-metric", "total"], "best_metric must be one of"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, arguments, cause):
    with pytest.raises(SystemExit, match=f"^mtrobust: error: .*{cause}"):
        cli("train", "--data", write_csv(tmp_path / "t.csv", plant_rows(30)), *arguments, "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_bad_setting_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("train", "--data", "t.csv", *PLANT_TASKS, "--rho", "-1", "--output", tmp_path / "run")
    assert "rho must be a finite number ≥ 0, found -1.0" in " ".join(capsys.readouterr().err.replace("│", "").split())


def test_a_folder_with_another_run_is_left_alone_and_every_rank_says_why(trained):
    before = snapshot(trained)
    command = ["-m", "mtrobust", "train", "--data", trained.parent / "plant.csv", *PLANT_TASKS, "--output", trained]
    result = run([*launcher(), *command], check=False)
    assert result.returncode
    assert result.stderr.count("holds another run") == 2
    assert snapshot(trained) == before


def test_a_launch_that_would_start_too_few_ranks_is_refused(trained, tmp_path):
    options = ["--cpu", "--num_processes", 2, "--main_process_port", free_port()]
    command = ["-m", "mtrobust", "train", "--data", trained.parent / "plant.csv", *PLANT_TASKS, "--output", tmp_path]
    result = run([BIN / "accelerate", "launch", *options, *command], check=False)
    assert "asked for several processes and started one" in result.stderr
    assert not snapshot(tmp_path)


def test_dashboard_spec_has_every_tasks_panels(trained, capsys):
    cli("dashboard", trained, "--spec")
    sections = json.loads(capsys.readouterr().out)["section"]["panelBankConfig"]["sections"]
    for task, section in zip(["yield", "grade"], sections, strict=False):
        keys = [["sigma2"], ["robust_loss", "loss"], ["val_robust_loss", "val_loss"], ["lambda"], ["budget_used"]]
        keys += [["ess"], ["search_quality"]]
        assert [panel["config"]["metrics"] for panel in section["panels"]] == [
            [f"{k}/{task}" for k in ks] for ks in keys
        ]
    assert [section["name"] for section in sections if section["panels"]] == ["yield", "grade", "speed"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(tmp_path, origin):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "mtrobust", source / "mtrobust", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source])
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            subprocess.run([*git, *step], cwd=source, check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    # A new environment that borrows the dependencies, but not this one's editable install.
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    Path(packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run([tmp_path / "env/bin/python", "-m", "pip", "install", *options, requirement], cwd=tmp_path)
    shutil.rmtree(source)
    assert (
        str(packages)
        in run([tmp_path / "env/bin/python", "-c", "import mtrobust; print(mtrobust)"], cwd=tmp_path).stdout
    )

    printed = run([tmp_path / "env/bin/mtrobust", "demo"], cwd=tmp_path).stdout
    clean, _, worst = ([float(value) for value in pair] for pair in re.findall(r"([\d.]+)% │\s+([\d.]+)%", printed))
    assert min(clean) > 80
    assert worst[1] > worst[0] + 20
