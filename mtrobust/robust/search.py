"""The gradient ascent that finds each row's peak of loss less price: which way to move, and how far.

A row's *pull* is a running mean of the gradients that it has met, and it heads where the cost's geometry makes the
most of that pull. How far comes from a cubic through the loss and its slope at the row and at the last point. The
less the loss behaves like one, the more the row keeps to about one radius, as projected gradient ascent would.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Course", "Peak", "Start", "direction", "dot", "elasticity_at", "search", "unit", "varied"]

# These were chosen on the kinds of network in benchmarks/networks.py, with other seeds and rows.
_FIRST_RADII = 2.0  # a confident model shows nothing nearer by, and coming back in is interpolation
_HIDDEN_RADII = 16.0  # how far out to look for a boundary that the gradient only hints at
_HIDDEN_MARGIN = 4.0  # the loss there must be this many times the price, as growth slows at the boundary
_NO_GAIN = 0.005  # of the price of one radius
_TURN = 2.0
_STRIDE = 3  # the most that one step multiplies the distance by
_WARY_GROWTH = 1.7  # and the price, unless the loss is a parabola
_MOST_RETREAT = 0.4  # the least that doubt alone multiplies the distance by
_NODES = 16  # distances compared between the row and the last point, and as densely beyond it
_LEAST_RADII, _MOST_RADII = 1e-3, 36.0
_MOST_ELASTICITY = 1e6
_TIE = 1e-4  # a later point wins a near tie, so that rounding does not decide it


class Course(ABC):
    """How some rows can move, and at what price. Tensors start with the rows."""

    radius: Tensor  # the distance at which a row spends its share of the budget
    power: float  # of the distance, in the cost
    is_priced = True  # if not, rows go to `radius` for nothing

    @abstractmethod
    def heading(self, pull: Tensor) -> Tensor:
        """The move over a distance of 1 that gains most along `pull`."""

    @abstractmethod
    def move(self, pull: Tensor, heading: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """The move, and the distance that it really covers: bounds may cut it short."""

    @abstractmethod
    def price(self, distances: Tensor) -> Tensor:
        """In the loss's units, for [rows, any number of distances]."""

    def linear_rise(self, gradient: Tensor, pull: Tensor, heading: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
        """What a linear loss gains from the move over `distance`, and would gain if it had its last slope all along."""
        rise = distance * dot(gradient, heading)
        return rise, rise


class Start(NamedTuple):
    value: Tensor  # at the row itself
    gradient: Tensor
    detour: Tensor | None = None  # added to the pull for the first point alone
    reach: Tensor | float = 1.0  # multiplies the first point's distance


class Peak(NamedTuple):
    move: Tensor
    distance: Tensor
    pull: Tensor  # of Euclidean length 1, or 0
    gain: Tensor  # the loss's rise less the price
    bend: Tensor  # the loss's second derivative along the way
    give: Tensor  # −d log(distance) / d log(price), or 0 where that is unknown


class _Plan(NamedTuple):
    distance: Tensor
    gain: Tensor
    give: Tensor


# From moves to the values there and, if asked for, their gradients.
Probe = Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]


def search(probe: Probe, course: Course, start: Start, steps: int) -> Peak:
    """The best of the row itself and `steps` points, which take as many gradients with that of `start`."""
    pull, zero = direction(start.gradient), torch.zeros_like(start.value)
    best = Peak(move=torch.zeros_like(pull), distance=zero, pull=pull, gain=zero, bend=zero, give=zero)
    heading = course.heading(pull)
    first_slope = dot(start.gradient, heading)
    distance = _first_distance(course, start.value, first_slope) * start.reach if course.is_priced else course.radius
    toward, bend, give = pull, zero, zero
    if start.detour is not None:
        toward = unit(pull + start.detour)
        heading = course.heading(toward)

    for step in range(steps):
        move, distance = course.move(toward, heading, distance)
        value, gradient = probe(move, step < steps - 1)
        rise = (value - start.value).nan_to_num(math.nan, math.nan, math.nan)  # where the loss is undefined, never go
        if step == 0:
            near_rise = dot(start.gradient, move)
            bend = (2 * (rise - near_rise) / distance.square()).nan_to_num(0, 0, 0)
        if steps == 1 and course.is_priced:
            # With one point there is no choice among points, so trust a parabola to come back in from it.
            plan = _plan(course, distance, near_rise, rise, 2 * rise - near_rise, stride=1)
            move, distance = course.move(toward, heading, plan.distance)
            return Peak(move, distance, toward, plan.gain, bend, plan.give)

        gain = rise - course.price(distance[:, None])[:, 0]
        best = _better(best, Peak(move, distance, toward, gain, bend, give))
        if gradient is None:
            break

        toward = pull = unit(pull.add(direction(gradient), alpha=_turn_rate(step, steps)))
        heading = course.heading(pull)
        if course.is_priced:
            turned, far_rise = course.linear_rise(gradient, pull, heading, distance)
            distance, give = _next_distance(
                course, distance, distance * first_slope, rise, dot(gradient, move), turned, far_rise
            )
        else:
            distance = course.radius
    return best


def varied(start: Start, is_varied: Tensor, normal: Tensor, normal_for_reach: Tensor) -> Start:
    """Where `is_varied`, the first point is off to a random side, and up to e times nearer or farther."""
    reach = (normal_for_reach.clamp(-2, 2) / 2 * is_varied).exp()
    return Start(start.value, start.gradient, unit(normal) * is_varied[:, None], reach)


def elasticity_at(peak: Peak, course: Course) -> Tensor:
    """−d log(cost) / d log(λ). A higher price draws a peak nearer, and sends home a row that gains little."""
    power = course.power
    going_home = 1 + course.price(peak.distance[:, None])[:, 0] / peak.gain
    moving = torch.maximum(power * peak.give, going_home).clamp(max=_MOST_ELASTICITY)
    # A row that stays may be about to run off, all the more suddenly as p nears 1.
    return torch.where(peak.gain > 0, moving, power / max(power - 0.95, 0.05 * power))


def _better(old: Peak, new: Peak) -> Peak:
    wins = new.gain > old.gain * (1 - _TIE)
    taken = wins.to(new.gain.dtype)[:, None]  # blending by 0 or 1 is several times as fast as `where` on a CPU
    return Peak(
        move=old.move.lerp(new.move, taken),
        distance=torch.where(wins, new.distance, old.distance),
        pull=old.pull.lerp(new.pull, taken),
        gain=torch.where(wins, new.gain, old.gain),
        bend=new.bend,
        give=torch.where(wins, new.give, old.give),
    )


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1)


def unit(vectors: Tensor) -> Tensor:
    """Of Euclidean length 1, or 0."""
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors * length.reciprocal().nan_to_num(0, 0)


def direction(gradient: Tensor) -> Tensor:
    """`unit`, for what may be too small to square, as a confident model's gradient is."""
    return unit(gradient * gradient.abs().amax(-1, keepdim=True).reciprocal().nan_to_num(0, 0))


def _turn_rate(step: int, steps: int) -> float:
    """The newest gradient's weight beside the pull's 1. A long search turns gently, and ever less."""
    return _TURN / math.sqrt(steps) * (1 - step / steps)


def _first_distance(course: Course, value: Tensor, slope: Tensor) -> Tensor:
    """Two radii, unless the loss is tiny and would outgrow the price only farther out.

    Far from a class boundary the loss grows exponentially, at the rate slope / value. The rate itself often grows
    on the way, so the row goes only to the geometric mean of two radii and the distance that this predicts.
    """
    radii = torch.logspace(
        math.log2(_FIRST_RADII), math.log2(_HIDDEN_RADII), 13, base=2, dtype=value.dtype, device=value.device
    )
    distances = course.radius[:, None] * radii
    grown = value[:, None] * ((slope / value)[:, None] * distances).exp()
    is_worth_it = grown > _HIDDEN_MARGIN * course.price(distances)
    nearest = is_worth_it.to(torch.uint8).argmax(1, keepdim=True)  # the first of all, if none is
    return (distances[:, 0] * distances.gather(1, nearest)[:, 0]).sqrt()


def _next_distance(
    course: Course, distance: Tensor, near_rise: Tensor, rise: Tensor, radial: Tensor, turned: Tensor, far_rise: Tensor
) -> tuple[Tensor, Tensor]:
    """The next point's distance, and its give.

    The arguments are as for `_plan`. A linear loss with the last gradient rises by `radial` over the last move, and
    by `turned` over as long a one on the new heading.
    """
    # On a rugged loss the first gradient promised far more than came, and the last one will do the same.
    trust = (rise / near_rise).nan_to_num(1).clamp(0, 1).square()
    rise_if_turned, far_rise = rise + trust * (turned - radial), radial.lerp(far_rise, trust)
    plan = _plan(course, distance, near_rise, rise_if_turned, far_rise, _STRIDE)

    # Only a parabola can be followed far beyond the last point.
    cubic_share = ((near_rise + far_rise - 2 * rise_if_turned) / rise_if_turned).abs().nan_to_num(1)
    stride = (_STRIDE - 5 * cubic_share).clamp(min=_WARY_GROWTH ** (1 / course.power))
    farthest = torch.minimum(stride * distance, _MOST_RADII * course.radius)
    planned = torch.minimum(plan.distance, farthest).maximum(_LEAST_RADII * course.radius)

    # A rugged loss, or one that has levelled off, does not say where it rose. Doubt draws the row towards the radius.
    still_rising = (2 * radial / rise).nan_to_num(1).clamp(0, 1)
    doubt = 1 - torch.minimum(trust, still_rising)
    retreat = ((course.radius / planned) ** doubt).clamp(min=_MOST_RETREAT)
    planned = planned * retreat

    # A loss that is still small, but grows faster than any parabola, has a boundary farther out.
    paid, at_radius = course.price(torch.stack([distance, course.radius], dim=1)).unbind(1)
    is_short = (plan.gain < _NO_GAIN * at_radius) & (rise < paid / 10) & (far_rise > 2 * rise)
    onward = torch.minimum(2 * distance, _MOST_RADII * course.radius)
    return torch.where(is_short, onward, planned), plan.give * (plan.distance < farthest) * ~is_short


def _plan(course: Course, distance: Tensor, near_rise: Tensor, rise: Tensor, far_rise: Tensor, stride: int) -> _Plan:
    """Where, up to `stride` times `distance`, the modelled loss gains most over its price.

    The loss grows by `rise` over the distance. It would by `near_rise` at its first slope, and `far_rise` at its last.
    The model is the cubic that fits those, continued as a parabola, so it is exact for a quadratic loss.
    """
    multiples = torch.linspace(0, stride, stride * _NODES + 1, dtype=rise.dtype, device=rise.device)
    cubes = multiples**3 - (multiples - 1).clamp(min=0) ** 3
    third = near_rise + far_rise - 2 * rise
    second = rise - near_rise - third
    modelled = near_rise[:, None] * multiples + second[:, None] * multiples.square() + third[:, None] * cubes
    prices = course.price(distance[:, None] * multiples)
    gains = modelled - prices

    # Between the nodes, by the parabola through the best one and its neighbours.
    gain, top = gains.max(1)
    middle = top.clamp(1, len(multiples) - 2)
    around = middle[:, None] + torch.arange(-1, 2, device=rise.device)
    (before, at, after), (cheaper, _, dearer) = gains.gather(1, around).unbind(1), prices.gather(1, around).unbind(1)
    fall = 2 * at - before - after
    vertex = torch.where(fall > 0, middle + (after - before) / (2 * fall), top)
    multiple = torch.where(rise.isnan(), 0.5, (vertex / _NODES).nan_to_num(0.5).clamp(0, stride))
    give = torch.where((top == middle) & (fall > 0), (dearer - cheaper) / (2 * vertex * fall), 0)
    return _Plan(distance * multiple, gain, give)
