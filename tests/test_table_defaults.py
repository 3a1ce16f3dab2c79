"""What `mtrobust train` makes of ordinary tables, and what `predict` gives back."""

import csv
import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import launcher, run
from records import cli, metric_rows
from sklearn.linear_model import LogisticRegression

import mtrobust
from mtrobust import Encoder, Table
from mtrobust.tables.embedding import PiecewiseLinear
from mtrobust.tables.scaling import Sample


def normal(n_rows, n_columns, seed=0):
    """A frame, and noise for its target."""
    values = np.random.default_rng(seed).normal(size=(n_rows, n_columns + 1))
    return pd.DataFrame(values[:, 1:]).add_prefix("x"), values[:, 0]


def trained(folder, frame, *flags):
    frame.to_csv(folder / "t.csv", index=False)
    cli("train", "--data", folder / "t.csv", "--no-wandb", "--output", folder / "run", *flags)
    return mtrobust.load(folder / "run")


def rmse(model, frame):
    return np.sqrt(np.mean((model.predict(frame)["y"] - frame.y) ** 2))


def long_tail(n_rows, seed):
    frame, noise = normal(n_rows, 2, seed)
    return frame.assign(x0=np.exp(2.5 * frame.x0), y=frame.x0 + 0.3 * frame.x1 + 0.2 * noise), 0.2


def linear_in_a_long_tail(n_rows, seed):
    frame, noise = normal(n_rows, 2, seed)
    return frame.assign(x0=np.exp(frame.x0), y=np.exp(frame.x0) + frame.x1 + 0.05 * noise), 0.05


def one_stray(n_rows, seed):
    frame, noise = normal(n_rows, 2, seed)
    frame["y"] = frame.x0 + 0.1 * noise
    frame.loc[7, "x0"] = frame.x0[7] if seed else -999
    return frame, 0.1


def noisy(n_rows, seed):
    frame, noise = normal(n_rows if seed else 300, 15, seed)
    return frame.assign(y=0.3 * frame.sum(axis=1) + noise), 1.0


def rush_hours(n_rows, seed):
    frame, noise = normal(n_rows, 1, seed)
    hour = np.random.default_rng(seed).integers(24, size=n_rows)
    return frame.assign(hour=hour, y=2 * np.isin(hour, (8, 17)) + (hour > 6) + 0.3 * frame.x0 + 0.3 * noise), 0.3


@pytest.mark.parametrize("make", [long_tail, linear_in_a_long_tail, one_stray, noisy, rush_hours])
def test_with_no_flags_the_error_is_near_the_noise(tmp_path, make):
    model, (test, noise) = trained(tmp_path, make(2000, seed=0)[0], "--regression", "y"), make(4000, seed=1)
    assert rmse(model, test) < 1.12 * noise
    assert metric_rows(tmp_path / "run")[-1]["step"] < 2000
    # The radius is not a token one: its worst case adds about a fifth to the loss, unless 0.1 cannot.
    stress = json.loads((tmp_path / "run" / "evaluation.json").read_text())["stress"]["worst"]
    losses, (rho,) = {point["radius"]: point["tasks"]["y"]["loss"] for point in stress}, model.mtrobust_record["rho"]
    assert 1.08 < losses[rho] / losses[0] < 1.4


def test_the_run_gives_its_best_model_and_resumes_to_the_same(tmp_path, capsys):
    frame, flags = noisy(300, seed=0)[0], ["--regression", "y", "--steps", 200, "--ema-decay", 0.9]
    whole = trained(tmp_path, frame, *flags)
    losses = {row["step"]: row["val_loss"] for row in metric_rows(tmp_path / "run") if "val_loss" in row}
    assert whole.mtrobust_record["step"] == min(losses, key=losses.get) < max(losses) == 200
    assert "270 rows" in capsys.readouterr().err
    evaluation = json.loads((tmp_path / "run" / "evaluation.json").read_text())
    assert evaluation["tasks"]["y"]["loss"] == pytest.approx(min(losses.values()))

    again = ["train", "--data", tmp_path / "t.csv", *flags, "--no-wandb", "--output", tmp_path / "again"]
    for more in (["--stop-after", 110], [], []):
        cli(*again, *more)
    assert "has already finished" in capsys.readouterr().err
    assert [row["loss/y"] for row in metric_rows(tmp_path / "again")] == [
        r["loss/y"] for r in metric_rows(tmp_path / "run")
    ]
    torch.testing.assert_close(mtrobust.load(tmp_path / "again").state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(SystemExit, match=r"holds another run.*rho"):
        cli(*again, "--rho", 0.3)


def test_a_radius_that_is_asked_for_is_not_undone_by_the_choice_of_model(tmp_path):
    """For y = x + noise of SD s, the robust slope w minimises sqrt((1 − w)² + s²) + ρ w."""
    frame, noise = normal(2000, 1)
    model = trained(tmp_path, frame.assign(y=frame.x0 + 0.5 * noise), "--regression", "y", "--rho", 0.6, "--steps", 400)
    low, high = model.predict({"x0": [-1.0, 1.0]})["y"]
    assert (high - low) / 2 == pytest.approx(1 - 0.5 * 0.6 / np.sqrt(1 - 0.6**2), abs=0.08)
    with pytest.raises(SystemExit, match=r"holds another run.*rho was 0\.6"):
        cli("train", "--data", tmp_path / "t.csv", "--regression", "y", "--steps", 400, "--output", tmp_path / "run")


def test_codes_are_fixed_unless_they_are_declared_measurements(tmp_path, capsys):
    frame = rush_hours(200, seed=0)[0]
    assert Encoder.fit(frame, regression="y").fixed.tolist() == [True, False]
    assert Encoder.fit(frame, regression="y", numeric="hour").fixed is None
    assert trained(tmp_path, frame[["hour", "y"]], "--regression", "y", "--steps", 5).mtrobust_record["rho"] == [0]
    assert "training is plain" in capsys.readouterr().err


@given(
    st.sampled_from(["normal", "lognormal", "standard_cauchy"]), st.integers(0, 99), st.sampled_from([1e-3, -7, 1e6])
)
def test_no_tail_or_unit_squeezes_the_bulk_of_a_column(law, seed, unit):
    values = getattr(np.random.default_rng(seed), law)(size=500) ** (3 if law == "lognormal" else 1)

    def scaled(cells):
        table = {"x": cells, "y": np.arange(500)}
        return Table(Encoder.fit(table, regression="y"), table).batch(np.arange(500))[0][:, 0].numpy()

    features = scaled(values * unit)
    assert np.subtract(*np.percentile(features, [75, 25])) > 0.8  # 1.35 for a normal column
    if law == "normal":
        assert features == pytest.approx(np.sign(unit) * (values - values.mean()) / values.std(), abs=1e-5)
    if unit > 0:
        assert features == pytest.approx(scaled(values), abs=1e-4)


def test_a_marker_among_labels_is_dropped_and_a_huge_label_is_kept():
    frame, noise = normal(200, 1)
    for stray, is_kept in {-999: False, 4321.5: True}.items():
        notes, table = [], frame.assign(y=np.append(noise[:-1], stray))
        encoder = Encoder.fit(table, regression="y", report=notes.append)
        labels = Table(encoder, table, report=notes.append).targets(np.arange(200))
        assert encoder.targets[0].std == pytest.approx(table.y[: 199 + is_kept].std(ddof=0))
        assert (labels.isnan().sum(), "far from all the others" in notes[0]) == (not is_kept, True)


@given(st.integers(1, 3000))
def test_a_sample_is_even_and_does_not_depend_on_the_chunks(cut):
    hours, whole, in_parts = np.arange(24 * 1024) % 24, Sample(1500), Sample(1500)
    whole.add(hours)
    for part in np.split(hours, [cut, 2 * cut]):
        in_parts.add(part)
    assert in_parts.values.tolist() == whole.values.tolist()
    assert np.bincount(whole.values) == pytest.approx(len(whole.values) / 24, rel=0.25)
    assert 750 <= len(whole.values) <= 1500


def test_the_embedding_is_the_sum_over_all_bins():
    edges = [[-1.0, 0.0, 0.5, 2.0], [0.0, 1.0, 3.0]]
    embedding, x = PiecewiseLinear(2, 3, 4), (2 * torch.randn(50, 2)).requires_grad_()
    embedding.set_edges(list(map(torch.tensor, edges)))
    torch.nn.init.normal_(embedding.rises)
    columns = []
    for column, own in enumerate(map(torch.tensor, edges)):
        shares = ((x[:, column, None] - own[:-1]) / own.diff()).clamp(0, 1)
        columns.append(shares @ embedding.rises[column, : len(own) - 1] + x[:, column, None] * embedding.slope[column])
    results = [embedding(x), torch.stack(columns, 1)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(own.square().sum(), [x, embedding.rises]) for own in results))


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    folder, (frame, _) = tmp_path_factory.mktemp("sizes"), normal(200, 2)
    targets = {
        "size": np.where(frame.x0 > 0, 20, 5),
        "is_high": frame.x1 > 0,
        "\x1b[31mcode": np.where(frame.x1 > 1, "007", "8"),
    }
    frame = frame.assign(**targets, y=frame.x0)
    frame.assign(size=frame["size"].mask(frame.index < 10, 99)).to_csv(folder / "check.csv", index=False)
    flags = ["--regression", "y", "--classification", *targets, "--eval-data", folder / "check.csv"]
    return folder, frame, trained(folder, frame, *flags, "--steps", 60, "--learning-rate", 0.02)


def test_labels_come_back_in_their_own_type(sizes):
    predicted = sizes[2].predict({"x0": [2, -2], "x1": [2, -2]})
    found = [(values.dtype.kind, values.tolist()) for values in list(predicted.values())[1:]]
    assert found == [("i", [20, 5]), ("b", [True, False]), ("O", ["007", "8"])]
    for cells in (["1", "2"], [1.0, 2.0], [1, 2]):
        (column,) = Encoder.fit({"x": [1, 2], "y": cells}, classification="y").targets
        assert list(map(repr, column.decode(np.eye(2)).tolist())) == list(map(repr, cells))


def test_a_class_that_training_never_saw_is_an_error_of_the_model(sizes, capsys):
    folder, frame, model = sizes
    cli("evaluate", folder / "run", "--data", folder / "check.csv", "--json", "--radii")
    printed, is_right = capsys.readouterr(), model.predict(frame)["size"] == frame["size"]
    metrics = json.loads(printed.out)["tasks"]["size"]
    assert (metrics["rows"], metrics["accuracy"]) == (200, pytest.approx(is_right[10:].sum() / 200))
    assert "10 cell(s) of a class that no training row has" in printed.err


def test_predict_carries_ids_gives_probabilities_and_reports_far_rows(sizes, tmp_path, capsys):
    (tmp_path / "new.csv").write_text("x0,x1,order\n0.1,0,007\n,,\n1e29,-1e29,=NA\n-200,inf,NA\n")
    cli(
        "predict",
        sizes[0] / "run",
        "--data",
        tmp_path / "new.csv",
        "--id",
        "order",
        "--probabilities",
        "--missing",
        -200,
    )
    printed = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(printed.out)))
    assert [row["order"] for row in rows] == ["007", "", "'=NA", "NA"]
    assert all(abs(float(row["y"])) < 10 for row in rows)
    for row in rows:
        assert float(row["size=5"]) + float(row["size=20"]) == pytest.approx(1)
        assert float(row[f"size={row['size']}"]) >= 0.5
    assert rows[1]["y"] == rows[3]["y"]
    assert "'x0' has 1 cell(s) far outside the training range, such as '1e29' in" in printed.err


def test_escape_codes_do_not_reach_the_terminal(sizes, capsys, monkeypatch):
    arguments = [sizes[0] / "run", "--data", sizes[0] / "t.csv"]
    cli("evaluate", *arguments, "--radii")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    cli("predict", *arguments)
    printed = capsys.readouterr().out
    assert (printed.count(r"\x1b[31mcode"), "\x1b" in printed) == (2, False)


def test_predictions_are_utf_8_in_an_ascii_locale(sizes, tmp_path):
    (tmp_path / "new.csv").write_text("x0,x1,town\n0,0,Zürich\n", encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "mtrobust",
        "predict",
        sizes[0] / "run",
        "--data",
        tmp_path / "new.csv",
        "--id",
        "town",
    ]
    assert "\nZürich," in run(command, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}).stdout


def test_a_class_with_one_row_is_never_held_out(tmp_path):
    frame, _ = normal(100, 1)
    labels = [f"rare {row}" if row % 2 else "common" for row in range(100)]
    trained(tmp_path, frame.assign(y=labels), "--classification", "y", "--steps", 60, "--holdout", 0.4)
    last = metric_rows(tmp_path / "run")[-1]
    assert (last["val_rows/y"] < 30, last["val_accuracy/y"]) == (True, 1)


def test_starting_from_another_run_keeps_its_scaling(tmp_path):
    first = trained(tmp_path, long_tail(300, seed=0)[0], "--regression", "y", "--steps", 20)
    (later := tmp_path / "later").mkdir()
    frame = long_tail(200, seed=1)[0]
    flags = ["--regression", "y", "--steps", 2, "--learning-rate", 1e-9, "--init-from", tmp_path / "run"]
    assert trained(later, frame, *flags).predict(frame)["y"] == pytest.approx(first.predict(frame)["y"], abs=1e-5)


def test_a_precise_task_has_its_say_in_the_choice_of_model(tmp_path):
    frame, noise = normal(300, 2)
    frame = frame.assign(y=np.abs(frame.x0), z=noise)
    model = trained(tmp_path, frame, "--regression", "y", "z", "--steps", 200, "--rho", 0)
    rows = [row for row in metric_rows(tmp_path / "run") if "val_loss" in row]
    balanced = {row["step"]: np.sqrt(row["val_loss/y"] * row["val_loss/z"]) for row in rows}
    assert [row["val_balanced_loss"] for row in rows] == pytest.approx(list(balanced.values()), rel=1e-4)
    assert model.mtrobust_record["step"] == min(balanced, key=balanced.get)


def test_a_linear_boundary_is_found_as_well_as_by_logistic_regression(tmp_path):
    def labelled(n_rows, seed):
        frame, noise = normal(n_rows, 20, seed)
        return frame.assign(y=np.where(frame.sum(axis=1) + noise > 0, "up", "down"))

    train, test = labelled(400, seed=0), labelled(4000, seed=1)
    rival = LogisticRegression().fit(train.drop(columns="y"), train.y).predict(test.drop(columns="y"))
    predicted = trained(tmp_path, train, "--classification", "y", "--steps", 100).predict(test)["y"]
    assert np.mean(predicted != test.y) < 1.1 * np.mean(rival != test.y)


def test_starting_from_a_run_on_other_columns_keeps_the_new_linear_start(tmp_path):
    frame, noise = normal(200, 2)
    trained(tmp_path, frame.assign(y=frame.x0 + 0.1 * noise), "--regression", "y", "--steps", 2)
    (later := tmp_path / "later").mkdir()
    other = frame.add_suffix(" again").assign(y=frame.x1 + 0.1 * noise)
    assert rmse(trained(later, other, "--regression", "y", "--steps", 2, "--init-from", tmp_path / "run"), other) < 0.12


def test_sharded_ranks_end_with_the_best_model(tmp_path):
    frame = noisy(300, seed=0)[0]
    frame.to_csv(tmp_path / "t.csv", index=False)
    flags = ["--regression", "y", "--steps", 100, "--learning-rate", 0.03, "--no-wandb", "--output", tmp_path / "run"]
    result = run([*launcher("fsdp2"), "-m", "mtrobust", "train", "--data", tmp_path / "t.csv", *flags])
    assert "FSDP2 on cpu, grid 2 × 1" in result.stderr
    final, best = mtrobust.load(tmp_path / "run"), mtrobust.load(tmp_path / "run" / "best")
    assert final.mtrobust_record["step"] == best.mtrobust_record["step"] < 100
    torch.testing.assert_close(final.state_dict(), best.state_dict(), rtol=0, atol=0)
