"""The processes of a job, and the ways in which they agree. Messages travel between hosts, so no GPU waits for them."""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mtrobust.errors import InputError, TrainingError

__all__ = ["ALONE", "Ranks", "ranks_of"]

_PATIENCE = timedelta(days=1)  # with a rank that reads or writes for the others. One that dies is noticed at once.


class Ranks:
    """All ranks must make the same calls, in the same order."""

    def __init__(self, rank: int = 0, n_ranks: int = 1) -> None:
        self.rank, self.n_ranks, self.is_main = rank, n_ranks, rank == 0
        self._control: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if n_ranks > 1 else None
        if n_ranks > 1 and dist.get_backend() == "gloo":
            # gloo's threads can abort a process that exits under them. NCCL's teardown could wait for a dead rank.
            atexit.register(self._leave)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, all raise, and none is left waiting."""
        try:
            yield
        except Exception as error:
            self.highest([True])
            self.exchange(self._for_others(error))
            raise
        if self.highest([False])[0]:
            raise next(filter(None, self.exchange(None)))

    def on_main[Result](self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 alone; every rank gets its result or its error."""
        with self.together():
            result = action() if self.is_main else None
        return self.exchange(result)[0]

    def deal[Result](self, make_hands: Callable[[], Sequence[Result]]) -> Result:
        """Rank 0 alone makes a value for each rank; every rank gets its own, or the error."""
        with self.together():
            hands = list(make_hands()) if self.is_main else None
        if self.n_ranks == 1 and hands is not None:
            return hands[0]
        own: list[Any] = [None]
        dist.scatter_object_list(own, hands, src=0, group=self._control)
        return own[0]

    def highest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.n_ranks == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._control)
        return tensor.tolist()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        values = [value] * self.n_ranks
        if self.n_ranks > 1:
            dist.all_gather_object(values, value, group=self._control)
        return values

    def collect(self, values: Tensor, counts: Sequence[int]) -> Tensor:
        """On rank 0, all ranks' flat host `values` end to end; elsewhere the rank's own. Rank r has `counts[r]`."""
        if not self.is_main:
            if len(values):
                dist.send(values.view(torch.uint8), 0, group=self._control)
            return values
        joined = values.new_empty(sum(counts))
        own, *others = joined.split(list(counts))
        own.copy_(values)
        for rank, part in enumerate(others, start=1):
            if len(part):
                dist.recv(part.view(torch.uint8), rank, group=self._control)
        return joined

    def _for_others(self, error: Exception) -> Exception:
        is_own_kind = isinstance(error, InputError | TrainingError)
        return error if is_own_kind else TrainingError(f"rank {self.rank} failed: {error!r}")

    def _leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        self._control = None  # a group's threads end only with the last reference to it


ALONE = Ranks()


def ranks_of(accelerator: Any) -> Ranks:
    """Those of an `Accelerator`, or of Lightning's `Trainer` or `Fabric`."""
    n_ranks = getattr(accelerator, "num_processes", None) or getattr(accelerator, "world_size", None)
    if not isinstance(n_ranks, int):
        raise InputError(f"accelerator must be an Accelerator, or Lightning's Trainer or Fabric, found {accelerator!r}")
    if n_ranks == 1:
        return ALONE
    if not dist.is_initialized() or dist.get_world_size() != n_ranks:
        raise InputError(f"the {n_ranks} ranks have not been joined yet; in Lightning, make the loss in `setup`")
    return _joined()


@cache
def _joined() -> Ranks:
    """Process groups are made once, however many losses a script has."""
    return Ranks(dist.get_rank(), dist.get_world_size())
