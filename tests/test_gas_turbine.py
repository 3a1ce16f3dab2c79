"""On real data, with a real shift."""

import numpy as np
import pytest
import torch
from launching import ROOT, launcher, run
from records import metric_rows

from mtrobust import MLP, Encoder, Table, TrainConfig, Trainer
from mtrobust.evaluation.assessment import mean_error
from mtrobust.tables.assessing import assess_tables

TASKS = ["CO", "NOX", "TEY"]


@pytest.mark.parametrize("rho", [0.01, 0.1, 0.3, 1.0])
def test_robust_losses_stay_positive_and_the_budget_is_spent(real_data, tmp_path, rho):
    files = [real_data("gas_turbine") / f"gt_{year}.csv" for year in (2011, 2012, 2013)]
    encoder = Encoder.fit(files, regression=TASKS)
    torch.manual_seed(0)
    config = TrainConfig(output=tmp_path, rho=rho, steps=500, log_every=1, wandb=False, quiet=True)
    Trainer(MLP(8, 3, width=32), encoder.tasks, config).fit(Table(encoder, files))
    rows = metric_rows(tmp_path)
    for task in TASKS:
        assert min(row[f"robust_loss/{task}"] for row in rows) > 0
        assert min(row[f"lambda/{task}"] for row in rows) > 0
        assert np.mean([row[f"budget_used/{task}"] for row in rows[200:]]) == pytest.approx(1, abs=0.05)


def test_the_recipe_on_two_ranks_beats_plain_training_on_later_years(real_data, tmp_path):
    def error(rho):
        arguments = [
            "--data",
            real_data("gas_turbine"),
            "--rho",
            rho,
            "--steps",
            600,
            "--sample-parallel",
            2,
            "--no-wandb",
        ]
        result = run([*launcher(), ROOT / "recipes" / "gas_turbine.py", *arguments, "--output", tmp_path / str(rho)])
        assert "grid 1 × 2" in result.stderr
        assert "In 2014 and 2015" in result.stdout
        later = [str(real_data("gas_turbine") / f"gt_{year}.csv") for year in (2014, 2015)]
        return mean_error(assess_tables(tmp_path / str(rho), later, None, ())["tasks"])

    assert error(0.1) < 0.97 * error(0)
