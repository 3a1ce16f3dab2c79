"""Does robust training help? Trains four methods on three data sets, and writes docs/results.md.

    python benchmarks/evidence.py --data FOLDER

FOLDER holds gas_turbine/ and beijing_air/. Finished runs are kept in --runs and not repeated.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import tyro
from evidence_page import write_page
from torch import nn
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import MLP, TrainConfig, Trainer, assess
from mtrobust.tables.groups import read_groups

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "recipes"))
WEEK = 168  # hourly rows are held out by the week, as neighbours are nearly copies


@dataclass
class Study:
    build: object
    tasks: list
    config: TrainConfig
    folds: list  # (train, validation) pairs for tuning
    train: object
    validation: object  # for early stopping
    clean: object
    shifted: object
    radii: tuple
    decays: tuple  # the robust and the noise method try each of these with each radius
    plain_decays: tuple  # as many trials for the plain methods
    seeds: int
    geometry: dict
    more_radii: tuple = (1.0,)  # not tuned over, and only shown
    stress_rows: int = 4096


def by_week(table):
    week = np.arange(len(table)) // WEEK % 10
    return table.select(week >= 2), table.select(week == 1), table.select(week == 0)


def table_study(recipe, table, folds, shifted):
    encoder = table.encoder
    build, grid = lambda: MLP(encoder.n_features, encoder.n_outputs, 64), ((0.03, 0.1, 0.3), (0.01, 0.3))
    decays, geometry = (0, 0.01, 0.1, 0.3, 1, 3), {"fixed": encoder.fixed}
    return Study(build, encoder.tasks, recipe.TRAINING, folds, *by_week(table), shifted, *grid, decays, 5, geometry)


def gas_turbine(data):
    import gas_turbine as recipe

    past, future = recipe.load(data / "gas_turbine")
    year, _ = read_groups([data / "gas_turbine" / f"gt_{year}.csv" for year in (2011, 2012, 2013)], "file")
    return table_study(recipe, past, [(past.select(year != out), past.select(year == out)) for out in range(3)], future)


def beijing_air(data):
    import beijing_air as recipe

    home, near, far = recipe.load(data / "beijing_air", "Guanyuan", "Gucheng", "Dingling")
    return table_study(recipe, home, [(by_week(home)[0], near)], far)


def images(_):
    import fashion
    import images as recipe

    scenes, test = (recipe.load(fashion.DEFAULT_SOURCE, *part).tensors for part in [("train", 21_000), ("test", 2000)])
    train, validation = (
        TensorDataset(*(tensor[rows] for tensor in scenes)) for rows in (slice(1000, None), slice(1000))
    )
    blurred = TensorDataset(nn.functional.avg_pool2d(test[0], 3, 1, 1), *test[1:])
    config = replace(recipe.TRAINING, steps=400, batch_size=48, adversary="shared", learning_rate=1e-2)
    sets = ([(train, validation)], train, validation, TensorDataset(*test), blurred)
    build, grid = (
        lambda: recipe.Classifier("test_resnet", pretrained=False),
        ((0.1, 0.25, 0.5), (0.05,), (0, 0.05, 0.5)),
    )
    return Study(build, recipe.TASKS, config, *sets, *grid, 3, {"bounds": recipe.PIXELS}, (), 512)


def add_noise(study, length):
    """Gaussian noise whose root-mean-square length is `length`, on the features that the adversary may move."""
    fixed, bounds = study.geometry.get("fixed"), study.geometry.get("bounds", (-torch.inf, torch.inf))

    def hook(module, inputs):
        free = torch.ones_like(inputs[0][0]) if fixed is None else ~fixed
        noise = length / free.sum().sqrt() * free * torch.randn_like(inputs[0])
        return ((inputs[0] + noise).clamp(*bounds),) if module.training else None

    return hook


def train(study, folder, settings, seed, data, validation):
    """The model of the step with the least validation error, and that error for each task."""
    options = dict(settings)
    torch.manual_seed(seed)
    model = study.build()
    if noise := options.pop("noise", 0):
        model.register_forward_pre_hook(add_noise(study, noise))
    quiet = {
        "wandb": False,
        "quiet": True,
        "stress_batches": 0,
        "audit_batches": 0,
        "best_metric": "val_error",
        "log_every": 20,
    }
    config = replace(study.config, output=folder, seed=seed, **{"rho": 0} | quiet | options)
    Trainer(model, study.tasks, config, **study.geometry).fit(data, validation)
    best = mtrobust.load(folder / "best", study.build())
    return best, errors(assess(best, study.tasks, validation))


def errors(result):
    return [metrics["error"] for metrics in result["tasks"].values()]


def run_study(study, folder):
    candidates = {
        "plain, equal weights": [{"weighting": "equal", "weight_decay": decay} for decay in study.plain_decays],
        "plain, UW": [{"weight_decay": decay} for decay in study.plain_decays],
        "input noise, UW": [{"noise": 3 * rho, "weight_decay": decay} for rho in study.radii for decay in study.decays],
        "robust, UW": [{"rho": rho, "weight_decay": decay} for rho in study.radii for decay in study.decays],
    }

    def place(settings, seed, data):
        reused = data is study.train  # a tuning run on the final split is also the first seed's run
        name = "-".join(f"{key}={value}" for key, value in settings.items())
        return (
            folder
            / name
            / (f"seed-{seed}" if reused else f"fold-{[id(fold[0]) for fold in study.folds].index(id(data))}")
        )

    chosen = {}
    for method, trials in candidates.items():
        scores = np.array([[train(study, place(t, 0, f[0]), t, 0, *f)[1] for f in study.folds] for t in trials]).mean(1)
        chosen[method] = trials[scores.mean(1).argmin()]
        print(folder.name, method, chosen[method], scores.round(3).tolist(), flush=True)
    if study.config.adversary == "per-task":  # the same trials, read task by task
        alike = [i for i, trial in enumerate(trials) if trial["weight_decay"] == chosen[method]["weight_decay"]]
        chosen["robust, UW, ρ by task"] = chosen[method] | {
            "rho": tuple(study.radii[i] for i in scores[alike].argmin(0))
        }

    def measured(settings, radii):
        """For each of `radii`, each seed's errors."""
        runs = {radius: [] for radius in radii}
        for seed in range(study.seeds):
            model, _ = train(study, place(settings, seed, study.train), settings, seed, study.train, study.validation)
            clean = assess(
                model, study.tasks, study.clean, radii=radii, stress_rows=study.stress_rows, **study.geometry
            )
            fixed = {"clean": errors(clean), "shifted": errors(assess(model, study.tasks, study.shifted))}
            for point in clean["stress"]["worst"][1:]:
                runs[point["radius"]].append(fixed | {"worst case": errors(point)})
        return {radius: {"settings": settings, "runs": each} for radius, each in runs.items()}

    radius, every = chosen["robust, UW"]["rho"], (*study.radii, *study.more_radii)
    plain = measured(chosen["plain, UW"], every)
    robust = {rho: measured(chosen["robust, UW"] | {"rho": rho}, [rho])[rho] for rho in every}
    known = {"plain, UW": plain[radius], "robust, UW": robust[radius]}
    return {
        "tasks": [task.name for task in study.tasks],
        "radius": radius,
        "trials": len(trials),
        "methods": {name: known.get(name) or measured(settings, [radius])[radius] for name, settings in chosen.items()},
        "trade": [{"rho": rho, "robust": robust[rho], "plain": plain[rho]} for rho in every],
    }


STUDIES = {study.__name__: study for study in (gas_turbine, beijing_air, images)}


def main(data: Path = Path("data"), runs: Path = Path("runs/evidence"), only: tuple[str, ...] = tuple(STUDIES)):
    torch.set_num_threads(1)
    for name in only:
        result = run_study(STUDIES[name](data), runs / name)
        (runs / f"{name}.json").write_text(json.dumps(result))
    files = {name: runs / f"{name}.json" for name in STUDIES}
    if all(file.exists() for file in files.values()):
        write_page({name: json.loads(file.read_text()) for name, file in files.items()}, ROOT / "docs" / "results.md")


if __name__ == "__main__":
    tyro.cli(main)
