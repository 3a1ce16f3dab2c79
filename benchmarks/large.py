"""BERT-large on 4 CPU ranks: memory, and how long a save holds training up. Needs Linux, 20 GB of memory and of disk.

python benchmarks/large.py [--release CHECKOUT] [--engines fsdp2 zero3]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro
from timing import table

HERE = Path(__file__).resolve().parent
# 0.1.0 cannot wrap BERT by size, as its own config would.
BY_BLOCK = ["--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"]


def launch(checkout, engine, n_ranks, folder, job, options=()):
    """Each rank's readings."""
    config = checkout / "recipes" / "configs" / f"{engine}.yaml"
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config, *options]
    command += ["--num_processes", n_ranks, HERE / "large_rank.py", job, folder]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(list(map(str, command)), env=environment, cwd=checkout, check=True, stdout=sys.stderr)
    return [json.loads(Path(folder, f"{job}-{rank}.json").read_text()) for rank in range(n_ranks)]


def row(name, ranks):
    """The worst rank's. The last save is that of a stop, which waits for the disk."""
    peak = max(rank["peak"] - rank["idle"] for rank in ranks)
    *running, stopping = (max(seconds) for seconds in zip(*(rank["saves"] for rank in ranks), strict=True))
    stalls = ", ".join(f"{seconds:.1f}" for seconds in running)
    cells = [name, len(ranks), peak, f"{peak / ranks[0]['state']:.0%}", stalls, f"{stopping:.1f}", ranks[0]["seconds"]]
    print(cells, file=sys.stderr)
    return cells


def main(release: Path | None = None, engines: tuple[str, ...] = ("fsdp2", "zero3")) -> None:
    """Print the table of docs/clusters.md.

    Args:
        release: A checkout of 0.1.0, whose saves are timed too. It trains plainly, as only its saves matter.
        engines: Configs in recipes/configs.
    """
    rows = []
    for engine in engines:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row(f"{engine}: start, 2 steps", launch(HERE.parent, engine, 4, folder, "start")))
            rows.append(row(f"{engine}: resume, export", launch(HERE.parent, engine, 2, folder, "finish")))
    if release:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row("0.1.0, fsdp2", launch(release.resolve(), "fsdp2", 4, folder, "release", BY_BLOCK)))
    header = ["job", "ranks", "peak above idle, MB", "of the state", "a save holds up, s", "at a stop, s", "job, s"]
    table("BERT-large", header, rows)


if __name__ == "__main__":
    tyro.cli(main)
