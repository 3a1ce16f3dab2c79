"""Ways in which a run could end well and be wrong."""

import random
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from records import metric_rows, snapshot
from torch import nn
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import Cost, Encoder, FixedWeights, Metric, Table, Task, TrainConfig, Trainer

TASKS = [Task.regression("a"), Task.regression("b")]


def config(folder, **settings):
    quick = {"steps": 6, "batch_size": 8, "wandb": False, "quiet": True, "stress_batches": 0}
    return TrainConfig(output=folder, **quick | settings)


def rows(count=24):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, 0] + x[:, 1], 2 * x[:, 2])


def fit_with_hit_rate(folder, **direction):
    hits = Metric(lambda output, y: ((output[:, 0] - y).abs() < 0.5).float(), **direction)
    task = Task("a", lambda output, y: (output[:, 0] - y).square(), metrics={"hits": hits})
    settings = {"steps": 60, "eval_every": 10, "patience": 3, "best_metric": "val_hits/a", "learning_rate": 0.03}
    data = TensorDataset(*rows(200).tensors[:2])
    return Trainer(nn.Linear(3, 1), [task], config(folder, **settings)).fit(data, data)


def test_a_metric_that_rises_is_maximised(tmp_path):
    assert fit_with_hit_rate(tmp_path, higher_is_better=True).step == 60
    hits = {row["step"]: row["val_hits/a"] for row in metric_rows(tmp_path)}
    assert (
        hits[mtrobust.load(tmp_path / "best", nn.Linear(3, 1)).mtrobust_record["step"]] == max(hits.values()) > hits[10]
    )


def test_a_metric_with_no_direction_cannot_choose_the_best_model(tmp_path):
    with pytest.raises(ValueError, match="val_hits/a does not say which way it improves"):
        fit_with_hit_rate(tmp_path)


def test_a_channels_last_model_resumes_to_the_same_weights(tmp_path):
    def fit(folder, **settings):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(24, 3, 4, 4), torch.randn(24), torch.randn(24))
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2)).to(memory_format=torch.channels_last)
        Trainer(model, TASKS, config(folder, **settings)).fit(data)
        return model.state_dict()

    fit(tmp_path / "run", stop_after=3)
    torch.testing.assert_close(fit(tmp_path / "run"), fit(tmp_path / "whole"), rtol=0, atol=0)


class Wrapper(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.tuned, self.frozen = (transformers.AutoModel.from_pretrained(folder) for _ in range(2))
        self.tuned.activation_checkpointing_enable()
        self.frozen.requires_grad_(False)
        self.norm, self.heads = nn.BatchNorm1d(8).eval(), nn.Linear(8, 2)

    def forward(self, ids):
        return self.heads(self.norm((self.tuned(ids)[0] + self.frozen(ids)[0]).mean(1)))


def test_a_pretrained_backbone_trains_and_frozen_parts_keep_their_mode(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).save_pretrained(tmp_path)
    model, calls = Wrapper(tmp_path), []
    model.tuned.encoder.layer[0].attention.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    data = TensorDataset(torch.randint(9, (24, 5)), torch.randn(24), torch.randn(24))
    Trainer(model, TASKS, config(tmp_path / "run"), perturb="tuned.embeddings.word_embeddings").fit(data)
    assert sum(calls) == 2 * 6, "each step runs the layer with dropout, and again for its checkpointed gradient"
    assert not any(module.training for module in [*model.frozen.modules(), model.norm])
    assert model.norm.num_batches_tracked == 0


class Net(nn.Module):
    def __init__(self, dropout=0.1, called_dropout=0.1, activation=torch.tanh, error=0.0):
        super().__init__()
        self.first, self.dropout, self.heads = nn.Linear(3, 16), nn.Dropout(dropout), nn.Linear(16, 2)
        self.called_dropout, self.activation, self.error = lambda: called_dropout, activation, error

    def forward(self, x):
        hidden = F.dropout(self.dropout(self.activation(self.first(x))), self.called_dropout(), self.training)
        return self.heads(hidden * (1 + self.error * (97 * hidden).sin()))


class Quadratic(Cost):
    power = 2.0

    def __init__(self, price):
        self.price = price

    def __call__(self, xi, zeta, xi_labels=None, zeta_labels=None):
        return self.price * (zeta - xi).square().sum(1)

    def sample(self, xi, noise, scale):
        return xi + scale * noise / 2


def fit(folder, net=None, delta=1.0, price=1.0, weights=(1, 1), temperature=None, data=None, **settings):
    def huber(output, y):
        return F.huber_loss(output[:, 0], y, reduction="none", delta=delta)

    weighting = FixedWeights(weights) if temperature is None else mtrobust.UWSO(temperature)
    tasks, model = [Task("a", huber), TASKS[1]], Net(**net or {})  # with new initial weights every time
    return Trainer(model, tasks, config(folder, **settings), cost=Quadratic(price), weighting=weighting).fit(
        data or rows()
    )


CHANGES = {
    "loss": ({"delta": 0.5}, "the loss of task 'a' changed"),
    "dropout": ({"net": {"dropout": 0.3}}, "dropout.p was 0.1 and is now 0.3"),
    "dropout in a call": ({"net": {"called_dropout": 0.2}}, "dropout rates in calls"),
    "cost": ({"price": 1.5}, "the cost"),
    "fixed weights": ({"weights": (1, 100)}, "weighting's weights changed"),
    "model": ({"net": {"activation": torch.sin}}, "the model's output for task 'a' changed"),
}


@pytest.mark.parametrize("stop_after", [3, None], ids=["stopped", "finished"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_run_that_computes_something_else_is_refused(tmp_path, change, stop_after):
    fit(tmp_path, stop_after=stop_after)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=f"holds another run.*{CHANGES[change][1]}"):
        fit(tmp_path, **CHANGES[change][0])
    assert snapshot(tmp_path) == before


def test_a_weightings_own_setting_is_part_of_the_run(tmp_path):
    fit(tmp_path, temperature=1.0, stop_after=3)
    with pytest.raises(ValueError, match="holds another run"):
        fit(tmp_path, temperature=2.0)


def as_table(columns):
    return Table(Encoder.fit({name: values[:500] for name, values in columns.items()}, regression=["a", "b"]), columns)


def as_arrow(columns):
    return datasets.Dataset.from_dict(columns)


@pytest.mark.parametrize("kind", [as_table, as_arrow])
def test_one_edited_label_in_a_large_table_is_seen(tmp_path, kind):
    columns = dict(zip("xab", np.random.RandomState(0).normal(size=(3, 300_000)), strict=True))

    def fit_table():
        model = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Flatten(), nn.Linear(1, 2))
        Trainer(model, TASKS, config(tmp_path, stop_after=2)).fit(kind(columns))

    fit_table()
    fit_table()
    columns["b"][123_457] += 0.1
    with pytest.raises(ValueError, match=r"holds another run.*training data"):
        fit_table()


@pytest.mark.parametrize(("hardware", "error"), [("the same", 1e-4), ("another", 1e-2)])
def test_a_requeue_on_hardware_that_rounds_otherwise_is_accepted(tmp_path, monkeypatch, hardware, error):
    fit(tmp_path, stop_after=3)
    if hardware == "another":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    rounded = TensorDataset(*(tensor.nextafter(tensor + 1) for tensor in rows().tensors))
    assert fit(tmp_path, net={"error": error}, data=rounded).finished


@pytest.mark.parametrize("chance", [1.0, 0.3])
def test_unseeded_augmentation_does_not_block_a_resume(tmp_path, chance):
    class Augmented(list):
        def __getitem__(self, row):
            x, a, b = super().__getitem__(row)
            flip = -1 if random.Random().random() < chance / 2 else 1
            return flip * x, flip * a, b

    resume = partial(fit, tmp_path, data=Augmented(rows(100)))
    assert [resume(stop_after=step).step for step in (1, 2, 3)] == [1, 2, 3]
    with pytest.raises(ValueError, match="the model's output"):
        resume(net={"activation": torch.sin})
    assert resume().finished


@pytest.mark.parametrize("rho", [0, 0.1])
@pytest.mark.parametrize("n_tasks", [1, 2])
def test_a_last_batch_of_one_row_suits_batch_norm(tmp_path, rho, n_tasks):
    model, sizes = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, n_tasks)), []
    model.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])) if module.training else None)
    data = TensorDataset(*rows(17).tensors[: 1 + n_tasks])
    Trainer(model, TASKS[:n_tasks], config(tmp_path, rho=rho, steps=3)).fit(data)
    assert sizes == [size * (n_tasks if rho else 1) for size in (8, 5, 4)]


def test_a_nan_in_validation_inputs_is_left_out_and_reported(tmp_path, capsys):
    train, validation, model = rows(200), rows(30), nn.Linear(3, 2)
    validation.tensors[0][7, 1] = torch.nan
    settings = {"steps": 40, "eval_every": 5, "patience": 2, "stress_batches": 4, "learning_rate": 0.02}
    result = Trainer(model, TASKS, config(tmp_path, **settings)).fit(train, validation)
    assert result.step == 40
    assert (tmp_path / "best" / "model.safetensors").exists()
    x, a, _ = validation.tensors
    assert result.metrics["val_loss/a"] == pytest.approx((model(x)[:, 0] - a).square().nanmean().item())
    assert result.metrics["val_robust_loss/a"] > result.metrics["val_loss/a"]
    assert "NaN" not in (tmp_path / "evaluation.json").read_text()
    assert capsys.readouterr().err.count("leave out 1 row") == 1


def test_a_metric_that_is_never_finite_does_not_pass_for_a_finished_run(tmp_path):
    task = Task("a", lambda output, y: (output[:, 0] - y.log()).square())
    x = rows().tensors[0]
    trainer = Trainer(nn.Linear(3, 1), [task], config(tmp_path, eval_every=1, patience=2))
    with pytest.raises(RuntimeError, match="val_loss was never finite"):
        trainer.fit(TensorDataset(x, x[:, 0].exp()), TensorDataset(x, x[:, 0]))
    assert mtrobust.load(tmp_path, nn.Linear(3, 1)).mtrobust_record["step"] == 6
