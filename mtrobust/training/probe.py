"""What a run computes on a few rows. A resume must find the same under the stored weights, whatever its code."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.batch import Batch, ceil_div, map_tensors, slices, tensors_in
from mtrobust.core.criteria import ABSENT, TaskCriterion
from mtrobust.core.grid import Grid
from mtrobust.core.marks import marks_of
from mtrobust.core.modes import Model, call_model, eagerly, evaluating
from mtrobust.core.sketch import Sketch, are_near, near, pattern, spaced
from mtrobust.core.tasks import Task
from mtrobust.robust.loss import RobustLoss
from mtrobust.robust.noise import Noise
from mtrobust.robust.proposals.sampled import SampledProposal
from mtrobust.training.engines import Engine

__all__ = ["Probe"]

# How far outputs may lie apart, as a share of their size. A GPU rounds to 10 bits by default, in an order of its own.
_SAME_CPU, _OTHER_HARDWARE = 2e-3, 5e-2
_LEAST_SIZE = 0.05  # an output near 0 still carries the rounding of the larger values that it was made from
_LOSS_ROUNDING, _SHAKE, _MARGIN = 1e-3, 0.01, 10


class Probe:
    """It stores sketches of the rows and of what came out, and never the rows.

    A model or loss that is random, or that a callback anneals, would look changed in the next job. So what has changed
    since this job's first probe, other than by its weights, is not compared.
    """

    def __init__(
        self, engine: Engine, robust: RobustLoss, criterion: TaskCriterion, samples: Mapping[str, Batch]
    ) -> None:
        """Make it before the engine starts."""
        self.engine, self.robust, self.criterion = engine, robust, criterion
        self.samples = {name: robust.weighted(batch, Grid()) for name, batch in samples.items()}
        self._unweighted = samples
        self.as_built: dict[str, Any] | None = None  # a probe under the weights that the script gives
        self._moves: dict[str, Any] = {}  # these two are found at the job's first probe, by set
        self._is_random: dict[str, bool] = {}
        # An engine adds attributes of its own.
        self._own_names = {module: {*vars(module), *dir(type(module))} for module in engine.model.modules()}
        self._first_attributes: list[Any] | None = None
        self._first_losses: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}  # with their outputs, by set and task

    def take(self) -> dict[str, Any]:
        """As JSON. All ranks must call this, first before the job's first step."""
        device = self.engine.launch.device
        is_exact = device.type == "cpu" and not (self.engine.shards_parameters and self.engine.network.narrow_weights)
        hardware = f"{torch.backends.cpu.get_cpu_capability()}, {torch.__version__}" if is_exact else None
        with self.engine.scorer() as scorer, torch.no_grad(), evaluating(scorer), eagerly():
            for name, batch in self._unweighted.items():
                if name not in self._moves and not self.robust.is_plain:
                    self._moves[name] = _moves(scorer, self.robust, batch[:2].to(device))
            sets = {name: self._reading(scorer, name, batch.to(device)) for name, batch in self.samples.items()}
        attributes = [_attributes(module, names) for module, names in self._own_names.items()]
        self._first_attributes = self._first_attributes or attributes
        return {"hardware": hardware, "is_altered": attributes != self._first_attributes, "sets": sets}

    def changes_as_built(self, old: Mapping[str, Any] | None) -> list[str]:
        """Before stored weights are loaded, for checkpoints with no probe. Both jobs' weights must agree."""
        marks = marks_of(self.engine.tensors(), self.engine.launch)
        new = self.as_built = self.take() | {"checksum": sum(mark["checksum"] for mark in marks.values())}
        self._is_random.clear()  # other weights may show it
        return list(self.changes(old, new)) if old and old["checksum"] == new["checksum"] else []

    def changes(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
        allowed = _SAME_CPU if new["hardware"] and new["hardware"] == old["hardware"] else _OTHER_HARDWARE
        for name, now in new["sets"].items():
            before = old["sets"][name]
            if not are_near(before["rows"], now["rows"]):  # they are random, so nothing can be told from them
                continue
            if now["moves"] and not are_near(before["moves"], now["moves"]):
                yield "the cost, the sampler or what is fixed changed"
            if before["is_random"] or now["is_random"] or old["is_altered"]:
                continue
            for task in self.criterion.names:
                yield from _task_changes(task, before["tasks"][task], now["tasks"][task], allowed)

    def _reading(self, model: Model, name: str, batch: Batch) -> dict[str, Any]:
        """The ranks share out the rows, as training waits for this, and a sharded model is gathered for each call."""
        launch, chunks = self.engine.launch, [batch[rows] for rows in slices(len(batch), 2)]

        def outputs_of(chunk: Batch) -> list[Tensor]:
            return self.criterion.split_output(call_model(model, chunk.x))

        turns = range(ceil_div(len(chunks), launch.n_ranks))
        first, *others = [chunks[(turn * launch.n_ranks + launch.rank) % len(chunks)] for turn in turns]
        outputs = outputs_of(first)
        own = [self._sketches(outputs, first), *(self._sketches(outputs_of(chunk), chunk) for chunk in others)]
        if name not in self._is_random:
            again = self._sketches(outputs_of(first), first)
            gaps = [_distance(again[task]["outputs"], own[0][task]["outputs"]) for task in again]
            self._is_random[name] = any(gap > _SAME_CPU / 10 for gap in gaps)
        parts = [part for turn in zip(*launch.exchange(own), strict=True) for part in turn][: len(chunks)]

        tasks: dict[str, Any] = {}
        for task, output, target in zip(self.criterion.tasks, outputs, self.criterion.targets(first.y), strict=True):
            tasks[task.name] = {key: [v for part in parts for v in part[task.name][key]] for key in own[0][task.name]}
            tasks[task.name]["has_steady_loss"] = self._is_steady(name, task, output, target)
        rows = Sketch(1)
        for tensor in tensors_in((batch.x, batch.y)):
            rows.add(tensor, 0)
        is_random = self._is_random[name]
        return {"rows": rows.to_json(), "moves": self._moves.get(name), "is_random": is_random, "tasks": tasks}

    def _is_steady(self, set_name: str, task: Task, output: Tensor, target: Any) -> bool:
        """Whether the loss still makes of the job's first outputs what it did then."""
        if task.kind != "custom" or target is ABSENT or not self.engine.launch.is_main:
            return True
        if (set_name, task.name) not in self._first_losses:
            self._first_losses[set_name, task.name] = output.cpu(), spaced(task.loss(output, target))
        first_output, first_losses = self._first_losses[set_name, task.name]
        return torch.allclose(spaced(task.loss(first_output.to(output.device), target)), first_losses)

    def _sketches(self, outputs: list[Tensor], batch: Batch) -> dict[str, dict[str, list[float]]]:
        # Shrinking keeps an output within any range that its loss needs.
        shaken = [output * (1 - _SHAKE * pattern(output.shape[-1:]).to(output)) for output in outputs]
        losses, shaken_losses = (self.criterion.losses(own, batch, batch.y) for own in (outputs, shaken))
        return {
            task: {
                "outputs": spaced(outputs[index], 16).tolist(),
                "losses": spaced(losses[:, index]).tolist(),
                "sway": spaced(shaken_losses[:, index] - losses[:, index]).tolist(),
            }
            for index, task in enumerate(self.criterion.names)
        }


def _attributes(module: nn.Module, names: set[str]) -> dict[str, Any]:
    """Those that a checkpoint does not hold, and that may change what the module computes."""
    unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    values = {name: value for name, value in vars(module).items() if name in names and name != "training"} | unsaved
    return {
        name: spaced(value, 16).tolist() if isinstance(value, Tensor) else repr(value)
        for name, value in values.items()
        if isinstance(value, bool | int | float | str | Tensor)
    } | {"hooks": len(module._forward_hooks) + len(module._forward_pre_hooks)}


def _task_changes(task: str, before: Mapping[str, Any], now: Mapping[str, Any], allowed: float) -> Iterator[str]:
    drift = _distance(before["outputs"], now["outputs"])
    if drift > allowed:
        yield f"with the same weights, the model's output for task {task!r} changed"
        return
    if not (before["has_steady_loss"] and now["has_steady_loss"]):
        return
    # The loss may move as far as the rounding of the outputs explains.
    old, new, sway = (torch.tensor(values) for values in (before["losses"], now["losses"], before["sway"]))
    if (new - old).norm() > _LOSS_ROUNDING * (old.norm() + 0.01) + _MARGIN * drift / _SHAKE * sway.norm():
        yield f"the loss of task {task!r} changed"


def _distance(old: list[float], new: list[float]) -> float:
    if len(old) != len(new):
        return float("inf")
    before, after = torch.tensor([old, new], dtype=torch.float64)
    return float((after - before).square().mean().sqrt() / (before.square().mean().sqrt() + _LEAST_SIZE))


def _moves(model: nn.Module, robust: RobustLoss, batch: Batch) -> dict[str, Any]:
    """A sketch of what may move, and of the moves and costs of a user's own cost or sampler."""
    device, dtype, found = batch.labelled.device, robust.lam.dtype, []
    for adversary in robust.adversaries(model, batch):
        mask = adversary.feature_mask(batch)
        found.append(torch.zeros(1) if mask is None else mask.double().cumsum(1))
        if isinstance(adversary.proposal, SampledProposal):
            pairs = adversary.pairs(batch, len(batch) * adversary.n_columns)
            room = adversary.room(pairs, dtype)
            terms = adversary.terms(pairs, room, torch.ones(robust.criterion.n_tasks, dtype=dtype, device=device))
            noise = Noise.at(0, torch.tensor(0, device=device), pairs.row, dtype)
            terms, room = map_tensors(lambda field: field[:, None], (terms, room))
            drawn = adversary.proposal.draw_unshifted(terms, room, noise, range(2))
            found += [drawn.move, drawn.cost]
    sketches = [near(spaced(values, 16), rounding=1e-2) for values in found]
    return {key: [value for sketch in sketches for value in sketch[key]] for key in ("near", "within")}
