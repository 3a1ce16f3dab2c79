"""The real W&B client, offline or against loopback."""

import json
import os
import sys

import pytest
from launching import BIN, free_port, launcher, run
from records import PLANT_TASKS, cli, metric_rows, plant_rows, snapshot, wandb_run, write_csv
from wandb_server import serving


@pytest.fixture
def command(tmp_path):
    table = write_csv(tmp_path / "plant.csv", plant_rows())
    # With no validation there are no charts, which the stand-in server could not store.
    settings = ["--steps", 25, "--rho", 0.1, "--holdout", 0]
    return ["-m", "mtrobust", "train", "--data", table, *PLANT_TASKS, *settings, "--output", tmp_path / "run"]


@pytest.fixture
def online(tmp_path):
    """No credentials, and a server address on loopback where nothing listens."""
    address = f"http://127.0.0.1:{free_port()}"
    home = {name: str(tmp_path / "home") for name in ("HOME", "WANDB_CONFIG_DIR", "NETRC")}
    return home | {"WANDB_MODE": "online", "WANDB_BASE_URL": address, "WANDB_API_KEY": ""}


def test_two_ranks_with_no_key_log_one_offline_run(command, online, tmp_path):
    result = run([*launcher(), *command, "--sample-parallel", 2], env=online | {"MY_TOKEN": "hunter2"})
    assert result.stderr.count("grid 1 × 2") == result.stderr.count("wandb sync") == 1
    _, config, rows = wandb_run(tmp_path / "run")
    assert (config["rho"], config["ranks"], config["tasks"]) == (0.1, 2, ["yield", "grade"])
    assert rows == metric_rows(tmp_path / "run")
    assert [row["step"] for row in rows] == [10, 20, 25]
    for key in ("sigma2", "robust_loss", "loss", "lambda", "budget_used", "ess"):
        assert all(row[f"{key}/{task}"] > 0 for row in rows for task in ("yield", "grade"))
    assert all(row["speed/rows_per_second"] > 0 and row["speed/memory_gb"] > 0 for row in rows)
    (stored,) = (path.read_bytes() for path in tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert not any(private in stored for private in (b"hunter2", b"plant.csv", b"south"))


def test_a_broken_wandb_does_not_end_training(command, tmp_path):
    result = run([sys.executable, *command, "--wandb-project", "not/allowed"])
    assert "W&B failed, and training goes on" in result.stderr
    assert metric_rows(tmp_path / "run")[-1]["step"] == 25


def stop_and_resume_from_earlier(command, folder, **options):
    command = [sys.executable, *command, "--log-every", 1, "--checkpoint-every", 10]
    run([*command, "--stop-after", 17], **options)
    (folder / "checkpoints" / "step-000000017.safetensors").unlink()  # as if killed at step 17
    return run(command, **options), json.loads((folder / "run.json").read_text())["run_id"]


def test_an_offline_resume_neither_loses_nor_doubles_steps(command, tmp_path):
    _, expected_id = stop_and_resume_from_earlier(command, tmp_path / "run")
    run_id, _, rows = wandb_run(tmp_path / "run")
    assert run_id == expected_id
    assert [row["step"] for row in rows] == list(range(1, 26))
    assert rows == metric_rows(tmp_path / "run")


def test_an_online_resume_continues_the_run_and_sends_each_step_once(command, online, tmp_path):
    with serving() as server:
        account = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        result, run_id = stop_and_resume_from_earlier(command, tmp_path / "run", env=online | account)
    assert f"/runs/{run_id}" in result.stderr
    assert server.run_ids - {None} == {run_id}
    assert [row["step"] for row in server.history] == list(range(1, 26))


def test_wandbs_own_agent_runs_the_trials_of_a_sweep_which_tune_then_reuses(command, online, tmp_path):
    tune = ["tune", *command[3:], "--eval-data", command[4], "--radii", 0, 0.1]
    (tmp_path / "sweep.yaml").write_text(run([sys.executable, "-m", "mtrobust", *tune, "--sweep"]).stdout)
    with serving() as server:
        account = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        options = {"env": online | account | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}, "cwd": tmp_path}
        assert "wandb agent team/mtrobust/grid" in run([BIN / "wandb", "sweep", "sweep.yaml"], **options).stderr
        run([BIN / "wandb", "agent", "team/mtrobust/grid"], **options)
    assert server.run_ids - {None} == {"trial0", "trial1"}
    shown = [row["left_out_error"] for row in server.history if "left_out_error" in row]

    trials = snapshot(tmp_path / "run")
    cli(*tune, "--no-wandb")
    assert trials.items() <= snapshot(tmp_path / "run").items()
    judged = json.loads((tmp_path / "run" / "tuning.json").read_text())["trials"]
    assert shown == pytest.approx([trial["shifted"] for trial in judged])


def test_an_upload_that_times_out_is_not_reported_as_done(command, online):
    impatient = (
        "from mtrobust import cli; from mtrobust.reporting import tracking as t; t._NETWORK_SECONDS = 5; cli.main()"
    )
    with serving(stalls=True) as server:
        account = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "0" * 40}
        result = run([sys.executable, "-c", impatient, *command[2:]], env=online | account)
    assert "the upload to W&B did not finish. To send the rest: wandb sync" in result.stderr
    assert "W&B run:" not in result.stderr


def test_an_exported_run_id_goes_to_tunes_final_run_alone(command, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    cli("tune", *command[3:], "--eval-data", command[4], "--radii", 0, 0.1, "--no-wandb")
    ids = {path.parent.name: json.loads(path.read_text())["run_id"] for path in tmp_path.glob("run/*/run.json")}
    assert ids["final"] == "mine"
    assert len(set(ids.values())) == 3
