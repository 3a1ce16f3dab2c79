"""The trainer in one process."""

import math
import random

import datasets
import pytest
import torch
from records import metric_rows, snapshot
from scenarios import TASKS, Net, assert_same, build, data, run_scenario
from torch import nn
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import UW, RobustLoss, Task, TrainConfig, Trainer
from mtrobust.data.order import BatchOrder
from mtrobust.errors import TrainingError


def config(folder, **settings):
    return TrainConfig(output=folder, **{"steps": 8, "batch_size": 11, "wandb": False, "quiet": True} | settings)


@pytest.mark.parametrize("rho", [0, 0.3])
def test_equals_a_hand_written_loop_with_torchs_optimisers(tmp_path, rho):
    settings = {
        "rho": rho,
        "schedule": "constant",
        "warmup": 0,
        "weight_decay": 0.5,
        "max_grad_norm": 0.1,
        "n_starts": 1,
        "n_samples": None,
    }
    x, *y = (tensor.double() if tensor.is_floating_point() else tensor for tensor in data(45, 0).tensors)
    y[1], y[2] = y[1].clamp(min=0), x[:, 4]
    trainer = build(tmp_path, **settings)
    trainer.fit(TensorDataset(x, *y))

    torch.manual_seed(0)
    model, uw, robust = Net(noisy=False).double(), UW(3).double(), RobustLoss(TASKS, rho=rho).double()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.dim() == 1]},
        {"params": uw.parameters(), "lr": 0.02},
    ]
    optimizer, order = torch.optim.AdamW(groups, lr=3e-3, weight_decay=0), BatchOrder(45, 11, seed=0)
    for step in range(20):
        rows = order.rows(step)
        optimizer.zero_grad()
        uw(robust(model, x[rows], [target[rows] for target in y])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    torch.testing.assert_close((trainer.weighting.log_var, trainer.robust.lam), (uw.log_var, robust.lam))


def test_each_epoch_visits_every_row_once_in_a_new_order():
    order = BatchOrder(10, 4, seed=1)
    first, second = ([row for step in steps for row in order.rows(step)] for steps in (range(3), range(3, 6)))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert BatchOrder(10, 4, seed=1).rows(4).tolist() == second[4:8]


def test_schedule_worked_on_paper(tmp_path):
    shares = config(tmp_path, steps=12, warmup=1 / 6).learning_rate_share
    assert [shares(step) for step in (0, 1, 2, 7)] == pytest.approx([0.5, 1, 1, 0.5])


def test_a_task_with_no_label_keeps_its_variance_and_lambda(tmp_path):
    run_scenario(tmp_path, log_every=1)
    rows, order, idle = metric_rows(tmp_path), BatchOrder(45, 11, seed=0), 0
    for step in range(1, 20):
        before, after = rows[step - 1], rows[step]
        unlabelled = order.rows(step).min() >= 3
        idle += unlabelled and before["sigma2/rare"] != 1
        assert (after["sigma2/rare"] == before["sigma2/rare"]) == unlabelled
        assert not unlabelled or (after["robust_loss/rare"], after["lambda/rare"]) == (0, before["lambda/rare"])
    assert idle > 3


@pytest.mark.parametrize("rho", [0, 0.3])
def test_a_non_finite_step_changes_nothing_and_is_reported(tmp_path, capsys, rho):
    outcome = run_scenario(tmp_path, poisoned=True, noisy=True, batch_size=9, log_every=1, rho=rho)
    assert outcome["metrics"]["skipped_steps"] == 4
    assert all(tensor.isfinite().all() for tensor in outcome["model"].values())
    assert outcome["model"]["body.1.num_batches_tracked"] == 16
    assert capsys.readouterr().err.count("skipped 1 non-finite step") == 4


def test_a_run_of_non_finite_steps_stops_with_the_cause(tmp_path):
    x, dense, *others = data(45, 0).tensors
    with pytest.raises(TrainingError, match=r"steps up to step 30.*the loss of 'dense' was not finite"):
        build(tmp_path, steps=500).fit(TensorDataset(x, dense + torch.inf, *others))
    assert not (tmp_path / "model.safetensors").exists()


def test_every_kind_of_data_set_trains_alike(tmp_path):
    tensors = data(45, 0)
    x, dense, kind, rare = tensors.tensors
    columns = {
        "x": x.tolist(),
        "dense": dense.tolist(),
        "kind": [None if label < 0 else label for label in kind.tolist()],
        "rare": [None if math.isnan(value) else value for value in rare.tolist()],
        "note": ["unused"] * 45,
    }
    arrow = datasets.Dataset.from_dict(columns)
    kinds = {
        "tensors": tensors,
        "tuples": [(row[0], row[1:]) for row in tensors],
        "dicts": [dict(zip(("x", "dense", "kind", "rare"), row, strict=True)) for row in tensors],
        "arrow": arrow,
        "formatted": arrow.with_format("torch"),
        "shuffled": arrow.select(range(44, -1, -1)).select(range(44, -1, -1)),
        "class label": datasets.Dataset.from_dict(columns | {"kind": kind.clamp(min=-1).tolist()}).cast_column(
            "kind", datasets.ClassLabel(3)
        ),
    }
    states = {}
    for name, dataset in kinds.items():
        trainer = build(tmp_path / name, steps=6)
        trainer.fit(dataset)
        states[name] = trainer.model.state_dict()
        torch.testing.assert_close(states[name], states["tensors"], rtol=0, atol=0)


def test_augmented_data_resumes_alike_with_or_without_workers(tmp_path):
    class Augmented(list):
        def __getitem__(self, row):
            x, *y = super().__getitem__(row)
            return x + random.random() * torch.randn(5), y

    dataset = Augmented(data(45, 0))
    whole, resumed = build(tmp_path / "whole"), build(tmp_path / "run", workers=1)
    whole.fit(dataset)
    build(tmp_path / "run", stop_after=7).fit(dataset)
    resumed.fit(dataset)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_users_own_loss_and_validation_metrics(tmp_path):
    x, target = torch.randn(30, 2), torch.randn(30, 1)
    tasks = [Task("pinball", lambda output, y: torch.maximum(0.9 * (y - output), 0.1 * (output - y))[:, 0])]
    model = nn.Linear(2, 1)
    trainer = Trainer(model, tasks, config(tmp_path))
    result = trainer.fit(TensorDataset(x, target), TensorDataset(x[:13], target[:13]))
    expected = tasks[0].loss(model(x[:13]), target[:13]).mean().item()
    assert result.metrics["val_loss/pinball"] == pytest.approx(expected)
    assert trainer.evaluate(TensorDataset(x, target))["pinball"]["rows"] == 30


def test_keeps_the_best_model_and_stops_early_by_validation_alone(tmp_path):
    x = torch.randn(64, 2)
    model = nn.Linear(2, 1)
    nn.init.zeros_(model.weight)
    settings = {"steps": 400, "eval_every": 5, "patience": 3, "learning_rate": 0.02, "warmup": 0}
    trainer = Trainer(model, [Task.regression("y")], config(tmp_path, **settings))
    trainer.fit(TensorDataset(x, x[:, 0]), TensorDataset(x, 0.4 * x[:, 0]))  # training overshoots the validation slope
    best = min((row for row in metric_rows(tmp_path)), key=lambda row: row["val_loss"])
    assert 5 < best["step"] == trainer.step - 15
    kept = mtrobust.load(tmp_path / "best", nn.Linear(2, 1))
    assert (kept(x)[:, 0] - 0.4 * x[:, 0]).square().mean().item() == pytest.approx(best["val_loss"], rel=1e-4)


def test_a_model_with_tied_weights_exports_and_loads(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    x, model = torch.randn(20, 2), tied()
    Trainer(model, [Task.regression("y", 2)], config(tmp_path), description={"mean": 3}).fit(TensorDataset(x, x))
    loaded = mtrobust.load(tmp_path, tied())
    assert torch.equal(loaded(x), model(x))
    assert loaded.mtrobust_record["description"] == {"mean": 3}
    with pytest.raises(ValueError, match="holds a Sequential"):
        mtrobust.load(tmp_path)


def test_a_finished_run_is_reopened_and_not_rewritten(tmp_path):
    first = run_scenario(tmp_path)
    before = snapshot(tmp_path)
    assert_same(run_scenario(tmp_path), first, "reopened", tolerance=0)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rho": 0.5}, "rho was 0.3 and is now 0.5"),
        ({"noisy": True}, "model body.0.bias was"),
        ({"poisoned": True}, "training data inputs changed"),
    ],
)
def test_another_run_is_refused_and_the_difference_named(tmp_path, change, named):
    run_scenario(tmp_path, stop_after=3)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=f"holds another run.*{named}"):
        run_scenario(tmp_path, **change)
    assert snapshot(tmp_path) == before


def test_another_task_list_is_refused(tmp_path):
    dataset = TensorDataset(torch.randn(9, 2), torch.randn(9))
    Trainer(nn.Linear(2, 1), [Task.regression("a")], config(tmp_path)).fit(dataset)
    with pytest.raises(ValueError, match=r'task names was \["a"\] and is now \["b"\]'):
        Trainer(nn.Linear(2, 1), [Task.regression("b")], config(tmp_path)).fit(dataset)


@pytest.mark.parametrize(
    ("task", "dataset", "cause"),
    [
        (Task("y", lambda output, y: output.sum()), TensorDataset(torch.ones(4, 2), torch.ones(4)), "one value a row"),
        (Task.classification("y", 2), TensorDataset(torch.ones(4, 2), torch.arange(4)), "labels 0 to 1.*found 2"),
        (Task.regression("y"), TensorDataset(torch.ones(4, 2), torch.ones(4)), r"target's shape \(\)"),
        (Task.regression("y", 2), TensorDataset(torch.ones(0, 2), torch.ones(0, 2)), "no rows"),
        (Task.regression("y", 2), datasets.Dataset.from_dict({"a": [1.0], "y": [1.0]}), "no column 'x'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, task, dataset, cause):
    with pytest.raises(ValueError, match=cause):
        Trainer(nn.Linear(2, 2), [task], config(tmp_path / "run")).fit(dataset)
    assert not (tmp_path / "run").exists()
