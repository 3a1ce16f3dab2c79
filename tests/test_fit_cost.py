"""Learning a cost from deployment inputs or groups, and `--deployment-data`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from records import cli, snapshot

import mtrobust
from mtrobust import RobustLoss, fit_cost

MIXES = np.array([[1, 0.8, 0.6, 0, -0.6, 0.3], [0, 0.6, -0.8, 1, 0.8, 0.95]])
OFFSET = np.array([1.5, 0, 0, 0, 0, 0])


def plant(count, seed, hidden_mean=0.0, hidden_std=1.0):
    """Six sensors read two hidden quantities, of which the first is the target."""
    chance = np.random.default_rng(seed)
    hidden = hidden_mean + hidden_std * chance.normal(size=(count, 2))
    return hidden @ MIXES + 0.1 * chance.normal(size=(count, 6)), hidden[:, 0] + 0.1 * chance.normal(size=count)


def drift_of(cost, rho=0.1):
    """The second moment of the moves at that radius."""
    return (rho**2 * cost.factor @ cost.factor.T).numpy()


def test_an_offset_is_found_with_its_size_beside_a_real_change():
    cost = fit_cost(plant(2000, 0)[0], plant(500, 1, hidden_mean=np.array([1, -0.5]))[0] + OFFSET)
    np.testing.assert_allclose(drift_of(cost), np.outer(OFFSET, OFFSET), atol=0.15)
    np.testing.assert_allclose(cost.seen.mean, np.array([1, -0.5]) @ MIXES + OFFSET, atol=0.15)


def test_a_sensor_that_has_become_noisy_is_found():
    noise = np.random.default_rng(2).normal(size=(2000, 1)) * [0, 0, 0.8, 0, 0, 0]
    cost = fit_cost(plant(2000, 0)[0], plant(2000, 1)[0] + noise, rho=1)
    np.testing.assert_allclose(drift_of(cost, rho=1), np.diag([0, 0, 0.64, 0, 0, 0]), atol=0.08)


@pytest.mark.parametrize("change", [{"hidden_mean": 2.0}, {"hidden_std": 2.0}])
def test_a_real_change_is_left_alone_unless_it_is_said_to_be_drift(change):
    train, deployment = plant(2000, 0)[0], plant(2000, 1, **change)[0]
    assert fit_cost(train, deployment).is_still
    about_training_mean = deployment - train.mean(0)
    excess = about_training_mean.T @ about_training_mean / 2000 - np.cov(train.T)
    np.testing.assert_allclose(drift_of(fit_cost(train, deployment, all_drift=True)), excess, atol=0.6)


def test_a_sensor_that_no_other_bears_out_is_left_alone():
    chance = np.random.default_rng(0)
    train, deployment = (np.column_stack([plant(2000, seed)[0], chance.normal(2 * seed, size=2000)]) for seed in (0, 1))
    assert fit_cost(train, deployment).is_still


@given(st.integers(20, 300), st.integers(20, 300), st.integers(1, 60), st.integers(1, 60), st.integers(0, 999))
def test_no_shift_gives_no_perturbation_with_few_rows_long_tails_or_collinear_inputs(n_train, n_new, d, rank, seed):
    chance = np.random.default_rng(seed)
    rows = chance.standard_t(4, size=(n_train + n_new, rank)) @ chance.normal(size=(rank, d))
    rows = np.column_stack([rows, rows[:, 0], np.ones(len(rows))])
    assert fit_cost(rows[:n_train], rows[n_train:]).is_still


def test_a_cost_that_moves_nothing_trains_plainly():
    model, x, calls = torch.nn.Linear(6, 1), torch.randn(8, 6), []
    model.register_forward_hook(lambda *_: calls.append(1))
    robust = RobustLoss(lambda output, _: output.square(), 1, cost=fit_cost(plant(99, 0)[0], plant(99, 1)[0]))
    assert robust(model, x).item() == pytest.approx(model(x).square().mean().item())
    assert len(calls) == 2


@given(st.lists(st.floats(-5, 5), min_size=6, max_size=6), st.floats(-1e3, 1e3))
def test_units_change_nothing(exponents, origin):
    train, deployment, units = plant(200, 0)[0], plant(100, 1)[0] + OFFSET, 10 ** np.array(exponents)
    scaled = fit_cost((train + origin) * units, (deployment + origin) * units)
    np.testing.assert_allclose(
        drift_of(scaled) / np.outer(units, units), drift_of(fit_cost(train, deployment)), atol=1e-6
    )


def test_groups_show_how_sensors_differ_between_sites():
    offsets = np.array([-1, 0, 1])
    rows = np.concatenate([plant(600, site)[0] + offset * OFFSET for site, offset in enumerate(offsets)])
    cost = fit_cost(rows, groups=np.repeat(["a", "b", "c"], 600))
    against_the_rest = 1.5 * offsets
    np.testing.assert_allclose(drift_of(cost), np.mean(against_the_rest**2) * np.outer(OFFSET, OFFSET), atol=0.2)


def test_frames_are_matched_by_name_and_gaps_and_fixed_features_are_allowed_for():
    train, deployment = (pd.DataFrame(plant(500, seed)[0] + seed * OFFSET, columns=list("abcdef")) for seed in (0, 1))
    expected = drift_of(fit_cost(torch.tensor(train.to_numpy()), torch.tensor(deployment.to_numpy())))
    cost = fit_cost(train, deployment.iloc[:, ::-1].assign(label="never read"))
    np.testing.assert_allclose(drift_of(cost), expected, atol=1e-9)
    assert cost.seen.names == list("abcdef")
    with_empty_rows = deployment.reindex(range(900))
    np.testing.assert_allclose(drift_of(fit_cost(train, with_empty_rows)), expected, atol=1e-9)
    assert fit_cost(train, deployment, fixed=[True] + [False] * 5).is_still


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either deployment inputs or"),
        ({"deployment": np.zeros((0, 6))}, "no row"),
        ({"deployment": np.zeros((5, 6))}, "5 row.*needs 20"),
        ({"deployment": np.zeros((50, 7))}, r"shape \(7,\), and a training row \(6,\)"),
        ({"deployment": np.full((50, 6), np.inf)}, "infinite"),
        ({"deployment": [["a"] * 6] * 50}, "rows of numbers"),
        ({"groups": [0] * 99}, "2 to 50 groups, found 1"),
        ({"groups": [0] * 95 + [1] * 4}, "group '1' has 4 row"),
        ({"groups": [0, 1]}, "each of the 99 rows"),
        ({"train": np.zeros((20, 5000)), "deployment": np.zeros((20, 5000))}, "1 to 4,096 features"),
    ],
)
def test_bad_input_is_refused_by_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_cost(**{"train": plant(99, 0)[0]} | arguments)


def frame(count, seed, offset=0.0):
    readings, target = plant(count, seed)
    return pd.DataFrame(readings + offset, columns=["<i>a", *"bcdef"]).assign(line=np.arange(count) % 2, y=target)


def train_command(folder, output, *flags):
    quick = ["--steps", 60, "--width", 16, "--no-wandb", "--stress-batches", 1]
    return ["train", "--data", folder / "train.csv", "--regression", "y", *quick, "--output", folder / output, *flags]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    frame(1000, 0).to_csv(folder / "train.csv", index=False)
    frame(200, 1, OFFSET).assign(y="not to be read").to_csv(folder / "drifted.csv", index=False)
    frame(200, 1).drop(columns="y").to_csv(folder / "same.csv", index=False, sep=";")
    cli(*train_command(folder, "plain", "--rho", 0))
    for name in ("drifted", "same"):
        cli(*train_command(folder, name, "--deployment-data", folder / f"{name}.csv"))
    return folder


def rmse(run, rows):
    return np.sqrt(np.mean((mtrobust.load(run).predict(rows)["y"] - rows.y) ** 2))


def test_deployment_data_removes_most_of_the_drifts_error_and_costs_nothing_without_one(runs):
    clean, drifted = frame(2000, 2), frame(2000, 2, OFFSET)
    plain, plain_drifted = rmse(runs / "plain", clean), rmse(runs / "plain", drifted)
    assert plain_drifted > 3 * plain
    assert rmse(runs / "drifted", drifted) - plain < 0.1 * (plain_drifted - plain)
    assert rmse(runs / "same", clean) == plain


def test_the_report_and_evaluate_show_the_shift(runs, capsys):
    cli(*train_command(runs, "exposed", "--rho", 0, "--deployment-data", runs / "drifted.csv"))
    capsys.readouterr()
    cli("evaluate", runs / "exposed", "--data", runs / "train.csv", "--radii", 0.1, "--json")
    result = json.loads(capsys.readouterr().out)
    moved, curve = result["shift"]["features"][0], result["shift"]["curve"]
    assert moved["name"] == "<i>a"
    assert [moved["mean"], moved["spread"], moved["guarded"]] == pytest.approx([1.5, 1, 1.5], abs=0.15)
    really_drifted = rmse(runs / "exposed", frame(1000, 0, OFFSET))
    for point in (moved, result["stress"]["random"][-1]):
        assert point["tasks"]["y"]["rmse"] == pytest.approx(really_drifted, rel=0.15)
    assert curve[0]["tasks"]["y"]["rmse"] == pytest.approx(result["tasks"]["y"]["rmse"], rel=1e-4)

    cli("evaluate", runs / "drifted", "--data", runs / "train.csv", "--radii", 0.1)
    assert "taken for drift" in capsys.readouterr().out
    cli("report", runs / "exposed", runs / "drifted", "--output", runs / "page.html")
    page = (runs / "page.html").read_text()
    assert page.count("<td>&lt;i&gt;a</td>") == 2
    assert "along the deployment shift" in page


def test_a_run_resumes_with_its_cost_and_refuses_other_deployment_rows(runs):
    command = train_command(runs, "resumed", "--deployment-data")
    cli(*command, runs / "drifted.csv", "--stop-after", 20)
    before = snapshot(runs / "resumed")
    with pytest.raises(SystemExit, match=r"holds another run \(the deployment data"):
        cli(*command, runs / "same.csv")
    assert snapshot(runs / "resumed") == before
    cli(*command, runs / "drifted.csv")
    assert rmse(runs / "resumed", frame(99, 3)) == rmse(runs / "drifted", frame(99, 3))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows.rename(columns={"b": "other"}), "no column 'b'"),
        (lambda rows: rows[:7], "deployment data has 7 row"),
        (lambda rows: rows[:0], "has no rows"),
        (lambda rows: rows[:3].reindex(range(50)), "deployment data has 3 row"),
        (lambda rows: rows.assign(c=np.nan), "no number for 'c'"),
    ],
)
def test_unusable_deployment_data_is_refused_before_training(runs, tmp_path, edit, message):
    shutil.copy(runs / "train.csv", tmp_path)
    edit(frame(50, 1)).to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        cli(*train_command(tmp_path, "run", "--deployment-data", tmp_path / "new.csv"))
    assert not (tmp_path / "run").exists()
