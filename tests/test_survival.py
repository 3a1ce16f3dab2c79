"""Kills, signals, full disks and damaged checkpoints."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from cluster import wait_until
from launching import ROOT, finish, free_port, launcher, run, run_scenarios, start
from records import PLANT_TASKS, metric_rows, plant_rows, snapshot, without_speed, write_csv
from scenarios import assert_same, build, data, run_scenario

from mtrobust import locking, storage

KILLED = {"steps": 150, "noisy": True, "batch_size": 12, "checkpoint_every": 2, "log_every": 1}


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/step-*"))


def as_rank(rank, ranks, port, folder):
    if ranks > 1:  # what `accelerate launch` sets, which itself takes ten seconds to start
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
    outcome = run_scenario(folder, **KILLED)
    if rank == 0:
        torch.save(outcome, folder.with_suffix(".pt"))


def start_ranks(ranks, folder):
    # A fork server imports torch once, so each rank starts in milliseconds.
    context, port = multiprocessing.get_context("forkserver"), free_port()
    context.set_forkserver_preload(["mtrobust.training.trainer", "mtrobust.training.engines.fsdp", "torch._dynamo"])
    processes = [context.Process(target=as_rank, args=(rank, ranks, port, folder)) for rank in range(ranks)]
    for process in processes:
        process.start()
    return processes


def run_ranks(ranks, folder):
    for process in start_ranks(ranks, folder):
        process.join(200)
        assert process.exitcode == 0
    return torch.load(folder.with_suffix(".pt"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_twenty_kills_end_in_the_uninterrupted_result(tmp_path, ranks):
    expected, folder, chance = run_ranks(ranks, tmp_path / "whole"), tmp_path / "killed", random.Random(0)
    assert expected["engine"] == ("FSDPNetwork" if ranks == 2 else "Network")
    during_a_save = 0
    for kill in range(20):
        before, left_behind = checkpoints(folder), set(folder.glob("checkpoints/.*"))
        processes = start_ranks(ranks, folder)
        if kill % 4:  # the others die while they start up and resume
            wait_until(lambda before=before: checkpoints(folder) != before, "a checkpoint")
        time.sleep(chance.uniform(0, 0.04 if kill % 4 else 0.3))
        while kill % 2 and processes[0].is_alive() and not set(folder.glob("checkpoints/.*")) - left_behind:
            pass
        victims = [chance.choice(processes)] if kill % 4 == 2 else processes  # a survivor must end by itself
        for victim in victims:
            victim.kill()
        for process in processes:
            process.join(60)
            assert process.exitcode == (-signal.SIGKILL if process in victims else 1)
        during_a_save += bool(set(folder.glob("checkpoints/.*")) - left_behind)
    assert during_a_save >= 2
    assert_same(run_ranks(ranks, folder), expected, "killed", tolerance=0)
    assert without_speed(metric_rows(folder)) == without_speed(metric_rows(tmp_path / "whole"))
    assert [len(list(path.glob("rank-*"))) for path in folder.glob("checkpoints/*")] == [0 if ranks == 1 else 2] * 2


FILLS_THE_DISK = """
import contextlib
from cluster import wait_until
from scenarios import *
trainer = build("disk/run", checkpoint_every=5, log_every=1)
def fill(*_):
    if trainer.step == 7 and trainer.launch.is_main:
        wait_until(lambda: list(Path("disk/run").glob("checkpoints/step-*")), "the first checkpoint")
        with contextlib.suppress(OSError), open("disk/filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
trainer.model.register_forward_hook(fill)
try:
    trainer.fit(data(45, 0), data(13, 1))
except TrainingError as error:
    print(error)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_usable(tmp_path, ranks):
    private = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small real file system")
    (tmp_path / "disk").mkdir()
    (tmp_path / "fills.py").write_text(FILLS_THE_DISK)
    on_a_small_disk = [*private, "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs disk && "$@" && cp -r disk/run run', "_"]
    command = [*on_a_small_disk, *(launcher("fsdp2") if ranks == 2 else [sys.executable]), "fills.py"]
    result = run(command, cwd=tmp_path, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"})
    assert result.stdout.count("No space left on device") == ranks
    (kept,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert (kept.stem, kept.is_dir()) == ("step-000000005", ranks == 2)
    resumed, whole = (run_scenario(tmp_path / name, log_every=1) for name in ("run", "whole"))
    assert len(resumed["calls"]) < 0.9 * len(whole["calls"])
    assert_same(resumed, whole, "full", tolerance=0 if ranks == 1 else 1e-5)


def test_a_checkpoint_that_lacks_a_ranks_file_falls_back_to_the_one_before(tmp_path, capsys):
    """That one was written in the background, where a model that is gathered for each pass is not probed."""
    run_scenarios(tmp_path, {"run": {"checkpoint_every": 4, "stop_after": 12, "gather_once": False}}, "fsdp2")
    (checkpoints(tmp_path / "run")[-1] / "rank-00001.safetensors").unlink()
    with pytest.raises(ValueError, match="the model's output for task 'dense' changed"):
        run_scenario(tmp_path / "run", altered=True)
    assert_same(run_scenario(tmp_path / "run"), run_scenario(tmp_path / "whole"), "damaged")
    assert "it has 1 of its 2 files; falling back to step-000000008" in capsys.readouterr().err


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"x" + data[-8:], lambda _: b""])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, capsys, damage):
    run_scenario(tmp_path / "run", checkpoint_every=4, stop_after=12)
    newest = checkpoints(tmp_path / "run")[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    assert_same(run_scenario(tmp_path / "run"), run_scenario(tmp_path / "whole"), "damaged", tolerance=0)
    assert "falling back to step-000000008" in capsys.readouterr().err


def test_with_no_whole_checkpoint_nothing_is_overwritten(tmp_path):
    run_scenario(tmp_path, stop_after=12)
    checkpoints(tmp_path)[0].write_bytes(b"junk")
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="no checkpoint is usable"):
        run_scenario(tmp_path)
    assert snapshot(tmp_path) == before


def test_checkpoints_are_made_by_time(tmp_path):
    run_scenario(tmp_path, checkpoint_minutes=1e-9, steps=5)
    assert [path.stem[-1] for path in checkpoints(tmp_path)] == ["4", "5"]


def test_a_terminated_job_with_workers_saves(tmp_path):
    trainer = build(tmp_path, workers=1)
    others = set(psutil.Process().children())

    def terminate_all(*_):
        if trainer.step == 6:
            for process in {*psutil.Process().children(), psutil.Process()} - others:
                process.terminate()
            time.sleep(0.02)

    trainer.model.register_forward_hook(terminate_all)
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(data(45, 0))
    assert checkpoints(tmp_path)[-1].stem == "step-000000007"
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_ctrl_c_saves_on_two_ranks_and_a_second_job_is_locked_out(tmp_path):
    table, folder = write_csv(tmp_path / "plant.csv", plant_rows()), tmp_path / "run"
    command = [
        "-m",
        "mtrobust",
        "train",
        "--data",
        table,
        *PLANT_TASKS,
        "--steps",
        10**6,
        "--no-wandb",
        "--output",
        folder,
    ]
    job = start([*launcher(), *command], start_new_session=True)
    try:
        wait_until(lambda: (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").read_text(), "a row")
        assert "another job is writing" in run([sys.executable, *command], check=False).stderr
    finally:
        os.killpg(job.pid, signal.SIGINT)
        result = finish(job, check=False)
    assert f"saved and stopped at step {int(checkpoints(folder)[-1].stem[5:])};" in result.stderr


def test_training_goes_on_while_the_disk_is_busy_and_stores_the_step_as_it_was(tmp_path, monkeypatch):
    trainer, bytes_of = build(tmp_path / "slow", checkpoint_every=4), storage._bytes_of

    def held_up(tensor):
        wait_until(lambda: trainer.step >= 7, "training to go on", seconds=30)
        return bytes_of(tensor)

    def fail_later(*_):
        assert trainer.step < 7, "the end"

    monkeypatch.setattr(storage, "_bytes_of", held_up)
    trainer.model.register_forward_hook(fail_later)
    with pytest.raises(AssertionError, match="the end"):
        trainer.fit(data(45, 0))
    monkeypatch.undo()
    build(tmp_path / "stopped", stop_after=4).fit(data(45, 0))
    found, expected = (storage.load_tensors(*checkpoints(tmp_path / name))[0] for name in ("slow", "stopped"))
    for name in ("model/body.0.weight", "optimizer/body.0.weight/exp_avg", "replicated/robust.multiplier.lam"):
        assert torch.equal(found[name], expected[name])


def test_a_file_that_cannot_be_deleted_does_not_end_training(tmp_path):
    """NFS keeps one that is open as .nfsXXXX, and answers EBUSY. So does a mount point."""
    private = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    run_scenario(tmp_path, stop_after=2)
    (busy := tmp_path / "checkpoints" / ".nfs0001").touch()
    script = f"from scenarios import *; run_scenario(Path({str(tmp_path)!r}), checkpoint_every=4)"
    mounted = [*private, "sh", "-c", 'mount --bind "$0" "$0" && "$@"', busy]
    run([*mounted, sys.executable, "-c", script], cwd=ROOT / "tests")
    assert sorted(path.stem for path in busy.parent.iterdir()) == [".nfs0001", "step-000000016", "step-000000020"]


def test_the_lock_of_a_job_that_died_on_another_host_runs_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.5)
    with locking.lease_on(tmp_path / ".lease"):
        marker = (tmp_path / ".lease").read_text()
        with pytest.raises(ValueError, match="another job is writing"):
            run_scenario(tmp_path)
    assert socket.gethostname() in marker
    (tmp_path / ".lease").write_text(marker.replace(socket.gethostname(), "another-host"))
    assert run_scenario(tmp_path, steps=2)["model"] is not None
    assert "the lock of a dead job" in capsys.readouterr().err


def test_a_job_whose_folder_was_taken_over_writes_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.3)
    trainer = build(tmp_path, steps=3)

    def take_over(*_):
        if trainer.step == 2 and not (tmp_path / "old").exists():
            (tmp_path / ".lease").rename(tmp_path / "old")
            (tmp_path / ".lease").touch()
            time.sleep(0.5)

    trainer.model.register_forward_hook(take_over)
    with pytest.raises(RuntimeError, match="another job has taken over"):
        trainer.fit(data(45, 0))
    assert not checkpoints(tmp_path)
