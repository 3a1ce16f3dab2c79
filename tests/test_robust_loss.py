"""What `RobustLoss` promises in a user's own loop."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mtrobust import RobustLoss, Stateful, Task

TASKS = [Task.regression("size"), Task.classification("kind", 3)]


def squared(output, y):
    return (output - y) ** 2


def mixed_criterion(output, y):
    return torch.stack([(output[:, 0] - y[0]) ** 2, F.cross_entropy(output[:, 1:], y[1], reduction="none")], dim=1)


def mixed_problem(rows=10):
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)).double()
    return model, torch.randn(rows, 2, 3).double(), [torch.randn(rows).double(), torch.randint(3, (rows,))]


def value_and_gradient(robust, model, x, y):
    losses = robust(model, x, y)
    return losses.detach(), torch.autograd.grad(losses.sum(), list(model.parameters()))


@given(st.integers(1, 60), st.integers(1, 9), st.sampled_from(["resampled", "exact"]))
def test_chunk_size_changes_nothing(chunk_size, n_samples, gradient):
    problem = mixed_problem(rows=5)
    whole, chunked = (
        value_and_gradient(RobustLoss(TASKS, n_samples=n_samples, gradient=gradient, chunk_size=size), *problem)
        for size in (None, chunk_size)
    )
    torch.testing.assert_close(chunked, whole)


def test_a_criterion_and_tasks_agree():
    model, x, y = mixed_problem()
    y[0][2], y[1][5] = torch.nan, -100
    expected = value_and_gradient(RobustLoss(mixed_criterion, 2), model, x, y)
    for targets in (y, {"kind": y[1], "size": y[0]}, torch.stack(y, dim=1)):
        torch.testing.assert_close(value_and_gradient(RobustLoss(TASKS), model, x, targets), expected)


@pytest.mark.parametrize("rho", [0, 0.3])
@pytest.mark.parametrize("criterion", [TASKS, mixed_criterion])
def test_missing_labels_add_nothing(criterion, rho):
    model, x, y = mixed_problem()
    expected = value_and_gradient(RobustLoss(criterion, 2, rho), model, x[:7], [target[:7] for target in y])
    y[0][7:], y[1][7:] = torch.nan, -100
    torch.testing.assert_close(value_and_gradient(RobustLoss(criterion, 2, rho), model, x, y), expected)


def test_a_task_with_no_label_is_zero_and_starts_when_it_gets_one():
    model, x, y = mixed_problem()
    robust = RobustLoss(TASKS)
    losses, gradients = value_and_gradient(robust, model, x, [y[0], torch.full_like(y[1], -100)])
    assert losses[1] == robust.lam[1] == 0
    assert not gradients[-1][1:].any()
    robust(model, x, y)
    assert robust.readings.budget_used[1].item() == pytest.approx(1, abs=0.02)


def test_built_in_tasks_skip_the_missing_entries_of_a_row():
    output, target = torch.tensor([[1.0, 5.0, 2.0]]), torch.tensor([[0.0, torch.nan, 4.0]])
    assert Task.regression("depth", 3).loss(output, target).item() == 2.5
    logits, labels = torch.zeros(1, 4, 2, 2), torch.tensor([[[0, -100], [3, -100]]])
    assert Task.classification("pixel", 4).loss(logits, labels).exp().item() == pytest.approx(4)


def test_minus_100_is_an_ordinary_regression_target():
    losses = RobustLoss([Task.regression("level")], rho=0)(nn.Identity(), torch.zeros(1, 1), torch.tensor([-100]))
    assert losses.item() == 10_000


def test_radius_zero_is_plain_training_in_one_pass():
    model, x, y = mixed_problem()
    expected, calls = mixed_criterion(model(x), y).mean(0), []
    model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    torch.testing.assert_close(RobustLoss(TASKS, rho=0)(model, x, y), expected)
    assert calls == [len(x)]


def test_leaves_rng_flags_and_modes_alone_and_batch_norm_learns_once():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Linear(4, 2))
    model[0].bias.requires_grad_(False)
    x, y = torch.randn(8, 3), torch.randn(8, 2)
    rng, inputs = torch.get_rng_state(), x.clone()
    RobustLoss(squared, 2)(model, x, y).sum().backward()
    assert torch.equal(torch.get_rng_state(), rng)
    assert [module.training for module in model] == [True, True, False, True]
    assert [parameter.requires_grad for parameter in model[0].parameters()] == [True, False]
    assert torch.equal(x, inputs)
    assert not x.requires_grad
    assert model[1].num_batches_tracked == 1


def test_a_recurrent_layers_dropout_is_off_while_scoring():
    model, x = nn.GRU(2, 3, num_layers=2, dropout=0.5, batch_first=True), torch.randn(4, 5, 2)
    robust = RobustLoss(lambda output, _: output[0][:, -1, :1] ** 2, 1).eval()
    assert torch.equal(robust(model, x), robust(model, x))
    assert (model.training, model.dropout) == (True, 0.5)


def test_gradient_reaches_the_layers_that_made_x():
    embedding, head = nn.Embedding(5, 3), nn.Linear(3, 1)
    RobustLoss(lambda output, _: output**2, 1)(head, embedding(torch.tensor([0, 1]))).backward()
    assert embedding.weight.grad.any(1).tolist() == [True, True, False, False, False]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_eval_mode_changes_no_state(context):
    model, x, y = mixed_problem()
    robust = RobustLoss(TASKS).eval()
    expected = robust(model, x, y).detach()
    with context():
        torch.testing.assert_close(robust(model, x.clone(), [target.clone() for target in y]), expected)
    torch.testing.assert_close(robust.state_dict(), RobustLoss(TASKS).state_dict())


def test_reset_and_state_dict_reproduce_the_next_call():
    problem, robust = mixed_problem(), RobustLoss(TASKS)
    first = robust(*problem)
    state = copy.deepcopy(robust.state_dict())
    second = robust(*problem)
    assert not torch.equal(first, second)
    assert isinstance(robust, Stateful)
    robust.reset()
    assert torch.equal(robust(*problem), first)
    restored = RobustLoss(TASKS)
    restored.load_state_dict(state)
    assert torch.equal(restored(*problem), second)


def test_a_non_finite_batch_leaves_lambda_alone():
    model, x, y = mixed_problem()
    robust = RobustLoss(TASKS)
    robust(model, x, y)
    before = robust.lam.clone()
    x[0] = torch.nan
    assert robust(model, x, y).isnan().all()
    assert torch.equal(robust.lam, before)


def test_a_loss_that_ignores_the_input_has_no_premium():
    bias = nn.Parameter(torch.tensor([[2.0]]))
    losses = RobustLoss(lambda output, _: output**2, 1)(lambda x: bias.expand(len(x), 1), torch.randn(512, 3))
    assert losses.item() == pytest.approx(4, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rho": -0.1}, "rho.*-0.1"),
        ({"rho": float("nan")}, "rho.*nan"),
        ({"n_samples": 0}, "n_samples"),
        ({"epsilon": 0}, "epsilon"),
        ({"lam": -1}, "lam"),
        ({"gradient": "fast"}, "'fast'"),
        ({"n_tasks": None}, "n_tasks"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(ValueError, match=cause):
        RobustLoss(squared, **{"n_tasks": 2, **settings})


@pytest.mark.parametrize(
    ("criterion", "x", "y", "cause"),
    [
        (lambda output, y: squared(output, y).mean(), torch.ones(4, 3), torch.ones(4, 2), r"row and task.*found \(\)"),
        (squared, torch.ones(4, 3), torch.ones(4, 3), r"\[rows, 2\].*\(4, 3\)"),
        (squared, torch.ones(4, 3), torch.ones(5, 2), "4 rows"),
        (squared, torch.ones(0, 3), torch.ones(0, 2), "at least one value"),
        (squared, torch.ones(4, 3, dtype=torch.long), torch.ones(4, 2), "floating-point"),
        (TASKS, torch.ones(4, 3), torch.ones(4, 2), r"1 \+ 3 = 4 output columns"),
    ],
)
def test_bad_calls_are_named(criterion, x, y, cause):
    with pytest.raises(ValueError, match=cause):
        RobustLoss(criterion, 2)(nn.Linear(3, 2), x, y)


def test_the_losses_import_nothing_heavier_than_torch():
    code = (
        "import sys; from mtrobust import UW, RobustLoss; print({'accelerate', 'wandb', 'datasets'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("criterion", [squared, [Task.regression("a"), Task.regression("b")]])
@pytest.mark.parametrize("options", [{}, {"adversary": "shared"}, {"cost": "t-NLC-2-2"}, {"cost": "t-NC-2-inf"}])
@pytest.mark.parametrize("bf16", [False, True])
def test_float64_targets_give_the_float32_result(criterion, options, bf16):
    model, x, y = nn.Linear(5, 2), torch.randn(32, 5), torch.randn(32, 2)

    def losses_and_gradient(targets):
        with torch.autocast("cpu", enabled=bf16):
            losses = RobustLoss(criterion, n_tasks=2, rho=0.5, **options)(model, x, targets)
        return losses, torch.autograd.grad(losses.sum(), model.weight)

    torch.testing.assert_close(losses_and_gradient(y.double()), losses_and_gradient(y), rtol=1e-2, atol=1e-3)
