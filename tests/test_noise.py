import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mtrobust.robust.lse import LogSumExp
from mtrobust.robust.noise import Noise


def noise(seed=0, step=0, rows=2000):
    return Noise.at(seed, torch.tensor(step), torch.arange(rows), torch.float64)


def test_follows_its_laws():
    assert stats.kstest(noise().normal(range(1), 50).flatten(), "norm").pvalue > 0.01
    assert stats.kstest(noise().gumbel(range(50)).flatten(), "gumbel_r").pvalue > 0.01


def test_seeds_steps_rows_pairs_and_coordinates_are_uncorrelated():
    values = noise().normal(range(4), 3)
    others = [noise(seed=1), noise(step=1), noise(rows=2001)[1:]]
    columns = [*values[:, 0].T, values[:, 2, 0], noise().gumbel(range(1))[:, 0]]
    columns += [other.normal(range(1), 3)[:, 0, 0] for other in others]
    assert (torch.stack(columns).corrcoef() - torch.eye(len(columns))).abs().max() < 0.08


@given(st.integers(0, 8), st.integers(1, 7), st.integers(1, 5))
def test_a_sample_is_the_same_however_it_is_asked_for(start, count, size):
    whole = noise(rows=3).normal(range(16), size)
    assert torch.equal(whole[:, 0::2], -whole[:, 1::2])
    expected = whole[:, start : start + count]
    assert torch.equal(noise(rows=3).normal(range(start, start + count), size), expected)
    assert torch.equal(noise(rows=3).normal(torch.arange(start, start + count).expand(3, -1), size), expected)


@given(st.integers(1, 9), st.floats(1e-4, 10))
def test_merged_parts_equal_the_whole(cut, temperature):
    scores, gumbel, quantity = torch.randn(3, 4, 10, dtype=torch.float64)
    epsilon = temperature * torch.tensor([1, 2, 3, 4], dtype=torch.float64)
    keys, numbers = scores + epsilon[:, None] * gumbel, torch.arange(10).expand(4, -1)
    samples = LogSumExp(scores, quantity[..., None], quantity, torch.ones_like(scores), keys, numbers)
    first, second = (
        LogSumExp(*(field[:, part] for field in samples)).merged(epsilon) for part in (slice(cut), slice(cut, 10))
    )
    merged, scaled = first.including(second, epsilon), scores / epsilon[:, None]
    torch.testing.assert_close(merged.value, epsilon * scaled.logsumexp(-1))
    torch.testing.assert_close(merged.means[..., 0], (scaled.softmax(-1) * quantity).sum(-1))
    torch.testing.assert_close(merged.concentration, scaled.softmax(-1).square().sum(-1))
    assert torch.equal(merged.choice, (scaled + gumbel).argmax(-1))
