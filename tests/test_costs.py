import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mtrobust import NormCost, parse_cost


@pytest.mark.parametrize(
    ("spec", "normalized", "expected"),
    [
        ("t-NC-2-1", False, 5),
        ("t-NC-1-2", False, 49),
        ("t-NC-inf-3", False, 64),
        ("t-NLC-2-2", False, 29),
        ("t-NLC-2-2-10", False, 65),
        ("t-NLC-2-2-10", True, 65 / 11),
        ("t-NLC-2-2-1e-3", False, 25.004),
        ("t-NLC-2-2-inf", True, 25),
    ],
)
def test_values_worked_on_paper(spec, normalized, expected):
    xi, zeta = torch.zeros(1, 2, 1), torch.tensor([[[3.0], [4.0]]])
    cost = parse_cost(spec, normalized=normalized)(xi, zeta, torch.tensor([1]), torch.tensor([3]))
    assert cost.tolist() == pytest.approx([expected])


@given(st.floats(1, math.inf), st.floats(1, 1e20), st.floats(1e-12, math.inf))
def test_specs_round_trip(norm, power, kappa):
    cost = NormCost(norm, power, kappa)
    assert parse_cost(str(cost)) == cost


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("s-NC-2-2", "first part.*'s'"),
        ("t-XC-2-2", "second part.*'XC'"),
        ("t", "second part"),
        ("t-NC-2-2-10", "no kappa.*'10'"),
        ("t-NLC-2-2-0", "kappa must be above 0"),
        ("t-NLC-2-2--1", "kappa must be above 0"),
        ("t-NC-nan-2", "norm k"),
        ("t-NC-2-0.5", "power p"),
        ("t-NLC-2-inf", "targets cannot move"),
        ("t-NC-2-two", "p must be a number.*'two'"),
        ("t-NC-2", "too few"),
        ("t-NLC-2-2-1-1", "too many"),
    ],
)
def test_a_bad_spec_names_the_part_and_shows_an_example(spec, cause):
    with pytest.raises(ValueError, match=f"{cause}.*t-NC-2-2"):
        parse_cost(spec)
