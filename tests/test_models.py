"""Models and losses as users bring them: right, or refused by name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import MLP, RobustLoss, Task, TrainConfig, Trainer

TASKS = [Task.regression("y")]


def fit(model, tasks, dataset, folder, **settings):
    config = TrainConfig(output=folder, steps=2, batch_size=8, wandb=False, quiet=True, **settings)
    return Trainer(model, tasks, config).fit(dataset, dataset)


class Biased(nn.Module):
    """Attention with a float mask, as position biases are."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.register_buffer("bias", -(torch.arange(5) - torch.arange(5)[:, None]).abs().float())

    def forward(self, x):
        return self.layer(x, self.bias)[:, 0, :1]


def test_a_float_attention_mask_is_read_as_in_training(tmp_path):
    model, x, y = Biased(), torch.randn(16, 5, 8), torch.randn(16)
    robust = RobustLoss(TASKS, rho=1e-3)
    assert robust(model, x, y).item() == pytest.approx(TASKS[0].loss(model(x), y).mean().item(), rel=0.01)
    result = fit(model, TASKS, TensorDataset(x, y), tmp_path)
    assert result.metrics["val_loss/y"] == pytest.approx(TASKS[0].loss(model(x), y).mean().item(), rel=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()


def info_nce(output, keys):
    logits = 20 * F.normalize(output) @ F.normalize(keys).T
    return F.cross_entropy(logits, torch.arange(len(logits)), reduction="none")


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_loss_that_couples_rows_is_refused_unless_training_is_plain(tmp_path, is_trained):
    tasks, model, x = [Task("match", info_nce, width=16)], nn.Linear(16, 16), torch.randn(8, 16)
    keys = model(x).detach() if is_trained else torch.randn(8, 16)
    with pytest.raises(ValueError, match=r"'match'.*depends on the other rows"):
        RobustLoss(tasks)(model, x, keys)
    with pytest.raises(ValueError, match="depends on the other rows"):
        fit(model, tasks, TensorDataset(x, keys), tmp_path / "robust")
    assert fit(model, tasks, TensorDataset(x, keys), tmp_path / "plain", rho=0).finished


def test_a_model_that_is_random_in_eval_mode_is_not_taken_for_coupled():
    assert RobustLoss(TASKS)(lambda x: F.dropout(x).sum(1), torch.randn(8, 9), torch.randn(8)).isfinite()


@pytest.mark.parametrize("perturb", [None, "0"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_gives_what_the_plain_one_does(perturb, in_place):
    model, x, y = MLP(4, 1, 8), torch.randn(16, 4), torch.randn(16)

    def value_and_gradient(called):
        loss = RobustLoss(TASKS, rho=0.5, perturb=perturb)(called, x, y)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = value_and_gradient(model)
    compiled = (model.compile(backend="aot_eager") or model) if in_place else torch.compile(model, backend="aot_eager")
    compiled(x)
    torch.testing.assert_close(value_and_gradient(compiled), expected)


def test_a_compiled_model_is_exported_under_its_own_names(tmp_path):
    model, x = MLP(4, 1, 8), torch.randn(16, 4)
    fit(torch.compile(model, backend="aot_eager"), TASKS, TensorDataset(x, x[:, 0]), tmp_path)
    assert torch.equal(mtrobust.load(tmp_path)(x), model(x))


def test_activation_checkpointing_works_unless_it_is_reentrant():
    model, x, y = MLP(4, 2, 8), torch.randn(16, 4), torch.randn(16, 2)

    def losses(called):
        return RobustLoss(lambda output, y: (output - y) ** 2, 2)(called, x, y)

    torch.testing.assert_close(losses(lambda x: checkpoint(model, x, use_reentrant=False)), losses(model))
    with pytest.raises(ValueError, match="pass use_reentrant=False"):
        losses(lambda x: checkpoint(model, x, use_reentrant=True))


def test_a_backbone_under_no_grad_is_refused_unless_training_is_plain(tmp_path):
    class Frozen(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                features = self[0](x)
            return self[1](features)

    model, x = Frozen(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(16, 4)
    with pytest.raises(ValueError, match="no gradient reaches"):
        RobustLoss(TASKS)(model, x, x[:, 0])
    robust = RobustLoss(TASKS, perturb="1")
    assert robust(model, x, x[:, 0]) > robust.readings.loss
    assert fit(model, TASKS, TensorDataset(x, x[:, 0]), tmp_path, rho=0).finished
