"""Small training jobs that tests run in their own process and, as a script, under `accelerate launch`."""

import gc
import importlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from mtrobust import Cost, HalfSphereCost, MahalanobisCost, NormCost, Task, TrainConfig, Trainer, tune
from mtrobust.errors import InputError, TrainingError
from mtrobust.storage import load_tensors

TASKS = [Task.regression("dense"), Task.classification("kind", 3), Task.regression("rare")]


class Net(nn.Module):
    def __init__(self, noisy):
        super().__init__()
        extras = [nn.BatchNorm1d(9), nn.Dropout(0.2)] if noisy else []
        self.body = nn.Sequential(nn.Linear(5, 9, bias=not noisy), *extras, nn.Tanh())
        self.heads = nn.ModuleDict({task.name: nn.Linear(9, task.width) for task in TASKS})
        self.never_used = nn.Parameter(torch.ones(3))
        self.heads["dense"].bias.requires_grad_(False)

    def forward(self, x):
        features = self.body(x)
        return {name: head(features) for name, head in self.heads.items()}


def data(rows, seed, poisoned=False):
    """45 rows in batches of 11 end in a batch of one. "rare" has 3 labels, so ranks and whole batches lack it."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 5, generator=generator)
    dense, kind, rare = x[:, 0] * x[:, 1], x[:, :3].argmax(1), torch.full((rows,), torch.nan)
    kind[::4] = -100
    rare[:3] = x[:3, 4]
    if poisoned:
        x[7, 2] = torch.inf
    return TensorDataset(x, dense, kind, rare)


class Elastic(Cost):
    """A user's own: quadratic, Gaussian for inputs and targets, and with a first-order shift."""

    power = 2.0

    def __call__(self, xi, zeta, xi_labels=None, zeta_labels=None):
        return (zeta - xi).square().sum(1) + (0 if xi_labels is None else (zeta_labels - xi_labels).square().sum(1))

    def sample(self, xi, noise, scale):
        return xi + scale * noise

    def shift(self, xi, gradient, lam, epsilon, scale):
        return scale * gradient / (epsilon + 2 * lam * scale**2)


def torchjd_scalarizer(name, *arguments):
    return {"weighting": getattr(importlib.import_module("torchjd.scalarization"), name)(*arguments)}


# What JSON cannot carry to the ranks.
OBJECTS = {
    None: dict,
    "elastic": lambda: {"cost": Elastic()},
    "half-sphere": lambda: {"cost": HalfSphereCost()},
    "distribution": lambda: {"sampler": torch.distributions.Laplace(0.0, 0.05)},
    "confined": lambda: {"cost": NormCost(weights=[1, 2, 3, 4, 5]), "fixed": [True] + [False] * 4, "bounds": (-1, 1)},
    "bounded": lambda: {"bounds": (-1, 1)},
    "shaped": lambda: {
        "cost": MahalanobisCost(factor=torch.arange(10.0).sin().view(5, 2), diagonal=0.1),
        "fixed": [True] + [False] * 4,
        "bounds": (-2, 2),
    },
    "inner": lambda: {"perturb": "body.0"},
    "geometric mean": lambda: torchjd_scalarizer("GeometricMean"),
    "random": lambda: torchjd_scalarizer("Random"),
    "imtl": lambda: torchjd_scalarizer("IMTLL", 3),
}


def build(output, dtype="float64", noisy=False, objects=None, loss="squared", **settings):
    torch.manual_seed(0)
    model = Net(noisy).to(getattr(torch, dtype))
    defaults = {
        "steps": 20,
        "batch_size": 11,
        "n_starts": 3,
        "n_samples": 3,
        "rho": 0.3,
        "wandb": False,
        "quiet": True,
        "stress_batches": 0,
        "audit_batches": 0,
    }
    tasks = [Task.regression(task.name, loss=loss) if task.kind == "regression" else task for task in TASKS]
    return Trainer(model, tasks, TrainConfig(output=output, **defaults | settings), **OBJECTS[objects]())


def run_search(output, **settings):
    """`tune` over two radii. The outcome is that of its final run, opened again."""
    config = build(output, **settings).config

    def make_trainer(own):
        return Trainer(Net(noisy=False), TASKS, own)

    search = {"allowance": 1, "radii": [0.3], "stress_rows": 1}
    tuning = tune(make_trainer, replace(config, rho=TrainConfig.rho), data(45, 0), data(13, 1), **search)
    trainer = make_trainer(replace(config, rho=tuning.rho, output=tuning.folder))
    outcome = outcome_of(trainer, trainer.fit(data(45, 0), data(13, 1)))
    outcome["metrics"] |= {
        f"{kind} at {rho}": value for rho, own in tuning.trials.items() for kind, value in own.means().items()
    }
    return outcome | {"calls": None}


def run_scenario(output, poisoned=False, counts_calls=True, altered=False, tuned=False, **settings):
    if tuned:
        return run_search(output, **settings)
    trainer = build(output, **settings)
    if altered:  # in a way that only its outputs show
        trainer.model.body[-1].forward = torch.sin
    calls = []
    if counts_calls:
        trainer.model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    train = data(45, 0, poisoned)
    if settings.get("objects") == "half-sphere":
        train.tensors[0].copy_(nn.functional.normalize(train.tensors[0]))
    result = trainer.fit(train, data(13, 1))
    return outcome_of(trainer, result) | {"calls": calls}


def outcome_of(trainer, result):
    return {
        "model": load_tensors(trainer.config.output / "model.safetensors")[0] if result.finished else None,
        "log_var": torch.cat([torch.zeros(0), *trainer.weighting.parameters()]).detach(),
        "lam": trainer.robust.lam,
        "metrics": {key: value for key, value in result.metrics.items() if not key.startswith("speed/")},
        "engine": type(trainer.engine.learner).__name__,
        "zero_stage": getattr(trainer.engine.learner, "zero_optimization_stage", lambda: None)(),
        "device": trainer.launch.device.type,
        "backend": str(torch.distributed.get_backend()) if torch.distributed.is_initialized() else None,
        "grid": (trainer.grid.data, trainer.grid.sample),
    }


def quiet_config(folder, **settings):
    """For a quick run that does only what a test asks for."""
    quick = {"batch_size": 8, "wandb": False, "quiet": True, "stress_batches": 0, "audit_batches": 0}
    return TrainConfig(output=folder, **quick | ({} if "epochs" in settings else {"steps": 8}) | settings)


def assert_same(found, expected, name, tolerance=1e-5):
    """Parameters, log-variances and λ to `tolerance`. Metrics get ten times that, as ε magnifies their rounding."""
    for key, limit in {"model": tolerance, "log_var": tolerance, "lam": tolerance, "metrics": 10 * tolerance}.items():
        torch.testing.assert_close(
            found[key], expected[key], rtol=limit, atol=limit, msg=lambda text, key=key: f"{name}, {key}: {text}"
        )


def run_all(run_one):
    """As a rank of `launching.run_scenarios`."""
    if backend := os.environ.get("SCENARIO_BACKEND"):
        torch.distributed.init_process_group(backend)
    folder, outcomes = Path(sys.argv[1]), {}
    for name, settings in json.loads((folder / "scenarios.json").read_text()).items():
        gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts, which is most of a small job's time
        try:
            outcomes[name] = run_one(**{"output": folder / name} | settings)
        except (InputError, TrainingError) as error:
            outcomes[name] = {"error": str(error)}
    torch.save(outcomes, folder / f"rank{os.environ.get('RANK', 0)}.pt")


if __name__ == "__main__":
    run_all(run_scenario)
