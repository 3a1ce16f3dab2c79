"""The shipped batch scripts on a real two-node cluster."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from cluster import running_cluster, wait_until, why_unavailable
from launching import ROOT, launcher, run
from records import PLANT_TASKS, metric_rows, plant_rows, wandb_run, without_speed, write_csv

pytestmark = pytest.mark.xdist_group("slurm")

SINGLE, MULTI = ROOT / "slurm" / "single_node.sbatch", ROOT / "slurm" / "multi_node.sbatch"


@pytest.fixture(scope="module")
def cluster():
    if reason := why_unavailable():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory() as folder, running_cluster(Path(folder)) as started:  # a socket's path is short
        yield started


def training(folder, steps):
    data = write_csv(folder / 'it\'s a "plant" $HOME.csv', plant_rows())
    return ["-m", "mtrobust", "train", "--data", data, *PLANT_TASKS, "--steps", steps, "--batch-size", 16, "--width", 8]


def without_charts(rows):
    """W&B's last row also has the stress test of the held-out rows."""
    return [{key: value for key, value in row.items() if not key.startswith(("evaluation", "stress/"))} for row in rows]


def last_step(folder):
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def test_survives_the_time_limit_and_pre_emption(cluster, tmp_path):
    command, output = [*training(tmp_path, 400), "--sample-parallel", 2], tmp_path / "my run"
    run([*launcher(), *command, "--output", tmp_path / "whole"])
    job = cluster("sbatch", "--parsable", MULTI, *command, "--output", output, cwd=tmp_path)

    wait_until(lambda: last_step(output) >= 20, "training to start")
    cluster("scancel", "--batch", "--signal=USR1", job)  # what --signal sends before the time limit
    wait_until(lambda: cluster.job(job)["Restarts"] == "1", "the requeue")
    stopped_at = last_step(output)
    wait_until(lambda: last_step(output) >= stopped_at + 20, "training to resume")
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true", cwd=tmp_path)
    wait_until(lambda: cluster.job(job)["Restarts"] == "2", "the pre-emption")
    ended = cluster.wait_for_end(job)

    log = (tmp_path / f"slurm-{job}.out").read_text()
    assert (ended["JobState"], ended["NumNodes"]) == ("COMPLETED", "2"), log
    assert log.count("saved and stopped") == log.count("resuming from step") == 2, log
    assert log.count("DDP on cpu, grid 1 × 2") == 3
    assert without_speed(metric_rows(output)) == without_speed(metric_rows(tmp_path / "whole"))
    assert (output / "model.safetensors").read_bytes() == (tmp_path / "whole" / "model.safetensors").read_bytes()
    run_id, config, rows = wandb_run(output)
    assert run_id == json.loads((output / "run.json").read_text())["run_id"]
    assert config["slurm_job_id"] == job
    assert without_charts(rows) == metric_rows(output)


def test_pre_emption_with_a_grace_time_outlasts_a_slow_save_and_requeues(cluster, tmp_path):
    """The save takes longer than the 30 s that torchrun allows."""
    arguments, config = training(tmp_path, 200)[2:], ROOT / "recipes" / "configs" / "fsdp2.yaml"
    command = ["--mixed_precision", "no", "--config_file", config, ROOT / "tests" / "slow_disk.py", *arguments]
    submit = ["env", "SLOW_SECONDS=40", "sbatch", "--parsable", "--partition=gentle"]
    job, output = cluster(*submit, MULTI, *command, "--output", "run", cwd=tmp_path), tmp_path / "run"
    wait_until(lambda: last_step(output) >= 10, "training to start")
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true", cwd=tmp_path)
    ended = cluster.wait_for_end(job)

    log = (tmp_path / f"slurm-{job}.out").read_text()
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), log
    assert log.count("saved and stopped") == log.count("resuming from step") == log.count("requeueing") == 1, log
    assert log.count("FSDP2 on cpu") == log.count("wandb sync") == 2, log
    assert [row["step"] for row in metric_rows(output)] == list(range(10, 201, 10))
    assert without_charts(wandb_run(output)[2]) == metric_rows(output)


def test_a_job_that_is_pre_empted_while_it_starts_is_requeued_but_not_its_later_crash(cluster, tmp_path):
    script = tmp_path / "starts.py"
    script.write_text(
        "import os, time\nassert 'SLURM_RESTART_COUNT' not in os.environ\nopen('started', 'w')\ntime.sleep(600)\n"
    )
    job = cluster("sbatch", "--parsable", "--partition=gentle", SINGLE, script, cwd=tmp_path)
    wait_until((tmp_path / "started").exists, "the job to start")
    cluster("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true", cwd=tmp_path)
    ended = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "1")


def test_the_doctor_passes_on_two_nodes(cluster, tmp_path):
    job = cluster("sbatch", "--parsable", MULTI, "-m", "mtrobust", "doctor", "--seconds", 170, cwd=tmp_path)
    assert cluster.wait_for_end(job)["JobState"] == "COMPLETED"
    assert "DDP on cpu, grid 1 × 2, float32" in (tmp_path / f"slurm-{job}.out").read_text()


def test_ranks_share_all_of_a_nodes_cpus_and_too_few_are_refused(cluster, tmp_path):
    script = tmp_path / "cpus.py"
    script.write_text("import os; print('step has', os.environ['SLURM_CPUS_ON_NODE'], os.environ['OMP_NUM_THREADS'])")
    submit = ["env", "-u", "OMP_NUM_THREADS", "MTROBUST_RANKS_PER_NODE=2", "sbatch", "--parsable", "--partition=wide"]
    for option, state, line in [
        ("--exclusive", "COMPLETED", "step has 4 2"),
        ("--cpus-per-task=2", "COMPLETED", "step has 2 1"),
        ("--nodes=1", "FAILED", "2 ranks and 1 CPU(s): give sbatch --cpus-per-task"),
    ]:
        job = cluster(*submit, option, SINGLE, script, cwd=tmp_path)
        assert cluster.wait_for_end(job)["JobState"] == state
        assert line in (tmp_path / f"slurm-{job}.out").read_text()


def test_a_missing_launch_script_or_scontrol_is_named(cluster, tmp_path):
    job = cluster("sbatch", "--parsable", shutil.copy(SINGLE, tmp_path), "x.py", cwd=tmp_path)
    assert cluster.wait_for_end(job)["JobState"] == "FAILED"
    assert f"{tmp_path}/launch.sh is missing" in (tmp_path / f"slurm-{job}.out").read_text()
    for script in (MULTI, ROOT / "slurm" / "launch.sh"):
        result = run([shutil.which("bash"), script, "x.py"], check=False, env={"PATH": str(tmp_path)})
        assert (result.returncode, result.stderr) == (1, "mtrobust: error: scontrol is not on this node's PATH\n")


def test_scancel_saves_and_does_not_requeue(cluster, tmp_path):
    job = cluster("sbatch", "--parsable", SINGLE, *training(tmp_path, 10**6), "--output", "run", cwd=tmp_path)
    wait_until(lambda: last_step(tmp_path / "run"), "training to start")
    cluster("scancel", job)
    ended = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0")
    assert list(tmp_path.glob("run/checkpoints/step-*"))


def test_a_dead_rank_ends_the_job_with_its_cause_and_no_requeue(cluster, tmp_path):
    script = tmp_path / "dies.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "from scenarios import build, data\n"
        "trainer = build('run', steps=10**6)\n"
        "def fail(*_):\n"
        "    assert trainer.grid.rank == 0 or trainer.step < 3, 'the disk melted'\n"
        "trainer.model.register_forward_hook(fail)\n"
        "trainer.fit(data(45, 0))\n"
    )
    job = cluster("sbatch", "--parsable", MULTI, script, cwd=tmp_path)
    ended = cluster.wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "0")
    assert "the disk melted" in (tmp_path / f"slurm-{job}.out").read_text()


def test_an_array_sweeps_the_product_of_its_lists(cluster, tmp_path):
    script = tmp_path / "echo.py"
    script.write_text("import json, sys; json.dump(sys.argv[2:], open(sys.argv[1], 'w'))")
    arguments = ["out {task}.json", "--rho", "{0,0.1}", "--seed", "{5,6,7}", '{"a": 1, "b": 2}']
    job = cluster("sbatch", "--parsable", "--array=2,5", SINGLE, script, *arguments, cwd=tmp_path)
    for task, (rho, seed) in {2: ("0", "6"), 5: ("0.1", "7")}.items():
        assert cluster.wait_for_end(f"{job}_{task}")["JobState"] == "COMPLETED"
        assert json.loads((tmp_path / f"out {task}.json").read_text()) == ["--rho", rho, "--seed", seed, arguments[-1]]
