"""One adversary's attack on a batch: search, score and merge, on any grid of ranks."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtrobust.core.batch import Batch, concatenate, map_tensors, repeat_rows, slices, take
from mtrobust.core.grid import Grid
from mtrobust.robust.adversary import Adversary, Losses
from mtrobust.robust.lse import NO_WEIGHT, LogSumExp
from mtrobust.robust.noise import Noise
from mtrobust.robust.passes import Passes, Widening
from mtrobust.robust.proposals.base import Room, Samples, Terms
from mtrobust.robust.search import Start, elasticity_at, search, varied

__all__ = ["Attack", "Effort", "Totals", "attack_pairs"]

# A block of samples is drawn and weighed at once. A row is small beside the model's activations, so a block can hold
# several chunks, and its many small operations are paid for once.
_BLOCK_CHUNKS, _BLOCK_VALUES = 16, 2**21


class Effort(NamedTuple):
    search_steps: int
    n_starts: int
    n_samples: int | None  # for each start; None is the proposal's own default
    exact_gradient: bool

    def n_draws(self, adversary: Adversary) -> int:
        """The samples of a pair, over all starts. A ball has only its peaks."""
        each = (self.n_samples or adversary.proposal.default_samples) if adversary.threat.is_priced else 1
        return self.n_starts * each


class Totals(NamedTuple):
    """Sums over pairs, one for each task."""

    n_labelled: Tensor
    loss: Tensor
    robust_loss: Tensor
    # The rest are over the pairs that spend the task's budget, which under a shared adversary are all.
    n_priced: Tensor
    budget_used: Tensor
    squared_use: Tensor
    inertia: Tensor  # budget used over elasticity. A row on the brink of running off must not slow λ for the rest.
    cheapest: Tensor  # the share of the budget that no λ would save
    ess: Tensor
    epsilon: Tensor
    least_stiffness: Tensor  # ε/ω^p
    squared_slope: Tensor  # of the loss at the row


class Points(NamedTuple):
    """Where the model learns: the gradient of R is that of the losses there, by `weight`, over the label count."""

    row: Tensor
    labelled: Tensor  # [points, tasks]
    move: Tensor
    weight: Tensor
    terms: Terms


class Attack(NamedTuple):
    totals: Totals  # of this rank's pairs
    points: Points
    source: Batch | None  # what the points' rows count in, if that is not this rank's batch
    rises: Tensor  # [pairs, tasks]: of the losses, on average over the weighted samples
    cost: Tensor  # [pairs], as a share of the budget


class _Group(NamedTuple):
    """Pairs, with all that another rank needs to attack them."""

    batch: Batch
    terms: Terms
    room: Room
    keys: Tensor  # of the noise
    base: Tensor  # the value at the row, in the precision of the samples' values

    @property
    def noise(self) -> Noise:
        return Noise(self.keys, self.base.dtype)


class _Found(NamedTuple):
    """By the searches, as [pairs, starts, ...]."""

    aim: Any
    elasticity: Tensor


def attack_pairs(
    passes: Passes, batch: Batch, n_pairs: int, noise: Noise, grid: Grid, effort: Effort, lam: Tensor
) -> Attack:
    """`batch` and its `noise` are this rank's own rows. `n_pairs` is the same on every rank."""
    adversary, n_draws = passes.adversary, effort.n_draws(passes.adversary)
    pairs = adversary.pairs(batch, n_pairs)
    room = adversary.room(pairs, lam.dtype)
    terms = adversary.terms(pairs, room, lam)
    labelled, zero, one = pairs.batch.labelled, torch.zeros_like(terms.lam), torch.ones_like(terms.lam)
    if not adversary.threat.rho:  # a plain task among robust ones
        plain = passes.unmoved(batch, pairs, terms)
        lse = LogSumExp(zero, torch.cat([zero[:, None], plain.as_labelled], dim=1), zero, one, zero, zero)
        points = Points(pairs.row, labelled, zero.new_zeros(n_pairs, adversary.proposal.size), one, terms)
        totals = _totals(passes, labelled, terms, plain, lse, n_draws, elasticity=one, slope=zero)
        return Attack(totals, points, None, torch.zeros_like(plain.as_labelled), zero)

    plain, gradient = passes.origin(batch, pairs, terms)
    start = Start(passes.value(plain, terms), room.masked(gradient))
    base = start.value
    if passes.widening == Widening.VALUES:
        plain = passes.unmoved(batch, pairs, terms)
        base = passes.value(plain, terms)
    own = _Group(pairs.batch, terms, room, noise.keys[pairs.row], base)

    # The ranks on the sample axis pool their pairs, and share out first the searches and then the samples.
    attacker = _Attacker(passes, grid, effort, n_draws)
    group, starts = grid.gather((own, start))
    found = attacker.search(group, starts)
    group_lse, kept = attacker.score(group, found)
    lse = group_lse
    if grid.sample > 1:
        by_rank = grid.gather(map_tensors(lambda field: field[None], group_lse))
        group_lse = map_tensors(lambda field: field.transpose(0, 1), by_rank).merged(group.terms.epsilon)
        mine = grid.part(len(group.batch))
        lse, found = take((group_lse, found), slice(mine.start, mine.stop))

    chosen, source = attacker.of_draws(found, lse.choice[:, None]), None
    if kept is None:
        points = Points(pairs.row, labelled, attacker.draw(own, chosen.aim, lse.choice[:, None]).move[:, 0], one, terms)
    elif grid.sample == 1:
        points = attacker.all_points(pairs.row, group, group_lse, *kept)
    else:
        rows, source = torch.arange(len(group.batch), device=lam.device), group.batch
        points = attacker.all_points(rows, group, group_lse, *kept)
    # Padding stays at its row, where it can do no harm to BatchNorm's statistics.
    move = points.move.nan_to_num(0, 0, 0).mul_(points.labelled.any(1, keepdim=True))
    points = Points(points.row, points.labelled, move, points.weight, points.terms)
    slope = adversary.proposal.slope(start.gradient)
    totals = _totals(passes, labelled, terms, plain, lse, n_draws, chosen.elasticity[:, 0], slope)
    return Attack(
        totals, points, source, lse.means[:, 1:] - plain.as_labelled, lse.means[:, 0] / adversary.threat.budget
    )


@dataclass(frozen=True)
class _Attacker:
    """Does this rank's part of the work on a group. A pair's draws are numbered start by start."""

    passes: Passes
    grid: Grid
    effort: Effort
    n_draws: int

    def search(self, group: _Group, start: Start) -> _Found:
        proposal, n_pairs, n_starts = self.passes.adversary.proposal, len(group.batch), self.effort.n_starts
        if n_starts > 1 or self.grid.sample > 1:
            searches = _numbers(self.grid.part(n_starts * n_pairs), group.keys.device)
            group, start = take((group, start), searches % n_pairs)
        if n_starts > 1:
            number = searches // n_pairs
            normal = group.noise.apart().normal(2 * number[:, None], proposal.size + 1)[:, 0]
            start = varied(start, number > 0, group.room.masked(normal[:, 1:]), normal[:, 0])

        def probe(moves: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
            value, gradient = self.passes.probe(group.batch, group.terms, moves, with_gradient)
            return value, None if gradient is None else group.room.masked(gradient)

        found = _Found(proposal.aim_without_search(start.gradient), elasticity=torch.full_like(start.value, 2))
        if found.aim is None:
            course = proposal.course(start.gradient, group.terms, group.room)
            peak = search(probe, course, start, self.effort.search_steps)
            found = _Found(proposal.aim(peak, course, group.terms), elasticity_at(peak, course))
        return map_tensors(lambda field: field.unflatten(0, (n_starts, -1)).transpose(0, 1), self.grid.gather(found))

    def of_draws(self, found: _Found, draws: Tensor) -> _Found:
        """What the starts of `draws` [pairs or 1, n] found, as [pairs, 1 or n, ...]."""
        if self.effort.n_starts == 1:
            return found
        starts = (draws * self.effort.n_starts // self.n_draws).clamp(max=self.effort.n_starts - 1)
        pairs = torch.arange(len(found.elasticity), device=draws.device)[:, None]
        return map_tensors(lambda field: field[pairs, starts], found)

    def draw(self, group: _Group, aim: Any, draws: range | Tensor) -> Samples:
        terms, room = map_tensors(lambda field: field[:, None], (group.terms, group.room))
        return self.passes.adversary.proposal.draw(aim, terms, room, group.noise, draws)

    def score(self, group: _Group, found: _Found) -> tuple[LogSumExp, tuple[Tensor, Tensor] | None]:
        """The running log-sum-exp of this rank's draws; and their moves and scores, if the model learns from all."""
        mine, chunk_size = self.grid.part(self.n_draws), self.passes.chunk_size
        keeps = self.effort.exact_gradient or self.n_draws * self.grid.sample == 1
        most_points = min(_BLOCK_CHUNKS * chunk_size, _BLOCK_VALUES // self.passes.width)
        block_size = max(chunk_size, most_points)
        runs = [mine[part] for part in slices(len(mine), block_size)]
        blocks = slices(len(group.batch), block_size // len(runs[-1]))
        totals: list[Any] = []
        kept = []
        for rows in blocks:
            block, block_found = (group, found) if len(blocks) == 1 else take((group, found), rows)
            running, block_kept = None, []
            for draws in runs:
                moves, each = self._score_block(block, block_found, draws)
                part = each.merged(block.terms.epsilon)
                running = part if running is None else running.including(part, block.terms.epsilon)
                if keeps:
                    block_kept.append((moves, each.value))
            totals.append(running)
            if keeps:
                kept.append(concatenate(block_kept, dim=1))
        return concatenate(totals), concatenate(kept) if keeps else None

    def all_points(self, row: Tensor, group: _Group, lse: LogSumExp, moves: Tensor, scores: Tensor) -> Points:
        """Every sample that this rank scored, by its share of the softmax."""
        temperature = group.terms.epsilon[:, None].clamp(min=torch.finfo(scores.dtype).tiny)
        weights = ((scores - lse.value[:, None]) / temperature).exp()
        # Where ε is below the rounding of the scores, these do not yet sum to 1.
        weights = weights / self.grid.gather(weights.sum(1)[None]).sum(0)[:, None]
        row, labelled, terms = repeat_rows((row, group.batch.labelled, group.terms), scores.shape[1])
        return Points(row, labelled, moves.flatten(0, 1), weights.flatten().nan_to_num(0), terms)

    def _score_block(self, block: _Group, found: _Found, draws: range) -> tuple[Tensor, LogSumExp]:
        """The moves, and each sample as a log-sum-exp of its own."""
        shape, numbers = (len(block.batch), len(draws)), _numbers(draws, block.keys.device)[None]
        samples = self.draw(block, self.of_draws(found, numbers).aim, draws)
        moves = samples.move.expand(*shape, -1)
        batch, terms = repeat_rows((block.batch, block.terms), len(draws))
        losses = self.passes.score(batch, terms, moves.flatten(0, 1))
        # Taking the value at the row off first keeps the scores small, and their differences sharp in float32.
        scores = self.passes.value(losses, terms).view(shape) - block.base[:, None] + samples.log_weight
        cost = samples.cost.expand(shape) if losses.class_cost is None else samples.cost + losses.class_cost.view(shape)
        cheapest = torch.zeros_like(scores) if samples.rigid_cost is None else samples.rigid_cost
        if draws.stop > self.n_draws:
            is_padding = numbers >= self.n_draws
            scores, cheapest = scores.masked_fill(is_padding, 2 * NO_WEIGHT), cheapest.masked_fill(is_padding, math.inf)
        each = LogSumExp(
            value=scores,
            means=torch.cat([cost[..., None], losses.by_task.unflatten(0, shape)], dim=2),
            cheapest=cheapest,
            concentration=torch.ones_like(scores),
            best_key=scores + block.terms.epsilon[:, None] * block.noise.gumbel(draws) if self.n_draws > 1 else scores,
            choice=numbers.expand(shape),
        )
        return moves, each


def _numbers(numbers: range, device: torch.device) -> Tensor:
    return torch.arange(numbers.start, numbers.stop, device=device)


def _totals(
    passes: Passes,
    labelled: Tensor,
    terms: Terms,
    plain: Losses,
    lse: LogSumExp,
    n_draws: int,
    elasticity: Tensor,
    slope: Tensor,
) -> Totals:
    adversary, threat = passes.adversary, passes.adversary.threat
    budget = threat.budget or 1.0
    cost, robust = lse.means[:, 0] / budget, lse.means[:, 1:]
    if not adversary.is_shared:
        # A pair whose samples are all forbidden stays at its row.
        log_mean = torch.where(lse.value < NO_WEIGHT / 2, 0, lse.value - terms.epsilon * math.log(n_draws))
        robust = (passes.value(plain, terms) + log_mean + terms.lam * budget)[:, None].expand_as(robust)
    one = torch.ones_like(cost)
    by_task = {"n_labelled": torch.ones_like(robust), "loss": plain.as_labelled, "robust_loss": robust}
    by_pair = {
        "n_priced": one,
        "budget_used": cost,
        "squared_use": cost.square(),
        "inertia": cost / elasticity,
        "cheapest": lse.cheapest.nan_to_num(posinf=0) / budget,
        "ess": 1 / lse.concentration if threat.is_priced else one,  # in a ball, only ties would count
        "epsilon": terms.epsilon,
        "least_stiffness": terms.stiffness - threat.power * terms.lam,
        "squared_slope": slope.square(),
    }
    task_sums = torch.where(labelled, torch.stack(list(by_task.values())), 0).sum(1)
    pair_sums = torch.where(adversary.priced(labelled), torch.stack(list(by_pair.values()))[..., None], 0).sum(1)
    return Totals(**dict(zip([*by_task, *by_pair], [*task_sums.unbind(), *pair_sums.unbind()], strict=True)))
