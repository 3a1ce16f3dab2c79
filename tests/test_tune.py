"""`mtrobust.tune`, for a model of the user's own."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import linear_problem
from records import snapshot
from scenarios import quiet_config
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import mtrobust
from mtrobust import Task, Trainer, tune
from mtrobust.training.tuning.choice import Errors, choose, next_radius

TASKS = [Task.regression("fragile"), Task.regression("real")]


def site(offset, seed):
    """The gap between two gauges tells the first target, but is off at each site. The second target is that gap."""
    generator = torch.Generator().manual_seed(seed)
    y, level, noise, unused = torch.randn(4, 150, generator=generator)
    return TensorDataset(torch.stack([level + 0.4 * (y + offset), level, y + 0.4 * noise, unused], 1), y, y + offset)


def make_trainer(config, **options):
    return Trainer(nn.Linear(4, 2), TASKS, config, **options)


def settings(folder, **own):
    return quiet_config(folder, **{"steps": 60, "batch_size": 150, "learning_rate": 0.3, "search_steps": 1} | own)


def test_each_task_gets_the_radius_that_suits_the_left_out_sites(tmp_path):
    sites = {name: site(offset, seed) for seed, (name, offset) in enumerate({"a": -0.5, "b": 0.5, "c": 0}.items())}
    config = settings(tmp_path, mixing_weights=dict.fromkeys(sites, 1))
    collate = dict.fromkeys(sites, default_collate)
    tuning = tune(
        lambda own: make_trainer(own, collate=collate),
        config,
        sites,
        leave_out=True,
        radii=[0, 0.1],
        per_task=True,
        stress_rows=1,
    )
    assert tuning.rho == (0.1, 0)
    rmse = []
    for fold, rows in enumerate(sites.values()):
        x, y, _ = rows.tensors
        rmse.append(
            (mtrobust.load(tmp_path / f"rho-0-fold-{fold}", nn.Linear(4, 2))(x)[:, 0] - y).square().mean().sqrt()
        )
    assert tuning.trials[0].shifted["fragile"] == pytest.approx(torch.stack(rmse).mean().item(), rel=1e-4)
    final = json.loads((tuning.folder / "run.json").read_text())["identity"]
    assert final["training data"].keys() == sites.keys()


def test_an_allowance_gives_the_most_robust_model_within_it_and_trials_are_reused(tmp_path):
    train, validation, models = site(0, 0), site(0, 1), []
    for data in (train, validation):
        data.tensors[1].add_(0.3 * torch.randn(150))
        data.tensors[2].add_(0.3 * torch.randn(150))

    def remembering(config):
        gc.collect()
        assert not any(model() for model in models), "an earlier trial's model is still held"
        trainer = make_trainer(config)
        models.append(weakref.ref(trainer.model))
        return trainer

    config = settings(tmp_path, best_metric="val_robust_loss", audit_batches=1, eval_every=60)
    tuning = tune(remembering, config, train, validation, allowance=0.05, stress_rows=1)
    means = {rho: errors.means() for rho, errors in tuning.trials.items()}
    assert len(means) == 4
    assert means[tuning.rho]["clean"] <= 1.05 * means[0]["clean"] < means[max(means)]["clean"]
    assert means[tuning.rho]["worst_case"] < means[0]["worst_case"]
    assert mtrobust.load(tuning.folder, nn.Linear(4, 2)).mtrobust_record["rho"] == [tuning.rho]

    before = snapshot(tmp_path / "rho-0-fold-0")
    again = tune(make_trainer, config, train, validation, allowance=1, radii=[max(means)], stress_rows=1)
    assert again.trials[0].clean == tuning.trials[0].clean
    assert snapshot(tmp_path / "rho-0-fold-0") == before
    assert again.folder.resolve().name == f"rho-{again.rho:g}-fold-0"


@pytest.mark.parametrize("unit", [1e-3, 100])
def test_the_quick_mode_gives_a_linear_models_premiums_in_any_units_and_writes_nothing(tmp_path, capsys, unit):
    model, x, y, residuals = linear_problem(5, rows=64)
    with torch.no_grad():
        model.weight /= unit
    tuning = tune(
        lambda own: Trainer(model, [Task.regression("y")], own),
        quiet_config(tmp_path / "run", batch_size=64),
        TensorDataset(x * unit, y),
        quick=True,
    )
    spread = unit * np.sqrt(np.mean(residuals**2))
    for rho, shares in tuning.premiums.items():
        if rho > 1e-3 * spread and rho < 5 * spread:
            assert shares["y"] == pytest.approx((1 + rho / spread) ** 2 - 1, rel=0.02)
    assert tuning.radii == pytest.approx([spread * ((1 + aim) ** 0.5 - 1) for aim in (0.2, 0.6, 2)], rel=0.3)
    assert "premium" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_one_job_of_an_array_trains_only_its_own_trial(tmp_path):
    tuning = tune(make_trainer, settings(tmp_path, steps=2), site(0, 0), site(0, 1), radii=[0.1, 0.3], trial=1)
    assert tuning.rho is None
    assert [path.name for path in tmp_path.iterdir()] == ["rho-0.3-fold-0"]


@given(st.floats(1e-3, 1e2))
def test_the_search_closes_in_on_the_allowance(limit):
    def errors(rho):
        return Errors({"y": 1 + 0.05 * rho / limit}, {"y": 1}, {"y": 1 / (1 + rho)})

    trials = {0.0: errors(0)}
    for _ in range(16):
        rho = next_radius(trials, 0.05, (0.1, 0.3, 1))
        trials[rho] = errors(rho)
    assert 0.85 * limit < choose(trials, 0.05) <= limit * (1 + 1e-9)


def test_a_model_that_an_earlier_trial_trained_is_refused(tmp_path):
    model = nn.Linear(4, 2)
    with pytest.raises(ValueError, match="must build a new model"):
        tune(lambda own: Trainer(model, TASKS, own), settings(tmp_path, steps=2), site(0, 0), site(0, 1), radii=[0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"validation": None}, "needs validation data"),
        ({"leave_out": True}, "dict of 2 to 20"),
        ({"allowance": 5}, "is a share"),
        ({"trial": 0}, "need the radii"),
        ({"trial": 2, "radii": [0, 1]}, "there are 2 trials"),
        ({"make_trainer": lambda own: make_trainer(settings(own.output))}, "with the config that it was given"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_training(tmp_path, arguments, message):
    usual = {"make_trainer": make_trainer, "config": settings(tmp_path), "train": site(0, 0), "validation": site(0, 1)}
    with pytest.raises(ValueError, match=message):
        tune(**usual | arguments)
    assert not list(tmp_path.iterdir())
