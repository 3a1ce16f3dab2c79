"""What released versions wrote must open for ever. Never rewrite these fixtures; add a folder for a new version."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from records import cli, metric_rows

import mtrobust
from mtrobust import storage
from mtrobust.training.migrations import changed_weights

FORMATS = Path(__file__).parent / "formats"
TABLE = FORMATS / "v1" / "plant.csv"
ARGUMENTS = json.loads((FORMATS / "v1" / "arguments.json").read_text())
VERSIONS = [f"v{number}" for number in range(1, storage.FORMAT_VERSION + 1)]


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
    stored, _ = storage.load_tensors(path)
    monkeypatch.setattr(mtrobust.Trainer, "_train", lambda trainer, _: trainer._save())
    cli("train", "--data", TABLE, *ARGUMENTS, "--output", tmp_path / "run")
    saved_again, record = storage.load_tensors(path)
    assert record["format_version"] == storage.FORMAT_VERSION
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
