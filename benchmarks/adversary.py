"""How strong the adversary is, and what training with it buys: the tables of docs/adversary.md.

python benchmarks/adversary.py [--emobank FOLDER] [--release CHECKOUT] [--only SECTION ...]
"""

import json
import math
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import networks
import numpy as np
import torch
import tyro
from reference import pgd, reference_premiums, visited
from timing import table

from mtrobust import RobustLoss

SEEDS = (0, 1, 2)
EFFORTS = {
    "default": {},
    "8 samples": {"n_samples": 8},
    "1 step": {"search_steps": 1},
    "2 steps": {"search_steps": 2},
    "2 starts": {"n_starts": 2},
    "4 starts": {"n_starts": 4},
    "8 steps": {"search_steps": 8},
    "8 steps, 4 starts": {"search_steps": 8, "n_starts": 4},
}
TRAINING_RHO, RELEASE_STEPS, PGD_STEPS = 1.0, 500, 3


@cache
def problems(device, emobank):
    found = {
        "MLP": networks.mlp(device, seed=0),
        "confident classifier": networks.confident_classifier(device, seed=0),
        "plain CNN": networks.cnn(device, seed=0),
        "robust CNN": networks.cnn(device, seed=0, rho=TRAINING_RHO),
        "ResNet-18": networks.resnet(device, seed=0),
    }
    return found | ({"DistilBERT": networks.text_encoder(device, emobank)} if emobank else {})


def share(problem, rho, reference, **settings):
    with torch.autocast(problem.x.device.type, torch.bfloat16):
        found = problem.premium(rho, **settings)
    return f"{(found.cpu() / reference.cpu()).mean():.1%}"


def shares(device, emobank, _):
    def rows():
        for name, problem in problems(device, emobank).items():
            for rho, reference in zip(problem.radii, reference_premiums(problem, problem.radii), strict=True):
                yield name, f"{rho:g}", *(share(problem, rho, reference, **effort) for effort in EFFORTS.values())

    table("Share of the reference premium", ["model", "ρ", *EFFORTS], rows())


def balls(device, emobank, _):
    cases = [(norm, steps) for norm in (2, math.inf) for steps in (3, 10)]

    def cell(problem, norm, steps):
        radius = problem.radii[1] / (1 if norm == 2 else problem.x[0].numel() ** 0.5)
        tasks = range(len(problem.tasks))
        reference = torch.stack([visited(problem, task, radius, steps, norm)[0].amax(0).mean() for task in tasks])
        return share(problem, radius, reference, cost=f"t-NC-{norm}-inf", search_steps=steps)

    rows = ([name, *(cell(problem, *case) for case in cases)] for name, problem in problems(device, emobank).items())
    table("With p = inf, over PGD", ["model", *(f"k = {norm}, {steps} steps" for norm, steps in cases)], rows)


def precision(device, emobank, _):
    radii = (0.01, 0.03, 0.1, 0.3, 1.0)

    def cell(problem, rho):
        wide = problem.premium(rho)
        with torch.autocast(device, torch.bfloat16):
            errors = problem.premium(rho) / wide - 1
        return f"{errors[errors.abs().argmax()]:+.1%}"

    rows = ([name, *(cell(problem, rho) for rho in radii)] for name, problem in problems(device, emobank).items())
    table(
        "The premium under bf16 against float32, in the worst task", ["model", *(f"ρ = {rho:g}" for rho in radii)], rows
    )


def pgd_losses(model, x, y):
    """Each task's loss at its own PGD point, found in eval mode. All tasks go through the model together."""
    tasks, points = networks.SCENE_TASKS, x.repeat(len(y), 1, 1, 1)

    def own_losses(copies):
        outputs = model(copies).float().unflatten(0, (len(y), -1)).split([task.width for task in tasks], dim=2)
        return torch.cat([task.loss(outputs[index][index], y[index]) for index, task in enumerate(tasks)])

    model.eval()
    *_, (points, _) = pgd(own_losses, points, TRAINING_RHO, PGD_STEPS, bounds=networks.PIXELS)
    model.train()
    return own_losses(points).view(len(y), -1).mean(1)


def for_seconds(seconds):
    start = time.perf_counter()
    while (done := (time.perf_counter() - start) / seconds) < 1:
        yield done


def trained_on_scenes(device, seed, losses, progress, split="test"):
    """The seconds, the steps, and the clean and the worst-case loss summed over tasks."""
    model, data, start = (
        networks.scene_network(device, seed),
        networks.scenes("train", 20_000, device),
        time.perf_counter(),
    )
    steps = networks.train(model, losses, *data, progress, bf16=True)
    seconds, problem = time.perf_counter() - start, networks.scene_problem(model, device, split, rows=256)
    clean = sum(problem.loss(task, problem.x).mean().item() for task in range(len(problem.tasks)))
    return seconds, steps, clean, clean + reference_premiums(problem, [TRAINING_RHO]).sum().item()


def robust_losses(**settings):
    return RobustLoss(networks.SCENE_TASKS, rho=TRAINING_RHO, bounds=networks.PIXELS, **settings)


def with_defaults(device, seed):
    return trained_on_scenes(device, seed, robust_losses(), (step / RELEASE_STEPS for step in range(RELEASE_STEPS)))


def training(device, _, release):
    """Against PGD training in equal time, which is that of `release` for its 500 steps if that is given."""
    results = {}
    for seed in SEEDS:
        seconds = 20.0
        if release:
            code = f"import adversary, json; print(json.dumps(adversary.with_defaults({device!r}, {seed})))"
            environment = os.environ | {"PYTHONPATH": str(release.resolve()), "OMP_NUM_THREADS": "1"}
            printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment)
            results.setdefault("that release", []).append(json.loads(printed))
            seconds = results["that release"][-1][0] / 2
        contenders = {
            "mtrobust": robust_losses(),
            "mtrobust, 2 steps": robust_losses(search_steps=2),
            "mtrobust, shared": robust_losses(adversary="shared"),
            "mtrobust, fast": robust_losses(adversary="shared", search_steps=1),
            f"PGD training, {PGD_STEPS} steps": pgd_losses,
        }
        for name, losses in contenders.items():
            results.setdefault(name, []).append(trained_on_scenes(device, seed, losses, for_seconds(seconds)))

    def row(name):
        seconds, steps, clean, worst = np.array(results[name]).T
        each = ", ".join(f"{value:.2f}" for value in worst)
        return name, f"{seconds.mean():.1f}", steps.mean(), f"{clean.mean():.2f}", f"{worst.mean():.2f} ({each})"

    header = ["method", "seconds", "steps", "clean loss", "worst-case loss (each seed)"]
    table(f"Training on the scenes at ρ = {TRAINING_RHO:g}", header, map(row, results))


SECTIONS = {"shares": shares, "balls": balls, "precision": precision, "training": training}


def main(
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    emobank: str | None = None,
    release: Path | None = None,
    only: tuple[str, ...] = tuple(SECTIONS),
):
    """Needs Debian's dataset-fashion-mnist, and mtrobust[images].

    Args:
        emobank: The folder that recipes/text.py reads. It adds a pretrained text encoder, and needs mtrobust[text].
        release: A checkout of another release, to train with too.
    """
    torch.set_num_threads(1)
    for name in only:
        SECTIONS[name](device, emobank, release)


if __name__ == "__main__":
    tyro.cli(main)
