"""A moving average of the weights, sharded as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from mtrobust.core.pieces import Local, Stored, fill, values_of, with_values
from mtrobust.training.engines import Engine

__all__ = ["MovingAverage"]


class MovingAverage:
    """The weights after step i of n count decay^(n − i), and the initial ones not at all. With no decay it is idle.

    BatchNorm's statistics are averaged too, as the latest would not fit the averaged weights.
    """

    def __init__(self, engine: Engine, decay: float | None) -> None:
        self.engine, self.decay = engine, decay
        self._averages: dict[str, Tensor] = {}  # this rank's part of each

    @torch.no_grad()
    def update(self, n_steps: int) -> None:
        if self.decay is None:
            return
        shards = self._shards()
        self._averages = self._averages or {name: shard.clone() for name, shard in shards.items()}
        share = (1 - self.decay) / (1 - self.decay**n_steps)
        torch._foreach_lerp_([self._averages[name] for name in shards], list(shards.values()), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average in the block. All ranks must enter it."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def adopt(self) -> None:
        """Leave the average in the model for good, once training is over."""
        self._swap()
        self._averages = {}

    @torch.no_grad()
    def _swap(self) -> None:
        if not self._averages:
            return
        self.engine.before_writing()
        for name, shard in self._shards().items():
            held = shard.clone()
            shard.copy_(self._averages[name])
            self._averages[name] = held
        self.engine.after_writing()

    def _shards(self) -> dict[str, Tensor]:
        tensors = self.engine.tensors()
        return {name: values_of(tensors[name]) for name in self.engine.learned}

    def state_dict(self) -> dict[str, Local]:
        tensors = self.engine.tensors()
        return {name: with_values(tensors[name], values) for name, values in self._averages.items()}

    def load_state_dict(self, state: Mapping[str, Stored]) -> None:
        self._averages = {name: torch.empty_like(shard) for name, shard in self._shards().items() if name in state}
        for name, local in self.state_dict().items():
            fill(local, state[name])
