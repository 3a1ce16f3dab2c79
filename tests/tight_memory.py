"""Six tasks on a model with large activations. The last rank has a real limit on its memory."""

import psutil
import torch
from scenarios import outcome_of, quiet_config, run_all
from torch import nn

from mtrobust import Task, Trainer
from mtrobust.robust import footprint

ROOM = 400 * 2**20


def run_limited(output, is_limited=True, ignores_it=False, **settings):
    torch.manual_seed(0)
    spread = nn.Unflatten(1, (8, 1)), nn.Linear(1, 4096), nn.Tanh(), nn.Tanh(), nn.Linear(4096, 1), nn.Flatten()
    model, calls = nn.Sequential(*spread, nn.Linear(8, 6)), []
    model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    config = quiet_config(output, steps=1, batch_size=512, search_steps=1, lam=10.0, **settings)
    tasks = [Task.regression(f"task {number}") for number in range(6)]
    trainer = Trainer(model, tasks, config, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01))
    process, free_memory = psutil.Process(), footprint.free_memory
    soft, hard = process.rlimit(psutil.RLIMIT_AS)
    if is_limited and trainer.launch.rank == trainer.launch.n_ranks - 1:
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + ROOM, hard))
    if ignores_it:
        footprint.free_memory = lambda _: 2**40
    try:
        result = trainer.fit(torch.utils.data.TensorDataset(torch.randn(512, 8), torch.randn(512, 6)))
    except RuntimeError as error:
        return {"error": str(error)}
    finally:
        process.rlimit(psutil.RLIMIT_AS, (soft, hard))
        footprint.free_memory = free_memory
    return outcome_of(trainer, result) | {"calls": calls}


if __name__ == "__main__":
    run_all(run_limited)
