"""evaluate, tune and report."""

import json
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from launching import run
from oracles import linear_problem
from records import PLANT_TASKS, cli, plant_rows, snapshot, wandb_run, write_csv
from scenarios import quiet_config
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import Task, Trainer, assess
from mtrobust.robust.stored_costs import costs_of_export

QUICK = ["--steps", 40, "--width", 8, "--learning-rate", 0.03, "--batch-size", 64]


def test_stress_curves_of_a_linear_model_match_the_closed_form():
    model, x, y, residuals = linear_problem(10, rows=2000)
    curves = assess(model, [Task.regression("y", unit=3)], TensorDataset(x, y), radii=[2])["stress"]
    random, worst = ([point["tasks"]["y"]["rmse"] for point in curves[shift]] for shift in ("random", "worst"))
    assert worst == pytest.approx([3 * np.sqrt(np.mean((np.abs(residuals) + r) ** 2)) for r in (0, 2)], rel=2e-3)
    assert random[1] == pytest.approx(3 * np.sqrt(np.mean(residuals**2) + 2**2 / 10), rel=0.03)


@pytest.mark.parametrize(("radius", "is_searched_in_bf16"), [(2, True), (0.002, False)])
def test_a_bf16_trainer_searches_in_bf16_where_that_finds_the_worst_case(tmp_path, radius, is_searched_in_bf16):
    model, x, y, residuals = linear_problem(10, rows=256)
    data, config = TensorDataset(x, y), quiet_config(tmp_path, precision="bf16", batch_size=64)
    trainer, dtypes = Trainer(model, [Task.regression("y")], config), []
    trainer.prepare(data)
    model.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype) if output.requires_grad else None)
    clean, worst = (point["tasks"]["y"]["mae"] for point in trainer.stress_test(data, [radius])["stress"]["worst"])
    assert clean == pytest.approx(np.abs(residuals).mean(), rel=1e-5)
    assert worst - clean == pytest.approx(radius, rel=0.01)
    assert (dtypes[-1] == torch.bfloat16) == is_searched_in_bf16


def test_the_worst_case_respects_fixed_features_and_bounds():
    model = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    dataset = TensorDataset(torch.tensor([[0.0, 0.0, 1.0]]), torch.zeros(1))
    result = assess(model, [Task.regression("y")], dataset, radii=[0.5], fixed=[True, False, False], bounds=(-1, 1))
    assert result["stress"]["worst"][1]["tasks"]["y"]["mae"] == pytest.approx(1.5, abs=0.01)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    rows = plant_rows()
    rows[0][4] = "<script>alert(1)</script>"
    table = write_csv(folder / "plant.csv", rows)
    tasks = ["--regression", rows[0][4], "--classification", "grade"]
    for name, options in {"<b>plain": ["--rho", 0, "--no-wandb"], "robust": ["--cost", "t-NLC-inf-2"]}.items():
        cli("train", "--data", table, "--eval-data", table, *tasks, *QUICK, *options, "--output", folder / name)
    return folder, rows


def test_evaluate_agrees_with_the_predictions_overall_and_by_group(runs, capsys):
    folder, (header, *rows) = runs
    cli("evaluate", folder / "robust", "--data", folder / "plant.csv", "--group", "SITE", "--json")
    result, task = json.loads(capsys.readouterr().out), header[4]
    predicted = mtrobust.load(folder / "robust").predict(folder / "plant.csv")
    errors, sites = predicted[task] - np.array([float(row[4]) for row in rows]), np.array([row[3] for row in rows])
    assert result["tasks"][task]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert result["tasks"]["grade"]["accuracy"] == pytest.approx(
        np.mean(predicted["grade"] == [row[5] for row in rows])
    )
    by_site = {site: np.sqrt(np.mean(errors[sites == site] ** 2)) for site in set(sites)}
    assert {site: part[task]["rmse"] for site, part in result["groups"].items()} == pytest.approx(by_site, rel=1e-4)
    assert result["worst_group"][task] == max(by_site, key=by_site.get)

    cli("evaluate", folder / "robust", "--data", folder / "plant.csv", "--group", "file")
    printed = capsys.readouterr().out
    assert "worst group" in printed
    assert f"{result['stress']['worst'][-1]['tasks'][task]['rmse']:.4g}" in printed


def test_the_report_is_self_contained_and_keeps_text_as_text(runs, tmp_path):
    folder, rows = runs
    cli("report", folder / "<b>plain", folder / "robust", "--output", tmp_path / "page.html")
    tags, links, texts = [], [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: (
        tags.append(tag),
        links.extend(v for k, v in attributes if k.endswith(("href", "src"))),
    )
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert tags.count("svg") == 2 * 6
    assert not {"script", "b", "link", "img"} & set(tags)
    assert all(link.startswith("#") for link in links)
    assert {rows[0][4], str(folder / "<b>plain")} <= set(texts)
    stored = json.loads((folder / "robust" / "evaluation.json").read_text())
    assert f"{stored['tasks']['grade']['accuracy']:.4g}" in texts


def test_the_report_does_not_overwrite_another_file(runs):
    with pytest.raises(SystemExit, match="is not a report"):
        cli("report", runs[0] / "robust", "--output", runs[0] / "plant.csv")


def test_the_stress_curves_go_to_wandb(runs):
    *rows, charts = wandb_run(runs[0] / "robust")[2]
    assert [row["step"] for row in (*rows, charts)] == [10, 20, 30, 40]
    assert {"evaluation", "stress/0_table", "stress/1_table"} <= set(charts)


@pytest.fixture
def sites(tmp_path):
    """Two gauges differ by a little that tells y, but is off at each site. The rough reading is honest everywhere."""
    generator, rows = np.random.default_rng(0), [["gauge", "reference", "rough", "site", "y"]]
    for site, offset in zip("abc", (-0.5, 0, 0.5), strict=True):
        for y, level, noise in generator.normal(size=(150, 3)):
            rows.append([level + 0.4 * (y + offset), level, y + 0.4 * noise, site, y])
    table = write_csv(tmp_path / "sites.csv", rows)
    search = ["--group", "site", "--radii", 0, 0.1, 5, "--depth", 0, "--steps", 80, "--learning-rate", 0.3]
    return ["tune", "--data", table, "--regression", "y", *search, "--output", tmp_path / "tuned"]


def test_tune_picks_the_radius_that_suits_the_left_out_group(sites, tmp_path, capsys):
    cli(*sites, "--no-wandb", "--trial", 4)  # as one job of an array would
    early = snapshot(tmp_path / "tuned")
    assert {path.relative_to(tmp_path / "tuned").parts[0] for path in early} == {"rho-0.1-fold-1"}
    cli(*sites, "--no-wandb")
    assert early.items() <= snapshot(tmp_path / "tuned").items()
    tuning = json.loads((tmp_path / "tuned" / "tuning.json").read_text())
    plain, robust, _ = tuning["trials"]
    assert tuning["rho"] == 0.1
    assert robust["clean"] > plain["clean"]
    assert robust["shifted"] < plain["shifted"]
    assert mtrobust.load(tmp_path / "tuned" / "final").mtrobust_record["rho"] == [0.1]
    assert "chosen" in capsys.readouterr().out


def test_a_sweeps_command_runs_one_trial_as_the_agents_run(sites, tmp_path):
    sweep = json.loads(run([sys.executable, "-m", "mtrobust", *sites, "--sweep"]).stdout)
    assert sweep["parameters"]["trial"]["values"] == list(range(9))
    macros = {"${interpreter}": sys.executable, "${program}": sweep["program"], "${args}": "--trial=8"}
    run(
        [macros.get(part, part) for part in sweep["command"]],
        env={"WANDB_RUN_ID": "fromagent", "WANDB_SWEEP_ID": "sweep"},
    )
    run_id, config, rows = wandb_run(tmp_path / "tuned" / "rho-5-fold-2")
    assert (run_id, config["rho"]) == ("fromagent", 5)
    assert sweep["metric"]["name"] in rows[-1]


def test_tune_needs_something_to_hold_out(tmp_path):
    with pytest.raises(SystemExit, match="either --group or --eval-data"):
        cli("tune", "--data", write_csv(tmp_path / "t.csv", plant_rows(9)), *PLANT_TASKS, "--output", tmp_path)


def test_tune_joins_a_groups_spellings_stops_early_and_can_be_widened(tmp_path):
    rows = plant_rows(120)
    for row in rows[1::2]:
        row[3] = row[3].title()
    table, tuned = write_csv(tmp_path / "t.csv", rows), tmp_path / "tuned"
    command = ["tune", "--data", table, "--regression", "yield", "--group", "site", "--patience", 1, "--steps", 10]
    for radius in (0.5, 0, 0.5):
        cli(*command, "--no-wandb", "--output", tuned, "--radii", radius)
        assert json.loads((tuned / "tuning.json").read_text())["rho"] == radius
        assert mtrobust.load(tuned / "final").mtrobust_record["rho"] == [radius]
    assert len(list(tuned.glob("rho-0-fold-*"))) == 3
    assert [path.name for path in tuned.glob("final-*")] == ["final-rho-0"]


def test_tune_takes_an_allowance_a_quick_look_or_deployment_data(sites, tmp_path, capsys):
    table, tuned = sites[2], tmp_path / "tuned"
    command = [
        "tune",
        "--data",
        table,
        "--regression",
        "y",
        "--steps",
        10,
        "--width",
        4,
        "--no-wandb",
        "--output",
        tuned,
    ]
    cli(*command, "--quick")
    assert "try the radii 0 " in capsys.readouterr().err
    assert not tuned.exists()

    cli(*command, "--allowance", 0.05, "--radii", 3)
    tuning = json.loads((tuned / "tuning.json").read_text())
    plain, robust = tuning["trials"]
    assert robust["clean"] > 1.05 * plain["clean"]
    assert tuning["rho"] == 0

    lines = table.read_text().splitlines(keepends=True)
    (tmp_path / "c.csv").write_text("".join([lines[0], *lines[-150:]]))
    learning = ["--group", "site", "--deployment-data", tmp_path / "c.csv", "--all-drift", "--radii", 0.1]
    cli(*command[:-1], tmp_path / "learned", *learning)
    with pytest.raises(SystemExit, match="show no drift"):
        cli(*command, "--group", "site", "--deployment-data", table)
    means = []
    for run_name in ("rho-0.1-fold-0", "final"):
        seen = costs_of_export(mtrobust.load(tmp_path / "learned" / run_name).mtrobust_record)["y"].seen
        means.append(seen.mean[0] - seen.mean[1])
    assert means[0] < 0 < means[1], "a trial learns the left-out site's drift, and the final run the deployment's"
