"""Transport costs, which say what the adversary pays to move a row, and the specs that name them."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.stateful import at_least_float32
from mtrobust.errors import InputError
from mtrobust.robust.axes import Axes
from mtrobust.robust.samplers import Sampler

__all__ = ["Cost", "HalfSphereCost", "NormCost", "parse_cost"]

# A dash separates parts unless it is the sign of an exponent (1e-3) or of a number (2--1).
_SEPARATOR = re.compile(r"(?<![\d.][eE])(?<!-)-")
_EXAMPLES = "write t-NC-k-p or t-NLC-k-p[-kappa] with k the norm and p the power, as in t-NC-2-2 or t-NLC-2-2-10"


class Cost(Sampler, ABC):
    """The price of moving ξ to ζ, and by `Sampler`'s methods its reference law.

    The adversary's mean cost is held to ρ to the `power`. A move that costs inf is never made.
    """

    power: float = 1.0

    @abstractmethod
    def __call__(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None = None, zeta_labels: Tensor | None = None
    ) -> Tensor:
        """One cost a row. The labels are None unless they move."""

    def as_norm(self) -> NormCost | None:
        """The cost in the coordinates of its `axes`, if the library knows its reference law, and so can narrow it."""
        return None

    def as_ball(self) -> Cost:
        """What a stress test attacks in: the same shape, with every row in its own ball and the targets still."""
        return NormCost(2, math.inf)

    @property
    def axes(self) -> Axes | None:
        """None is a coordinate for each value."""
        return None

    @property
    def is_still(self) -> bool:
        """Whether it forbids every move, so that training is plain."""
        return False

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class NormCost(Cost):
    """‖weights·Δx‖^power + kappa·‖Δy‖^power, each norm over all of a row's features.

    Args:
        norm: k, from 1 to inf.
        power: p, from 1. With inf, a row pays nothing inside its own ball of radius ρ, and cannot leave it.
        kappa: The price of moving a target; a class label changes at this cost. With inf, targets stay.
        normalized: Divides the cost by 1 + kappa, where that is finite.
        weights: Positive, and broadcast over a row. A feature of weight 2 moves half as far for the same cost.

    >>> NormCost(norm=1, power=2)(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
    tensor([49.])
    """

    norm: float = 2.0
    power: float = 2.0
    kappa: float = math.inf
    normalized: bool = False
    weights: Any = None

    def __post_init__(self) -> None:
        if not self.norm >= 1:
            raise InputError(f"the norm k must be at least 1, or inf, found {self.norm}")
        if not self.power >= 1:
            raise InputError(f"the power p must be at least 1, or inf, found {self.power}")
        if not self.kappa > 0:
            raise InputError(f"kappa must be above 0, or inf, found {self.kappa}")
        if self.power == math.inf and self.moves_labels:
            raise InputError("targets cannot move with the power inf, under which kappa has no meaning")
        if self.weights is not None:
            weights = torch.as_tensor(self.weights, dtype=torch.float64)
            if not ((weights > 0) & weights.isfinite()).all():
                raise InputError("weights must be finite and above 0; to hold features still, use `fixed`")
            object.__setattr__(self, "weights", weights.tolist())  # lists compare by value

    @property
    def moves_labels(self) -> bool:
        return math.isfinite(self.kappa)

    @property
    def divisor(self) -> float:
        return 1 + self.kappa if self.normalized and self.moves_labels else 1.0

    def as_norm(self) -> NormCost | None:
        return self if type(self) is NormCost else None  # a subclass may charge something else

    def as_ball(self) -> Cost:
        return super().as_ball() if self.as_norm() is None else replace(self, power=math.inf, kappa=math.inf)

    def __call__(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None = None, zeta_labels: Tensor | None = None
    ) -> Tensor:
        move = at_least_float32(zeta - xi)
        cost = self._of_move(move if self.weights is None else move * move.new_tensor(self.weights))
        if self.moves_labels and xi_labels is not None and zeta_labels is not None:
            cost = cost + self.kappa * self._of_move(at_least_float32(zeta_labels - xi_labels))
        return cost / self.divisor

    def _of_move(self, move: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(move.reshape(len(move), -1), self.norm, dim=1)
        return length if self.power == math.inf else length**self.power

    def __str__(self) -> str:
        kind, numbers = ("NLC", [self.kappa]) if self.moves_labels else ("NC", [])
        spelled = (repr(float(number)).removesuffix(".0") for number in (self.norm, self.power, *numbers))
        return "-".join(["t", kind, *spelled])


@dataclass(frozen=True)
class HalfSphereCost(Cost):
    """For rows on the unit sphere: c = −log⟨ξ, ζ⟩, infinite from a right angle on. ν is uniform where it is finite.

    >>> HalfSphereCost()(torch.tensor([[1.0, 0.0], [1.0, 0.0]]), torch.tensor([[0.6, 0.8], [-0.6, 0.8]]))
    tensor([0.5108,    inf])
    """

    def __call__(
        self, xi: Tensor, zeta: Tensor, xi_labels: Tensor | None = None, zeta_labels: Tensor | None = None
    ) -> Tensor:
        return -(xi * zeta).flatten(1).sum(1).clamp(min=0).log()

    def sample(self, xi: Tensor, noise: Tensor, scale: float) -> Tensor:
        centre, point = xi.flatten(1), torch.nn.functional.normalize(noise.flatten(1))
        # Mirrored in the equator, not through the centre, which would make a ± pair of samples one point.
        below = (centre * point).sum(1, keepdim=True).clamp(max=0)
        return (point - 2 * below * centre).view_as(xi)


def parse_cost(spec: str, *, normalized: bool = False) -> NormCost:
    """The cost that `spec` names. `normalized` divides a cost that moves targets by 1 + κ.

    >>> print(parse_cost("t-NLC-inf-2-1e-3"))
    t-NLC-inf-2-0.001
    """
    try:
        return _parse(spec.strip(), normalized)
    except InputError as error:
        raise InputError(f"bad cost {spec!r}: {error}; {_EXAMPLES}") from None


def _parse(spec: str, normalized: bool) -> NormCost:
    engine, *parts = _SEPARATOR.split(spec)
    if engine != "t":
        raise InputError(f"the first part must be 't', found {engine!r}")
    kind, *texts = parts or [""]
    if kind not in ("NC", "NLC"):
        raise InputError(f"the second part must be 'NC' or 'NLC', found {kind!r}")
    if kind == "NC" and len(texts) == 3:
        raise InputError(f"NC keeps targets fixed and takes no kappa, found {texts[2]!r}")
    if not 2 <= len(texts) <= 3:
        raise InputError(f"too {'few' if len(texts) < 2 else 'many'} numbers after {kind}, found {len(texts)}")
    norm, power, *given = (_number(name, text) for name, text in zip(("k", "p", "kappa"), texts, strict=False))
    kappa = math.inf if kind == "NC" else given[0] if given else 1.0
    return NormCost(norm, power, kappa, normalized)


def _number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{name} must be a number, found {text!r}") from None
