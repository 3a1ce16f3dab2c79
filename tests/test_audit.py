"""Validation's audit of the adversary, and the closing tables."""

import pytest
import torch
from oracles import linear_problem
from test_search import TASKS, network, targets
from torch.utils.data import TensorDataset

from mtrobust import Task, TrainConfig, Trainer


def last_row(model, tasks, dataset, folder, **settings):
    """The model all but stands still."""
    defaults = {"steps": 3, "batch_size": 128, "learning_rate": 1e-9, "wandb": False, "quiet": True}
    return Trainer(model, tasks, TrainConfig(output=folder, **defaults | settings)).fit(dataset, dataset).metrics


@pytest.mark.parametrize("settings", [{}, {"adversary": "shared"}, {"cost": "t-NC-2-inf"}, {"lam": 7.0}])
def test_a_linear_models_audit_is_the_closed_form(tmp_path, settings):
    model, x, y, residuals = linear_problem(10)
    row = last_row(model, [Task.regression("y")], TensorDataset(x, y), tmp_path, rho=0.2, **settings)
    plain = (residuals**2).mean()
    exact = ((abs(residuals) + 0.2) ** 2).mean() if "cost" in settings else (plain**0.5 + 0.2) ** 2
    assert row["val_robust_loss/y"] - plain == pytest.approx(exact - plain, rel=0.02)
    assert row["search_quality/y"] > 0.99


def test_a_weak_search_is_shown_up(tmp_path):
    model, x = network(30), torch.randn(256, 30)
    dataset = TensorDataset(x, *targets(model, x))
    weak, strong = (last_row(model, TASKS, dataset, tmp_path / str(n), rho=2.0, search_steps=n) for n in (1, 8))
    assert weak["search_quality/kind"] < 0.85 < 0.95 < strong["search_quality/kind"]
    assert weak["val_robust_loss/kind"] == pytest.approx(strong["val_robust_loss/kind"], rel=0.05)


def test_a_very_weak_search_is_reported(tmp_path, capsys):
    model, x = network(30), torch.randn(256, 30)
    for parameter in model[1].parameters():
        parameter.data *= 10
    last_row(model, TASKS, TensorDataset(x, *targets(model, x)), tmp_path, rho=2.0, search_steps=1, quiet=False)
    assert "more search_steps" in capsys.readouterr().err


def test_the_closing_tables_show_the_worst_case_beside_the_clean_one(tmp_path, capsys):
    model, x, y, residuals = linear_problem(10)
    settings = {"rho": 0.2, "quiet": False, "best_metric": "val_robust_loss"}
    last_row(model, [Task.regression("y")], TensorDataset(x, y), tmp_path, **settings)
    printed = " ".join(capsys.readouterr().out.split())
    assert "val loss ┃ val robust loss" in printed
    clean, worst = (((abs(residuals) + shift) ** 2).mean() ** 0.5 for shift in (0, 0.2))
    assert f"rmse │ {clean:.4g} │ {worst:.4g} │ 0.2" in printed
