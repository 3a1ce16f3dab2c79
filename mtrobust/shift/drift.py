"""Which part of a shift is drift, that the targets do not follow, and which is real change, that they do.

A real change moves the inputs as the training rows differ from each other: a warm season raises the temperature and
the dew point together. Drift moves a sensor whatever the others read. So with S the training covariance, a shift is

    v ~ N(0, κS + τT).

A *guess* says what T is: 0, a real change that starts at a few sensors, or drift in all of them or in a few. Each guess
is weighed by how likely it makes the shifts, averaged over κ and τ.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mtrobust.shift.moments import Covariance

__all__ = ["guarded_parts"]

# Before looking. Guarding against a real change does harm, so it takes evidence.
_REAL, _REAL_IN_FEW, _DRIFT_IN_ALL, _DRIFT_IN_FEW = 0.5, 0.3, 0.1, 0.1
_LEAST_CHANCE = 1 / 3
_LEAST_CONTRADICTION = 0.2  # for one sensor, the others must explain a sixth of its variance
_MOST_SUSPECTS = 32
_LEAST_TAU, _MOST_VARIANCE, _GRID = 0.003, 9.0, 16


class _Guess(NamedTuple):
    log_prior: float
    log_evidence: Tensor  # [shifts]
    drift: Tensor  # [shifts, sensors]: expected if the guess is right, and 0 for a real change


def guarded_parts(shifts: Tensor, covariance: Covariance, n_train: int, n_shifted: int) -> Tensor:
    """For each of `shifts` [shifts, sensors], its expected drift times the chance that there is any.

    Robust training gives up a direction wholly at a fraction of its size, so a doubtful one needs both discounts.
    """
    guesser = _Guesser(shifts, covariance, n_train, n_shifted)
    guesses = [guesser.real(), guesser.drift_in_all()]
    for sensors in guesser.suspects():
        guesses += [guesser.real_in(sensors), guesser.drift_in(sensors)]
    chances, drifts = _chances(guesses), torch.stack([guess.drift for guess in guesses])
    chance_of_drift = (chances * drifts.any(2)).sum(0)[:, None]
    return (chances[..., None] * drifts).sum(0) * chance_of_drift * (chance_of_drift > _LEAST_CHANCE)


def _chances(guesses: list[_Guess]) -> Tensor:
    """[guesses, shifts]. One guess holds for an unknown share of the shifts, and the first guess for the others.

    So a faulty sensor that shows in several shifts is found from all of them together.
    """
    evidence = torch.stack([guess.log_evidence for guess in guesses])
    n_shifts = evidence.shape[1]
    shares = torch.arange(1, n_shifts + 1, dtype=evidence.dtype)[:, None, None] / n_shifts
    if_held = shares.log() + evidence  # [shares, guesses, shifts]
    either = torch.logaddexp(if_held, (1 - shares).log() + evidence[0])
    joint = either.sum(2) + evidence.new_tensor([guess.log_prior for guess in guesses])
    return (joint.flatten().softmax(0).view_as(joint)[..., None] * (if_held - either).exp()).sum(0)


class _Guesser:
    """A *misfit* is −2 log likelihood less log det S, as [κ, τ, shifts]."""

    def __init__(self, shifts: Tensor, covariance: Covariance, n_train: int, n_shifted: int) -> None:
        self.shifts, self.covariance, self.n_train, self.n_sensors = shifts, covariance, n_train, shifts.shape[1]
        self.matrix, self.precision = covariance.power(1), covariance.power(-1)
        squared_lengths = covariance.lengths(shifts).square()
        # Sampling blurs the means, and also S, by which a real change is followed from sensor to sensor.
        least_kappa = (1 + torch.minimum(squared_lengths, shifts.square().sum(1))) / n_train + 1 / n_shifted
        most = shifts.square().amax(1).clamp(min=_MOST_VARIANCE)
        steps = torch.linspace(0, 1, _GRID, dtype=shifts.dtype)
        self.kappa = least_kappa * (most / least_kappa) ** steps[:, None, None]
        self.tau = _LEAST_TAU * (most / _LEAST_TAU) ** steps[None, :, None]
        self.real_misfit = squared_lengths / self.kappa + self.n_sensors * self.kappa.log()

    def real(self) -> _Guess:
        return _Guess(math.log(_REAL), _log_evidence(self.real_misfit), torch.zeros_like(self.shifts))

    def real_in(self, sensors: list[int]) -> _Guess:
        """The others follow those sensors, by regression."""
        gain = self._squared_lengths_among(sensors, self.shifts) * (1 / self.kappa - 1 / (self.kappa + self.tau))
        misfit = self.real_misfit - gain + len(sensors) * (self.tau / self.kappa).log1p()
        return _Guess(self._log_prior(_REAL_IN_FEW, sensors), _log_evidence(misfit), torch.zeros_like(self.shifts))

    def drift_in_all(self) -> _Guess:
        """Along S's own directions, the parts of a shift are independent."""
        variances, directions = self.covariance
        parts, tau = self.shifts @ directions, self.tau[..., None]
        widened = self.kappa[..., None] * variances + tau
        misfit = (parts.square() / widened + (widened / variances).log()).sum(-1)
        drift = _expected(tau * parts / widened, misfit) @ directions.T
        return _Guess(math.log(_DRIFT_IN_ALL), _log_evidence(misfit), drift)

    def drift_in(self, sensors: list[int]) -> _Guess:
        """By Woodbury's identity, along the directions of those sensors' block of S⁻¹."""
        rows, kappa, tau = self.precision[sensors], self.kappa[..., None], self.tau[..., None]
        stiffness, directions = torch.linalg.eigh(rows[:, sensors])
        pull = self.shifts @ rows.T @ directions / kappa
        parts = pull / (1 / tau + stiffness / kappa)
        misfit = self.real_misfit + ((tau * stiffness / kappa).log1p() - pull * parts).sum(-1)
        own, drift = _expected(parts, misfit), torch.zeros_like(self.shifts)
        drift[:, sensors] = own @ directions.T
        # Where the others would not have followed anyway, nothing tells drift from a real change, so it counts as one.
        least = 1 + _LEAST_CONTRADICTION + 2 * self.n_sensors / self.n_train
        is_contradicted = own.square() @ stiffness > least * self._squared_lengths_among(sensors, drift)
        return _Guess(self._log_prior(_DRIFT_IN_FEW, sensors), _log_evidence(misfit), drift * is_contradicted[:, None])

    def suspects(self) -> list[list[int]]:
        """Growing sets of up to half the sensors: those that moved most, and those that best explain the rest."""
        shifts, most = self.shifts.T, min(self.n_sensors // 2, _MOST_SUSPECTS)
        orders = [
            shifts[:, 0].abs().argsort(descending=True, stable=True).tolist(),
            list(_most_telling(self.precision, self.precision @ shifts, most)),  # as drift
            list(_most_telling(self.matrix, shifts, most)),  # as a real change
        ]
        sets = {tuple(sorted(order[:size])) for order in orders for size in range(1, most + 1)}
        return [list(sensors) for sensors in sorted(sets)]

    def _squared_lengths_among(self, sensors: list[int], vectors: Tensor) -> Tensor:
        own = vectors[:, sensors]
        return (own * torch.linalg.solve(self.matrix[sensors][:, sensors], own, left=False)).sum(1)

    def _log_prior(self, of_kind: float, sensors: list[int]) -> float:
        return math.log(of_kind / 2 ** len(sensors)) - math.log(math.comb(self.n_sensors, len(sensors)))


def _most_telling(matrix: Tensor, vectors: Tensor, count: int) -> Iterator[int]:
    """Forward selection: each index adds most to the sum of vᵀ·matrix⁻¹·v over the columns v, among those so far."""
    left, is_taken = matrix.diagonal(), torch.zeros(len(vectors), dtype=torch.bool)
    taken = vectors.new_zeros(0, len(vectors))  # what remains of the matrix is matrix − takenᵀ·taken
    for _ in range(count):
        left = left.clamp(min=1e-12)
        index = int((vectors.square().sum(1) / left).masked_fill(is_taken, -1).argmax())
        column = (matrix[index] - taken[:, index] @ taken) / left[index].sqrt()
        vectors = vectors - column[:, None] * vectors[index] / left[index].sqrt()
        left, taken = left - column.square(), torch.cat([taken, column[None]])
        is_taken[index] = True
        yield index


def _log_evidence(misfit: Tensor) -> Tensor:
    log_likelihoods = -misfit.flatten(0, 1) / 2
    return log_likelihoods.logsumexp(0) - math.log(len(log_likelihoods))


def _expected(values: Tensor, misfit: Tensor) -> Tensor:
    """[shifts, n] from [κ, τ, shifts, n]."""
    return ((-misfit.flatten(0, 1) / 2).softmax(0)[..., None] * values.flatten(0, 1)).sum(0)
