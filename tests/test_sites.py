"""Launches as real sites have them, and `mtrobust doctor`."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from cluster import wait_until, why_unavailable
from launching import BIN, ROOT, finish, free_port, launcher, run, run_scenarios, start
from records import PLANT_TASKS, plant_rows, write_csv
from scenarios import assert_same, run_scenario

from mtrobust.training.machine import require_usable_gpus

DOCTOR = ["-m", "mtrobust", "doctor", "--seconds", 300]  # other tests share the CPUs
IN_TESTS = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}


def script(folder, text):
    (folder / "script.py").write_text(text)
    return folder / "script.py"


@pytest.mark.parametrize(("engine", "name"), [("fsdp2", "FSDP2"), ("zero3", "DeepSpeed ZeRO 3")])
def test_the_doctor_passes_a_sound_launch_with_a_rank_for_each_device(tmp_path, engine, name):
    if engine == "zero3":
        pytest.importorskip("deepspeed")
    config = ["--config_file", ROOT / "recipes" / "configs" / f"{engine}.yaml", "--main_process_port", free_port()]
    ranks = [] if os.cpu_count() == 2 else ["--num_processes", 2]
    report = run([BIN / "accelerate", "launch", *config, *ranks, "--mixed_precision", "bf16", *DOCTOR], cwd=tmp_path)
    for finding in ("Network: gloo", "all ranks share it", "float32, saved and resumed", "bf16", "All checks passed"):
        assert finding in report.stdout
    assert report.stdout.count(f"{name} on cpu, grid 1 × 2") == 2
    assert not list(tmp_path.iterdir())


SABOTAGED = """
import os, sys, time, torch
from mtrobust.cli import main
from mtrobust.training.engines.base import Engine
if os.environ["RANK"] == "1":
    {}
main(["doctor", *sys.argv[1:]])
"""


def test_the_doctor_finds_a_rank_whose_gradient_is_one_percent_off(tmp_path):
    sabotaged = script(tmp_path, SABOTAGED.format("Engine._backward = lambda _, loss: (1.01 * loss).backward()"))
    result = run([*launcher(), sabotaged, *DOCTOR[3:]], check=False, cwd=tmp_path)
    assert result.returncode
    assert "at most 0.001 is rounding" in result.stderr
    assert "All checks passed" not in result.stdout


def test_the_doctor_says_what_hangs(tmp_path):
    sabotaged = script(tmp_path, SABOTAGED.format("time.sleep(600)"))
    result = run([*launcher(), sabotaged, "--seconds", 5], check=False, cwd=tmp_path)
    assert result.returncode
    assert "after 5 s, rank 0 is still joining the other ranks" in result.stderr


def on_two_hosts(command, prepare_second="true", **options):
    """Each has its own network, joined to the other's by a cable, and a name that resolves to loopback."""
    if reason := why_unavailable():
        pytest.skip(reason)
    with ExitStack() as stack:
        hosts = []
        for own in ("true", prepare_second):
            set_up = f"hostname localhost && ip link set lo up && {own} && echo ready && exec sleep infinity"
            private = ["unshare", "--net", "--uts", "--mount", "sh", "-c", set_up]
            hosts.append(stack.enter_context(subprocess.Popen(private, stdout=subprocess.PIPE)))
            stack.callback(hosts[-1].kill)
            assert hosts[-1].stdout.readline() == b"ready\n"
        enter = [["nsenter", "--net", "--uts", "--mount", "--target", host.pid] for host in hosts]
        cable = ["ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", hosts[1].pid]
        if run([*enter[0], *cable], check=False).returncode:
            pytest.skip("needs a kernel with veth")
        for number, on_host in enumerate(enter, start=1):
            run([*on_host, "sh", "-c", f"ip address add 192.0.2.{number}/24 dev cable && ip link set cable up"])
        launch = [*launcher("fsdp2"), "--num_machines", 2, "--main_process_ip", "192.0.2.1", "--machine_rank"]
        jobs = [start([*on_host, *launch, rank, *command], **options) for rank, on_host in enumerate(enter)]
        return [finish(job, check=False) for job in jobs]


def test_two_hosts_whose_names_resolve_to_loopback_train_together(tmp_path):
    first, _ = on_two_hosts([*DOCTOR, "--folder", tmp_path])
    assert "GLOO_SOCKET_IFNAME=cable" in first.stdout, first.stderr
    assert "All checks passed" in first.stdout, first.stderr


def test_a_folder_that_the_hosts_do_not_share_is_refused_on_both(tmp_path):
    (tmp_path / "local").mkdir()
    table = write_csv(tmp_path / "plant.csv", plant_rows())
    command = ["-m", "mtrobust", "train", "--data", table, *PLANT_TASKS, "--output", tmp_path / "local" / "run"]
    for result in on_two_hosts(command, f"mount -t tmpfs tmpfs '{tmp_path}/local'"):
        assert "ranks 0 and 1 do not share" in result.stderr


@pytest.mark.parametrize("given", [{"CUDA_VISIBLE_DEVICES": "0,1"}, {"SLURM_GPUS_ON_NODE": "4"}])
def test_a_job_that_cannot_use_its_gpus_fails(tmp_path, given):
    if torch.accelerator.is_available():
        pytest.skip("needs a machine with no usable GPU")
    settings = [f"{name}={value}" for name, value in given.items()]
    result = run(["env", "-u", "CUDA_VISIBLE_DEVICES", *settings, sys.executable, *DOCTOR], check=False, cwd=tmp_path)
    assert result.returncode == 1
    assert "this job was given GPUs" in result.stderr


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    require_usable_gpus()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="2 ranks and 1 GPU"):
        require_usable_gpus()


@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 1), ("ddp", 2), ("fsdp2", 2), ("zero2", 2)])
def test_the_launchs_accumulation_is_honoured_and_a_second_one_refused(tmp_path, engine, ranks):
    if engine == "zero2":
        pytest.importorskip("deepspeed")
    plain = {"rho": 0, "batch_size": 42, "steps": 1, "dtype": "float32"}
    start_with = launcher(engine) if ranks > 1 else [BIN / "accelerate", "launch", "--num_processes", 1]
    scenarios = {"given": plain, "twice": plain | {"accumulation": 2}}
    outcomes = run_scenarios(
        tmp_path, scenarios, ranks=ranks, start_with=[*start_with, "--gradient_accumulation_steps=3"]
    )
    assert outcomes["given"][0]["calls"].count(14 // ranks) == 3
    assert_same(outcomes["given"][0], run_scenario(tmp_path / "whole", **plain), "accumulated")
    assert [own["error"] for own in outcomes["twice"]] == ["accumulation is 2, but the launch asks for 3"] * ranks


SLOW_RANK_0 = """
import datetime, time
import torch.distributed.distributed_c10d as c10d
from scenarios import *
from mtrobust import storage
c10d.default_pg_timeout = datetime.timedelta(seconds=8)  # in place of 30 minutes
def slow_sync(path, sync=storage.sync):
    time.sleep(10 * path.name.startswith((".run.json", ".rank-00000")) * (trainer.step > 0))
    sync(path)
storage.sync = slow_sync
trainer = build("run", steps=2)
assert trainer.fit(data(45, 0)).finished
"""


def test_a_rank_0_that_writes_for_longer_than_a_groups_timeout_is_waited_for(tmp_path):
    run([*launcher(), script(tmp_path, SLOW_RANK_0)], cwd=tmp_path, env=IN_TESTS)
    assert (tmp_path / "run" / "model.safetensors").exists()


def test_a_save_after_ctrl_c_may_take_longer_than_torchrun_allows(tmp_path):
    table, folder = write_csv(tmp_path / "plant.csv", plant_rows()), tmp_path / "run"
    arguments = ["train", "--data", table, *PLANT_TASKS, "--steps", 10**6, "--no-wandb", "--output", folder]
    command = [*launcher("fsdp2"), ROOT / "tests" / "slow_disk.py", *arguments]
    job = start(command, start_new_session=True, env={"SLOW_SECONDS": "35"})
    try:
        wait_until(lambda: (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").read_text(), "a row")
    finally:
        os.killpg(job.pid, signal.SIGINT)
        result = finish(job, check=False)
    assert "saved and stopped" in result.stderr
    assert len(list(folder.glob("checkpoints/step-*/rank-*"))) == 2
