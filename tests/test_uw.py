import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtrobust import UW, RobustLoss, Stateful


def test_value_and_gradient_worked_on_paper():
    uw = UW(2)
    with torch.no_grad():
        uw.log_var.copy_(torch.tensor([math.log(4), -math.log(2)]))
    total = uw(torch.tensor([8.0, -3.0]))
    total.backward()
    assert total.item() == pytest.approx(1 - 3 + math.log(2) / 2)
    assert uw.log_var.grad.tolist() == pytest.approx([-0.5, 3.5])


@given(st.lists(st.integers(1, 3), max_size=3))
def test_starts_as_half_the_sum_for_any_shape(shape):
    losses = torch.randn(shape)
    assert UW(shape)(losses).item() == pytest.approx(losses.sum().item() / 2, abs=1e-6)


def test_wrong_shape_names_both():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3,\)"):
        UW((2, 3))(torch.ones(3))


def test_reset_and_repr():
    uw = UW(3)
    uw.log_var.data += 1
    uw.reset()
    assert isinstance(uw, Stateful)
    assert uw.log_var.tolist() == [0, 0, 0]
    assert repr(uw) == "UW(shape=(3,))"


def test_stays_finite_at_a_vanishing_loss_and_recovers():
    uw = UW(1)
    optimizer = torch.optim.SGD(uw.parameters(), lr=1.0)

    def train(loss, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            total = uw(torch.tensor([loss]))
            total.backward()
            optimizer.step()
        return total.item()

    assert -20 < train(1e-30, 400) < 0
    train(1e-12, 100)
    assert uw.log_var.item() == pytest.approx(math.log(1e-12), abs=1e-3)


@pytest.mark.parametrize("spell", [0.0, 1e-30])
def test_comes_back_under_adam_after_a_long_spell_of_no_loss(spell):
    uw = UW(1)
    optimizer = torch.optim.Adam(uw.parameters(), lr=0.02)
    for loss in [spell] * 2000 + [2.0] * 5000:
        optimizer.zero_grad()
        uw(torch.tensor([loss])).backward()
        optimizer.step()
    assert uw.log_var.exp().item() == pytest.approx(2, rel=0.05)


def test_a_task_that_is_seldom_labelled_gets_the_weight_of_its_loss():
    robust, uw = RobustLoss(lambda output, y: (output - y) ** 2, 2, rho=0), UW(2)
    optimizer = torch.optim.Adam(uw.parameters(), lr=0.02)
    for step in range(1000):
        y = torch.tensor([[2.0, 2.0 if step % 10 == 0 else torch.nan]])
        optimizer.zero_grad()
        uw(robust(torch.nn.Identity(), torch.zeros(1, 2), y)).backward()
        assert step % 10 == 0 or uw.log_var.grad[1] == 0
        optimizer.step()
    assert uw.log_var.exp().tolist() == pytest.approx([4, 4], rel=0.02)


def test_is_not_cast_with_its_parent():
    uw = UW(1)
    uw.log_var.data += 1.001
    torch.nn.Sequential(uw).bfloat16()
    assert uw.log_var.item() == pytest.approx(1.001)
    assert uw.double().log_var.dtype == torch.float64
