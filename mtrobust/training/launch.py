"""Joins the ranks that were launched, and makes sure that they are what was asked for."""

import os
import re
from functools import cache
from typing import Any

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import is_deepspeed_available, parse_flag_from_env

from mtrobust.core.batch import ceil_div
from mtrobust.core.ranks import Ranks
from mtrobust.errors import InputError
from mtrobust.training.machine import choose_network_interface, require_usable_gpus

__all__ = ["Launch", "join_launch", "pick_sample_parallel"]


def pick_sample_parallel(n_ranks: int, batch_size: int, n_draws: int) -> int:
    """Splitting rows needs less traffic, so split a row's starts and samples only where ranks would otherwise idle."""

    def work(sample: int) -> float:
        points = ceil_div(batch_size, n_ranks // sample) * ceil_div(n_draws, sample)
        return points * (1.1 if sample > 1 else 1)

    return min((sample for sample in range(1, n_ranks + 1) if n_ranks % sample == 0), key=work)


class Launch(Ranks):
    """This process's place in the job that Accelerate launched."""

    def __init__(self) -> None:
        require_usable_gpus()
        choose_network_interface()
        self.accelerator = _start_accelerator()
        self.device: torch.device = self.accelerator.device
        _refuse_missing_ranks(self.accelerator.num_processes)
        super().__init__(self.accelerator.process_index, self.accelerator.num_processes)
        self.in_background = Ranks(self.rank, self.n_ranks)  # for the thread that writes
        # Accelerate drops FSDP on CPU ranks without a word.
        self.uses_fsdp = parse_flag_from_env("ACCELERATE_USE_FSDP") and torch.distributed.is_initialized()
        self.accumulation = _accumulation_flag()


@cache
def join_launch() -> Launch:
    """Join the other ranks. `Trainer` does so itself; call it earlier to build a model under `zero.Init`."""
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
    if deepspeed and not accelerator.state.deepspeed_plugin.zero3_init_flag:
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()  # or from now on `from_pretrained` would partition its models all the same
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


def _accumulation_flag() -> int | None:
    """That of `accelerate launch`, which passes it on to DeepSpeed alone."""
    parent = psutil.Process().parent() if "ACCELERATE_MIXED_PRECISION" in os.environ else None
    words = parent.cmdline() if parent else []
    starts = [place for place, word in enumerate(words) if re.search(r"(^|accelerate-|commands\.)launch$", word)]
    if not starts or not any(re.match(r"--gradient.accumulation.steps", word) for word in words):
        return None
    from accelerate.commands.launch import launch_command_parser

    return launch_command_parser().parse_args(words[starts[0] + 1 :]).gradient_accumulation_steps
