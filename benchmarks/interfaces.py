"""The same work through RobustLoss, the Trainer and the command line, with loading and logging; and on two ranks."""

import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import contenders
import numpy as np
import psutil
import torch
from accelerate import Accelerator
from timing import Timing, side_by_side, table
from torch.utils.data import DataLoader, TensorDataset
from workloads import Workload

from mtrobust import UW, TrainConfig, Trainer
from mtrobust.records import read_rows

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")


def logged_timing(folder):
    """Seconds a step between the run's rows, less the first, which holds the start of λ."""
    return Timing([1 / row["speed/steps_per_second"] for row in read_rows(Path(folder))[1:]])


def through_trainer(workload, steps, folder, **settings):
    model, x, y = workload.build(rows=20 * workload.rows)
    sizes = {
        "steps": steps,
        "batch_size": workload.rows,
        "n_samples": workload.samples,
        "precision": "bf16" if workload.bf16 else "no",
        "log_every": min(10, steps // 5),
    }
    config = TrainConfig(output=folder, learning_rate=1e-5, quiet=True, **sizes | settings)
    Trainer(model, workload.task_list(), config).fit(TensorDataset(x.cpu(), y.cpu()))
    return logged_timing(folder)


def by_hand(workload, with_loader):
    """An ordinary Accelerate loop with UW, clipping and the same optimiser, and no logging."""
    model, x, y = workload.build(rows=20 * workload.rows)
    accelerator, uw, dataset = (
        Accelerator(cpu=workload.device == "cpu"),
        UW(workload.tasks).to(x.device),
        TensorDataset(x.cpu(), y.cpu()),
    )
    optimizer = torch.optim.AdamW([*model.parameters(), *uw.parameters()], lr=1e-5, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(dataset, workload.rows, shuffle=True))
    indexed = ((x[rows], y[rows]) for _ in itertools.count() for rows in torch.randperm(len(x)).split(workload.rows))
    batches = itertools.chain.from_iterable(itertools.repeat(loader)) if with_loader else indexed

    def step():
        inputs, targets = next(batches)
        accelerator.backward(uw((model(inputs) - targets).square().mean(0)))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def through_command_line(workload, steps, folder):
    _, x, y = workload.build(rows=20 * workload.rows)
    names = [*(f"x{i}" for i in range(x.shape[1])), *(f"y{i}" for i in range(workload.tasks))]
    np.savetxt(folder / "t.csv", torch.cat([x, y], 1).cpu(), "%.5f", ",", header=",".join(names), comments="")
    width, depth = (64, 2) if workload.model == "small MLP" else (1024, 3)
    options = {"steps": steps, "batch-size": workload.rows, "width": width, "depth": depth, "output": folder / "run"}
    flags = [f"--{name}={value}" for name, value in (options | {"rho": 0.1, "holdout": 0}).items()]
    command = [
        sys.executable,
        "-m",
        "mtrobust",
        "train",
        "--data",
        folder / "t.csv",
        "--regression",
        *names[x.shape[1] :],
        *flags,
    ]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    timing = logged_timing(folder / "run")
    return timing, f"{time.perf_counter() - start - steps * timing.median:.1f}"


def compare(device):
    os.environ["ACCELERATE_USE_CPU"] = str(device == "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(tempfile.mkdtemp(dir=scratch)) for _ in itertools.count())

        def robust(model, rows, steps):
            workload = Workload(model, rows, device=device, bf16=False)
            (library,) = side_by_side(contenders.ours(workload), seconds=2)
            trainer = through_trainer(workload, steps, next(folders))
            return workload, library, trainer, *through_command_line(workload, steps, next(folders))

        def plain(model, rows, steps):
            workload = Workload(model, rows, device=device, bf16=False)
            trainer = through_trainer(workload, steps, next(folders), rho=0)
            loader, indexed = side_by_side(by_hand(workload, True), by_hand(workload, False), seconds=2)
            return f"{model}, {rows} rows", trainer, trainer / loader, trainer / indexed

        header = ["workload", "RobustLoss, ms", "Trainer, ms", "command line, ms", "its start and end, s"]
        table("Each interface", header, itertools.starmap(robust, [("small MLP", 256, 200), ("wide MLP", 32, 40)]))
        header = ["workload", "Trainer, ms", "over a loop with a DataLoader", "over a loop that indexes tensors"]
        cases = [("small MLP", 256, 1000), ("wide MLP", 256, 40), ("ResNet-18", 16, 15), ("transformer", 32, 50)]
        table("At ρ = 0, against a hand-written Accelerate loop", header, itertools.starmap(plain, cases))


def large_table(_):
    """A long and a wide CSV file, through the command line, until the first step has been taken."""
    header = ["cells", "CSV, MB", "to the first step and a checkpoint, s", "peak private memory, MB"]
    table("A large table", header, itertools.starmap(started, [(10**7, 20), (30, 10_000)]))


def started(n_rows, n_columns):
    with tempfile.TemporaryDirectory() as scratch:
        path, names = Path(scratch, "t.csv"), [f"x{i}" for i in range(n_columns - 2)] + ["y0", "y1"]
        block, block_rows = io.StringIO(), min(n_rows, 10**5)
        np.savetxt(block, np.random.default_rng(0).normal(size=(block_rows, n_columns)), "%.6f", ",")
        with path.open("w") as file:
            file.writelines([",".join(names) + "\n", *[block.getvalue()] * (n_rows // block_rows)])
        options = ["--regression", "y0", "y1", "--stop-after", "1", "--no-wandb", "--output", f"{scratch}/run"]
        start, peak = time.perf_counter(), 0
        job = psutil.Popen(
            [sys.executable, "-m", "mtrobust", "train", "--data", path, *options],
            env=os.environ | {"HF_DATASETS_CACHE": scratch},
        )
        while job.poll() is None:
            memory = job.memory_info()
            peak = max(peak, memory.rss - memory.shared)  # without mapped files, which the kernel can drop
            time.sleep(0.05)
        assert job.returncode == 0
        return f"{n_rows:,} × {n_columns:,}", path.stat().st_size / 1e6, time.perf_counter() - start, peak / 1e6


SHARDED = {Workload("wide MLP", 64): 20, Workload("ResNet-18", 8): 10}  # and the steps to time
STARTS = 8


def ranks(device):
    """Both counts run in child processes, one after the other."""
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1, 2):
            launch = [
                sys.executable,
                "-m",
                "accelerate.commands.launch",
                f"--num_processes={count}",
                *["--multi_gpu"] * (count - 1),
            ]
            on_cpu = device == "cpu" or torch.cuda.device_count() < 2
            subprocess.run(
                [*launch, __file__, scratch],
                check=True,
                capture_output=True,
                env=os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}),
            )
        timings = {case: [logged_timing(f"{scratch}/{case}-{count}") for count in (1, 2)] for case in SHARDED}
    rows = ([case, one, two, one / two] for case, (one, two) in timings.items())
    table(
        f"{STARTS} starts split over two {'CPU' if on_cpu else 'GPU'} ranks",
        ["workload", "one rank, ms", "two ranks, ms", "speed-up"],
        rows,
    )


if __name__ == "__main__":
    count = int(os.environ.get("WORLD_SIZE", 1))
    for case, steps in SHARDED.items():
        through_trainer(
            case, steps, Path(sys.argv[1], f"{case}-{count}"), n_starts=STARTS, sample_parallel=count, wandb=False
        )
