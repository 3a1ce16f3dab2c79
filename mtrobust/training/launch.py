"""Joins the ranks that were launched, and makes sure that they are what was asked for."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import (
    Accelerator,
    DistributedDataParallelKwargs,
    DistributedType,
    FullyShardedDataParallelPlugin,
    InitProcessGroupKwargs,
    PartialState,
)
from accelerate.utils import is_deepspeed_available, parse_flag_from_env

from mtrobust.core.batch import ceil_div
from mtrobust.core.grid import Grid
from mtrobust.errors import InputError, TrainingError

__all__ = ["Launch", "join_launch", "pick_sample_parallel"]

Result = TypeVar("Result")


def pick_sample_parallel(n_ranks: int, batch_size: int, n_draws: int) -> int:
    """Splitting rows needs less traffic, so split a row's starts and samples only where ranks would otherwise idle."""

    def work(sample: int) -> float:
        points = ceil_div(batch_size, n_ranks // sample) * ceil_div(n_draws, sample)
        return points * (1.1 if sample > 1 else 1)

    return min((sample for sample in range(1, n_ranks + 1) if n_ranks % sample == 0), key=work)


class Launch:
    """This process's place in the job, and the ways in which ranks agree."""

    def __init__(self) -> None:
        self.accelerator = _start_accelerator()
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.n_ranks: int = self.accelerator.num_processes
        self.is_main = self.rank == 0
        _refuse_missing_ranks(self.n_ranks)
        # Control messages travel between hosts, so that they never make a GPU wait.
        self._control = dist.new_group(backend="gloo") if self.n_ranks > 1 else None
        if self.n_ranks > 1 and self.device.type == "cpu":
            # gloo's threads can abort a process that exits under them. NCCL's teardown could wait for a dead rank.
            atexit.register(self._leave)
        self._grids: dict[int, Grid] = {}

    def grid(self, sample: int) -> Grid:
        if self.n_ranks % sample:
            raise InputError(f"sample_parallel must divide the number of ranks, {self.n_ranks}, found {sample}")
        if sample not in self._grids:
            group = dist.new_subgroups(sample)[0] if 1 < sample < self.n_ranks else None
            self._grids[sample] = Grid(self.n_ranks // sample, sample, self.rank, group)
        return self._grids[sample]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on any rank, all raise, and none is left waiting."""
        try:
            yield
        except Exception as error:
            own_kind = isinstance(error, InputError | TrainingError)
            self.exchange(error if own_kind else TrainingError(f"rank {self.rank} failed: {error!r}"))
            raise
        for failure in filter(None, self.exchange(None)):
            raise failure

    def on_main(self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 alone; every rank gets its result or its error."""
        with self.together():
            result = action() if self.is_main else None
        return self.exchange(result)[0]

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

    def _leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        self._control = None  # a group's threads end only with the last reference to it


@cache
def join_launch() -> Launch:
    """Process groups are made once, however many trainers a script runs."""
    return Launch()


def _start_accelerator() -> Accelerator:
    # Apple's GPUs lack float64, which metrics are summed in.
    no_gpu = (
        not torch.accelerator.is_available() or torch.mps.is_available() or parse_flag_from_env("ACCELERATE_USE_CPU")
    )
    deepspeed = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    # Unused heads must not hang the job, and the engine sends buffers itself, once a step.
    handlers: list[Any] = [DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)]
    if deepspeed:
        _prepare_deepspeed_launch(no_gpu)
        handlers += [InitProcessGroupKwargs(backend="gloo")] if no_gpu else []
    # The engine applies mixed precision itself: Accelerate's could not be turned off for a pass that needs float32.
    # Without `cpu`, ranks that find no GPU would each train alone.
    try:
        accelerator = Accelerator(cpu=no_gpu and not deepspeed, mixed_precision="no", kwargs_handlers=handlers)
    except ValueError as error:
        raise InputError(f"Accelerate cannot start as launched: {error}") from error
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and accelerator.distributed_type == DistributedType.MULTI_CPU:
        # Accelerate drops FSDP on CPU without a word, although its FSDP2 path works there.
        PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin()
    return accelerator


def _prepare_deepspeed_launch(no_gpu: bool) -> None:
    if not is_deepspeed_available():
        raise InputError("this launch asks for DeepSpeed, which is not installed: add the extra mtrobust[deepspeed]")
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise InputError("ACCELERATE_USE_CPU turns DeepSpeed into DDP; unset it, as DeepSpeed finds the CPU by itself")
    if no_gpu:
        from deepspeed.ops import __compatible_ops__

        __compatible_ops__["deepspeed_shm_comm"] = False  # over a minute of compiling, and for one host only


def _refuse_missing_ranks(n_ranks: int) -> None:
    if (asked := int(os.environ.get("WORLD_SIZE", n_ranks))) != n_ranks:
        raise InputError(f"the launch has {asked} ranks, but this process joined {n_ranks}")
    # Asked for several processes, Accelerate's single-process launcher still starts one, and only adds a port.
    by_accelerate = "ACCELERATE_DYNAMO_BACKEND" in os.environ and "LOCAL_RANK" not in os.environ
    parent = psutil.Process().parent()
    if n_ranks == 1 and by_accelerate and "MASTER_PORT" in os.environ and "MASTER_PORT" not in parent.environ():
        raise InputError(
            "`accelerate launch` was asked for several processes and started one. "
            "Give it --multi_gpu in place of --cpu; that works without a GPU too"
        )
