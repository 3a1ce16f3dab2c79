"""The demo: from the top half of a handwritten digit, name the digit and restore the bottom half."""

import os
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from mtrobust.console import print_table, say
from mtrobust.core.tasks import Task
from mtrobust.evaluation.assessment import assess
from mtrobust.tables.loading import load
from mtrobust.tables.mlp import MLP
from mtrobust.training.config import TrainConfig
from mtrobust.training.launch import join_launch
from mtrobust.training.trainer import Trainer

__all__ = ["run_demo"]

_RHO = 0.3
_TRAINING_ROWS = 1300
_NOISE = 1.5


def run_demo(output: Path | None) -> None:
    digits = load_digits()  # UCI's optical digits (Alpaydin and Kaynak), which ship with scikit-learn
    pixels = torch.tensor(digits.data / 16, dtype=torch.float32)
    top, targets = pixels[:, :32], [torch.tensor(digits.target), pixels[:, 32:]]
    tasks = [Task.classification("digit", 10), Task.regression("bottom half", 32)]
    train = TensorDataset(*(tensor[:_TRAINING_ROWS] for tensor in (top, *targets)))
    test = TensorDataset(*(tensor[_TRAINING_ROWS:] for tensor in (top, *targets)))

    if not torch.accelerator.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a GPU that does not work is no reason to refuse so small a job
    launch, models = join_launch(), {}
    with tempfile.TemporaryDirectory() as scratch:
        root = launch.on_main(lambda: output or Path(scratch))
        for name, rho in {"plain": 0.0, "robust": _RHO}.items():
            torch.manual_seed(0)
            config = TrainConfig(output=root / name, rho=rho, steps=700, batch_size=128, wandb=False, quiet=True)
            if launch.is_main:
                say(f"training the {name} model (ρ = {rho:g}) on {len(train):,} digits")
            Trainer(MLP(32, 42), tasks, config).fit(train)
            if launch.is_main:
                models[name] = load(config.output)
    if not launch.is_main:
        return

    curves = [assess(model, tasks, test, radii=[_RHO, _NOISE])["stress"] for model in models.values()]
    points = {
        "clean": ("random", 0),
        f"random noise of length {_NOISE}": ("random", 2),
        f"worst shift of length {_RHO}": ("worst", 1),
    }
    rows = []
    for title, (shift, index) in points.items():
        results = [curve[shift][index]["tasks"] for curve in curves]
        accuracies = [f"{result['digit']['accuracy']:.1%}" for result in results]
        rows.append([title, *accuracies, *(f"{result['bottom half']['rmse']:.3f}" for result in results)])
    header = ["top half", *(f"{metric}, {name}" for metric in ("digit accuracy", "bottom RMSE") for name in models)]
    print_table(f"{len(test)} held-out digits, with pixels from 0 to 1", header, rows)
