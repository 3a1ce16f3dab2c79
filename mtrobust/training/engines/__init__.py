"""All that differs between one process, DDP, FSDP2 and DeepSpeed."""

from accelerate import DistributedType
from torch import nn

from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.base import Engine
from mtrobust.training.launch import Launch

__all__ = ["Engine", "make_engine"]


def make_engine(model: nn.Module, launch: Launch, config: TrainConfig) -> Engine:
    """The engine that the Accelerate config asks for. It leaves `model` alone until `start`."""
    kind = launch.accelerator.distributed_type
    if kind == DistributedType.DEEPSPEED:
        from mtrobust.training.engines.zero import ZeroEngine

        return ZeroEngine(model, launch, config)
    if launch.uses_fsdp:
        from mtrobust.training.engines.fsdp import FsdpEngine

        return FsdpEngine(model, launch, config)
    if kind in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise InputError(f"the trainer runs on DDP, FSDP2 or DeepSpeed, found {kind.value}")
    return Engine(model, launch, config)
