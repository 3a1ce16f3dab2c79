"""A user's optimiser and scheduler, the moving average, and runs that go on from others."""

import shutil

import pytest
import torch
from records import metric_rows, snapshot
from scenarios import quiet_config
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import Callback, Task, Trainer
from mtrobust.data.order import BatchOrder

TASKS = [Task.regression("a"), Task.regression("b")]
X = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, 3 * X[:, :2])


def network(n_outputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, n_outputs))


def sgd(model, rate=0.01):
    groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.1, "name": "heads"}]
    return torch.optim.SGD(groups, rate, momentum=0.9)


SCHEDULERS = {
    "polynomial": lambda optimizer, steps: lr_scheduler.PolynomialLR(optimizer, steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, [0.01, 0.1], steps),
    "by a function": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
}


def fit(folder, data=DATA, validation=None, model=None, tasks=TASKS, options=None, **settings):
    trainer = Trainer(model or network(), tasks, quiet_config(folder, **settings), **options or {})
    trainer.fit(data, validation)
    return trainer


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_equals_a_hand_written_loop_with_a_skipped_step_and_a_resume(tmp_path, scheduler):
    x, y = X.clone(), DATA.tensors[1]
    x[5] = torch.inf
    settings = {"rho": 0, "weighting": "equal", "epochs": 3, "max_grad_norm": 2, "ema_decay": 0.5, "log_every": 1}
    options = {"optimizer": sgd, "scheduler": SCHEDULERS[scheduler]}
    for stop_after in (1, 4, None):
        trainer = fit(tmp_path, TensorDataset(x, y), options=options, stop_after=stop_after, **settings)

    model, order, states, rates = network(), BatchOrder(20, 8, seed=0), [], []
    optimizer = sgd(model)
    schedule = SCHEDULERS[scheduler](optimizer, 9)
    for rows in map(order.rows, range(9)):
        optimizer.zero_grad()
        if 5 not in rows:
            (model(x[rows]) - y[rows]).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()
        rates.append(schedule.get_last_lr()[1])
        schedule.step()
        states.append({name: value.clone() for name, value in model.state_dict().items() if value.is_floating_point()})
    shares = 0.5 ** torch.arange(9.0).flip(0)
    average = {
        name: sum(share * s[name] for share, s in zip(shares, states, strict=True)) / shares.sum() for name in states[0]
    }
    for found in (trainer.model, mtrobust.load(tmp_path, network())):
        torch.testing.assert_close({name: found.state_dict()[name] for name in average}, average)
    assert [row["learning_rate/heads"] for row in metric_rows(tmp_path)] == pytest.approx(rates)
    assert metric_rows(tmp_path)[-1]["skipped_steps"] == 3


def test_validation_and_the_best_model_use_the_average(tmp_path):
    fit(tmp_path, validation=DATA, ema_decay=0.9, eval_every=4, stop_after=4)
    loss = (mtrobust.load(tmp_path / "best", network())(X) - DATA.tensors[1]).square().mean().item()
    assert metric_rows(tmp_path)[-1]["val_loss"] == pytest.approx(loss)
    fit(tmp_path / "raw", validation=DATA, eval_every=4, stop_after=4)
    assert metric_rows(tmp_path / "raw")[-1]["val_loss"] != pytest.approx(loss)


def test_a_plateau_scheduler_follows_validation_through_a_resume(tmp_path):
    def never_content(optimizer, _):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.99)

    for stop_after in (2, 3, None):
        fit(tmp_path, validation=DATA, options={"scheduler": never_content}, eval_every=1, stop_after=stop_after)
    assert [row["learning_rate"] / 3e-3 for row in metric_rows(tmp_path)] == [1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]


def test_fp16_is_unscaled_for_a_users_optimiser(tmp_path):
    options, settings = {"optimizer": sgd}, {"rho": 0, "max_grad_norm": 0, "steps": 3}
    data = TensorDataset(X, DATA.tensors[1] / 9)
    narrow, wide = (fit(tmp_path / p, data, options=options, precision=p, **settings).model for p in ("fp16", "no"))
    torch.testing.assert_close(narrow.state_dict(), wide.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"optimizer": lambda model: sgd(model, 0.02)}, "optimiser group 0 lr was 0.01 and is now 0.02"),
        ({"optimizer": None}, "optimiser was"),
        ({"scheduler": lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda _: 1)}, "the schedule changed"),
    ],
)
def test_another_optimiser_or_schedule_is_another_run(tmp_path, options, named):
    first = {"optimizer": sgd, "scheduler": SCHEDULERS["by a function"]}
    fit(tmp_path, options=first, stop_after=2)
    with pytest.raises(ValueError, match=named):
        fit(tmp_path, options=first | options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"optimizer": sgd(network())}, "must be a function from the model"),
        ({"optimizer": lambda model: torch.optim.SGD(model[3].parameters())}, "leaves out 0.weight"),
        ({"optimizer": lambda model: torch.optim.LBFGS(model.parameters())}, "LBFGS needs to compute the loss again"),
        ({"scheduler": lambda optimizer, steps: None}, "must be a function from the optimiser"),
    ],
)
def test_a_bad_factory_is_refused_before_anything_is_written(tmp_path, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(tmp_path / "run", options=options)
    assert not (tmp_path / "run").exists()


def test_sparse_gradients_are_refused_by_name(tmp_path):
    class Functional(nn.Embedding):
        def forward(self, ids):
            return nn.functional.embedding(ids, self.weight, sparse=True)

    for layer in (nn.Embedding(20, 2, sparse=True), Functional(20, 2)):
        with pytest.raises(ValueError, match=r"0\.weight has a sparse gradient"):
            fit(tmp_path, TensorDataset(torch.arange(20), X[:, :2]), model=nn.Sequential(layer), rho=0)


@pytest.mark.parametrize("stop_after", [3, None], ids=["stopped", "finished"])
def test_an_extended_run_goes_on_along_the_longer_schedule(tmp_path, stop_after):
    options = {"optimizer": sgd, "scheduler": SCHEDULERS["polynomial"]}
    first = fit(tmp_path, options=options, steps=4, log_every=1, stop_after=stop_after).step
    fit(tmp_path, options=options, steps=10, log_every=1, stop_after=6)
    fit(tmp_path, options=options, steps=10, log_every=1)
    expected = [0.01 * (1 - step / (4 if step < first else 10)) for step in range(10)]
    assert [row["learning_rate"] for row in metric_rows(tmp_path)] == pytest.approx(expected)
    assert mtrobust.load(tmp_path, network()).mtrobust_record["step"] == 10
    with pytest.raises(ValueError, match="steps was 10 and is now 4"):
        fit(tmp_path, options=options, steps=4)


def test_a_run_that_ran_out_of_patience_can_be_extended(tmp_path):
    settings = {"validation": TensorDataset(X, -DATA.tensors[1]), "eval_every": 2, "patience": 2, "learning_rate": 0.1}
    stopped_at = fit(tmp_path, steps=50, **settings).step
    assert fit(tmp_path, steps=50, **settings).step == stopped_at < 50
    assert fit(tmp_path, steps=60, **settings).step == stopped_at + 4


def test_without_its_checkpoint_a_finished_run_opens_and_is_not_restarted(tmp_path):
    fit(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    before = snapshot(tmp_path)
    assert fit(tmp_path).step == 8
    with pytest.raises(ValueError, match="cannot be extended"):
        fit(tmp_path, steps=20)
    assert snapshot(tmp_path) == before


class Start(Callback):
    def on_start(self, trainer):
        self.weights = {name: value.clone() for name, value in trainer.model.state_dict().items()}
        self.log_var, self.lam = trainer.weighting.log_var.tolist(), trainer.robust.lam.tolist()


@pytest.mark.parametrize(("source", "stop_after"), [(".", None), (".", 4), ("best", 4)])
def test_a_new_run_starts_from_anothers_weights_variances_and_lambdas(tmp_path, capsys, source, stop_after):
    old, start = fit(tmp_path / "old", validation=DATA, eval_every=4, stop_after=stop_after), Start()
    tasks, data = [Task.regression("new"), *TASKS[::-1]], TensorDataset(X, X)
    settings = {"init_from": tmp_path / "old" / source, "rho": (0.1, 0.1, 0.2), "stop_after": 3}
    fit(tmp_path / "new", data, model=network(3), tasks=tasks, options={"callbacks": [start]}, **settings)
    assert torch.equal(start.weights["0.weight"], old.model[0].weight)
    assert torch.equal(start.weights["3.weight"], network(3)[3].weight)
    assert start.log_var == [0, *old.weighting.log_var.tolist()[::-1]]
    assert start.lam == [0, old.robust.lam[1].item(), 0]
    said = capsys.readouterr().err
    assert "changed shape start anew: 3.weight, 3.bias" in said
    assert "ρ or cost: new, a" in said
    shutil.rmtree(tmp_path / "old")
    assert fit(tmp_path / "new", data, model=network(3), tasks=tasks, **settings | {"stop_after": None}).step == 8


def test_a_start_from_nothing_that_fits_is_refused(tmp_path):
    fit(tmp_path / "old")
    for folder, cause in {"old": "no weight in", "none": "init_from must be a run's folder"}.items():
        with pytest.raises(ValueError, match=cause):
            fit(tmp_path / "new", model=nn.Linear(3, 2), init_from=tmp_path / folder)
    assert not (tmp_path / "new").exists()
