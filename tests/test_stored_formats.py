"""What released versions wrote must open for ever. Never rewrite these fixtures; add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from records import cli, metric_rows
from safetensors.torch import load_file, save_file
from scenarios import quiet_config
from torch import nn

import mtrobust
from mtrobust import storage
from mtrobust.training.migrations import changed_weights

FORMATS = Path(__file__).parent / "formats"
TABLE = FORMATS / "v1" / "plant.csv"
ARGUMENTS = json.loads((FORMATS / "v1" / "arguments.json").read_text())
VERSIONS = [f"v{number}" for number in range(1, storage.FORMAT_VERSION + 1)]


def flat_tensors(checkpoint):
    """Several ranks' pieces end to end."""
    files = [load_file(path) for path in (sorted(checkpoint.iterdir()) if checkpoint.is_dir() else [checkpoint])]
    names = {name for file in files for name in file}
    return {name: torch.cat([file[name].flatten() for file in files if name in file]) for name in names}


def assert_predicts_as_recorded(folder, version):
    expected = json.loads((FORMATS / version / "predictions.json").read_text())
    predicted = mtrobust.load(folder).predict(TABLE)
    assert predicted["yield"].tolist() == pytest.approx(expected["yield"], rel=1e-5)
    assert predicted["grade"].tolist() == expected["grade"]


@pytest.mark.parametrize("version", VERSIONS)
def test_an_exported_model_opens(version):
    assert_predicts_as_recorded(FORMATS / version / "exported", version)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_resumes_to_the_recorded_model(tmp_path, capsys, version):
    shutil.copytree(FORMATS / version / "stopped", tmp_path / "run")
    cli("train", "--data", TABLE, *ARGUMENTS, "--output", tmp_path / "run")
    assert "resuming from step 18" in capsys.readouterr().err
    assert [row["step"] for row in metric_rows(tmp_path / "run")] == [10, 20]
    assert_predicts_as_recorded(tmp_path / "run", version)


@pytest.mark.parametrize("version", VERSIONS)
def test_all_that_a_checkpoint_stored_is_restored(tmp_path, monkeypatch, version):
    shutil.copytree(FORMATS / version / "stopped", tmp_path / "run")
    (path,) = (tmp_path / "run" / "checkpoints").iterdir()
    stored = flat_tensors(path)
    monkeypatch.setattr(mtrobust.Trainer, "_train", lambda trainer, _: trainer._save())
    cli("train", "--data", TABLE, *ARGUMENTS, "--output", tmp_path / "run")
    (path,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert storage.load_tensors(path)[1]["format_version"] == storage.FORMAT_VERSION
    saved_again = flat_tensors(path)
    torch.testing.assert_close({name: saved_again[name] for name in stored}, stored, rtol=0, atol=0)


def test_a_robust_losss_state_of_format_1_loads():
    stored, _ = storage.load_tensors(next((FORMATS / "v1" / "stopped" / "checkpoints").iterdir()))
    prefix, robust = "replicated/robust.", mtrobust.RobustLoss(lambda output, _: output, 2)
    robust.load_state_dict({name.removeprefix(prefix): value for name, value in stored.items() if prefix in name})
    assert torch.equal(robust.lam, stored[f"{prefix}multiplier.lam"])


def test_a_newer_format_is_refused_by_its_number(tmp_path):
    storage.save_tensors(tmp_path / "model.safetensors", {}, {"format_version": storage.FORMAT_VERSION + 1})
    with pytest.raises(ValueError, match=f"format version {storage.FORMAT_VERSION + 1}.*upgrade"):
        mtrobust.load(tmp_path)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_can_be_extended_or_started_from(tmp_path, capsys, version):
    shutil.copytree(FORMATS / version / "stopped", tmp_path / "run")
    cli("train", "--data", TABLE, *ARGUMENTS, "--output", tmp_path / "new", "--init-from", tmp_path / "run")
    assert "anew" not in capsys.readouterr().err
    assert metric_rows(tmp_path / "new")[0]["loss/yield"] < metric_rows(tmp_path / "run")[0]["loss/yield"]
    cli("train", "--data", TABLE, *ARGUMENTS, "--output", tmp_path / "run", "--steps", 30)
    assert [row["step"] for row in metric_rows(tmp_path / "run")] == [10, 20, 30]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_is_still_refused_with_other_data(tmp_path, version):
    shutil.copytree(FORMATS / version / "stopped", tmp_path / "run")
    header, first, second, *rest = TABLE.read_text().splitlines(keepends=True)
    (tmp_path / "swapped.csv").write_text("".join([header, second, first, *rest]))
    with pytest.raises(SystemExit, match=r"holds another run.*training data"):
        cli("train", "--data", tmp_path / "swapped.csv", *ARGUMENTS, "--output", tmp_path / "run")


def test_an_old_checkpoint_does_not_overwrite_other_fixed_weights():
    state = {"replicated": {"balancer.weighting.weights": torch.ones(2)}}
    assert not changed_weights(state, mtrobust.FixedWeights([1, 1]))
    assert "are now [1.0, 100.0]" in changed_weights(state, mtrobust.FixedWeights([1, 100]))[0]


def mostly_frozen(folder):
    """Its large layer is pretrained, with values that are exact on any machine. The first is frozen at random."""
    model = nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 512, bias=False), nn.Tanh(), nn.Linear(512, 1))
    model[:4].requires_grad_(False)
    model[2].weight.copy_((torch.arange(512 * 512) * 7919 % 255 - 127).view(512, 512) / 2048)
    save_file(model[2].state_dict(), folder / "base.safetensors")
    return model


def fit_mostly_frozen(folder, **settings):
    x = (torch.arange(64) * 5 % 17 - 8).view(16, 4) / 8
    config = quiet_config(folder / "run", rho=0, **settings)
    tasks, weights = [mtrobust.Task.regression("y")], {"2": folder / "base.safetensors"}
    trainer = mtrobust.Trainer(mostly_frozen(folder), tasks, config, weights=weights)
    trainer.fit(torch.utils.data.TensorDataset(x, x[:, 0] * x[:, 1]))
    return trainer.model


def test_a_run_that_left_out_frozen_weights_resumes_and_its_export_opens(tmp_path):
    shutil.copytree(FORMATS / "v4" / "frozen" / "stopped", tmp_path / "run")
    torch.manual_seed(1)  # not the fixture's
    exported = mtrobust.load(FORMATS / "v4" / "frozen" / "exported", mostly_frozen(tmp_path))
    assert "2.weight" in exported.mtrobust_record["frozen"]
    torch.testing.assert_close(fit_mostly_frozen(tmp_path).state_dict(), exported.state_dict())


SKEWED = FORMATS / "v1" / "skewed"  # a long tail, a stray value, an hour, a date and classes that are numbers


def test_an_old_model_of_a_skewed_table_keeps_its_scaling_and_its_last_step():
    expected = json.loads((SKEWED / "predictions.json").read_text())
    predicted = mtrobust.load(SKEWED / "finished").predict(SKEWED / "new.csv")
    assert predicted["y"].tolist() == pytest.approx(expected["y"], rel=1e-5)
    assert predicted["size"].tolist() == expected["size"]


@pytest.mark.parametrize("interface", ["command", "script"])
def test_an_old_run_on_a_skewed_table_resumes_with_its_own_scaling(tmp_path, interface):
    shutil.copytree(SKEWED / "stopped", tmp_path / "run")
    table = SKEWED / "table.csv"
    if interface == "command":
        command = ["train", "--data", table, "--eval-data", table, "--regression", "y", "--classification", "size"]
        command += ["--steps", 20, "--width", 4, "--depth", 1, "--no-wandb", "--output", tmp_path / "run"]
        with pytest.raises(SystemExit, match="holds another run"):
            cli(*command, "--ignore", "hour")
        cli(*command)
    else:
        encoder = mtrobust.Encoder.fit(table, regression=["y"], classification=["size"], ignore=["day"])
        train, validation = mtrobust.Table(encoder, table), mtrobust.Table(encoder, table)
        model = mtrobust.MLP(encoder.n_features, encoder.n_outputs, 4, 1)
        config = mtrobust.TrainConfig(output=tmp_path / "run", steps=20, wandb=False)
        mtrobust.Trainer(model, encoder.tasks, config).fit(train, validation)
    assert mtrobust.load(tmp_path / "run").encoder == mtrobust.load(SKEWED / "finished").encoder
    resumed, expected = (metric_rows(folder)[-1] for folder in (tmp_path / "run", SKEWED / "finished"))
    assert resumed["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-3)


def test_a_run_with_a_learned_cost_resumes_and_its_export_has_the_cost(tmp_path, capsys):
    fixture = FORMATS / "v6" / "deployed"
    shutil.copytree(fixture / "stopped", tmp_path / "run")
    flags = ["--deployment-data", fixture / "new.csv", "--all-drift", "--holdout", 0, "--output", tmp_path / "run"]
    cli("train", "--data", TABLE, *ARGUMENTS, *flags)
    assert "resuming from step 18" in capsys.readouterr().err
    expected = json.loads((fixture / "evaluated.json").read_text())
    for folder in (fixture / "exported", tmp_path / "run"):
        cli("evaluate", folder, "--data", TABLE, "--radii", 0.1, "--json")
        found = json.loads(capsys.readouterr().out)
        assert found["shift"]["features"][0]["name"] == "temp"
        assert found["stress"]["worst"][1]["tasks"]["yield"] == pytest.approx(expected, rel=1e-4)


def test_a_model_with_bends_strays_and_dates_opens():
    expected = json.loads((FORMATS / "v5" / "skewed" / "predictions.json").read_text())
    predicted = mtrobust.load(FORMATS / "v5" / "skewed").predict(SKEWED / "table.csv")
    assert predicted["y"].tolist() == pytest.approx(expected["y"], abs=1e-5)
    assert predicted["size"].tolist() == expected["size"]
