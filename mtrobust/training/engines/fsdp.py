"""FSDP2."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from mtrobust.core.batch import ceil_div, map_tensors, tensors_in
from mtrobust.core.pieces import Local, Piece
from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.base import Engine
from mtrobust.training.engines.blocks import find_blocks
from mtrobust.training.launch import Launch

__all__ = ["FsdpEngine"]


class FsdpEngine(Engine):
    """It reads the config as `accelerate launch` passes it on, since Accelerate itself drops FSDP on CPU ranks."""

    shards_parameters = shards_optimizer = True

    def __init__(self, model: nn.Module, launch: Launch, config: TrainConfig) -> None:
        super().__init__(model, launch, config)
        self.name = "FSDP2"
        if (version := os.environ.get("FSDP_VERSION", "1")) != "2":
            raise InputError(f"the trainer needs fsdp_version 2, found {version}")
        for option in ("offload_params", "activation_checkpointing_offload"):
            if parse_flag_from_env(f"FSDP_{option.upper()}"):
                raise InputError(f"the trainer does not offload under FSDP2: set fsdp_{option} to false")
        if "FSDP_IGNORED_MODULES" in os.environ:
            raise InputError("the trainer shards every module: remove fsdp_ignored_modules")
        if launch.accelerator.parallelism_config is not None:
            raise InputError(
                "the trainer lays out the ranks itself: remove parallelism_config, and use sample_parallel"
            )
        if scalars := [name for name, parameter in self.model.named_parameters() if parameter.dim() == 0]:
            raise InputError(f"FSDP2 cannot shard the scalar {scalars[0]}: give it the shape [1], or use ZeRO 3")
        if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            raise InputError("the model is already sharded; the trainer does that itself")
        self.recomputes |= parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")
        self.block_classes = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split()
        self._gather = _Gather()

    @contextmanager
    def scorer(self) -> Iterator[nn.Module]:
        with super().scorer() as scorer:
            yield scorer
        if self.gathers_each_pass:
            # A forward pass with no backward leaves the root's parameters gathered, and stale after the next step.
            self.after_writing()

    def after_writing(self) -> None:
        for module in self.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _prepare(self) -> Any:
        mesh, given = _mesh(self.launch.device.type), list(self.model.parameters())
        reshards = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
        for block in find_blocks(self.model, self.block_classes):
            block.register_forward_hook(_without_views)
            self._shard(block, mesh, reshards).set_custom_all_gather(self._gather)
        self._shard(self.network, mesh, reshards=False)  # its backward pass is the next thing to run
        self.network.register_forward_pre_hook(self._before_pass, prepend=True)
        sharded = dict(zip(given, self.model.parameters(), strict=True))
        for group in self.optimizer.param_groups:
            group["params"] = [sharded[parameter] for parameter in group["params"]]
        return self.network

    def _shard(self, unit: nn.Module, mesh: DeviceMesh, reshards: bool) -> Any:
        """Only this unit is ever whole on the device."""
        wholes = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
        for parameter in wholes:
            self._place(parameter)
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshards)
        for parameter in wholes:  # the optimiser still holds them
            parameter.data = parameter.new_empty(0)
        return unit

    def _before_pass(self, *_: Any) -> None:
        if (dtype := self.network.sharded_pass_dtype()) != self._gather.dtype:
            self.after_writing()
            self._gather.dtype = dtype

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        yield  # reduce each time: holding whole gradients until the last micro-batch would undo the sharding

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _local(self, tensor: Tensor) -> Local:
        if not isinstance(tensor, DTensor):
            return tensor.detach()
        n_each = ceil_div(len(tensor), self.launch.n_ranks) * tensor.shape[1:].numel()
        return Piece(tensor.to_local().detach().view(-1), min(self.launch.rank * n_each, tensor.numel()), tensor.shape)


class _Gather:
    """Sends float32 weights in the type that the pass casts them to.

    FSDP2's own mixed precision is fixed for good, and some of our passes need float32.
    """

    dtype: torch.dtype | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        if self.dtype is None or input_tensor.dtype != torch.float32:
            return dist.all_gather_single(output_tensor, input_tensor, group=group, async_op=async_op)
        received = torch.empty_like(output_tensor, dtype=self.dtype)
        dist.all_gather_single(received, input_tensor.to(self.dtype), group=group)
        output_tensor.copy_(received)
        return None


@cache
def _mesh(device_type: str) -> DeviceMesh:
    """Left to itself, FSDP2 takes the device that torch was built for, present or not."""
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def _without_views(_: nn.Module, __: Any, output: Any) -> Any:
    """An operation in place on a view drops the hook by which FSDP2 gathers for the backward pass."""

    def is_at_risk(tensor: Tensor) -> bool:
        return tensor.requires_grad and tensor._base is not None

    if not any(map(is_at_risk, tensors_in(output))):
        return output
    return map_tensors(lambda tensor: tensor.clone() if is_at_risk(tensor) else tensor, output)
