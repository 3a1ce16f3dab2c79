"""Starting real jobs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
# `accelerate launch`, without the seconds that the command takes to import what its other subcommands need.
LAUNCH = [sys.executable, "-m", "accelerate.commands.launch"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(engine="ddp", ranks=2):
    """The start of a command that runs a script under one of the shipped configs."""
    config = ROOT / "recipes" / "configs" / f"{engine}.yaml"
    options = ["--config_file", config, "--num_processes", ranks, "--main_process_port", free_port()]
    return [*LAUNCH, *options]


def start(command, **options):
    # Jobs are left to find out for themselves that there is no GPU.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "false"} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(list(map(str, command)), text=True, env=environment, **pipes | options)


def kill_tree(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
        try:
            member.kill()
        except psutil.NoSuchProcess:
            continue


def finish(process, check=True, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_tree(process)
        raise AssertionError(f"the job hung:\n{process.communicate()[1][-6000:]}") from None
    assert not check or process.returncode == 0, err[-6000:]
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(command, check=True, **options):
    return finish(start(command, **options), check)


def run_scenarios(folder, scenarios, engine="ddp", ranks=2, start_with=None, script="scenarios.py", **options):
    """Run them all in one launch. Returns each one's outcome on each rank."""
    folder.mkdir(exist_ok=True)
    (folder / "scenarios.json").write_text(json.dumps(scenarios))
    start_with = start_with or (launcher(engine, ranks) if ranks > 1 else [*LAUNCH, "--num_processes", 1])
    run([*start_with, Path(__file__).with_name(script), folder], **options)
    by_rank = [torch.load(folder / f"rank{rank}.pt", map_location="cpu") for rank in range(ranks)]
    return {name: [outcomes[name] for outcomes in by_rank] for name in scenarios}
