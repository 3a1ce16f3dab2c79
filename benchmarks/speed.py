"""The tables of docs/performance.md. Needs mtrobust[benchmarks], and skwdro as that page says.

python benchmarks/speed.py [--device cuda] [--only SECTION ...]
"""

import platform
import sys
import warnings
from dataclasses import replace

import accuracy
import contenders
import interfaces
import torch
import tyro
from timing import held_megabytes, peak_megabytes, side_by_side, table, timed
from workloads import Workload

from mtrobust import Cost, HalfSphereCost, MahalanobisCost, NormCost

WIDENED = {-1: "", 0: "nothing", 1: "values", 2: "all"}


def compute_bound(device):
    if device == "cpu":
        return [Workload("wide MLP", 128), Workload("ResNet-18", 32), Workload("transformer", 32)]
    sizes = {"wide MLP": 1024, "ResNet-18": 128, "transformer": 256, "ResNet-50": 16, "ViT-B": 8, "BERT-base": 16}
    return [Workload(model, rows, device=device) for model, rows in sizes.items()]


def against_the_peer(device):
    small, large = Workload("small MLP", 256, device=device), compute_bound(device)
    workloads = [*large, small, replace(small, rows=32), replace(small, rows=32, tasks=40)]
    workloads += [replace(workload, bf16=False) for workload in (*large[:3], small)]

    def row(workload):
        steps = [getattr(contenders, name)(workload) for name in ("ours", "floor", "plain", "peer")]
        try:
            steps[-1]()
        except RuntimeError as error:
            print(f"The peer fails on {workload}: {str(error).splitlines()[0]}", file=sys.stderr)
            steps[-1] = contenders.peer(replace(workload, bf16=False))
            workload = f"{workload} (the peer in float32)"
        ours, floor, plain, peer = side_by_side(*steps, least=5)
        widened = WIDENED[int(steps[0].robust.widening)]
        memory = map(peak_megabytes, (steps[0], steps[-1]))
        return workload, ours, peer, peer / ours, ours / floor, ours / plain, widened, *memory

    header = ["workload", "ours, ms", "peer, ms", "speed-up", "ours / floor", "ours / plain step", "widened"]
    title = "Against skwdro with TorchJD's UW, the floor and a plain step"
    table(title, [*header, "ours, MB", "peer, MB"], map(row, workloads))


def many_tasks(device):
    def row(workload):
        ratios = []
        for each in (workload, replace(workload, tasks=40)):
            fast, plain = side_by_side(contenders.ours(each, **contenders.FAST), contenders.plain(each), seconds=2)
            ratios.append(fast / plain)
        six, one = (contenders.ours(replace(workload, tasks=tasks), disjoint=True) for tasks in (6, 1))
        six, one = side_by_side(six, one, seconds=2)
        return workload, *ratios, six / one

    header = ["workload", "fast / plain step", "with 40 tasks", "6 tasks on disjoint rows / 1 task"]
    table("Many tasks", header, map(row, compute_bound(device)))


def compiling(device):
    def row(workload):
        compiled = contenders.ours(workload, compile=True)
        start_up = timed(compiled)
        eager, whole, peer = side_by_side(contenders.ours(workload), compiled, contenders.peer(workload))
        return workload, eager, whole, peer / whole, start_up

    workloads = [Workload("small MLP", rows, device=device) for rows in (32, 256)]
    table(
        "Compiled",
        ["workload", "eager, ms", "compiled, ms", "speed-up on the peer", "first step, s"],
        map(row, workloads),
    )


def scaling(device):
    def rows():
        for base in (Workload("small MLP", 256, 4, 16, device), Workload("wide MLP", 16, 4, 8, device)):
            for axis in ("rows", "tasks", "samples"):
                larger = replace(base, **{axis: 10 * getattr(base, axis)})
                small, large = side_by_side(contenders.ours(base), contenders.ours(larger), seconds=1)
                yield base, f"10x the {axis}", small, large, large / small

    table("Scaling", ["from", "to", "before, ms", "after, ms", "ratio"], rows())

    def memory(workload):
        steps = [contenders.ours(replace(workload, samples=samples), lam=10.0) for samples in (64, 2048)]
        steps[0]()
        held = held_megabytes()
        few, many = map(peak_megabytes, steps)
        return f"{workload.model}, {workload.rows} rows", held, few, many, f"{(held + many) / (held + few):.2f}x"

    workloads = [Workload("small MLP", 512, device=device), Workload("wide MLP", 16, device=device)]
    header = ["workload", "between steps, MB", "a step of 64 samples adds", "of 2,048 adds", "ratio of the peaks"]
    table("Peak memory", header, map(memory, workloads))


class Own(Cost):
    power = 2.0

    def __call__(self, xi, zeta, xi_labels=None, zeta_labels=None):
        return (zeta - xi).square().sum(1)

    def sample(self, xi, noise, scale):
        return xi + scale * noise

    def shift(self, xi, gradient, lam, epsilon, scale):
        return scale * gradient / (epsilon + 2 * lam * scale**2)


def costs(device):
    workload = Workload("wide MLP", 64, device=device)
    specs = [
        "t-NC-2-inf",
        "t-NC-inf-inf",
        "t-NC-1-1",
        "t-NC-2-1",
        "t-NC-1-2",
        "t-NC-inf-2",
        "t-NC-3-3",
        "t-NC-1.5-2",
        "t-NLC-2-2",
        "t-NLC-1-2",
    ]
    kinds = {spec: {"cost": spec} for spec in specs} | {
        "t-NLC-2-2, class labels": {"cost": "t-NLC-2-2", "loss": "classes"},
        "weights, fixed features and bounds": {
            "cost": NormCost(weights=2),
            "fixed": torch.arange(256) < 9,
            "bounds": (-3, 3),
        },
        "a user's cost, with a shift": {"cost": Own()},
        "half-sphere": {"cost": HalfSphereCost(), "lam": 1.0},
    }

    def row(name):
        base, own = side_by_side(
            *(contenders.ours(workload, **{"loss": "huber"} | kind) for kind in ({}, kinds[name])), seconds=2
        )
        return name, own, own / base

    table(f"Costs: {workload}", ["cost", "ms", "over t-NC-2-2"], map(row, kinds))


def shapes(device):
    def covariances(size):
        factor = torch.randn(size, 8) / 4
        full = factor @ factor.T + torch.eye(size)
        return MahalanobisCost(factor=factor), MahalanobisCost(factor=factor, diagonal=1), MahalanobisCost(full)

    def row(workload, size, **options):
        steps = (contenders.ours(workload, cost=cost, **options) for cost in ("t-NC-2-2", *covariances(size)))
        base, *others = side_by_side(*steps, seconds=8, least=5)
        where = ", at its first layer" if options else ""
        return f"{workload}{where}", f"{size:,}", base, *(own / base for own in others)

    def rows():
        has_bf16 = device != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        for bf16 in (True, False) if has_bf16 else (False,):
            workloads = [replace(workload, bf16=bf16) for workload in compute_bound(device)[:3]]
            yield from (row(workload, workload.features) for workload in workloads)
            yield row(workloads[2], 128, perturb="1")

    header = ["workload", "values in Σ", "t-NC-2-2, ms", "rank 8", "rank 8 and a diagonal", "full"]
    table("A Mahalanobis cost, over t-NC-2-2", header, rows())


SECTIONS = {
    "peer": against_the_peer,
    "tasks": many_tasks,
    "compile": compiling,
    "accuracy": accuracy.time_to_accuracy,
    "scaling": scaling,
    "costs": costs,
    "shapes": shapes,
    "interfaces": interfaces.compare,
    "ranks": interfaces.ranks,
    "table": interfaces.large_table,
}


def main(device: str = "cuda" if torch.cuda.is_available() else "cpu", only: tuple[str, ...] = tuple(SECTIONS)):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hardware = torch.cuda.get_device_name(device) if device != "cpu" else f"{platform.machine()} CPU, one thread"
    print(f"{hardware}, torch {torch.__version__}. Medians, ± half the interquartile range.")
    for name in only:
        SECTIONS[name](device)


if __name__ == "__main__":
    tyro.cli(main)
