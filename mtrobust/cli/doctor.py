"""`mtrobust doctor`: what a launch has to work with, and whether it computes what one process does."""

import io
import os
import secrets
import shutil
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from mtrobust.cli.doctor_trial import gaps_between, run_trial, start_reference
from mtrobust.cli.watchdog import Watchdog
from mtrobust.console import print_table
from mtrobust.core.memory import free_memory
from mtrobust.errors import TrainingError
from mtrobust.storage import save_tensors
from mtrobust.training.launch import Launch, join_launch
from mtrobust.training.run_folder import require_shared

__all__ = ["examine"]

_MESSAGE_VALUES = 2**23  # of float32
_ALLOWED = {"no": 1e-3, "bf16": 0.1, "fp16": 0.1}  # the largest gap from one process in float32, by precision


def examine(folder: Path, watchdog: Watchdog) -> None:
    """Each finding is printed as it is made, so that a hang leaves those before it. All ranks must call this."""
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed's would bury the findings
    watchdog.stage = "joining the other ranks"
    launch = join_launch()
    scratch = folder / launch.exchange(f".mtrobust-doctor-{secrets.token_hex(4)}")[0]

    def show(finding: str) -> None:
        if launch.is_main:
            print(finding, flush=True)

    show(", ".join(f"{name} {version(name)}" for name in ("mtrobust", "torch", "accelerate")))
    ranks = launch.exchange(_describe_rank(launch))
    if launch.is_main:
        print_table("Ranks", ["rank", "host", "device", "free GB", "CPUs", "threads"], ranks)
    try:
        watchdog.stage = "summing over the network"
        show(f"Network: {_network(launch)}")
        watchdog.stage = f"writing to {folder}"
        show(f"File system: {_file_system(scratch, launch)}")
        watchdog.stage = "training"
        for finding in _training(scratch, launch):
            show(finding)
    finally:
        if launch.is_main:
            shutil.rmtree(scratch, ignore_errors=True)
    show("All checks passed.")


def _describe_rank(launch: Launch) -> list[object]:
    device = launch.device
    name = f"{device}, {torch.cuda.get_device_name(device)}" if device.type == "cuda" else device.type
    n_cpus = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count()
    return [launch.rank, socket.gethostname(), name, free_memory(device) / 1e9, n_cpus, torch.get_num_threads()]


def _network(launch: Launch) -> str:
    if launch.n_ranks == 1:
        return "not used by one rank"

    def seconds_to_sum(n_values: int) -> float:
        values, start = torch.full([n_values], launch.rank + 1.0, device=launch.device), time.perf_counter()
        dist.all_reduce(values)
        values[0].item()  # waits for the device
        seconds = time.perf_counter() - start
        if launch.highest([bool((values != sum(range(launch.n_ranks + 1))).any())])[0]:
            raise TrainingError(f"a sum over the ranks by {dist.get_backend()} came out wrong")
        return seconds

    latency, long = (min(seconds_to_sum(n_values) for _ in range(3)) for n_values in (1, _MESSAGE_VALUES))
    settings = "".join(f", {name}={value}" for name, value in os.environ.items() if name.endswith("_SOCKET_IFNAME"))
    rate = 4 * _MESSAGE_VALUES / long / 1e9
    return f"{dist.get_backend()}{settings}; a sum takes {1e3 * latency:.2f} ms, and a long one runs at {rate:.2f} GB/s"


def _file_system(scratch: Path, launch: Launch) -> str:
    def describe() -> str:
        start = time.perf_counter()
        save_tensors(scratch / "written.safetensors", {"values": torch.rand(_MESSAGE_VALUES)}, {})
        rate, path = 4 * _MESSAGE_VALUES / (time.perf_counter() - start) / 1e6, scratch.parent.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
        kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else "of an unknown type"
        return f"{path} is {kind}, with {shutil.disk_usage(path).free / 1e9:.0f} GB free; rank 0 writes {rate:.0f} MB/s"

    found = launch.on_main(describe)
    require_shared(scratch.parent, launch)
    return found + ("; all ranks share it" if launch.n_ranks > 1 else "")


def _training(scratch: Path, launch: Launch) -> Iterator[str]:
    """Stopped and resumed in float32, and then straight through in any mixed precision that the launch asks for."""
    n_ranks, split = launch.n_ranks, {"sample_parallel": 1 if launch.n_ranks % 2 else 2}
    with ExitStack() as stack:
        if launch.is_main:
            reference = stack.enter_context(start_reference(scratch / "reference", n_ranks))
            stack.callback(reference.kill)
        with redirect_stderr(io.StringIO()):  # where it says how to go on
            run_trial(scratch / "no", n_ranks, precision="no", stop_after=2, gather_once=False, **split)
        trainers = [run_trial(scratch / "no", n_ranks, precision="no", **split)]
        if (precision := trainers[0].engine.launched_precision) != "no":
            trainers.append(run_trial(scratch / precision, n_ranks, **split))
        with launch.together():
            if launch.is_main and (errors := reference.communicate()[1]) and reference.returncode:
                raise TrainingError(f"the one process to compare with failed: {errors.splitlines()[-1]}")
    for trainer in trainers:
        engine, grid = trainer.engine, trainer.grid
        gaps = launch.on_main(partial(gaps_between, trainer.config.output, scratch / "reference"))
        kind = "float32, saved and resumed" if engine.precision == "no" else engine.precision
        finding = (
            f"{engine.name} on {launch.device.type}, grid {grid.data} × {grid.sample}, {kind}: the update differs from "
            f"that of one CPU process by {gaps.update:.1e}, and the robust premium by {gaps.premium:.1e}"
        )
        if not all(gap <= _ALLOWED[engine.precision] for gap in gaps):
            raise TrainingError(f"{finding}; at most {_ALLOWED[engine.precision]:g} is rounding")
        yield finding
