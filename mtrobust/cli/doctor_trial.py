"""The doctor's small robust run. As a script, it is the one process on a CPU that the launch is compared with."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from mtrobust.core.tasks import Task
from mtrobust.records import read_run
from mtrobust.storage import MODEL_FILE, load_tensors
from mtrobust.training.config import TrainConfig
from mtrobust.training.trainer import Trainer

__all__ = ["Gaps", "gaps_between", "run_trial", "start_reference"]

_TASKS = [Task.regression("level"), Task.classification("kind", 3)]
_INPUTS, _WIDTH = 8, 256  # wide enough for FSDP2 to shard it by block
_OF_A_LAUNCH = ("ACCELERATE_", "FSDP_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "RANK", "WORLD_", "PMI_", "OMPI_", "MV2_")


class Gaps(NamedTuple):
    """Each as a share of the one process's value."""

    update: float  # of the weights, over the whole run
    premium: float


def run_trial(folder: Path, n_ranks: int, **settings: Any) -> Trainer:
    """Sized so that `n_ranks` split both the rows and the searches."""
    n_rows = 2 * max(n_ranks, 8)
    x = torch.randn(2 * n_rows, _INPUTS, generator=torch.Generator().manual_seed(0))
    config = TrainConfig(
        output=folder,
        steps=4,
        batch_size=n_rows,
        rho=0.3,
        search_steps=1,  # with more, rounding may choose between two points that nearly tie
        n_starts=2,
        gradient="exact",
        max_grad_norm=0,
        wandb=False,
        quiet=True,
        **settings,
    )
    # Adam and clipping would both hide a gradient of the wrong size.
    trainer = Trainer(_model(), _TASKS, config, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.02, 0.9))
    trainer.fit(TensorDataset(x, x[:, 0] * x[:, 1], x[:, :3].argmax(1)))
    return trainer


def start_reference(folder: Path, n_ranks: int) -> subprocess.Popen[str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_A_LAUNCH)}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", __name__, str(folder), str(n_ranks)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def gaps_between(folder: Path, reference: Path) -> Gaps:
    def readings(run: Path) -> tuple[Tensor, Tensor]:
        weights, row = load_tensors(run / MODEL_FILE)[0], read_run(run)["result"]
        update = torch.cat([(weights[name] - start).flatten() for name, start in _model().state_dict().items()])
        return update, torch.tensor([row[f"robust_loss/{task.name}"] - row[f"loss/{task.name}"] for task in _TASKS])

    pairs = zip(readings(folder), readings(reference), strict=True)
    return Gaps(*(float((found - expected).norm() / expected.norm()) for found, expected in pairs))


def _model() -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, _WIDTH), nn.Tanh()) for width in (_INPUTS, _WIDTH, _WIDTH)]
    return nn.Sequential(*blocks, nn.Linear(_WIDTH, sum(task.width for task in _TASKS)))


if __name__ == "__main__":
    run_trial(Path(sys.argv[1]), int(sys.argv[2]))
